"""A learner's copy of the exchanged tensors, and the operations on it.

    cut:    delta = local - reference;            reference = local
    adopt:  local = head + (local - reference);   reference = head

So every step lands in exactly one delta. `reference` has the model's own dtype, so that rounding is never
taken for progress. Each rank keeps it for its own shards, in host memory, pinned beside a GPU.
Every method is collective, but for what runs in a thread.

With a second such copy, the `spare`, the slow parts overlap with training. A cut takes a `snapshot` into it,
and an adopt has the head `stage`d in it. Either way it then becomes the reference, without a further copy.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path

import torch
from torch import Tensor, nn

from p2pd.core.genesis import TensorSpec
from p2pd.learner.hidden_matrices import hidden_matrices
from p2pd.learner.model_state import named_tensors
from p2pd.learner.narrowing import buffer_for_cut, buffer_from_head, require_fit
from p2pd.learner.ranks import Ranks, local, whole
from p2pd.learner.whitening import batches, whiten
from p2pd.tensors.safetensors_file import FilePlan, Writer
from p2pd.tensors.state import Entry

# A head's float32 tensors on rank 0, and empty on the others.
Weights = Mapping[str, Tensor]


class Replica:
    """Owns `reference`, and is all that writes a head into the model."""

    def __init__(
        self, model: nn.Module, exchanged: Sequence[TensorSpec], ranks: Ranks, whitens: bool = False
    ) -> None:
        """With `whitens`, a cut whitens the hidden matrices. What that removes is in no later delta."""
        self._model = model
        self._entries = [Entry(spec.path, "F32", spec.shape) for spec in exchanged]
        self._trainable = {spec.path for spec in exchanged if spec.role == "trainable"}
        self._ranks = ranks
        self._reference: dict[str, Tensor] = {}
        self._spare: dict[str, Tensor] = {}
        self._head_buffers: Weights = {}
        hidden = hidden_matrices(model) if whitens else {}
        self._hidden = {spec.path: hidden[spec.path] for spec in exchanged if spec.path in hidden}

    @cached_property
    def device(self) -> torch.device:
        return next(local(tensor).device for path, tensor in self._tensors() if path in self._trainable)

    @cached_property
    def _plan(self) -> FilePlan:
        return FilePlan(self._entries)

    def wait_for_device(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    def is_finite(self) -> bool:
        values = [local(tensor) for _, tensor in self._tensors()]
        # One verdict for all, since the host waits for each that it reads.
        sums = torch.stack([each.sum().to(values[0].device, torch.float32) for each in values])
        return self._ranks.all(bool(sums.isfinite().all()) or all(map(_is_finite, values)))

    def write_delta(self, file: Path) -> None:
        """Rank 0 writes the whole deltas of trainable tensors and the values of buffers. Changes nothing."""
        deltas = self._deltas()
        try:
            if self._ranks.leads:
                self._write(file, deltas)
        finally:
            for _ in deltas:  # every rank joins every gather, even if rank 0's disk is full
                pass

    def snapshot(self) -> Callable[[Path], None]:
        """Copy the model to the host. Returns the `write_delta` of this moment, for a thread to call.

        Only for a model that is not sharded, and whose trainable tensors are float32.
        """
        tensors, device = dict(self._tensors()), self.device
        buffers = {path: self._delta(path, tensors[path]) for path in tensors if path not in self._trainable}
        buffers = {path: values.to("cpu", copy=True) for path, values in buffers.items()}
        self._fill_spare({path: tensors[path].detach() for path in self._trainable})
        groups = self._groups(tensors)

        def delta(path: str) -> Tensor:
            if path in buffers:
                return buffers[path]
            # On the host, since an embedding's delta would take room on the device that training needs.
            values = self._spare[path] - self._reference[path]
            return values.to(device) if path in self._hidden else values

        def write(file: Path) -> None:
            if self._ranks.leads:
                with _own_stream(device):
                    self._write(file, ({path: delta(path) for path in paths} for paths in groups))

        return write

    def mark_snapshot(self) -> None:
        """Count progress from the snapshot."""
        self._reference, self._spare = self._spare, self._reference

    def stage(self, head: Weights) -> Weights:
        """Read a head into memory from which the device copies fast, for `adopt`. A thread may call it."""
        if not head:
            return head
        self._fill_spare({path: head[path] for path in self._trainable})
        return {**head, **self._spare}

    def mark(self) -> None:
        """Count progress from here."""
        for path, tensor in self._tensors():
            if path in self._trainable:
                self._remember(path, local(tensor))

    def adopt(self, head: Weights) -> None:
        """Move onto a head, and keep the steps taken since the last mark."""
        self._accept(head)
        for path, tensor in self._tensors():
            values, new = local(tensor), self._rounded(head, path, tensor)
            if path not in self._trainable:
                values.copy_(new)
                continue
            if values.dtype == torch.float32:
                values.sub_(self._reference[path].to(values.device)).add_(new)
            else:
                values.copy_(self._progress(path, tensor) + new)
            if path in self._spare and head.get(path) is self._spare[path]:
                self._reference[path], self._spare[path] = self._spare[path], self._reference[path]
            else:
                self._remember(path, new)

    def load(self, head: Weights) -> None:
        """Become exactly a head."""
        self._accept(head)
        self._overwrite(head)
        self.mark()

    @contextmanager
    def visiting(self, head: Weights) -> Iterator[None]:
        """Be exactly a head for a while, and then exactly as before."""
        before = {path: local(tensor).to("cpu", copy=True) for path, tensor in self._tensors()}
        self._overwrite(head)
        try:
            yield
        finally:
            for path, tensor in self._tensors():
                local(tensor).copy_(before[path])

    def _tensors(self) -> list[tuple[str, Tensor]]:
        tensors = named_tensors(self._model)
        return [(entry.path, tensors[entry.path]) for entry in self._entries]

    def _deltas(self) -> Iterator[dict[str, Tensor]]:
        """A batch at a time, so that a cut's memory follows the largest tensor and not the model."""
        tensors = dict(self._tensors())
        for paths in self._groups(tensors):
            yield {path: self._delta(path, tensors[path]) for path in paths}

    def _groups(self, tensors: Mapping[str, Tensor]) -> list[list[str]]:
        return [[path] for path in tensors if path not in self._hidden] + batches(self._hidden, tensors)

    def _write(self, file: Path, deltas: Iterable[dict[str, Tensor]]) -> None:
        with Writer(file, self._plan) as writer:
            for batch in deltas:
                for path, delta in self._whitened(batch).items():
                    writer.put(path, (_host_copy(delta) if delta.is_cuda else delta.cpu()).numpy())

    def _fill_spare(self, values: Weights) -> None:
        for path, tensor in values.items():
            if path not in self._spare:
                kept = self._reference[path]
                self._spare[path] = torch.empty_like(kept, pin_memory=kept.is_pinned())
            self._spare[path].copy_(tensor)

    def _delta(self, path: str, tensor: Tensor) -> Tensor:
        if path in self._trainable:
            return whole(self._progress(path, tensor).float(), tensor)
        return buffer_for_cut(whole(local(tensor), tensor), self._head_buffers.get(path))

    def _whitened(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        if batch.keys().isdisjoint(self._hidden):
            return batch
        stacks = [delta.reshape(self._hidden[path]) for path, delta in batch.items()]
        return dict(zip(batch, whiten(torch.cat(stacks)).chunk(len(batch)), strict=True))

    def _remember(self, path: str, values: Tensor) -> None:
        kept = self._reference.get(path)
        if kept is not None and (kept.shape, kept.dtype) == (values.shape, values.dtype):
            kept.copy_(values)
        else:
            self._reference[path] = _host_copy(values)

    def _overwrite(self, head: Weights) -> None:
        for path, tensor in self._tensors():
            local(tensor).copy_(self._rounded(head, path, tensor))

    def _accept(self, head: Weights) -> None:
        """Refuse a head that would turn the model infinite, since each reset would only load it again."""
        tensors = self._tensors()

        def check() -> None:
            for path, tensor in tensors:
                # A buffer saturates, which fails only if the model has since computed with that.
                if path in self._trainable or (self._head_buffers and not _is_finite(local(tensor))):
                    require_fit(path, head[path], tensor.dtype)

        self._ranks.decide(check)
        self._head_buffers = {path: values for path, values in head.items() if path not in self._trainable}

    def _rounded(self, head: Weights, path: str, tensor: Tensor) -> Tensor:
        new = self._ranks.spread(head.get(path), tensor)
        return new.to(tensor.dtype) if path in self._trainable else buffer_from_head(new, local(tensor))

    def _progress(self, path: str, tensor: Tensor) -> Tensor:
        values = local(tensor)
        wide = torch.promote_types(values.dtype, torch.float32)
        return values.to(wide) - self._reference[path].to(values.device, wide)


def _is_finite(values: Tensor) -> bool:
    # A sum is one pass and allocates nothing. Only an overflow needs the second look.
    return bool(values.sum().isfinite()) or bool(values.isfinite().all())


@contextmanager
def _own_stream(device: torch.device) -> Iterator[None]:
    """So that a thread's kernels and copies do not queue up behind those of training."""
    if device.type != "cuda":
        yield
        return
    # A new thread is on cuda:0, where leaving the stream would take memory, even if that GPU is not ours.
    with torch.cuda.device(device), torch.cuda.stream(_second_stream(device)):
        yield


@cache
def _second_stream(device: torch.device) -> torch.cuda.Stream:
    """The same for every cut, since what the allocator has kept for one stream serves no other."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


def _host_copy(values: Tensor) -> Tensor:
    host = torch.empty(values.shape, dtype=values.dtype, device="cpu", pin_memory=values.is_cuda)
    return host.copy_(values)
