"""The processes that make up one learner, and tensors that are spread over them.

Every method of `Ranks` is collective: all ranks call it, in the same order. With one rank it is free.
"""

import sys
from collections.abc import Callable
from typing import Any, TypeGuard, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from p2pd.core.errors import P2pdError

T = TypeVar("T")


class Ranks:
    def __init__(self) -> None:
        self.rank, self.size = topology()
        # Decisions travel over gloo, so that asking for one never waits for a GPU.
        self._group = dist.new_group(backend="gloo") if self.size > 1 else None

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

    def sum(self, *values: float) -> list[float]:
        if self.size == 1:
            return list(values)
        totals = torch.tensor(values, dtype=torch.float64, device="cpu")
        dist.all_reduce(totals, group=self._group)
        return totals.tolist()

    def all(self, value: bool) -> bool:
        return self.sum(not value)[0] == 0

    def gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        values = [value] * self.size
        dist.all_gather_object(values, value, group=self._group)
        return values

    def spread(self, value: Tensor | None, like: Tensor) -> Tensor:
        """This rank's part of a float32 tensor that only rank 0 holds, on `like`'s device."""
        device = local(like).device
        value = torch.empty(like.shape, dtype=torch.float32, device=device) if value is None else value
        value = value.to(device)
        if self.size > 1:
            dist.broadcast(value, src=0, group=self._group if device.type == "cpu" else None)
        return own_part(value, like)

    def close(self) -> None:
        group, self._group = self._group, None
        if group is not None and dist.is_initialized():
            dist.destroy_process_group(group)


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


def own_part(value: Tensor, like: Tensor) -> Tensor:
    """The part of a whole tensor that this rank would hold of `like`. Needs no communication."""
    if not is_sharded(like):
        return value
    spread = dist.tensor.distribute_tensor(value, like.device_mesh, like.placements, src_data_rank=None)
    return spread.to_local()


def reshard(model: torch.nn.Module) -> None:
    """Drop FSDP2's gathered copies. One left by a forward pass would hide a write to the shards."""
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        for module in model.modules():
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()
