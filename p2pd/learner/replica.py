"""A learner's copy of the exchanged tensors, and the operations on it.

    cut:    delta = local - reference;            reference = local
    adopt:  local = head + (local - reference);   reference = head

So every step lands in exactly one delta. `reference` has the model's own dtype, so that rounding is never
taken for progress. Each rank keeps it for its own shards, in host memory. Every method is collective.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from p2pd.core.genesis import TensorSpec
from p2pd.learner.model_state import named_tensors
from p2pd.learner.ranks import Ranks, local, whole

# A head's float32 tensors on rank 0, and empty on the others.
Weights = Mapping[str, Tensor]


class Replica:
    def __init__(self, model: nn.Module, exchanged: Sequence[TensorSpec], ranks: Ranks) -> None:
        self._model = model
        self._paths = [spec.path for spec in exchanged]
        self._trainable = {spec.path for spec in exchanged if spec.role == "trainable"}
        self._ranks = ranks
        self._reference: dict[str, Tensor] = {}

    def is_finite(self) -> bool:
        return self._ranks.all(all(bool(local(tensor).isfinite().all()) for _, tensor in self._tensors()))

    def delta(self) -> dict[str, Tensor]:
        """On rank 0, the whole deltas of trainable tensors and the values of buffers. Changes nothing."""
        deltas = {}
        for path, tensor in self._tensors():
            part = self._progress(path, tensor) if path in self._trainable else local(tensor)
            gathered = whole(part.float(), tensor)
            if self._ranks.leads:
                deltas[path] = gathered.to("cpu", copy=path not in self._trainable).contiguous()
        return deltas

    def mark(self) -> None:
        """Count progress from here."""
        for path, tensor in self._tensors():
            if path in self._trainable:
                self._reference[path] = _host_copy(local(tensor))

    def adopt(self, head: Weights) -> None:
        """Move onto a head, and keep the steps taken since the last mark."""
        for path, tensor in self._tensors():
            value = self._ranks.spread(head.get(path), tensor).to(tensor.dtype)
            if path in self._trainable:
                local(tensor).copy_(self._progress(path, tensor) + value)
                self._reference[path] = _host_copy(value)
            else:
                local(tensor).copy_(value)

    def load(self, head: Weights) -> None:
        """Become exactly a head."""
        self._overwrite(head)
        self.mark()

    @contextmanager
    def visiting(self, head: Weights) -> Iterator[None]:
        """Be exactly a head for a while, and then exactly as before."""
        before = {path: _host_copy(local(tensor)) for path, tensor in self._tensors()}
        self._overwrite(head)
        try:
            yield
        finally:
            for path, tensor in self._tensors():
                local(tensor).copy_(before[path])

    def _tensors(self) -> list[tuple[str, Tensor]]:
        tensors = named_tensors(self._model)
        return [(path, tensors[path]) for path in self._paths]

    def _overwrite(self, head: Weights) -> None:
        for path, tensor in self._tensors():
            local(tensor).copy_(self._ranks.spread(head.get(path), tensor))

    def _progress(self, path: str, tensor: Tensor) -> Tensor:
        values = local(tensor)
        wide = torch.promote_types(values.dtype, torch.float32)
        return values.to(wide) - self._reference[path].to(values.device, wide)


def _host_copy(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", copy=True)
