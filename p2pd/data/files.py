"""Finding a dataset's files, and opening one by what it holds, whatever its name."""

import bz2
import glob
import gzip
import lzma
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, Literal

from p2pd.core.errors import UsageError

DataFormat = Literal["text", "jsonl", "json", "csv", "tsv", "parquet"]

OPENING_CHARACTERS = 1 << 18
_NAME_OTHER_DATA = "Name text, JSON Lines, JSON, CSV, TSV or Parquet files, a folder or a pattern."
SUFFIXES: dict[str, DataFormat] = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".json": "json",
    ".csv": "csv",
}
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?|dataset_(infos?|dict)\.json", re.IGNORECASE)
# Libraries that choose for themselves trust the suffix, or take any text that starts "BZh" for bzip2.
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
    b"version https://git-lfs": ("a Git LFS pointer, not the data", "Fetch it with `git lfs pull`."),
}


def bad_data(message: str, remedy: str = _NAME_OTHER_DATA) -> UsageError:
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
                    if known and file.is_file():
                        files.append(file)
                    else:
                        ignored.append(file)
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


def unpacked(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        start = file.read(16)
    opener = next((each for magic, each in _UNPACKERS.items() if start.startswith(magic)), open)
    return opener(path, "rb")


def is_parquet(path: Path, stream: IO[bytes]) -> bool:
    """Otherwise it is taken for text. A binary format that is known and cannot be read is refused."""
    start = stream.read(4096)
    stream.seek(0)
    for magic, (what, remedy) in _FOREIGN.items():
        if start.startswith(magic):
            raise bad_data(f"{path} is {what}.", remedy)
    return start.startswith(b"PAR1") and (b"\0" in start or SUFFIXES.get(suffix(path)) == "parquet")
