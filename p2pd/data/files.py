"""Finding a dataset's files, and opening one as text however it was compressed and encoded."""

import bz2
import codecs
import glob
import gzip
import io
import lzma
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Literal, TextIO

from p2pd.core.errors import UsageError

Format = Literal["text", "jsonl", "json", "csv", "tsv", "parquet"]

OPENING_CHARACTERS = 1 << 18
NAME_OTHER_DATA = "Name text, JSON Lines, JSON, CSV, TSV or Parquet files, a folder or a pattern."
SUFFIXES: dict[str, Format] = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".json": "json",
    ".csv": "csv",
}
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?|dataset_(infos?|dict)\.json", re.IGNORECASE)
_UNPACKERS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\0": lzma.open,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}
_FOREIGN = {
    b"PK\x03\x04": ("a zip archive or an Office file", "Unpack it, or save it as CSV or text."),
    b"\xd0\xcf\x11\xe0": ("an Office file", "Save it as CSV or text."),
    b"%PDF-": ("a PDF", "Extract its text."),
    b"\x28\xb5\x2f\xfd": ("compressed with Zstandard", "Unpack it with `zstd -d`."),
    b"ARROW1": ("an Arrow file", "Save it as Parquet."),
    b"\xff\xff\xff\xff": ("an Arrow stream, or other binary data", "Save it as Parquet."),
}
_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# No decoder gives a lone surrogate, so one can stand for bytes that are not text until its line is known.
UNDECODED = "\udfff"
codecs.register_error("p2pd-mark", lambda error: (UNDECODED, getattr(error, "end", 0)))


def bad_data(message: str, remedy: str = NAME_OTHER_DATA) -> UsageError:
    return UsageError("bad_data", message, remedy)


def suffix(path: Path) -> str:
    return Path(re.sub(r"\.(gz|gzip|bz2|xz)$", "", path.name.lower())).suffix


def find(pattern: str) -> tuple[list[Path], list[Path]]:
    """The files to read, in order, and those in its folders that are passed over."""
    path = Path(pattern)
    try:
        if not re.search(r"[*?[]", pattern) or path.exists():
            path.stat()
            matches = [path]
        else:
            matches = [Path(match) for match in sorted(glob.glob(pattern, recursive=True))]  # noqa: PTH207
        files: list[Path] = []
        ignored: list[Path] = []
        for match in matches:
            if match.is_dir():
                for file in _walk(match):
                    known = suffix(file) in SUFFIXES and not _ABOUT_THE_DATA.fullmatch(file.name)
                    (files if known and file.is_file() else ignored).append(file)
            elif match.is_file():
                files.append(match)
            else:
                raise bad_data(
                    f"{match} is not a file.", "Save the data to a file: it is read more than once."
                )
    except OSError as error:
        raise bad_data(f"Cannot read {error.filename or pattern}: {error.strerror}.") from None
    if not files:
        raise bad_data(f"{pattern} {'holds' if matches else 'matches'} no data file.")
    return list(dict.fromkeys(files)), sorted(set(ignored) - set(files))


def _walk(folder: Path) -> Iterator[Path]:
    def fail(error: OSError) -> None:
        raise error

    seen = set()
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        if (real := Path(parent).resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith((".", "~$")))


@contextmanager
def unpacked(path: Path) -> Iterator[IO[bytes]]:
    with path.open("rb") as file:
        start = file.read(16)
        file.seek(0)
        unpacker = next((each for magic, each in _UNPACKERS.items() if start.startswith(magic)), None)
        with unpacker(file) if unpacker else file as stream:
            yield stream


def encoding_of(path: Path, stream: IO[bytes], fallback: str | None) -> str | None:
    """None for Parquet. `fallback` applies to a file that does not say what it is."""
    start = stream.read(4096)
    stream.seek(0)
    if start.startswith(b"PAR1") and (b"\0" in start or suffix(path) in (".parquet", ".pq")):
        return None
    for magic, (what, remedy) in _FOREIGN.items():
        if start.startswith(magic):
            raise bad_data(f"{path} is {what}.", remedy)
    if start.startswith(b"version https://git-lfs"):
        raise bad_data(f"{path} is a Git LFS pointer, not the data.", "Fetch it with `git lfs pull`.")
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows by the zero that is half of every Latin letter.
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) // 16 and min(even, odd) < max(even, odd) / 8:
        return "utf-16-le" if odd > even else "utf-16-be"
    return fallback or "utf-8"


def as_text(stream: IO[bytes], encoding: str) -> TextIO:
    """Every line end becomes a newline."""
    return io.TextIOWrapper(stream, encoding, errors="p2pd-mark")
