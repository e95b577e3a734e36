"""A very small causal transformer, with or without LoRA.

At this size a step is mostly Python's overhead, so one pass computes the losses of several nodes' models.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.learning.text import LENGTH, VOCABULARY
from p2pd.core.learning import AdapterSettings

LAYERS, HEAD_WIDTH = 2, 16
_ADAPTER = AdapterSettings()
_SHAPES = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}


class Projection(nn.Linear):
    def add_adapter(self) -> None:
        """Named and initialised as PEFT does it."""
        self.lora_A = nn.ModuleDict({"default": nn.Linear(self.in_features, _ADAPTER.rank, bias=False)})
        b = nn.Linear(_ADAPTER.rank, self.out_features, bias=False)
        nn.init.zeros_(b.weight)
        self.lora_B = nn.ModuleDict({"default": b})


class Transformer(nn.Module):
    def __init__(self, seed: int, width: int = 32, base: dict[str, Tensor] | None = None) -> None:
        """With `base`, those weights are frozen under an adapter on every hidden matrix."""
        super().__init__()
        torch.manual_seed(seed)
        self.embed_tokens = nn.Parameter(0.1 * torch.randn(VOCABULARY, width))
        self.embed_places = nn.Parameter(0.1 * torch.randn(LENGTH, width))
        hidden = {
            f"{name}{layer}": Projection(inputs * width, outputs * width, bias=False)
            for layer in range(LAYERS)
            for name, (inputs, outputs) in _SHAPES.items()
        }
        self.hidden = nn.ModuleDict(hidden)
        self.lm_head = nn.Linear(width, VOCABULARY, bias=False)
        if base:
            self.load_state_dict(base)
            self.requires_grad_(False)
            for projection in hidden.values():
                projection.add_adapter()
        self.tensors = dict(self.named_parameters())


def losses(models: Sequence[Transformer], rows: Tensor) -> Tensor:
    """Each model's mean loss on its own rows, which are `[model, row, token]`."""

    def stacked(path: str) -> Tensor:
        return torch.stack([model.tensors[path] for model in models])

    def project(x: Tensor, name: str) -> Tensor:
        weight = stacked(f"{name}.weight")
        if f"{name}.lora_A.default.weight" in models[0].tensors:
            a, b = (stacked(f"{name}.lora_{factor}.default.weight") for factor in "AB")
            weight = weight.baddbmm(b, a, alpha=_ADAPTER.alpha / _ADAPTER.rank)
        return x.bmm(weight.mT)

    def normed(x: Tensor) -> Tensor:
        return functional.layer_norm(x, x.shape[-1:])

    count, width = len(models), models[0].lm_head.in_features
    inputs = rows[..., :-1] + VOCABULARY * torch.arange(count).view(-1, 1, 1)
    x = functional.embedding(inputs, stacked("embed_tokens").flatten(0, 1))
    x = (x + stacked("embed_places").unsqueeze(1)).flatten(1, 2)
    for layer in range(LAYERS):
        qkv = project(normed(x), f"hidden.qkv{layer}").view(-1, LENGTH, 3, width // HEAD_WIDTH, HEAD_WIDTH)
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + project(attended.transpose(1, 2).reshape(x.shape), f"hidden.out{layer}")
        x = x + project(project(normed(x), f"hidden.up{layer}").relu(), f"hidden.down{layer}")
    logits = project(normed(x), "lm_head").flatten(0, 1)
    return functional.cross_entropy(logits, rows[..., 1:].flatten(), reduction="none").view(count, -1).mean(1)
