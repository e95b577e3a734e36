"""A file, a folder or a pattern as one stream of examples."""

import json
import lzma
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import dropwhile
from pathlib import Path
from typing import IO, Any

from p2pd.core.config import DataSettings
from p2pd.core.errors import UsageError
from p2pd.core.text import printable
from p2pd.data import formats, tables
from p2pd.data.examples import Broken, Example, Layout, Unclear, example_of, layout_of
from p2pd.data.files import (
    OPENING_CHARACTERS,
    SUFFIXES,
    Format,
    as_text,
    bad_data,
    encoding_of,
    find,
    suffix,
    unpacked,
)

_CHECKED_CHARACTERS = 1 << 20
_PROBLEMS_KEPT = 5
_LAYOUTS_KEPT = 1024
_NAME_FIELDS = (
    "Name the ones to learn from, as in `--field text=NAME` or `--field prompt=NAME --field completion=NAME`."
    " In node.toml that is `data_fields`."
)
_NAME_ENCODING = (
    "Save it as UTF-8, or name its encoding: `--encoding cp1252` reads what Windows saves in Western"
    " languages. In node.toml that is `data_encoding`."
)


@dataclass
class Findings:
    """What reading has met so far."""

    examples: int = 0
    skipped: int = 0
    empty: int = 0
    problems: list[str] = field(default_factory=list)  # of the first few that were skipped
    formats: dict[Format, None] = field(default_factory=dict)
    encodings: dict[str, None] = field(default_factory=dict)
    fields: list[Layout] = field(default_factory=list)


class Dataset:
    """Iterating raises `UsageError` at the first broken record, unless the settings skip those."""

    def __init__(self, pattern: str, settings: DataSettings, held_out: str | None = None) -> None:
        self.pattern, self.settings, self.held_out = pattern, settings, held_out
        self.files, self.ignored = find(pattern)
        if held_out:
            # A folder often holds its own test split, which training must not see.
            apart = {file.resolve() for file in find(held_out)[0]}
            self.files = [file for file in self.files if file.resolve() not in apart] or self.files
        self.findings = Findings()
        self._chosen = {str(role): name for role, name in (settings.data_fields or {}).items()}
        self._layouts: dict[tuple[str, ...], Layout] = {}

    @property
    def size_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.files)

    def __iter__(self) -> Iterator[Example]:
        self.findings, self._layouts = Findings(), {}
        for file in self.files:
            try:
                with unpacked(file) as stream:
                    yield from self._examples(file, stream)
            except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
                if reason := getattr(error, "strerror", None):
                    raise bad_data(f"Cannot read {file}: {reason}.", "Check its permissions.") from None
                raise _damaged(file, error) from None
        found = self.findings
        if found.skipped and not found.examples:
            raise bad_data(
                f"Every record is broken. {found.problems[0]}", "Correct the file, or name its fields."
            )
        if found.empty and not found.examples:
            raise bad_data(
                f"None of the {found.empty} record(s) in {self.pattern} has anything to learn from.",
                "Each needs a text, a completion or an assistant's turn.",
            )
        if not found.examples:
            raise bad_data(f"{self.pattern} is empty: it holds no text.")

    def blocks(self, characters: int) -> Iterator[list[Example]]:
        """Runs of examples of about that size."""
        block, size = [], 0
        for example in self:
            block.append(example)
            if (size := size + example.characters) >= characters:
                yield block
                block, size = [], 0
        if block:
            yield block

    def check(self) -> Findings:
        """Read the start, which shows most faults at once."""
        next(self.blocks(_CHECKED_CHARACTERS))
        return self.findings

    def _examples(self, file: Path, stream: IO[bytes]) -> Iterator[Example]:
        encoding = encoding_of(file, stream, self.settings.data_encoding)
        found, unit = self.findings, "line" if encoding else "row"

        def refusal(number: int, cause: Broken, skippable: bool) -> UsageError:
            problem, remedy = str(cause), "Correct it."
            if isinstance(cause, formats.Undecodable):
                problem, remedy = f"is not {str(encoding).upper().removesuffix('-SIG')}", _NAME_ENCODING
            elif isinstance(cause, Unclear) and not (skippable and found.examples):
                remedy = _NAME_FIELDS
            elif skippable:
                remedy = (
                    "Correct it, or skip such records with `--skip-bad` (`skip_bad_records` in node.toml)."
                )
            return bad_data(f"{file}, {unit} {number}, {problem}.", remedy)

        try:
            for number, record in self._records(file, stream, encoding):
                try:
                    example = record if isinstance(record, Example) else self._example(record)
                except Broken as cause:
                    if not self.settings.skip_bad_records:
                        raise refusal(number, cause, True) from None
                    found.skipped += 1
                    if len(found.problems) < _PROBLEMS_KEPT:
                        found.problems.append(refusal(number, cause, True).message)
                    continue
                if example.is_empty:
                    found.empty += 1
                else:
                    found.examples += 1
                    yield example
        except formats.Unreadable as fault:
            raise refusal(fault.line, fault.cause, False) from None

    def _records(self, file: Path, stream: IO[bytes], encoding: str | None) -> formats.Records:
        if encoding is None:
            self.findings.formats["parquet"] = None
            return formats.parquet_rows(stream, self._chosen, lambda error: _damaged(file, error))
        text = as_text(stream, encoding)
        opening = text.read(OPENING_CHARACTERS)
        text.seek(0)
        if not opening.strip(" \t\n\ufeff"):
            return iter(())
        format_ = self._format(file, opening)
        self.findings.encodings[encoding] = None
        if format_ in ("csv", "tsv"):
            header = tables.find_header(opening, self._chosen)
            self.findings.formats["tsv" if header.delimiter == "\t" else "csv"] = None
            return tables.rows(text, header, self._chosen)
        self.findings.formats[format_] = None
        if format_ == "json":
            return formats.json_values(text, self._chosen)
        return formats.json_lines(text) if format_ == "jsonl" else formats.passages(text)

    def _format(self, file: Path, opening: str) -> Format:
        named, opening = SUFFIXES.get(suffix(file), "text"), opening.lstrip(" \t\n\ufeff")
        if named == "parquet":
            raise _damaged(file, "it does not start as Parquet does")
        if named in ("json", "jsonl"):
            opening = "\n".join(
                dropwhile(
                    lambda line: line.startswith(formats.ASIDES) or not line.strip(), opening.split("\n")
                )
            )
        if named in ("json", "jsonl") or re.match(r'(\[\s*)?\{\s*"', opening):
            first, _, rest = opening.partition("\n")
            if opening.startswith("[") or first.strip() == "{":
                return "json"
            return "jsonl" if named == "jsonl" or (rest.strip() and _is_json(first)) else "json"
        return "csv" if named == "text" and tables.looks_like_a_table(opening, self._chosen) else named

    def _example(self, record: Any) -> Example:
        if isinstance(record, Broken):
            raise record
        if not isinstance(record, dict):
            raise Broken('is not a JSON object such as {"text": "..."}')
        names = tuple(record)
        if (layout := self._layouts.get(names)) is None:
            layout = layout_of(names, self._chosen)
            if len(self._layouts) < _LAYOUTS_KEPT:
                self._layouts[names] = layout
                self.findings.fields += [] if layout in self.findings.fields else [layout]
        return example_of(record, layout)


def _is_json(line: str) -> bool:
    try:
        json.loads(line, strict=False)
    except (ValueError, RecursionError):
        return False
    return True


def _damaged(file: Path, cause: object) -> UsageError:
    reason = printable(str(cause), 200).rstrip(".")
    return bad_data(f"{file} is damaged or cut short: {reason}.", "Copy or export it again.")
