"""Attention over packed rows that looks within each example only, and so needs no mask.

Given a mask, PyTorch leaves its flash kernel, and scores every pair of tokens in the row.
"""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from types import SimpleNamespace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from p2pd.learner.fast.self_check import SelfCheck, difference

NAME = "Attention by example"
KERNEL_NAME = "The variable-length attention kernel"
_IMPLEMENTATION = "p2pd_by_example"
# Not cuDNN's, which PyTorch may prefer on the newest cards: it builds a plan for each length that it meets.
_FOR_ANY_LENGTH = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_USUAL_TOKENS = 128  # a run's own length is mostly a multiple of this

# From `[tokens, heads, width]` of queries, keys and values, with the scale, to the same of the output.
Kernel = Callable[[Tensor, Tensor, Tensor, "Examples", float | None], Tensor]


@dataclass(frozen=True)
class Examples:
    """Where the examples of a batch lie, with its rows end to end, and the kernel that attends in them."""

    lengths: list[int]
    bounds: Tensor  # on the device
    kernel: Kernel

    @classmethod
    def of(cls, lengths: list[int], device: torch.device, kernel: Kernel) -> Self:
        bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
        return cls(lengths, bounds.to(device, non_blocking=True), kernel)

    def within(self, mask: Tensor | None, rows: int) -> Tensor:
        """`mask`, or else a causal one, that also hides the other examples."""
        places = torch.arange(sum(self.lengths), dtype=torch.int32, device=self.bounds.device)
        example = torch.bucketize(places, self.bounds, right=True).view(rows, 1, -1)
        visible = (example[..., None] == example[..., None, :]).tril()
        if mask is None:
            return visible
        return mask & visible if mask.dtype == torch.bool else mask.masked_fill(~visible, -torch.inf)


class ByExample:
    """Owns which attention one model uses. Only one that would use PyTorch's own is changed."""

    def __init__(self, model: Any, check: SelfCheck) -> None:
        self._config, self._device = model.config.get_text_config(), check.device
        self._kernel: Kernel = in_turn
        self.is_on = self._config._attn_implementation in ("sdpa", _IMPLEMENTATION)  # noqa: SLF001
        self.is_on &= model.is_backend_compatible()
        if not self.is_on:
            return
        AttentionInterface.register(_IMPLEMENTATION, _attend)
        AttentionMaskInterface.register(_IMPLEMENTATION, _mask)
        self._config._attn_implementation = _IMPLEMENTATION  # noqa: SLF001
        self.is_on = check.passes(NAME, lambda: compare(in_turn, self._config, check))
        if not self.is_on:
            self.switch_off()
        elif _has_flash(check.device, check.dtype) and _varlen_attn():  # noqa: SIM102
            if check.passes(KERNEL_NAME, lambda: compare(at_once, self._config, check)):
                self._kernel = at_once

    def switch_off(self) -> None:
        self.is_on = False
        self._config._attn_implementation = "sdpa"  # noqa: SLF001

    def arguments(self, positions: Tensor) -> dict[str, Examples]:
        """What the model must hand down to its attention, for these positions on the host."""
        if not self.is_on:
            return {}
        starts = (positions.flatten() == 0).nonzero().flatten()
        lengths = starts.diff(append=torch.tensor([positions.numel()])).tolist()
        return {"p2pd_examples": Examples.of(lengths, self._device, self._kernel)}


def in_turn(query: Tensor, key: Tensor, value: Tensor, examples: Examples, scale: float | None) -> Tensor:
    """One call for each example, which works on every device."""
    parts = (torch.split(each.transpose(0, 1)[None], examples.lengths, 2) for each in (query, key, value))
    shares_heads = key.shape[1] != query.shape[1]
    with sdpa_kernel(_FOR_ANY_LENGTH):
        outputs = [
            scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=shares_heads)
            for q, k, v in zip(*parts, strict=True)
        ]
    return torch.cat([output.squeeze(0).transpose(0, 1) for output in outputs])


def at_once(query: Tensor, key: Tensor, value: Tensor, examples: Examples, scale: float | None) -> Tensor:
    """One call of PyTorch's flash kernel for all."""
    width, attend = query.shape[-1], _varlen_attn()
    if attend is None or width > 256 or width % 8 or value.shape[-1] != width:
        return in_turn(query, key, value, examples, scale)
    options: dict[str, Any] = {"scale": scale, "window_size": (-1, 0)}
    if "enable_gqa" in _parameters_of(attend):
        options["enable_gqa"] = True
    else:
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    bounds, longest = examples.bounds, max(examples.lengths)
    return attend(query, key, value, bounds, bounds, longest, longest, **options)


def compare(kernel: Kernel, config: Any, check: SelfCheck) -> float:
    """Against attention in float32 under a mask, forwards and backwards, with the model's own heads."""
    heads = config.num_attention_heads
    shared = getattr(config, "num_key_value_heads", None) or heads
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    lengths, device = [1, 70, 9, 130], check.device
    inputs = [
        torch.randn(sum(lengths), count, width, device=device).to(check.dtype).requires_grad_()
        for count in (heads, shared, shared)
    ]
    fast = kernel(inputs[0], inputs[1], inputs[2], Examples.of(lengths, device, kernel), 0.1)
    mask = torch.block_diag(*(torch.ones(n, n, device=device).tril() for n in lengths)).bool()  # type: ignore[no-untyped-call]
    query, key, value = (
        each.float().repeat_interleave(heads // each.shape[1], 1).transpose(0, 1)[None] for each in inputs
    )
    plain = scaled_dot_product_attention(query, key, value, mask, scale=0.1)[0].transpose(0, 1)
    results = [[each, *torch.autograd.grad(each.float().square().sum(), inputs)] for each in (fast, plain)]
    return difference(*results)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """As transformers calls it, with `[rows, heads, tokens, width]`."""
    examples = options.pop("p2pd_examples", None)
    device, dtype = query.device, query.dtype
    if torch.is_autocast_enabled(device.type):
        dtype = torch.get_autocast_dtype(device.type)
    is_causal = getattr(module, "is_causal", True) and options.get("is_causal") is not False
    if key.shape[1] != query.shape[1] and not _can_share_heads(device, dtype):
        # PyTorch would fall back on a kernel that keeps every score.
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
        module = SimpleNamespace(is_causal=is_causal)
    is_plain = is_causal and not options.get("dropout") and options.get("position_bias") is None
    if examples and is_plain and attention_mask is None:
        flat = (each.to(dtype).transpose(1, 2).flatten(0, 1) for each in (query, key, value))
        output = examples.kernel(*flat, examples, options.get("scaling"))
        return output.unflatten(0, (len(query), -1)), None
    if examples and is_causal:
        attention_mask = examples.within(attention_mask, len(query))
    # Pairs, and examples that have rows of their own, come in every length.
    with sdpa_kernel(_FOR_ANY_LENGTH) if query.shape[2] % _USUAL_TOKENS else nullcontext():
        output, _ = sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    return output, None


def _mask(**options: Any) -> Tensor | None:
    """None, unless a sliding window, chunks or an overlay ask for more than the examples' bounds."""
    window = options.get("local_size")
    if options.get("use_vmap") or (window is not None and options["kv_length"] > window):
        mask: Tensor | None = sdpa_mask(**options)
        return mask
    return None


@cache
def _can_share_heads(device: torch.device, dtype: torch.dtype) -> bool:
    """On a GPU only the flash kernel can, and the CPU's has learnt it late."""
    return _has_flash(device, dtype) if device.type == "cuda" else torch.__version__ >= "2.9"


@cache
def _has_flash(device: torch.device, dtype: torch.dtype) -> bool:
    is_narrow = dtype in (torch.float16, torch.bfloat16)
    return device.type == "cuda" and is_narrow and torch.cuda.get_device_capability(device)[0] >= 8


@cache
def _varlen_attn() -> Callable[..., Tensor] | None:
    """None in a PyTorch that lacks it, or has only its first form."""
    try:
        from torch.nn.attention.varlen import varlen_attn
    except ImportError:
        return None
    return varlen_attn if {"scale", "window_size"} <= _parameters_of(varlen_attn) else None  # type: ignore[return-value]


@cache
def _parameters_of(function: Callable[..., Any]) -> set[str]:
    return set(inspect.signature(function).parameters)
