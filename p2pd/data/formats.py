"""Plain text, JSON and Parquet as streams of numbered records, each read in bounded memory."""

import json
import re
import unicodedata
from collections.abc import Iterator, Mapping
from typing import IO, Any, TextIO

from p2pd.core.text import MARK_UNDECODED, UNDECODED
from p2pd.data.examples import MAX_VALUES, Broken, Example
from p2pd.data.layouts import layout_of, layouts

MAX_RECORD_CHARACTERS = 16 << 20
PASSAGE_CHARACTERS = 2048
_READ_CHARACTERS = 1 << 18
_PARQUET_ROWS = 256
_BLANK = " \t\n\ufeff\x1a"  # a byte-order mark in the middle is where two files were joined
_PARAGRAPH_END = re.compile(r"\n(?:[ \t]*\n)+")
# Lines between records, as pasting from a chat or a manual leaves them.
ASIDES = ("```", "//", "#")
_BETWEEN_VALUES = re.compile(f"(?:[{_BLANK},]+|(?:{'|'.join(ASIDES)}).*\n)*+")
_TRAILING_COMMA = re.compile(r",\s*[]}]")
_STRING_OR_TRAILING_COMMA = re.compile(r'("(?:[^"\\]++|\\.)*+"?)|,(?=\s*+[]}])')
_TOO_DEEP = "is nested too deeply, or has an endless number"
_JSON = json.JSONDecoder(strict=False)

# A line or row, and what starts there: a record, a finished example, or why it is broken.
NumberedRecords = Iterator[tuple[int, Any]]


class Undecodable(Broken):
    """Its bytes are not text in the file's encoding."""


class Unreadable(Exception):
    """A fault that hides where the next record starts, so it cannot be skipped."""

    def __init__(self, line: int, cause: Broken) -> None:
        self.line, self.cause = line, cause


def lines(text: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD_CHARACTERS), ""), 1):
        if len(line) == MAX_RECORD_CHARACTERS:
            raise Unreadable(number, Broken("is longer than 16 MiB"))
        yield line


def passages(text: TextIO) -> NumberedRecords:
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
            held = (line, passage if held else passage.lstrip("\n"))
        line += passage.count("\n")
    if held:
        yield held[0], Example("ending", held[1].rstrip(_BLANK) + "\n")


def json_lines(text: TextIO) -> NumberedRecords:
    for number, line in enumerate(lines(text), 1):
        line = line.strip(_BLANK).removesuffix(",")
        if not line or line.startswith(ASIDES):
            continue
        try:
            yield number, Undecodable() if UNDECODED in line else _parsed_line(line)
        except json.JSONDecodeError as error:
            fault = error.msg.removesuffix(" at")
            yield number, Broken(f"is not one whole JSON record: {fault} at column {error.colno}")
        except (RecursionError, ValueError):
            yield number, Broken(_TOO_DEEP)


def _parsed_line(line: str) -> Any:
    try:
        return _JSON.decode(line)
    except json.JSONDecodeError as error:
        if not _without_trailing_comma(error):
            raise
    return _JSON.decode(_STRING_OR_TRAILING_COMMA.sub(lambda found: found[1] or " ", line))


def _without_trailing_comma(error: json.JSONDecodeError) -> str | None:
    """The text with a space in its place, if the fault is a comma before a closing bracket."""
    comma = error.doc.rfind(",", 0, error.pos + 1)
    if comma >= 0 and (closing := _TRAILING_COMMA.match(error.doc, comma)) and error.pos < closing.end():
        return f"{error.doc[:comma]} {error.doc[comma + 1 :]}"
    return None


def json_values(text: TextIO, chosen: Mapping[str, str]) -> NumberedRecords:
    """The items of an array, objects one after another, or the one list of records inside a lone object."""
    stream, is_first = _JsonStream(text), True
    while stream.peek():
        if stream.take("["):
            while not stream.take("]"):
                line, item = stream.value()
                yield line, {chosen.get("text", "text"): item} if isinstance(item, str) else item
        else:
            line, value = stream.value()
            is_lone = is_first and isinstance(value, dict) and not stream.peek()
            for record in _unwrapped(value, chosen) if is_lone else [value]:
                yield line, record
        is_first = False


def _unwrapped(lone: dict[str, Any], chosen: Mapping[str, str]) -> list[Any]:
    lists = [value for value in lone.values() if isinstance(value, list) and value]
    inner = [items for items in lists if isinstance(items[0], dict) and layouts(items[0], chosen)]
    return inner[0] if len(inner) == 1 and not layouts(lone, chosen) else [lone]


class _JsonStream:
    """A window on the text that holds the next value, for the standard library to parse.

    Streaming parsers refuse what that one reads: NaN, raw line ends in strings, halves of surrogate pairs.
    """

    def __init__(self, text: TextIO) -> None:
        self._text, self._buffer, self._at, self._line = text, "", 0, 1

    def peek(self) -> str:
        """The first character of what comes next, or none at the end."""
        while True:
            if gap := _BETWEEN_VALUES.match(self._buffer, self._at):
                self._move_to(gap.end())
            start = self._buffer[self._at : self._at + 3]  # enough to tell an aside
            in_aside = start.startswith(ASIDES)
            if (in_aside or len(start) < 3) and self._read():
                continue
            if not in_aside:
                return start[:1]
            self._move_to(len(self._buffer))

    def take(self, bracket: str) -> bool:
        if found := self.peek() == bracket:
            self._at += 1
        return found

    def value(self) -> tuple[int, Any]:
        """The next one, and the line where it starts."""
        if not self.peek():
            raise Unreadable(self._line, Broken("ends before its array does: the file is cut short"))
        line = self._line
        while True:
            try:
                value, end = _JSON.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                self._recover(error)
            except (RecursionError, ValueError):
                raise Unreadable(line, Broken(_TOO_DEEP)) from None
            else:
                undecoded = UNDECODED in self._buffer[self._at : end]
                self._move_to(end)
                return line, Undecodable() if undecoded else value

    def _recover(self, error: json.JSONDecodeError) -> None:
        """Drop a trailing comma, or read the rest of a value. Any other fault is the file's."""
        if mended := _without_trailing_comma(error):
            self._buffer = mended
            return
        cut_off = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - 16
        if cut_off and self._read():
            return
        if cut_off and len(self._buffer) - self._at > MAX_RECORD_CHARACTERS:
            raise Unreadable(self._line, Broken("starts a record longer than 16 MiB"))
        self._move_to(error.pos)
        raise Unreadable(self._line, Broken(f"is not valid JSON: {error.msg.removesuffix(' at')}"))

    def _move_to(self, end: int) -> None:
        self._line += self._buffer.count("\n", self._at, end)
        self._at = end

    def _read(self) -> bool:
        """Double what is unread, unless that is longer than any record may be."""
        unread = len(self._buffer) - self._at
        if unread > MAX_RECORD_CHARACTERS or not (more := self._text.read(max(_READ_CHARACTERS, unread))):
            return False
        self._buffer, self._at = self._buffer[self._at :] + more, 0
        return True


def parquet_rows(stream: IO[bytes], chosen: Mapping[str, str]) -> NumberedRecords:
    import pyarrow
    from pyarrow import parquet

    try:
        # With a buffer, a row group is read a page at a time.
        file = parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        names = file.schema_arrow.names
        # Records of several layouts share one file by leaving each other's columns null.
        ways = layouts(names, chosen) if len(set(names)) == len(names) else []
        ways = ways or [layout_of(names, chosen)]
        columns = list(dict.fromkeys(name for way in ways for name in way.values()))
        batches = file.iter_batches(_rows_at_once(file.metadata, columns), columns=columns, use_threads=False)
        records = (each for batch in batches for each in batch.to_pylist(maps_as_pydicts="lossy"))
        unread = dict.fromkeys(names)
        for row, record in enumerate(records, 1):
            yield row, unread | {name: _decoded(value) for name, value in record.items()}
    except Broken as cause:
        raise Unreadable(1, cause) from None
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise OSError(str(error)) from None  # as gzip reports a damaged file


def _rows_at_once(metadata: Any, columns: list[str]) -> int:
    """Fewer if they are large. Parquet can pack gigabytes into a few bytes, so this asks first."""
    rows, first = _PARQUET_ROWS, 1
    prefixes = tuple(f"{name}." for name in columns)
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        chunks = map(group.column, range(group.num_columns))
        used = [chunk for chunk in chunks if f"{chunk.path_in_schema}.".startswith(prefixes)]
        size_bytes = sum(chunk.total_uncompressed_size for chunk in used)
        values = sum(chunk.num_values for chunk in used)
        records = max(size_bytes / (4 * MAX_RECORD_CHARACTERS), values / MAX_VALUES)  # of the greatest size
        if records > max(group.num_rows, 1):
            raise Unreadable(first, Broken("starts rows that are longer than 16 MiB"))
        if records:
            rows = min(rows, max(1, int(group.num_rows / records)))
        first += group.num_rows
    return rows


def _decoded(value: Any) -> Any:
    """Older writers store text as bytes."""
    return value.decode(errors=MARK_UNDECODED) if isinstance(value, bytes) else value
