"""Plain text, JSON and Parquet as streams of numbered records, each read in bounded memory."""

import json
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any, TextIO

from p2pd.data.examples import Broken, Example, layout_of, layouts
from p2pd.data.files import UNDECODED

MAX_RECORD_CHARACTERS = 16 << 20
PASSAGE_CHARACTERS = 2048
_READ_CHARACTERS = 1 << 18
_PARQUET_ROWS = 256
_BLANK = " \t\n\ufeff\x1a"  # a byte-order mark in the middle is where two files were joined
_PARAGRAPH_END = re.compile(r"\n(?:[ \t]*\n)+")
_BETWEEN_VALUES = re.compile(f"[{_BLANK},]*")
# Lines between records, as pasting from a chat or a manual leaves them.
ASIDES = ("```", "//", "#")
_ASIDE_STARTS = tuple(aside[0] for aside in ASIDES)
_TRAILING_COMMA = re.compile(r",\s*[]}]")
_JSON = json.JSONDecoder(strict=False)

# A line or row, and what starts there: a record, a finished example, or why it is broken.
Records = Iterator[tuple[int, Any]]


class Undecodable(Broken):
    """Its bytes are not text in the file's encoding."""


class Unreadable(Exception):
    """A fault that hides where the next record starts, so it cannot be skipped."""

    def __init__(self, line: int, cause: Broken) -> None:
        self.line, self.cause = line, cause


def lines(text: TextIO, first: int = 1) -> Iterator[str]:
    while line := text.readline(MAX_RECORD_CHARACTERS):
        if len(line) == MAX_RECORD_CHARACTERS:
            raise Unreadable(first, Broken("is longer than 16 MiB"))
        first += 1
        yield line


def passages(text: TextIO) -> Records:
    """Paragraphs, with the blank lines after them. A long one is cut after a line, or else a word."""
    buffer, at, line, more = "", 0, 1, True
    held: tuple[int, str] | None = None  # until it is known whether it is the last
    while more or at < len(buffer):
        if more and len(buffer) - at < 2 * PASSAGE_CHARACTERS:
            piece = text.read(_READ_CHARACTERS)
            buffer, at, more = buffer[at:] + piece.replace("\ufeff", ""), 0, bool(piece)
            continue
        end = at + PASSAGE_CHARACTERS
        if gap := _PARAGRAPH_END.search(buffer, at, end):
            end = gap.end()
        elif end < len(buffer):
            end = buffer.rfind("\n", at, end) + 1 or buffer.rfind(" ", at, end) + 1 or end
        passage, at = unicodedata.normalize("NFC", buffer[at:end]), end
        if UNDECODED in passage:
            yield line + passage.count("\n", 0, passage.index(UNDECODED)), Undecodable()
        elif "\0" in passage:
            yield line + passage.count("\n", 0, passage.index("\0")), Broken("holds binary data")
        elif passage.strip(_BLANK):
            if held:
                yield held[0], Example("passage", held[1])
            held = line, passage if held else passage.lstrip("\n")
        line += passage.count("\n")
    if held:
        yield held[0], Example("ending", held[1].rstrip(_BLANK) + "\n")


def json_lines(text: TextIO) -> Records:
    for number, line in enumerate(lines(text), 1):
        if not (line := line.strip(_BLANK).removesuffix(",")) or line.startswith(ASIDES):
            continue
        record: Any
        try:
            record = Undecodable() if UNDECODED in line else _decoded_line(line)
        except json.JSONDecodeError as error:
            record = Broken(
                f"is not one whole JSON record: {error.msg.removesuffix(' at')} at column {error.colno}"
            )
        except (RecursionError, ValueError):
            record = Broken("is nested too deeply, or has an endless number")
        yield number, record


def _decoded_line(line: str) -> Any:
    try:
        return _JSON.decode(line)
    except json.JSONDecodeError as error:
        if (comma := _trailing_comma(line, error)) is None:
            raise
        return _decoded_line(f"{line[:comma]} {line[comma + 1 :]}")


def _trailing_comma(text: str, error: json.JSONDecodeError) -> int | None:
    """Where it is, if the fault is a comma before a closing bracket."""
    comma = text.rfind(",", 0, error.pos + 1)
    closing = _TRAILING_COMMA.match(text, comma) if comma >= 0 else None
    return comma if closing and error.pos < closing.end() else None


def json_values(text: TextIO, chosen: Mapping[str, str]) -> Records:
    """The items of an array, objects one after another, or the one list of records inside a lone object."""
    scanner, values = _Scanner(text), 0
    while start := scanner.peek():
        values += 1
        if start == "[":
            scanner.advance(1)
            while (start := scanner.peek()) != "]":
                if not start:
                    raise Unreadable(
                        scanner.line, Broken("ends before its array does: the file is cut short")
                    )
                line, item = scanner.line, scanner.value()
                yield line, {chosen.get("text", "text"): item} if isinstance(item, str) else item
            scanner.advance(1)
            continue
        line, record = scanner.line, scanner.value()
        lone = values == 1 and isinstance(record, dict) and not scanner.peek()
        inner = [value for value in record.values() if _holds_records(value, chosen)] if lone else []
        for item in inner[0] if len(inner) == 1 and not layouts(record, chosen) else [record]:
            yield line, item


def _holds_records(value: Any, chosen: Mapping[str, str]) -> bool:
    return bool(
        isinstance(value, list) and value and isinstance(value[0], dict) and layouts(value[0], chosen)
    )


class _Scanner:
    """JSON values from a stream. The standard library parses only what is wholly in memory."""

    def __init__(self, text: TextIO) -> None:
        self.line = 1
        self._text, self._buffer, self._at = text, "", 0

    def advance(self, characters: int) -> None:
        self.line += self._buffer.count("\n", self._at, self._at + characters)
        self._at += characters

    def peek(self) -> str:
        """The first character of what comes next, or none at the end."""
        while True:
            gap = _BETWEEN_VALUES.match(self._buffer, self._at)
            self.advance(gap.end() - self._at if gap else 0)
            end = (
                self._buffer.find("\n", self._at)
                if self._buffer.startswith(_ASIDE_STARTS, self._at)
                else None
            )
            unfinished = end == -1 and len(self._buffer) - self._at < MAX_RECORD_CHARACTERS
            if (self._at == len(self._buffer) or unfinished) and self._read():
                continue
            if end is None or not self._buffer.startswith(ASIDES, self._at):
                return self._buffer[self._at : self._at + 1]
            self.advance((len(self._buffer) if end < 0 else end) - self._at)

    def value(self) -> Any:
        while True:
            try:
                value, end = _JSON.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                if (comma := _trailing_comma(self._buffer, error)) is not None:
                    self._buffer = f"{self._buffer[:comma]} {self._buffer[comma + 1 :]}"
                    continue
                cut_off = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - 16
                if cut_off and len(self._buffer) - self._at > MAX_RECORD_CHARACTERS:
                    raise Unreadable(self.line, Broken("starts a record longer than 16 MiB")) from None
                if cut_off and self._read():
                    continue
                line = self.line + self._buffer.count("\n", self._at, error.pos)
                raise Unreadable(
                    line, Broken(f"is not valid JSON: {error.msg.removesuffix(' at')}")
                ) from None
            except (RecursionError, ValueError):
                raise Unreadable(
                    self.line, Broken("is nested too deeply, or has an endless number")
                ) from None
            undecoded = self._buffer.find(UNDECODED, self._at, end) >= 0
            self.advance(end - self._at)
            return Undecodable() if undecoded else value

    def _read(self) -> bool:
        if piece := self._text.read(max(_READ_CHARACTERS, len(self._buffer) - self._at)):
            self._buffer, self._at = self._buffer[self._at :] + piece, 0
        return bool(piece)


def parquet_rows(
    stream: IO[bytes], chosen: Mapping[str, str], damaged: Callable[[object], Exception]
) -> Records:
    import pyarrow
    from pyarrow import parquet

    row = 1
    try:
        # With a buffer, a row group is read a page at a time.
        file = parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        try:
            columns = list(dict.fromkeys(layout_of(file.schema_arrow.names, chosen).values()))
        except Broken as cause:
            raise Unreadable(row, cause) from None
        for batch in file.iter_batches(_PARQUET_ROWS, columns=columns, use_threads=False):
            for record in batch.to_pylist():
                yield row, {name: _decoded(value) for name, value in record.items()}
                row += 1
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise damaged(error) from None


def _decoded(value: Any) -> Any:
    """Older writers store text as bytes."""
    return value.decode(errors="p2pd-mark") if isinstance(value, bytes) else value
