"""The layers that text passes through, found by giving the model some."""

import re
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from p2pd.core.errors import UsageError
from p2pd.data.encoding import IGNORED
from p2pd.learner.builtin.configuration import CHANGE_SOURCE, OWN_SCRIPT, one_line
from p2pd.learner.builtin.process import expected_failure
from p2pd.learner.quantized.linear import QuantizedLinear

_TOKENS = 8


class TextPath:
    """Which modules a model calls in a training step on text.

    It calls no vision tower, and no layer whose weight it reads directly, like Mamba's `dt_proj`. An adapter
    on those would learn nothing, and a packed weight would be misread.
    """

    def __init__(self, model: Any) -> None:
        """Refuses a model that cannot learn from text alone."""
        self._model = model
        called: set[nn.Module] = set()
        adaptable: set[nn.Module] = set()

        def note(module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
            called.add(module)
            if torch.is_grad_enabled() and not _is_odd_linear(module, inputs, output):
                adaptable.add(module)

        with ExitStack() as hooks:
            for module in model.modules():
                hooks.enter_context(module.register_forward_hook(note))
            _read_some_text(model)
        modules = list(model.named_modules(remove_duplicate=False))
        self._called = {_role(path) for path, module in modules if module in called}
        self._adaptable = {_role(path) for path, module in modules if module in adaptable}

    def calls(self, path: str) -> bool:
        return _role(path) in self._called

    def can_adapt(self, path: str) -> bool:
        return _role(path) in self._adaptable

    def survives_adapter(self, path: str) -> bool:
        return self.can_adapt(path) or not self.calls(path)

    def freeze_the_rest(self) -> None:
        """Freeze what lies beside the language model, which every round would otherwise exchange."""
        config = self._model.config
        if config.get_text_config() is config:
            return
        kept = set(self._model.get_decoder().parameters())
        for path, module in self._model.named_modules():
            if self.calls(path):
                kept.update(module.parameters(recurse=False))
        for parameter in self._model.parameters():
            if parameter not in kept:
                parameter.requires_grad_(False)


def _role(path: str) -> str:
    """A few tokens reach only some experts, so all members of a list count as one."""
    return re.sub(r"(?<=\.)\d+(?=\.)", "*", path)


def _is_odd_linear(module: nn.Module, inputs: tuple[Any, ...], output: Any) -> bool:
    """Some routers and grouped projections derive from `nn.Linear`, but LoRA's product does not fit them."""
    if not isinstance(module, nn.Linear) or not inputs:
        return False
    return not isinstance(output, Tensor) or output.shape != (*inputs[0].shape[:-1], module.out_features)


def _read_some_text(model: Any) -> None:
    tokens = torch.arange(10, 10 + _TOKENS)[None] % model.get_input_embeddings().weight.shape[0]
    labels = torch.full_like(tokens, IGNORED)
    labels[0, 0] = tokens[0, 0]
    dtypes = {parameter.dtype for parameter in model.parameters()}
    narrow = torch.float16 if torch.float16 in dtypes else torch.bfloat16
    try:
        with (
            torch.random.fork_rng(devices=[]),
            # It lets stored dtypes meet. With no cache and nothing saved, no copy of a weight is kept.
            torch.autocast("cpu", narrow, enabled=narrow in dtypes, cache_enabled=False),
            torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)),
            torch.enable_grad(),
        ):
            output = model.train()(input_ids=tokens, labels=labels, use_cache=False)
    except (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise expected_failure(error) or _cannot_read_text(model, error) from None
    # Nothing predicts the first token, so it counts only where the labels are not shifted.
    if torch.isclose(
        output.loss.float(), -output.logits[0, 0].float().log_softmax(0)[tokens[0, 0]], atol=0.05
    ):
        raise UsageError(
            "unsupported_model",
            f"The loss of {type(model).__name__} scores each token against itself, and not the next one.",
            f"{CHANGE_SOURCE} {OWN_SCRIPT}",
        )


def _cannot_read_text(model: Any, error: Exception) -> UsageError:
    name, cause = type(model).__name__, one_line(error)
    if any(isinstance(module, QuantizedLinear) for module in model.modules()):
        message = f"{name} cannot be trained in 4 bits: {cause}."
        return UsageError("unsupported_model", message, "Train the dense model, without `quantization`.")
    kind = "vision-language checkpoint" if hasattr(model.config, "vision_config") else "checkpoint"
    return UsageError(
        "unsupported_model",
        f"This {kind} is not supported, since transformers' {name} fails on text alone: {cause}.",
        f"Check its config.json, or name another `model_source` in node.toml. {OWN_SCRIPT}",
    )
