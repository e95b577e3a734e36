"""A model as a run sees it: named tensors with roles, and the fingerprint of those that are frozen."""

from collections.abc import Mapping
from typing import Literal

import torch
from blake3 import blake3
from torch import Tensor, nn

from p2pd.core.canonical import digest
from p2pd.core.errors import UsageError
from p2pd.core.genesis import TensorSpec
from p2pd.learner.ranks import Ranks, is_sharded, local, reshard, whole

_HASHED_AT_ONCE = 1 << 22


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside DDP and `torch.compile`, so that wrapping it changes no name."""
    while True:
        if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            model = model.module
        elif "_orig_mod" in dict(model.named_children()):
            model = model.get_submodule("_orig_mod")
        elif type(model).__name__ == "FullyShardedDataParallel":
            raise UsageError(
                "unsupported_model",
                "The model is wrapped in FullyShardedDataParallel, which flattens its parameters.",
                "Shard it with `torch.distributed.fsdp.fully_shard`, or use DDP.",
            )
        else:
            return model


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, which stores its weight as `[in, out]`."""
    return type(module).__name__ == "Conv1D"


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The live tensors of the state dict. Ask anew each time: moving a model replaces its buffers."""
    reshard(model)
    return {
        name.replace("_orig_mod.", ""): value
        for name, value in model.state_dict(keep_vars=True).items()
        if isinstance(value, Tensor)
    }


def memory_of(tensor: Tensor) -> object:
    """Equal for tensors that are the very same values. Sharded, empty and meta ones have no address."""
    if is_sharded(tensor) or tensor.data_ptr() == 0:
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def ties(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """For each further name of a tensor, its first name in the state dict."""
    first: dict[object, str] = {}
    names = {path: first.setdefault(memory_of(tensor), path) for path, tensor in tensors.items()}
    return {path: name for path, name in names.items() if name != path}


def untied(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Each tensor once, under its first name."""
    tied = ties(tensors)
    return {path: tensor for path, tensor in tensors.items() if path not in tied}


def describe(model: nn.Module, ranks: Ranks | None = None) -> tuple[TensorSpec, ...]:
    """The inventory, sorted by path. With `ranks` it is collective, and they agree on it."""
    tensors = named_tensors(model)
    tied = ties(tensors)
    buffers = {id(buffer) for buffer in model.buffers()}

    def role(tensor: Tensor) -> Literal["trainable", "buffer", "frozen"]:
        if tensor.requires_grad:
            return "trainable"
        if id(tensor) not in buffers or not tensor.is_floating_point():
            return "frozen"
        # A mask full of -inf is a constant, and its mean would not be finite.
        finite = bool(local(tensor).isfinite().all())
        return "buffer" if (ranks.all(finite) if ranks else finite) else "frozen"

    return tuple(
        TensorSpec(
            path=path,
            kind=_kind(path, tensor),
            shape=tuple(tensor.shape),
            role=role(tensors[tied.get(path, path)]),
            tied_to=tied.get(path),
        )
        for path, tensor in sorted(tensors.items())
    )


def _kind(path: str, tensor: Tensor) -> Literal["float", "int", "bool"]:
    if tensor.is_meta:
        raise UsageError(
            "unsupported_model", f"`{path}` has no values yet.", "Load the model before attaching."
        )
    if tensor.is_complex() or tensor.is_quantized or tensor.layout != torch.strided:
        raise UsageError(
            "unsupported_model",
            f"`{path}` is a {tensor.dtype} tensor of layout {tensor.layout}, which a run cannot hold.",
            "Keep it as a dense real tensor, or as a buffer with `persistent=False`.",
        )
    if tensor.is_floating_point():
        return "float"
    return "bool" if tensor.dtype == torch.bool else "int"


def frozen_weights(model: nn.Module) -> dict[str, Tensor]:
    """The frozen parameters, each once. Buffers are left out, because counters among them change."""
    buffers = {id(buffer) for buffer in model.buffers()}
    return {
        path: tensor
        for path, tensor in sorted(untied(named_tensors(model)).items())
        if not tensor.requires_grad and id(tensor) not in buffers and not _varies_by_machine(path, tensor)
    }


def _varies_by_machine(path: str, tensor: Tensor) -> bool:
    # When a script quantises with bitsandbytes itself, the second quantisation depends on its CPU.
    nested = path.endswith(".weight.absmax") and not tensor.is_floating_point()
    return nested or ".weight.nested_" in path or ".weight.quant_state." in path


def fingerprint(model: nn.Module) -> str:
    """A hash of the frozen weights, whatever their sharding. Collective for a sharded model.

    Floats are hashed as float32, so a node that widens a 16-bit base still has the same base.
    """
    hashes = []
    for path, tensor in frozen_weights(model).items():
        hasher = blake3()
        for piece in torch.split(whole(local(tensor), tensor).reshape(-1), _HASHED_AT_ONCE):
            values = piece.cpu().float() if piece.is_floating_point() else piece.cpu()
            hasher.update(values.contiguous().numpy().tobytes())
        hashes.append((path, tuple(tensor.shape), hasher.hexdigest()))
    return digest("base", hashes)
