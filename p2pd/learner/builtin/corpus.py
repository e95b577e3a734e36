"""A data file as numbered blocks that can be read in any order, each in bounded memory.

A block is a range of bytes whose ends are moved forward to the next line, so opening a file of any size
reads only its start.
"""

import codecs
import json
import os
import re
from pathlib import Path
from typing import Any

from p2pd.core.errors import UsageError
from p2pd.core.text import printable

MAX_RECORD_BYTES = 16 << 20
_CHECKED_AT_ONCE_BYTES = 4 << 20
_READ_BYTES = 1 << 16
_RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json")
_OTHER_SUFFIXES = (
    ".csv",
    ".tsv",
    ".parquet",
    ".arrow",
    ".xlsx",
    ".gz",
    ".zip",
    ".zst",
    ".bz2",
    ".xz",
    ".pdf",
)
_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_LINE_END = re.compile(r"\r\n?|\n")


class Corpus:
    """Plain text, or JSON Lines with a `text` field. `setting` is the name under which node.toml has it."""

    def __init__(self, path: Path, block_bytes: int, setting: str = "data") -> None:
        self.path = path
        self._setting = setting
        if path.suffix.lower() in _OTHER_SUFFIXES:
            raise self._unusable(f"{path} is a {path.suffix} file, and the learner reads text or JSON Lines.")
        if not path.is_file():
            raise self._unusable(f"{path} {'is not a file' if path.exists() else 'does not exist'}.")
        self._size = path.stat().st_size
        self._encoding, self._start = _encoding_of(self._read(0, _READ_BYTES))
        self._unit = 1 if self._encoding == "utf-8" else 2
        self._block_bytes = block_bytes * self._unit
        self.blocks = -(-(self._size - self._start) // self._block_bytes)
        opening = self._read(self._start, _READ_BYTES).decode(self._encoding, "ignore").lstrip()
        self.has_records = path.suffix.lower() in _RECORD_SUFFIXES or bool(re.match(r'\{\s*"', opening))
        if self.has_records and opening.startswith("["):
            raise UsageError(
                "bad_data",
                f"{path} is a JSON array, not JSON Lines.",
                "Put one record on each line, as `jq -c '.[]'` does.",
            )
        # A fault near the start shows now, and one further on when training gets there.
        checked = range(min(self.blocks, _CHECKED_AT_ONCE_BYTES // self._block_bytes + 1))
        if not sum(len(text.strip()) for block in checked for text in self.texts(block)):
            raise self._unusable(f"{path} holds no text.")

    def texts(self, block: int) -> list[str]:
        """A block's records, or its one stretch of plain text. It has none if a longer line covers it."""
        start, end = self._boundary(block), self._boundary(block + 1)
        data = self._read(start, end - start)
        try:
            text = data.decode(self._encoding)
        except UnicodeDecodeError as error:
            number = self._line_at(start + error.start)
            raise self._broken(number, f"is not {self._encoding.upper()}", "Save it as UTF-8") from None
        if "\0" in text:
            number = self._line_at(start) + len(_LINE_END.findall(text, 0, text.index("\0")))
            raise self._broken(number, "holds binary data", "Save it as UTF-8 text")
        # A byte-order mark in the middle is where two files were joined.
        lines = [line.removeprefix("\ufeff") for line in _LINE_END.split(text)]
        if not self.has_records:
            return ["\n".join(lines)] if text else []
        texts = []
        for index, line in enumerate(lines):
            try:
                texts.append(_record_text(line) if line.strip() else "")
            except ValueError as error:
                raise self._broken(self._line_at(start) + index, str(error), "Correct that line") from None
        return [text for text in texts if text]

    def _boundary(self, block: int) -> int:
        """The start of the first line that begins in or after `block`."""
        offset = self._start + block * self._block_bytes
        if block == 0 or offset >= self._size:
            return min(offset, self._size)
        reach = MAX_RECORD_BYTES if self.has_records else self._block_bytes
        step = min(self._block_bytes, _READ_BYTES)
        for begin in range(offset - self._unit, offset - self._unit + reach, step):
            # One unit more than is searched, to see the LF of a CRLF.
            found = _LINE_END.search(self._units(begin, step + self._unit))
            if found and found.start() * self._unit < step:
                return begin + found.end() * self._unit
            if begin + step >= self._size:
                return self._size
        if self.has_records:
            raise self._broken(self._line_at(offset), "is longer than 16 MiB", "Put one record on each line")
        # Plain text without line ends is cut between two characters.
        inside = r"[\x80-\xbf]*" if self._unit == 1 else r"[\xdc-\xdf]?"
        data = self._read(offset, 4)
        leading = data if self._unit == 1 else data[self._encoding == "utf-16-le" :][:1]
        skipped = re.match(inside.encode(), leading)
        return offset + (skipped.end() if skipped else 0) * self._unit

    def _units(self, offset: int, length: int) -> str:
        """One character per code unit, which is enough to find line ends from any offset."""
        data = self._read(offset, length)
        if self._unit == 1:
            return data.decode("latin-1")
        low, high = (data[::2], data[1::2]) if self._encoding == "utf-16-le" else (data[1::2], data[::2])
        return bytes(ord("?") if other else byte for byte, other in zip(low, high, strict=False)).decode(
            "latin-1"
        )

    def _line_at(self, offset: int) -> int:
        line, last = 1, ""
        for begin in range(self._start, offset, _READ_BYTES):
            units = self._units(begin, min(_READ_BYTES, offset - begin))
            line += units.count("\n") + units.count("\r") - (last + units).count("\r\n")
            last = units[-1:]
        return line

    def _read(self, offset: int, length: int) -> bytes:
        try:
            with self.path.open("rb", buffering=0) as file:
                return os.pread(file.fileno(), length, offset)
        except OSError as error:
            raise self._unusable(f"Cannot read {self.path}: {error.strerror}.") from None

    def _unusable(self, message: str) -> UsageError:
        return UsageError(
            "bad_data", message, f"Name a text or JSON Lines file as `{self._setting}` in node.toml."
        )

    def _broken(self, line: int, problem: str, remedy: str) -> UsageError:
        return UsageError(
            "bad_data",
            f"{self.path}, line {line}, {problem}.",
            f"{remedy}, or name another file as `{self._setting}` in node.toml.",
        )


def _encoding_of(opening: bytes) -> tuple[str, int]:
    """The encoding, and where the text starts."""
    for mark, encoding in _MARKS.items():
        if opening.startswith(mark):
            return encoding, len(mark)
    # Without a mark, UTF-16 shows by the zero that is half of every Latin letter.
    even, odd = opening[::2].count(0), opening[1::2].count(0)
    if max(even, odd) > len(opening) // 4 and min(even, odd) < max(even, odd) / 8:
        return "utf-16-le" if odd > even else "utf-16-be", 0
    return "utf-8", 0


def _record_text(line: str) -> str:
    try:
        record: Any = json.loads(line, strict=False)
    except json.JSONDecodeError as error:
        raise ValueError(f"is not one whole JSON record: {error.msg} at column {error.colno}") from None
    except RecursionError:
        raise ValueError("is nested too deeply") from None
    if not isinstance(record, dict):
        raise ValueError('is not a JSON object such as {"text": "..."}')
    names = ["text"] if "text" in record else [name for name in record if name.strip().lower() == "text"]
    if len(names) != 1:
        raise ValueError(f"needs one `text` field, and has: {printable(', '.join(record), 200) or 'none'}")
    if not isinstance(text := record[names[0]], str):
        raise ValueError(f"has {printable(json.dumps(text), 40)} as its `text`, not a string")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("has half of a surrogate pair in its `text`") from None
    return text
