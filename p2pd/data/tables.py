"""CSV and TSV as people save them: with any delimiter, and a title above the header."""

import csv
import io
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import TextIO

from p2pd.core.text import UNDECODED
from p2pd.data.examples import Broken, folded
from p2pd.data.files import OPENING_CHARACTERS
from p2pd.data.formats import MAX_RECORD_CHARACTERS, NumberedRecords, Undecodable, Unreadable, lines
from p2pd.data.layouts import layout_of, layouts

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # in a table of one column, a comma is text
_TITLE_LINES = 50


@dataclass(frozen=True)
class TableHeader:
    """The line that names the columns, and how it shows the rows below to be written."""

    line: int
    delimiter: str
    names: list[str]
    quoted: bool = True

    @property
    def width(self) -> int:
        return len([name for name in self.names if name.strip()])


def find_header(opening: str, chosen: Mapping[str, str]) -> TableHeader:
    """The first line with fields to learn from. Failing that, the widest, whose fields an error can list.

    Every delimiter is tried on it. `csv.Sniffer` counts characters, so a title or prose misleads it.
    """
    widest = TableHeader(1, _NO_DELIMITER, [])
    filled = [each for each in enumerate(opening.split("\n"), 1) if each[1].strip(" " + _DELIMITERS)]
    for number, line in filled[:_TITLE_LINES]:
        ways = [TableHeader(number, delimiter, _cells(line, delimiter)) for delimiter in _DELIMITERS]
        if fitting := [way for way in ways if layouts(way.names, chosen)]:
            best = max(fitting, key=lambda way: len(way.names))
            delimiter = best.delimiter if len(best.names) > 1 else _NO_DELIMITER
            quoted = delimiter != "\t" or _uses_quotes(opening, number)
            return TableHeader(number, delimiter, best.names, quoted)
        widest = max([widest, *ways], key=lambda way: way.width)
    return widest


def looks_like_a_table(opening: str, chosen: Mapping[str, str]) -> bool:
    """For a file whose name does not say. Prose must never pass, so the first line has to be all names."""
    header = find_header(opening.lstrip().partition("\n")[0], chosen)
    named = all(re.fullmatch(r"[\w.-]*", name) for name in header.names)
    return header.width > 1 and named and bool(layouts(header.names, chosen))


def _cells(line: str, delimiter: str) -> list[str]:
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    spaced = bool(re.search(re.escape(delimiter) + ' +"', line))
    cells = next(csv.reader([line.lstrip("\ufeff")], delimiter=delimiter, skipinitialspace=spaced))
    if spaced:  # `rows` knows padded cells by the space before their names
        cells[1:] = [f" {cell}" for cell in cells[1:]]
    return cells


def _uses_quotes(opening: str, header_line: int) -> bool:
    """Spreadsheets quote in TSV as they do in CSV. Most programs do not, and then a quote is text."""
    try:
        for _ in csv.reader(islice(io.StringIO(opening), header_line - 1, None), delimiter="\t", strict=True):
            pass
    except csv.Error as error:
        return len(opening) == OPENING_CHARACTERS and "end of data" in str(error)
    return True


def rows(text: TextIO, header: TableHeader, chosen: Mapping[str, str]) -> NumberedRecords:
    names = [name.strip() for name in header.names]
    try:
        used = {name: names.index(name) for name in layout_of(names, chosen).values()}
    except Broken as cause:
        raise Unreadable(header.line, Undecodable() if UNDECODED in "".join(names) else cause) from None
    # Space around the names means that cells are padded too. Otherwise it belongs to the text.
    spaced = len(names) > 1 and all(name.startswith(" ") for name in header.names[1:] if name)
    padding = " " if all(name.endswith(" ") for name in header.names[:-1] or header.names) else ""
    needed = max(index for index, name in enumerate(names) if name) + 1
    again = [folded(name) for name in names]
    unread = dict.fromkeys(filter(None, names))
    line = row_characters = 0

    def lines_of_bounded_rows() -> Iterator[str]:
        """Line ends in quotes let a row go on for ever, however short its lines and cells are."""
        nonlocal row_characters
        for each in islice(lines(text), header.line, None):
            if (row_characters := row_characters + len(each)) > MAX_RECORD_CHARACTERS:
                raise Unreadable(
                    line, Broken("starts a row longer than 16 MiB, or a quote that never closes")
                )
            yield each

    reader = csv.reader(
        lines_of_bounded_rows(),
        delimiter=header.delimiter,
        quoting=csv.QUOTE_MINIMAL if header.quoted else csv.QUOTE_NONE,
        skipinitialspace=spaced,
        strict=True,
    )
    while True:
        line, row_characters = header.line + reader.line_num + 1, 0
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "expected after" not in str(error):
                raise Unreadable(line, Broken("opens a quote that is never closed")) from None
            yield line, Broken('has text after a closing quote; inside quotes, a quote is written ""')
            continue
        if not any(cell.strip(" \t\n\x1a") for cell in cells):
            continue
        if cells == ["```"]:
            continue  # the end of a Markdown block; its start passed as a title
        if len(cells) < needed or any(cell.strip() for cell in cells[len(names) :]):
            yield line, Broken(f"has {len(cells)} cell(s), but the header in line {header.line} has {needed}")
        elif len(names) > 1 and folded(cells[0]) == again[0] and [folded(cell) for cell in cells] == again:
            continue  # where two files were joined
        elif any(UNDECODED in cells[index] for index in used.values()):
            yield line, Undecodable()
        else:
            yield line, unread | {name: cells[index].strip(padding) for name, index in used.items()}
