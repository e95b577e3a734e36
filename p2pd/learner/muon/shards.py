"""How a tensor is divided between ranks, and orthogonalising matrices that are."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard

from p2pd.core.errors import UsageError
from p2pd.learner.ranks import is_sharded, local, shard_span

# Whole matrices that one rank holds at a time, unless a single one is larger: 64 MiB in float32.
BATCH_VALUES = 1 << 24


@dataclass(frozen=True)
class Split:
    """A tensor cut along `dim` into one shard for each rank of `group`."""

    group: dist.ProcessGroup
    # Where the group communicates. With CPU offloading, the shards are elsewhere.
    device_type: str
    shape: tuple[int, ...]
    dim: int

    def shard_shape(self, rank: int) -> tuple[int, ...]:
        span = shard_span(self.shape[self.dim], rank, self.group.size())
        return (*self.shape[: self.dim], span.stop - span.start, *self.shape[self.dim + 1 :])


def placement(tensor: Tensor) -> tuple[object, ...] | None:
    return (tensor.device_mesh, *tensor.placements) if is_sharded(tensor) else None


def unsupported_layout(name: str, problem: str) -> UsageError:
    return UsageError(
        "unsupported_layout",
        f"{name} {problem}.",
        "Muon takes dense parameters that are plain, replicated, or sharded once as fully_shard does it.",
    )


def split_of(name: str, tensor: Tensor, mesh: DeviceMesh | None) -> Split | None:
    """None if every rank holds the whole tensor."""
    if tensor.layout != torch.strided:
        raise unsupported_layout(name, f"is stored as {tensor.layout}")
    if not is_sharded(tensor):
        return None
    if mesh is None or tensor.device_mesh != mesh:
        raise unsupported_layout(name, "is on another device mesh than the rest of the model")
    cuts = [(axis, cut) for axis, cut in enumerate(tensor.placements) if not isinstance(cut, Replicate)]
    if not cuts:
        return None
    axis, cut = cuts[0]
    if len(cuts) > 1 or type(cut) is not Shard:
        raise unsupported_layout(name, f"is placed as {tensor.placements}")
    split = Split(mesh.get_group(axis), tensor.device_mesh.device_type, tuple(tensor.shape), cut.dim)
    coordinate = mesh.get_coordinate()
    if coordinate is None or coordinate[axis] != split.group.rank():
        raise unsupported_layout(name, "is on a mesh whose ranks are not in ascending order")
    expected, actual = split.shard_shape(split.group.rank()), tuple(local(tensor).shape)
    if actual != expected:
        raise unsupported_layout(name, f"has a shard of shape {actual} in place of {expected}")
    return split


def batches(splits: Sequence[Split | None], sizes: Sequence[int]) -> Iterator[dict[int, int]]:
    """Share out matrices: each batch maps an index in `splits` to the rank that will hold it whole.

    A batch has one process group, or has unsharded matrices only. Every rank computes the same plan.
    """
    by_group: dict[dist.ProcessGroup | None, list[tuple[int, int]]] = {}
    for index, (split, size) in enumerate(zip(splits, sizes, strict=True)):
        by_group.setdefault(split.group if split else None, []).append((index, size))
    for group, matrices in by_group.items():
        owners: dict[int, int] = {}
        ranks = group.size() if group else 1
        loads = [0] * ranks
        # Largest first, so that the ranks of a batch finish at about the same time.
        for index, size in sorted(matrices, key=lambda matrix: -matrix[1]):
            if min(loads) and min(loads) + size > BATCH_VALUES:
                yield owners
                owners, loads = {}, [0] * ranks
            owners[index] = loads.index(min(loads))
            loads[owners[index]] += size
        yield owners


def map_whole(
    function: Callable[[list[Tensor]], list[Tensor]],
    shards: list[Tensor],
    splits: list[Split],
    owners: list[int],
) -> list[Tensor]:
    """This rank's shard of what `function` makes of each matrix, in two collectives.

    A matrix is gathered on its owner alone. Gathering it everywhere would repeat the work on each rank.
    """
    group = splits[0].group
    ranks = range(group.size())
    owned_by = [[index for index, owner in enumerate(owners) if owner == rank] for rank in ranks]
    mine = [splits[index] for index in owned_by[group.rank()]]
    # One buffer has one dtype. Widening is exact, and is undone before the arithmetic.
    wide = any(shard.dtype == torch.float64 for shard in shards)
    empty = torch.empty(0, dtype=torch.float64 if wide else torch.float32, device=splits[0].device_type)

    arrived = _exchange(
        [[shards[index] for index in indices] for indices in owned_by],
        [[split.shard_shape(rank) for split in mine] for rank in ranks],
        empty,
        group,
    )
    wholes = [
        torch.cat([pieces[position] for pieces in arrived], splits[index].dim).to(shards[index].dtype)
        for position, index in enumerate(owned_by[group.rank()])
    ]
    answers: list[list[Tensor]] = [[] for _ in ranks]
    for result, split in zip(function(wholes), mine, strict=True):
        lengths = [split.shard_shape(rank)[split.dim] for rank in ranks]
        for rank, piece in enumerate(result.split_with_sizes(lengths, split.dim)):
            answers[rank].append(piece)
    returned = _exchange(
        answers, [[tuple(shards[index].shape) for index in indices] for indices in owned_by], empty, group
    )
    from_owner = [iter(pieces) for pieces in returned]
    return [next(from_owner[owner]).to(shard) for owner, shard in zip(owners, shards, strict=True)]


def _exchange(
    outgoing: list[list[Tensor]],
    shapes: list[list[tuple[int, ...]]],
    empty: Tensor,
    group: dist.ProcessGroup,
) -> list[list[Tensor]]:
    """Send `outgoing[rank]` to each rank, and receive tensors of `shapes[rank]` from it.

    They travel with the dtype and device of `empty`.
    """
    sizes = [[math.prod(shape) for shape in from_rank] for from_rank in shapes]
    totals = [sum(from_rank) for from_rank in sizes]
    received = empty.new_empty(sum(totals))
    sent = torch.cat([empty, *(piece.to(empty).reshape(-1) for pieces in outgoing for piece in pieces)])
    sent_totals = [sum(piece.numel() for piece in pieces) for pieces in outgoing]
    dist.all_to_all_single(received, sent, totals, sent_totals, group=group)
    flat = iter(received.split_with_sizes([size for from_rank in sizes for size in from_rank]))
    return [[next(flat).view(shape) for shape in from_rank] for from_rank in shapes]
