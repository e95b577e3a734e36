"""What names an artifact: an immutable file, cut into chunks."""

from functools import cached_property
from itertools import accumulate
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from p2pd.core.canonical import Addressed, Count, Id, Record

DEFAULT_CHUNK_BYTES = 1 << 20
MAX_CHUNK_BYTES = 4 << 20
MAX_CHUNKS = 1 << 18

ArtifactKind = Literal["full_head", "serving_head", "delta", "momentum", "adapter", "base"]
# "raw" is a file of the base that holds no tensors, such as the tokenizer.
Format = Literal[
    "safetensors", "burnpack", "msgpack", "msgpack_gz", "json", "json_gz", "torch", "torch_gz", "raw"
]
Precision = Literal["full", "half"]


class Chunk(Record):
    hash: Id  # plain BLAKE3 of the chunk's bytes
    length: Annotated[int, Field(gt=0, le=MAX_CHUNK_BYTES)]


class ArtifactRef(Record):
    """How a record names an artifact. The length lets a node refuse it before asking for anything."""

    id: Id
    length: Count


class Descriptor(Addressed):
    domain = "artifact"

    version: Literal[1] = 1
    kind: ArtifactKind
    format: Format
    precision: Precision
    schema_hash: Id | None = None
    head: Id | None = None
    base_head: Id | None = None
    length: Count
    chunks: Annotated[tuple[Chunk, ...], Field(max_length=MAX_CHUNKS)]

    @model_validator(mode="after")
    def _chunks_cover_the_file(self) -> Self:
        covered = sum(chunk.length for chunk in self.chunks)
        if covered != self.length:
            raise ValueError(f"the chunks hold {covered} bytes, not {self.length}")
        return self

    @cached_property
    def offsets(self) -> tuple[int, ...]:
        """Where each chunk starts."""
        return tuple(accumulate((chunk.length for chunk in self.chunks), initial=0))[:-1]

    @property
    def ref(self) -> ArtifactRef:
        return ArtifactRef(id=self.id, length=self.length)
