"""Which format a file has, by its name and by its first bytes, and which files make up a checkpoint."""

from pathlib import Path
from typing import cast

from p2pd.core.descriptor import Format
from p2pd.core.errors import Refusal, UsageError
from p2pd.tensors import burnpack
from p2pd.tensors.container import FETCH_AGAIN
from p2pd.tensors.safetensors_file import INDEX_SUFFIX

# The first of each is the one that a path without an extension gets.
EXTENSIONS: dict[Format, tuple[str, ...]] = {
    "safetensors": (".safetensors",),
    "burnpack": (".bpk",),
    "msgpack": (".mpk",),
    "msgpack_gz": (".mpk.gz",),
    "json": (".json",),
    "json_gz": (".json.gz",),
    "torch": (".bin", ".pt", ".pth", ".ckpt"),
    "torch_gz": (".bin.gz", ".pt.gz"),
}
_KNOWN = ", ".join(extensions[0] for extensions in EXTENSIONS.values())
_IN_A_FOLDER = (
    "model.safetensors",
    "model.safetensors" + INDEX_SUFFIX,
    "adapter_model.safetensors",
    "pytorch_model.bin",
    "pytorch_model.bin" + INDEX_SUFFIX,
    "adapter_model.bin",
)
# What `p2pd export` writes in the other formats.
_EXPORTED = tuple(stem + ends[0] for stem in ("model", "adapter_model") for ends in EXTENSIONS.values())
_BYTE_ORDER_MARKS = b"\xef\xbb\xbf\xff\xfe"


def format_named(name: str) -> Format:
    """A format by its name or by one of its extensions."""
    for format, extensions in EXTENSIONS.items():
        if name.lower() == format or "." + name.lower().lstrip(".") in extensions:
            return format
    raise UsageError(
        "unknown_format", f"`{name}` is no tensor format.", f"Use one of {', '.join(EXTENSIONS)}."
    )


def format_of(path: Path) -> Format | None:
    return next((format for format, ends in EXTENSIONS.items() if path.name.lower().endswith(ends)), None)


def uncompressed(format: Format) -> Format:
    return cast(Format, format.removesuffix("_gz"))


def output_path(path: Path, format: str | None = None) -> tuple[Path, Format]:
    """The file to write and its format. A path without an extension gets the format's."""
    by_name, wanted = format_of(path), format_named(format) if format else None
    if path.is_dir() or not path.name:
        raise UsageError("not_a_file", f"{path} is a folder.", "Name a file in it.")
    if by_name and wanted and by_name != wanted:
        raise UsageError(
            "wrong_extension",
            f"{path} has the extension of {by_name}, not of {wanted}.",
            "Change one of them.",
        )
    if by_name:
        return path, by_name
    if path.suffix and not wanted:
        raise UsageError("unknown_format", f"{path} has the extension of no tensor format.", f"Use {_KNOWN}.")
    wanted = wanted or "safetensors"
    return path.with_name(path.name + EXTENSIONS[wanted][0]), wanted


def input_path(path: Path, format: Format | None = None) -> Path:
    """The file that a user means, who may leave out its extension or name a model's folder."""
    if path.is_dir():
        for name in (*_IN_A_FOLDER, *_EXPORTED):
            if (path / name).exists():
                return path / name
        raise UsageError(
            "no_checkpoint", f"{path} holds none of {', '.join(_IN_A_FOLDER)}.", "Name the file."
        )
    if path.exists():
        return path
    completed = path.with_name(path.name + EXTENSIONS[format or "safetensors"][0])
    if completed.is_file():
        return completed
    raise UsageError("no_such_file", f"{path} does not exist.", "Check the path.")


def sniff(data: memoryview) -> Format | None:
    """The format that uncompressed bytes look like. Refuses what a failed download leaves behind."""
    start = bytes(data[:256])
    if not start:
        raise Refusal("truncated", "The file is empty.", FETCH_AGAIN)
    if start.startswith(burnpack.MAGIC):
        return "burnpack"
    # Early, because the length that opens a safetensors file can look like any magic number.
    if start[5:9] == b"\0\0\0{":
        return "safetensors"
    if start.startswith((b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")):
        return "torch"
    text = start.lstrip(_BYTE_ORDER_MARKS).replace(b"\0", b"").lstrip().lower()
    if text.startswith(b"version https://git-lfs"):
        raise Refusal("lfs_pointer", "This is a Git LFS pointer, not the file itself.", "Run `git lfs pull`.")
    if text.startswith((b"<!doctype", b"<html", b"<?xml")):
        raise Refusal("web_page", "This is a web page, not a tensor file.", "Download the raw file.")
    if text.startswith(b"{"):
        return "json"
    return "msgpack" if start[1:8] == b"\xa6format" else None


def settle(expected: Format | None, content: Format | None, compressed: bool) -> Format:
    """The format to read a file in, given what its name says and what its bytes look like."""
    assumed = content or (uncompressed(expected) if expected else None)
    if assumed is None:
        raise Refusal("unknown_format", "This is in no tensor format that p2pd knows.", f"It reads {_KNOWN}.")
    found = cast(Format, f"{assumed}_gz" if compressed else assumed)
    if found not in EXTENSIONS:
        raise Refusal(
            "wrong_extension", "The file is compressed with gzip.", "Unpack it with `gunzip` first."
        )
    if expected and found != expected:
        holds = found if content else "no gzip data"
        remedy = f"Rename it to end in {EXTENSIONS[found][0]}." if content else FETCH_AGAIN
        raise Refusal("wrong_extension", f"The file should be {expected}, but it holds {holds}.", remedy)
    return found
