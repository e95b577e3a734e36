"""Keeping the examples of a packed row from seeing each other.

Attention does so when its positions start anew. A recurrent state, a convolution or an older attention
mask runs on through the row. Which a model has is measured, and such a model gets each example in a row
of its own.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from p2pd.core.errors import UsageError
from p2pd.data.encoding import IGNORED
from p2pd.learner.builtin.forward import Forward
from p2pd.learner.fast import attention
from p2pd.learner.fast.self_check import SelfCheck
from p2pd.learner.ranks import RankSet

# Past the blocks of 128 tokens that some attention layers compress, with the boundary inside a block.
_PROBE_TOKENS = 161
_ROUNDING = 1e-3

log = logging.getLogger("p2pd")

Logits = Callable[[Tensor, Tensor], Tensor]  # of tokens and their positions


class Isolation:
    """Knows whether a model keeps packed examples apart. Every method is collective."""

    def __init__(self, model: Any, forward: Forward, length: int, check: SelfCheck, ranks: RankSet) -> None:
        """`ranks` are those that share the model."""
        self._model, self._forward, self._check, self._ranks = model, forward, check, ranks
        self._probe = _Probe(model, forward.logits, min(max(length, 6), _PROBE_TOKENS), check.device)
        self._has_told = False

    @cached_property
    def packs(self) -> bool:
        """Measured at its first use, since a model has no weights until it has attached."""
        device = self._check.device
        with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.enable_grad():
            if not self._ranks.all(not self._probe.sees_ahead()):
                raise UsageError(
                    "unsupported_model",
                    f"This `{self._model.config.model_type}` model sees the tokens that it should predict, "
                    "so it is no causal language model, and its loss would mean nothing.",
                    "Found the run again in a new home, with a decoder-only model.",
                )
            if self._keeps_apart():
                return True
            if self._ranks.all(not self._forward.attention.is_on):
                return False
            self._forward.attention.switch_off()
            if packs := self._keeps_apart():
                self._check.give_way(attention.NAME, "this model's examples would see each other in it")
            return packs

    def apart(self, batches: Sequence[Tensor]) -> list[Tensor]:
        """The batches as the model may be given them. None holds more tokens than the one it came from."""
        if self.packs:
            return list(batches)
        parts = []
        for batch in batches:
            parts += self._unpacked(batch) if batch.ndim == 3 else [batch]
        return parts

    def keep_pace(self) -> None:
        """A pass that adds nothing to any gradient. Sharded ranks must make equally many."""
        tokens = torch.arange(2)[None]
        logits = self._forward.logits(tokens, tokens)
        if torch.is_grad_enabled():
            torch.autograd.backward(0 * logits.mean())

    def _keeps_apart(self) -> bool:
        return self._ranks.all(not self._probe.sees_the_example_before())

    def _unpacked(self, batch: Tensor) -> list[Tensor]:
        if not self._has_told:
            log.warning(
                "This model would let packed examples see each other, so they are not packed: "
                "each gets a row of its own, and a step may take longer."
            )
            self._has_told = True
        examples = sorted((each for row in batch for each in _examples(row)), key=lambda each: -each.shape[1])
        room = batch.shape[0] * batch.shape[2]
        parts = []
        while examples:
            rows = room // examples[0].shape[1]
            parts.append(_padded(examples[:rows]))
            del examples[:rows]
        return parts


def _examples(row: Tensor) -> list[Tensor]:
    """Each example's planes, up to its last token that counts."""
    starts = (row[2] == 0).nonzero().flatten().tolist()
    examples = []
    for example in row.tensor_split(starts[1:], dim=1):
        if counted := (example[1] != IGNORED).nonzero().flatten().tolist():
            examples.append(example[:, : counted[-1] + 1])
    return examples


def _padded(examples: Sequence[Tensor]) -> Tensor:
    """Padding follows each example, where a causal model cannot see it. The longest comes first."""
    planes, length = examples[0].shape
    batch = examples[0].new_zeros((len(examples), planes, length))
    batch[:, 1] = IGNORED
    for row, example in zip(batch, examples, strict=True):
        row[:, : example.shape[1]] = example
    batch[:, 2] = torch.arange(length)
    return batch


class _Probe:
    """Finds which tokens a model's logits depend on.

    Logits that were compared would differ by rounding anyway. A gradient that has no path is exactly zero.
    """

    def __init__(self, model: Any, logits: Logits, length: int, device: torch.device) -> None:
        self._model, self._logits = model, logits
        self._cut = length // 3 + 1
        self._whole = torch.arange(length, device=device)[None]
        self._packed = torch.where(self._whole < self._cut, self._whole, self._whole - self._cut)
        vocabulary = model.get_input_embeddings().weight.shape[0]
        self._tokens = (10 + self._whole % 50) % vocabulary
        self._others = torch.where(self._whole < self._cut, (self._tokens + 1) % vocabulary, self._tokens)

    def sees_ahead(self) -> bool:
        influence = self._influence(self._whole, slice(self._cut))
        if influence is None:
            return False
        return bool(influence[self._cut :].max() > _ROUNDING * influence[: self._cut].max())

    def sees_the_example_before(self) -> bool:
        influence = self._influence(self._packed, slice(self._cut, None))
        # Tables of n-grams are looked up by earlier tokens, to which no gradient leads.
        pairs = zip(self._lookups(self._tokens), self._lookups(self._others), strict=False)
        looks_back = any(not torch.equal(one[:, self._cut :], two[:, self._cut :]) for one, two in pairs)
        return looks_back or influence is None or bool(influence[: self._cut].any())

    def _influence(self, positions: Tensor, span: slice) -> Tensor | None:
        """For each token, how much its embedding moves the logits in `span`. None if that is hidden."""
        nudge = torch.zeros((*positions.shape, 1), device=positions.device, requires_grad=True)

        def add_nudge(_module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
            if output.shape[:-1] != positions.shape:
                return output
            # A slope, since a layer norm would undo a shift of the whole vector.
            slope = torch.linspace(-1, 1, output.shape[-1], device=output.device)
            return output + (nudge * slope).to(output.dtype)

        with self._model.get_input_embeddings().register_forward_hook(add_nudge):
            # The gradient of a mean over all logits would vanish in float16.
            logits = self._logits(self._tokens, positions)[:, span]
            torch.autograd.backward(torch.linalg.vector_norm(logits, dtype=torch.float32))
        self._model.zero_grad()
        return None if nudge.grad is None else nudge.grad.abs().flatten()

    def _lookups(self, tokens: Tensor) -> list[Tensor]:
        """What each embedding table is asked for, token by token."""
        asked: list[Tensor] = []
        with ExitStack() as hooks, torch.no_grad():
            for table in self._model.modules():
                if isinstance(table, nn.Embedding):
                    hooks.enter_context(table.register_forward_pre_hook(lambda _, ids: asked.extend(ids[:1])))
            self._logits(tokens, self._packed)
        return [each for each in asked if isinstance(each, Tensor) and each.shape[:2] == tokens.shape]
