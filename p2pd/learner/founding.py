"""Making the genesis from a model, and holding a later model against it."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from p2pd.control.learner_messages import Found
from p2pd.core.errors import UsageError
from p2pd.core.genesis import BaseFileName, Genesis, TensorSpec
from p2pd.core.text import short
from p2pd.learner.adapters import pinning
from p2pd.learner.link import DaemonLink
from p2pd.learner.model_state import describe, fingerprint, frozen_weights, named_tensors
from p2pd.learner.narrowing import saturated
from p2pd.learner.ranks import Ranks, local, whole
from p2pd.tensors.inventory import exchanged, require_same


def found(
    link: DaemonLink,
    model: nn.Module,
    base_id: str | None,
    base_files: Mapping[BaseFileName, Path] | None = None,
) -> None:
    """Offer `model` as round 0. `base_files` are moved to the daemon. Collective."""
    specs = describe(model, link.ranks)
    if not any(spec.role == "trainable" for spec in specs):
        raise UsageError(
            "nothing_to_train",
            "The model has no trainable parameter.",
            "Set `requires_grad` on at least one.",
        )
    adapter = pinning.pin(model, specs, base_id)
    weights = _collect(model, exchanged(specs), link.ranks)
    for spec in specs:
        if spec.role == "buffer" and spec.path in weights:  # float64's limits are past a head's
            weights[spec.path] = saturated(weights[spec.path], torch.float32)
    # An adapter is exported alone. Any other model needs its frozen tensors to be whole again.
    frozen_specs = [spec for spec in specs if spec.role == "frozen" and spec.tied_to is None]
    frozen = {} if adapter else _collect(model, frozen_specs, link.ranks)
    base_fingerprint = fingerprint(model)
    base_length = sum(tensor.numel() * tensor.element_size() for tensor in frozen_weights(model).values())

    def request() -> Found:
        for path, tensor in weights.items():
            if not tensor.isfinite().all():
                raise UsageError(
                    "not_finite", f"`{path}` holds inf or NaN.", "Start the run from finite weights."
                )
        files = {name: link.hand_over_file(path) for name, path in (base_files or {}).items()}
        if frozen:
            files["model.safetensors"] = link.hand_over_tensors(frozen)
        return Found(
            tensors=specs,
            weights=link.hand_over_tensors(weights),
            base_id=base_id,
            base_fingerprint=base_fingerprint,
            base_length=base_length,
            base_files=files,
            adapter=adapter,
        )

    link.found(link.ranks.decide(request))


def _collect(model: nn.Module, specs: Sequence[TensorSpec], ranks: Ranks) -> dict[str, Tensor]:
    tensors = named_tensors(model)
    collected = {}
    addresses = set()
    for spec in specs:
        value = whole(local(tensors[spec.path]), tensors[spec.path])
        if ranks.leads:
            value = value.cpu().contiguous()
            # safetensors refuses two views of one storage.
            shared = value.untyped_storage().data_ptr() in addresses
            addresses.add(value.untyped_storage().data_ptr())
            collected[spec.path] = value.clone() if shared else value
    return collected


def require_compatible(
    genesis: Genesis, model: nn.Module, base_id: str | None, ranks: Ranks, base_fingerprint: str | None = None
) -> None:
    """Refuse a model that is not the run's, naming the first thing that differs. Collective."""
    pinning.require_same_adapter(genesis.adapter, model)
    require_same(genesis.tensors, _with_buffer_roles_of(genesis, describe(model, ranks), model))
    if base_id is not None and genesis.base.id is not None and base_id != genesis.base.id:
        raise UsageError(
            "wrong_base",
            f"The run's base is `{genesis.base.id}`, but this model's is `{base_id}`.",
            "Load the run's base, and pass its name as `base_id`.",
        )
    if (actual := base_fingerprint or fingerprint(model)) != genesis.base.fingerprint:
        named = f" (`{genesis.base.id}`)" if genesis.base.id else ""
        raise UsageError(
            "wrong_base",
            f"The frozen weights have fingerprint {short(actual)}, "
            f"but the run's base{named} has {short(genesis.base.fingerprint)}.",
            "Load the checkpoint that the founder loaded, and do not round it to a narrower dtype.",
        )


def _with_buffer_roles_of(
    genesis: Genesis, specs: Sequence[TensorSpec], model: nn.Module
) -> list[TensorSpec]:
    """Whether a buffer is exchanged was settled by its values at the genesis, not by today's."""
    tensors = named_tensors(model)
    buffers = {id(buffer) for buffer in model.buffers()}
    paths = {path for path, tensor in tensors.items() if id(tensor) in buffers}
    pinned = [spec for spec in genesis.tensors if spec.path in paths]
    roles = {spec.path: spec.role for spec in pinned if spec.role != "trainable"}
    return [spec.replace(role=roles[spec.path]) if spec.path in roles else spec for spec in specs]
