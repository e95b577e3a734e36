"""The processes that make up one learner, and tensors that are spread over them.

Every method here is collective: all ranks call it, in the same order. With one rank it is free.
"""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeGuard, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from p2pd.core.canonical import digest
from p2pd.core.errors import P2pdError, UsageError

T = TypeVar("T")


class RankSet:
    """Ranks that agree and fail together, over one process group for each dimension of their mesh."""

    def __init__(self, groups: Sequence["dist.ProcessGroup"], device: torch.device) -> None:
        self._groups = [group for group in groups if group.size() > 1]
        self._device = device

    def sum(self, *values: float) -> list[float]:
        return self._reduce(values, torch.float64, dist.ReduceOp.SUM)

    def all(self, value: bool) -> bool:
        (dissenters,) = self.sum(0 if value else 1)
        return dissenters == 0

    def gather(self, value: T) -> list[T]:
        values = [value]
        for group in self._groups:
            gathered = [values] * group.size()
            dist.all_gather_object(gathered, values, group)
            values = [item for items in gathered for item in items]
        return values

    @contextmanager
    def together(self) -> Iterator[dict[str, Any]]:
        """Run local checks. If they fail on one rank, raise on all, or the others would wait for it forever.

        What the block puts in the dictionary must be equal on all ranks. Success costs one small
        collective for each group.
        """
        facts: dict[str, Any] = {}
        if not self._groups:
            yield facts
            return
        fault = None
        try:
            yield facts
        except P2pdError as error:
            fault = (dist.get_rank(), error.reason, error.message, error.remedy)
        digests = {topic: digest("rank-fact", value) for topic, value in facts.items()}
        mark = int(digest("rank-facts", digests)[:15], 16)
        # The largest of x and of -x are opposites only if every rank has the same x.
        votes = [1 if fault else 0, mark, -mark]
        failed, highest, lowest = self._reduce(votes, torch.int64, dist.ReduceOp.MAX)
        if failed:
            rank, reason, message, remedy = min(found for found in self.gather(fault) if found)
            raise UsageError(reason, f"On rank {rank}: {message}", remedy)
        if highest != -lowest:
            views = self.gather(digests)
            disputed = [topic for topic in digests for view in views if view.get(topic) != digests[topic]]
            raise UsageError(
                "ranks_disagree",
                f"The ranks differ in {disputed[0]}.",
                "Give every rank the same model and settings, and make the same calls on each.",
            )

    def _reduce(self, values: Sequence[float], dtype: torch.dtype, operation: Any) -> list[float]:
        if not self._groups:
            return list(values)
        reduced = torch.tensor(values, dtype=dtype, device=self._device)
        for group in self._groups:
            dist.all_reduce(reduced, operation, group)
        return reduced.tolist()


class Ranks(RankSet):
    """All ranks of a learner, and a process group of their own in which rank 0 decides for them."""

    def __init__(self, *, alone: bool = False) -> None:
        """With `alone`, this process acts as if it were the only one."""
        self.rank, self.size = (0, 1) if alone else topology()
        # Decisions travel over gloo, so that asking for one never waits for a GPU.
        self._group = dist.new_group(backend="gloo") if self.size > 1 else None
        super().__init__([] if self._group is None else [self._group], torch.device("cpu"))

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def decide(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0. Every rank gets its result, or raises its `P2pdError`."""
        if self.size == 1:
            return action()
        outcome: list[Any] = [None, None]
        if self.leads:
            try:
                outcome[0] = action()
            except P2pdError as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome, src=0, group=self._group)
        if outcome[1] is not None:
            raise outcome[1]
        result: T = outcome[0]
        return result

    def spread(self, value: Tensor | None, like: Tensor) -> Tensor:
        """This rank's part of a float32 tensor that only rank 0 holds, on `like`'s device."""
        device = local(like).device
        value = torch.empty(like.shape, dtype=torch.float32, device=device) if value is None else value
        value = value.to(device)
        if self.size > 1:
            dist.broadcast(value, src=0, group=self._group if device.type == "cpu" else None)
        if not is_sharded(like):
            return value
        spread = dist.tensor.distribute_tensor(value, like.device_mesh, like.placements, src_data_rank=None)
        return spread.to_local()

    def close(self) -> None:
        group, self._group = self._group, None
        if group is not None and dist.is_initialized():
            dist.destroy_process_group(group)


def ranks_of(model: nn.Module) -> RankSet:
    """Read from the model, never the default group: a plain model may be one rank's private copy."""
    mesh = mesh_of(model)
    groups = [] if mesh is None else list(mesh.get_all_groups())
    device = torch.device("cpu" if mesh is None else mesh.device_type)
    for module in model.modules():
        if isinstance(module, nn.parallel.DistributedDataParallel):
            groups.append(module.process_group)
            device = module.device
    return RankSet(groups, device)


def mesh_of(model: nn.Module) -> "dist.device_mesh.DeviceMesh | None":
    """The mesh of the first trainable DTensor, or else of the first frozen one."""
    spread = [leaf for leaf in model.parameters() if is_sharded(leaf)]
    return max(spread, key=lambda leaf: leaf.requires_grad).device_mesh if spread else None


def topology() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def is_sharded(tensor: Tensor) -> TypeGuard["dist.tensor.DTensor"]:
    # The import is slow, and there can be no DTensor before somebody has paid for it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Tensor) -> Tensor:
    """The values that this rank holds. Writing to them writes to `tensor`."""
    tensor = tensor.detach()
    return tensor.to_local() if is_sharded(tensor) else tensor


def laid_out_like(part: Tensor, like: Tensor) -> Tensor:
    """`part`, as this rank's share of a tensor that is spread as `like` is."""
    if not is_sharded(like):
        return part
    return dist.tensor.DTensor.from_local(
        part.to(like.device), like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )


def whole(part: Tensor, like: Tensor) -> Tensor:
    """Put together the ranks' parts. Collective if `like` is sharded."""
    spread = laid_out_like(part, like)
    return spread.full_tensor() if is_sharded(spread) else spread


def shard_span(length: int, rank: int, size: int) -> slice:
    """One rank's part of a dimension, as `torch.chunk` cuts it: the last shards may be short or empty."""
    full = math.ceil(length / size)
    return slice(min(length, rank * full), min(length, (rank + 1) * full))


def reshard(model: nn.Module) -> None:
    """Drop FSDP2's gathered copies. One left by a forward pass would hide a write to the shards."""
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        for module in model.modules():
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()
