"""A model's parameters, with tied ones counted once."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from p2pd.core.errors import UsageError
from p2pd.learner.muon.shards import Split, split_of
from p2pd.learner.ranks import is_sharded, mesh_of

MAX_DIMENSIONS = 8
# torch.compile and activation checkpointing put these in a parameter's path.
WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


@dataclass(frozen=True, eq=False)
class Weight:
    """One block of values. It has several leaves if distinct Parameter objects share its memory."""

    roles: tuple[str, ...]
    leaves: tuple[nn.Parameter, ...]
    device: torch.device
    split: Split | None

    @property
    def id(self) -> str:
        return self.roles[0]

    @property
    def parameter(self) -> nn.Parameter:
        return self.leaves[0]

    @property
    def gradients(self) -> list[torch.Tensor]:
        return [leaf.grad for leaf in self.leaves if leaf.grad is not None]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def plain_name(path: str) -> str:
    return ".".join(part for part in path.split(".") if part not in WRAPPERS)


def find_weights(model: nn.Module) -> list[Weight]:
    """Every weight, frozen ones too, sorted by id."""
    named = {plain_name(path): leaf for path, leaf in model.named_parameters(remove_duplicate=False)}
    ties: dict[object, dict[str, nn.Parameter]] = {}
    for name in sorted(named):
        ties.setdefault(_memory(named[name]), {})[name] = named[name]
    mesh = mesh_of(model)
    return [_weight(roles, mesh) for roles in ties.values()]


def _memory(leaf: nn.Parameter) -> object:
    # Empty and meta tensors all have address 0, and a DTensor's shard may be empty on some ranks only.
    if is_sharded(leaf) or leaf.layout != torch.strided or leaf.is_meta or not leaf.numel():
        return id(leaf)
    return leaf.device, leaf.data_ptr()


def _weight(roles: dict[str, nn.Parameter], mesh: DeviceMesh | None) -> Weight:
    (name, first), *others = roles.items()
    if first.ndim > MAX_DIMENSIONS:
        raise UsageError(
            "too_many_dimensions",
            f"{name} has {first.ndim} dimensions; the limit is {MAX_DIMENSIONS}.",
            "Store it with fewer, and reshape it where it is used.",
        )
    for role, leaf in others:
        if leaf is not first:
            _check_tie(name, first, role, leaf)
    split = split_of(name, first, mesh) if first.requires_grad else None
    return Weight(tuple(roles), tuple(dict.fromkeys(roles.values())), first.device, split)


def _check_tie(name: str, first: nn.Parameter, role: str, leaf: nn.Parameter) -> None:
    for reason, aspect, expected, actual in (
        ("tied_dtype", "dtype", first.dtype, leaf.dtype),
        ("tied_shape", "shape", tuple(first.shape), tuple(leaf.shape)),
        ("tied_shape", "strides", first.stride(), leaf.stride()),
        ("tied_trainability", "requires_grad", first.requires_grad, leaf.requires_grad),
    ):
        if expected != actual:
            raise UsageError(
                reason,
                f"{name} and {role} share memory, but differ in {aspect}: {expected} and {actual}.",
                "Use one Parameter in both roles, or give each its own copy.",
            )
