"""A pass through the model, from a batch on the host to its loss on the device."""

import inspect
from collections.abc import Callable
from contextlib import closing
from typing import Any

import torch
from torch import Tensor, nn

from p2pd.data.encoding import IGNORED
from p2pd.learner.fast import output_head
from p2pd.learner.fast.attention import ByExample
from p2pd.learner.fast.output_head import Bypass, OutputHead
from p2pd.learner.fast.self_check import SelfCheck, difference
from p2pd.learner.ranks import RankSet


class Forward:
    """Owns how one model is called. With a sharded model, every method is collective."""

    def __init__(self, model: Any, check: SelfCheck) -> None:
        self._model, self._check, self._device = model, check, check.device
        inner = model.get_base_model() if hasattr(model, "get_base_model") else model
        self._takes_positions = "position_ids" in inspect.signature(inner.forward).parameters
        self._balance = getattr(inner.config.get_text_config(), "router_aux_loss_coef", 0.0)
        self.attention = ByExample(inner, check)
        self.head: OutputHead | None = None  # None while the model computes whole logits

    def measure_head(self, ranks: RankSet) -> None:
        """Take the loss in chunks from now on, if that gives this model's own. It needs the weights."""
        tokens = (10 + torch.arange(8)[None]) % self._model.get_input_embeddings().weight.shape[0]

        def own_loss(head: OutputHead | None) -> Tensor:
            self.head = head
            with torch.random.fork_rng([self._device] if self._device.type == "cuda" else []):
                return self.loss(tokens, 1.0).nan_to_num(1.0, 1.0, 1.0)  # spoilt weights are not its fault

        def compare() -> float:
            head = output_head.measure(self._model.get_output_embeddings(), lambda: self.logits(tokens))
            plain = own_loss(None)
            return difference([own_loss(head)], [plain])

        with torch.no_grad():
            if not ranks.all(self._check.passes(output_head.NAME, compare)):
                self.head = None

    def logits(self, tokens: Tensor, positions: Tensor | None = None) -> Tensor:
        """Whole, so only for a few tokens."""
        logits: Tensor = self._call(tokens, positions).logits
        return logits

    def loss(self, batch: Tensor, factor: float) -> Tensor:
        """`factor` times the mean loss of the tokens that count."""
        tokens, labels, positions = batch.unbind(1) if batch.ndim == 3 else (batch, batch, None)
        if (head := self.head) is None:
            whole: Tensor = self._call(tokens, positions, labels=self._sent(labels)).loss
            return whole * factor
        places, targets = self._counted(labels)

        def score(hidden: Tensor, output: Any) -> Tensor:
            loss = head.summed_loss(_at(hidden, places), targets, factor / max(1, len(targets)))
            balance = getattr(output, "aux_loss", None)  # a mixture's, if its configuration asks for it
            return loss + factor * self._balance * balance if isinstance(balance, Tensor) else loss

        return self._scored(head, tokens, positions, score)

    def answer_log_probs(self, pairs: Tensor) -> Tensor:
        """Of each whole answer, as `[pairs, 2]`. Each has its own row, padded where it cannot look."""
        tokens, labels = pairs.flatten(0, 1).unbind(1)
        places, targets = self._counted(labels)
        if head := self.head:
            losses = self._scored(
                head, tokens, None, lambda hidden, _: head.token_losses(_at(hidden, places), targets)
            )
        else:
            logits = _at(self.logits(tokens), places).float()
            losses = nn.functional.cross_entropy(logits, targets, reduction="none")
        each = losses.new_zeros(tokens.numel()).index_copy(0, places, losses)
        return -each.view(tokens.shape).sum(1).view(-1, 2)

    def _scored(
        self,
        head: OutputHead,
        tokens: Tensor,
        positions: Tensor | None,
        score: Callable[[Tensor, Any], Tensor],
    ) -> Tensor:
        """`score` runs inside the model's call, where a sharded model still has its head whole."""
        bypass = Bypass(head.layer)

        def finish(_model: nn.Module, _inputs: Any, output: Any) -> Tensor:
            bypass.close()
            return score(bypass.states.pop(), output)

        with closing(bypass), self._model.register_forward_hook(finish, prepend=True):
            scores: Tensor = self._call(tokens, positions)
        return scores

    def _call(self, tokens: Tensor, positions: Tensor | None, **more: Any) -> Any:
        if positions is not None and self._takes_positions:
            # From positions that start anew, attention keeps the examples in a row from seeing each other.
            more |= {"position_ids": self._sent(positions), **self.attention.arguments(positions.cpu())}
        with self._check.autocast():
            return self._model(input_ids=self._sent(tokens), use_cache=False, **more)

    def _counted(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The places that predict a token that counts, and those tokens. A GPU would stall to find them."""
        following = nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED).flatten()
        places = (following != IGNORED).nonzero().flatten()
        return self._sent(places), self._sent(following[places])

    def _sent(self, tensor: Tensor) -> Tensor:
        if self._device.type == "cuda" and not tensor.is_cuda:
            return tensor.contiguous().pin_memory().to(self._device, non_blocking=True)
        return tensor


def _at(states: Tensor, places: Tensor) -> Tensor:
    return states.flatten(0, 1).index_select(0, places)
