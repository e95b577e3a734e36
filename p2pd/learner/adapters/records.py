"""Adapter records: the exact A and B values that one rank holds, and what they belong to.

A record holds no frozen value, and no optimizer, RNG or data position.
"""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, Self

import torch
from pydantic import Field, ValidationError, model_validator
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from p2pd.core.canonical import Count, Id, Record, first_problem
from p2pd.core.errors import P2pdError, UsageError
from p2pd.core.files import replacing
from p2pd.core.genesis import TensorSpec
from p2pd.core.text import short
from p2pd.learner.adapters.leaves import stored_adapters
from p2pd.learner.adapters.names import is_leaf
from p2pd.learner.model_state import describe, fingerprint, unwrap
from p2pd.learner.ranks import Ranks, is_sharded, local, shard_span
from p2pd.store.store import HeadFiles
from p2pd.tensors.inventory import differences, schema_hash, summary

_HEADER_KEY = "p2pd.adapter_record"
_FULL_CHECKPOINT = "This needs a full checkpoint, not an adapter record."
_OTHER_RECORD = "Restore a record that was captured from this model."


class RecordHeader(Record):
    """The model and the rank that a record's values belong to."""

    version: Literal[1] = 1
    base_id: str | None
    base_fingerprint: Id
    tensors: tuple[TensorSpec, ...]  # of the complete model, packed and float
    rank: Count
    world_size: Annotated[int, Field(ge=1, le=1 << 20)]

    @model_validator(mode="after")
    def _rank_is_in_the_world(self) -> Self:
        if self.rank >= self.world_size:
            raise ValueError(f"there is no rank {self.rank} among {self.world_size}")
        return self

    @property
    def schema_hash(self) -> str:
        return schema_hash(self.tensors)


@dataclass(frozen=True)
class AdapterRecord:
    """`values` are this rank's rows of each leaf, split as FSDP2 splits them. Later ranks may have none."""

    header: RecordHeader
    values: Mapping[str, Tensor]

    def save(self, path: Path) -> None:
        with replacing(path) as draft:
            save_file(dict(self.values), draft, metadata={_HEADER_KEY: self.header.model_dump_json()})

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            with safe_open(path, "pt") as file:
                header = RecordHeader.model_validate_json((file.metadata() or {})[_HEADER_KEY])
            return cls(header, load_file(path))
        except KeyError:
            cause = "it has no header"
        except ValidationError as error:
            cause = first_problem(error)
        except (OSError, SafetensorError) as error:
            cause = str(error)
        raise UsageError("bad_record", f"{path} is no adapter record: {cause}.", "Name a saved record.")


def record_of(files: HeadFiles) -> AdapterRecord:
    """The unsharded record that the ledger tracks for a head: its weights, and the genesis."""
    genesis = files.genesis
    if genesis.head_kind != "adapter":
        raise UsageError("not_only_adapters", "This run trains more than adapters.", _FULL_CHECKPOINT)
    header = RecordHeader(
        base_id=genesis.base.id,
        base_fingerprint=genesis.base.fingerprint,
        tensors=genesis.tensors,
        rank=0,
        world_size=1,
    )
    return AdapterRecord(header, load_file(files.weights))


def capture(model: nn.Module, base_id: str | None) -> AdapterRecord:
    """A copy of this rank's adapter values. Collective for a sharded model."""
    header = _header_of(model, base_id)
    values = {
        path: local(leaf).to("cpu", copy=True).contiguous() for path, leaf in stored_adapters(model).items()
    }
    if not values:
        raise UsageError("no_adapters", "The model has no adapters.", _FULL_CHECKPOINT)
    for spec in header.tensors:
        if spec.role == "trainable" and not is_leaf(spec.path):
            raise UsageError(
                "not_only_adapters", f"`{spec.path}` is trainable, and is no adapter.", _FULL_CHECKPOINT
            )
    return AdapterRecord(header, values)


def restore(model: nn.Module, record: AdapterRecord, base_id: str | None) -> None:
    """Set A and B from `record`, and nothing else. Collective for a sharded model.

    If it is refused on any rank, every rank raises and none has changed.
    """
    own = _header_of(model, base_id)
    leaves = stored_adapters(model)
    problem = None
    try:
        _require_same_header(record.header, own)
        _require_sound_values(record)
        values = {path: record.values[path].to(leaf.dtype) for path, leaf in leaves.items()}
        if broken := [path for path, value in values.items() if not value.isfinite().all()]:
            raise UsageError("not_finite", f"The record's `{broken[0]}` is not finite in the model's dtype.")
    except P2pdError as error:
        problem = error
    problems = [problem]
    if own.world_size > 1:
        with closing(Ranks()) as ranks:
            problems += ranks.gather(problem)
    if found := next(filter(None, problems), None):
        raise found
    for path, leaf in leaves.items():
        local(leaf).copy_(values[path])


def reshard(records: Sequence[AdapterRecord], world_size: int) -> list[AdapterRecord]:
    """From the records of all ranks of one capture, those of `world_size` ranks."""
    ordered = sorted(records, key=lambda record: record.header.rank)
    held = [(record.header.rank, record.header.world_size) for record in ordered]
    if not held or held != [(rank, len(held)) for rank in range(len(held))] or world_size < 1:
        raise UsageError(
            "wrong_topology",
            f"Records of (rank, world size) {held} cannot be re-sharded for {world_size} ranks.",
            "Pass one record from each rank, and a world size of 1 or more.",
        )
    first = ordered[0].header
    for record in ordered:
        _require_same_header(record.header, first.replace(rank=record.header.rank))
        _require_sound_values(record)
    wholes = {path: torch.cat([record.values[path] for record in ordered]) for path in ordered[0].values}
    return [
        AdapterRecord(
            first.replace(rank=rank, world_size=world_size),
            {path: value[shard_span(len(value), rank, world_size)].clone() for path, value in wholes.items()},
        )
        for rank in range(world_size)
    ]


def _header_of(model: nn.Module, base_id: str | None) -> RecordHeader:
    model = unwrap(model)
    places = {_place(path, leaf) for path, leaf in stored_adapters(model).items()} or {(0, 1)}
    if len(places) > 1:
        raise _odd_layout("The adapters are not all sharded over the same ranks.")
    ((rank, world_size),) = places
    return RecordHeader(
        base_id=base_id,
        base_fingerprint=fingerprint(model),
        tensors=describe(model),
        rank=rank,
        world_size=world_size,
    )


def _place(path: str, leaf: Tensor) -> tuple[int, int]:
    """Which of how many shards this rank holds. A replica, as under DDP, is the only one."""
    if not is_sharded(leaf):
        return 0, 1
    split = [axis for axis, placement in enumerate(leaf.placements) if not placement.is_replicate()]
    if not split:
        return 0, 1
    if len(split) > 1 or not leaf.placements[split[0]].is_shard(0):
        raise _odd_layout(f"`{path}` is laid out as {leaf.placements}.")
    return leaf.device_mesh.get_local_rank(split[0]), leaf.device_mesh.size(split[0])


def _odd_layout(message: str) -> UsageError:
    return UsageError("unsupported_layout", message, "Shard every adapter by rows, as `fully_shard` does.")


def _require_same_header(saved: RecordHeader, own: RecordHeader) -> None:
    if saved.base_id != own.base_id:
        raise UsageError(
            "wrong_base", f"The record is for the base `{saved.base_id}`, not `{own.base_id}`.", _OTHER_RECORD
        )
    if (saved.rank, saved.world_size) != (own.rank, own.world_size):
        raise UsageError(
            "wrong_topology",
            f"The record is of rank {saved.rank} of {saved.world_size}, not {own.rank} of {own.world_size}.",
            "Re-shard the records first.",
        )
    _require_same_leaves(_leaves(saved), _leaves(own))
    if found := differences(saved.tensors, own.tensors, roles=False):
        raise UsageError("wrong_schema", f"Against the record, the tensor {summary(found)}", _OTHER_RECORD)
    if saved.base_fingerprint != own.base_fingerprint:
        raise UsageError(
            "wrong_base",
            f"The record's base has fingerprint {short(saved.base_fingerprint)}, "
            f"not {short(own.base_fingerprint)}.",
            _OTHER_RECORD,
        )


def _leaves(header: RecordHeader) -> set[str]:
    return {spec.path for spec in header.tensors if is_leaf(spec.path) and spec.tied_to is None}


def _require_same_leaves(held: set[str], needed: set[str]) -> None:
    if odd := sorted(held ^ needed):
        fault = "holds" if odd[0] in held else "lacks"
        raise UsageError(
            "wrong_leaves", f"The record {fault} `{odd[0]}`, so its adapter leaves are others.", _OTHER_RECORD
        )


def _require_sound_values(record: AdapterRecord) -> None:
    header = record.header
    specs = {spec.path: spec for spec in header.tensors}
    for path, value in record.values.items():
        if not value.is_floating_point() or (path in specs and specs[path].kind != "float"):
            raise UsageError(
                "packed_update", f"The record would change packed values, in `{path}`.", _FULL_CHECKPOINT
            )
    _require_same_leaves(set(record.values), _leaves(header))
    for path, value in record.values.items():
        rows = shard_span(specs[path].shape[0], header.rank, header.world_size)
        if list(value.shape) != (shape := [rows.stop - rows.start, *specs[path].shape[1:]]):
            raise UsageError(
                "wrong_shape", f"The record's `{path}` is {list(value.shape)}, not {shape}.", _OTHER_RECORD
            )
