"""What the owner pins before round 1: every tensor, the base and the adapter configuration."""

from functools import cached_property
from typing import Annotated, Literal, Self

from pydantic import Field, StringConstraints, model_validator

from p2pd.core.canonical import Addressed, Count, Id, Record
from p2pd.core.descriptor import ArtifactRef

MAX_TENSORS = 1 << 17

TensorPath = Annotated[str, StringConstraints(min_length=1, max_length=1024)]
# A closed list, because these become file names on every node.
BaseFileName = Literal[
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "video_preprocessor_config.json",
]
# A vision-language model's. Release 0.1.0 does not know them, so no run of protocol 1 has them.
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


class TensorSpec(Record):
    """One name in the model's state dict.

    `trainable` tensors travel as deltas and `buffer`s as values; both are floats, and float32 in a head.
    `frozen` ones never travel in a round. A name that is `tied_to` another is stored under that one.
    """

    path: TensorPath
    kind: Literal["float", "int", "bool"]
    shape: Annotated[tuple[Count, ...], Field(max_length=32)]
    role: Literal["trainable", "buffer", "frozen"]
    tied_to: TensorPath | None = None


class BaseFile(Record):
    name: BaseFileName
    artifact: ArtifactRef


class Base(Record):
    """What is frozen. `files` is empty when every node brings its own copy."""

    id: Annotated[str, StringConstraints(max_length=1024)] | None = None
    fingerprint: Id
    length: Count  # bytes of frozen tensors
    files: Annotated[tuple[BaseFile, ...], Field(max_length=16)] = ()


class Adapter(Record):
    config: Annotated[str, StringConstraints(max_length=1 << 20)]  # PEFT's adapter_config.json
    layers: dict[Literal["dense", "lora", "awq", "awq+lora", "nf4", "nf4+lora"], Count]
    only_adapters: bool  # False when other tensors are trained too

    @property
    def quantizations(self) -> list[str]:
        return sorted({kind[:3].upper() for kind in self.layers} & {"AWQ", "NF4"})


class Genesis(Addressed):
    domain = "genesis"

    version: Literal[1] = 1
    run: Id
    tensors: Annotated[tuple[TensorSpec, ...], Field(min_length=1, max_length=MAX_TENSORS)]
    schema_hash: Id
    layout_hash: Id
    weights: ArtifactRef
    base: Base
    adapter: Adapter | None = None

    @model_validator(mode="after")
    def _tensors_are_orderly(self) -> Self:
        stored = {spec.path: spec for spec in self.tensors if spec.tied_to is None}
        paths = [spec.path for spec in self.tensors]
        if paths != sorted(set(paths)):
            raise ValueError("tensors must be sorted by path, each once")
        for spec in self.tensors:
            if spec.role != "frozen" and spec.kind != "float":
                raise ValueError(f"{spec.path} is not a float tensor, so it must be frozen")
            if spec.tied_to is not None and spec.tied_to not in stored:
                raise ValueError(f"{spec.path} is tied to {spec.tied_to}, which is not stored")
        return self

    @cached_property
    def exchanged(self) -> tuple[TensorSpec, ...]:
        """The tensors that a head holds, in path order."""
        return tuple(spec for spec in self.tensors if spec.role != "frozen" and spec.tied_to is None)

    @property
    def head_kind(self) -> Literal["adapter", "full_head"]:
        return "adapter" if self.adapter and self.adapter.only_adapters else "full_head"
