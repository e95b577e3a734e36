"""Loading and saving in every format. The caller brings the torch backend, since this layer has no torch."""

import gzip
import io
import mmap
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple, Protocol, cast

from p2pd.core.descriptor import Format, Precision
from p2pd.core.errors import Refusal, UsageError
from p2pd.core.files import replacing
from p2pd.core.text import size_text
from p2pd.tensors import burnpack, documents, recognise, safetensors_file
from p2pd.tensors.container import FETCH_AGAIN, about, malformed, mapped
from p2pd.tensors.dtypes import Progress
from p2pd.tensors.state import Tensors

MAX_EXPANDED_BYTES = 1 << 30
_GZIP_MAGIC = b"\x1f\x8b\x08"

Buffer = bytes | bytearray | memoryview | mmap.mmap

_READERS: dict[Format, Callable[[memoryview], Tensors]] = {
    "safetensors": lambda data: safetensors_file.read_header(data).views(),
    "burnpack": lambda data: burnpack.read_header(data).views(),
    "msgpack": documents.read_msgpack,
    "json": documents.read_json,
}
_WRITERS: dict[Format, Callable[[IO[bytes], Tensors, Precision, Progress | None], None]] = {
    "safetensors": safetensors_file.write,
    "burnpack": burnpack.write,
    "msgpack": documents.write_msgpack,
    "json": documents.write_json,
}


class TorchBackend(Protocol):
    """Reads and writes torch's own files."""

    def read(self, source: Path | memoryview, key: str | None, max_expanded_bytes: int) -> Tensors: ...

    def write(
        self, file: IO[bytes], tensors: Tensors, precision: Precision, progress: Progress | None
    ) -> None: ...


class Loaded(NamedTuple):
    tensors: Tensors
    files: dict[Path | None, Format]  # several for a sharded checkpoint; None stands for bytes


def past_the_limit(limit: int) -> Refusal:
    return Refusal(
        "too_large",
        f"The file expands past the limit of {size_text(limit)}.",
        "If you trust it, raise the limit with --max-expanded (max_expanded_bytes in Python).",
    )


def _expand(data: memoryview, limit: int) -> memoryview:
    expanded = bytearray()
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(data)) as stream:
            while piece := stream.read(1 << 20):
                if len(expanded) + len(piece) > limit:
                    raise past_the_limit(limit)
                expanded += piece
    except EOFError:
        raise Refusal(
            "truncated", "The file is truncated: its gzip stream has no end.", FETCH_AGAIN
        ) from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise malformed(f"The gzip stream is damaged: {error}.") from None
    return memoryview(expanded)


@dataclass(frozen=True)
class Reader:
    """The options with which files and bytes of any format are read."""

    torch: Callable[[], TorchBackend]  # called only for a torch file
    format: Format | None = None
    key: str | None = None
    max_expanded_bytes: int = MAX_EXPANDED_BYTES
    copy_on_write: bool = False

    def file(self, path: Path) -> Loaded:
        """A file, an index of shards, or a model's folder."""
        path = recognise.input_path(path, self.format)
        if not path.name.endswith(safetensors_file.INDEX_SUFFIX):
            return self._one(path)
        with about(path):
            shards = {shard: self._one(shard) for shard in safetensors_file.shard_paths(path)}
            tensors = safetensors_file.join_shards(path, {s: each.tensors for s, each in shards.items()})
        return Loaded(tensors, {shard: each.files[shard] for shard, each in shards.items()})

    def read(self, source: Path | memoryview) -> Loaded:
        return self.file(source) if isinstance(source, Path) else self._decode(source, self.format, None)

    def _one(self, path: Path) -> Loaded:
        with about(path):
            data = mapped(path, copy_on_write=self.copy_on_write)
            return self._decode(data, self.format or recognise.format_of(path), path)

    def _decode(self, data: memoryview, expected: Format | None, path: Path | None) -> Loaded:
        compressed = bytes(data[:3]) == _GZIP_MAGIC and recognise.sniff(data) is None
        if compressed:
            if expected and expected == recognise.uncompressed(expected):
                raise Refusal(
                    "wrong_extension",
                    f"The file should be {expected}, but it holds gzip data.",
                    "Add .gz to its name, and unpack it with `gunzip`.",
                )
            data = _expand(data, self.max_expanded_bytes)
        format = recognise.settle(expected, recognise.sniff(data), compressed)
        if (plain := recognise.uncompressed(format)) == "torch":
            source = path if path and not compressed else data
            return Loaded(self.torch().read(source, self.key, self.max_expanded_bytes), {path: format})
        return Loaded(_READERS[plain](data), {path: format})


def write(
    file: IO[bytes],
    tensors: Tensors,
    format: Format,
    precision: Precision,
    torch: Callable[[], TorchBackend],
    progress: Progress | None = None,
) -> None:
    if precision not in ("full", "half"):
        raise UsageError("bad_precision", f"`{precision}` is no precision.", "Use full or half.")
    plain = recognise.uncompressed(format)
    writer = torch().write if plain == "torch" else _WRITERS[plain]
    if plain == format:
        writer(file, tensors, precision, progress)
        return
    # With no name and no time in its header, equal tensors give equal bytes.
    with gzip.GzipFile(filename="", mode="wb", compresslevel=6, fileobj=file, mtime=0) as stream:
        writer(cast(IO[bytes], stream), tensors, precision, progress)


def require_writable(path: Path, force: bool) -> None:
    if not path.parent.is_dir():
        raise UsageError("no_such_folder", f"The folder {path.parent} does not exist.", "Create it first.")
    if path.exists() and not path.is_file():
        raise UsageError("not_a_file", f"{path} is not an ordinary file.", "Name another output.")
    if (path.exists() or path.is_symlink()) and not force:
        raise UsageError(
            "output_exists", f"{path} exists.", "Overwrite it with --force (force=True in Python)."
        )


@contextmanager
def output(path: Path, force: bool) -> Iterator[Path]:
    """A draft that becomes `path` on success."""
    require_writable(path, force)
    try:
        with replacing(path) as draft:
            yield draft
    except OSError as error:
        # The draft's name would mean nothing to the user.
        raise OSError(error.errno, error.strerror, str(path)) from None
