"""A file, a folder or a pattern as one stream of examples."""

import json
import lzma
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, TextIO

from p2pd.core.config import DataSettings
from p2pd.core.errors import UsageError
from p2pd.core.text import as_text, printable
from p2pd.data import files, formats, tables
from p2pd.data.examples import Broken, Example, FieldLayout, Unclear, example_of, layout_of
from p2pd.data.files import DataFormat, bad_data, find

_CHECKED_CHARACTERS = 1 << 20
_PROBLEMS_KEPT = 5
_LAYOUTS_KEPT = 1024
_SKIP_BAD = "Correct it, or skip such records with `--skip-bad` (`skip_bad_records` in node.toml)."
_NAME_FIELDS = (
    "Name the ones to learn from, as in `--field text=NAME` or `--field prompt=NAME --field completion=NAME`."
    " In node.toml that is `data_fields`."
)
_NAME_ENCODING = (
    "Save it as UTF-8, or name its encoding: `--encoding cp1252` reads what Windows saves in Western"
    " languages. In node.toml that is `data_encoding`."
)


@dataclass
class ReadSummary:
    """What reading has met so far."""

    examples: int = 0
    skipped: int = 0
    empty: int = 0
    problems: list[str] = field(default_factory=list)  # of the first few that were skipped
    formats: dict[DataFormat, None] = field(default_factory=dict)
    encodings: dict[str, None] = field(default_factory=dict)
    fields: list[FieldLayout] = field(default_factory=list)


class Dataset:
    """A pattern's files. Iterating raises `UsageError` at a broken record, unless the settings skip those."""

    def __init__(self, pattern: str, settings: DataSettings, held_out: str | None = None) -> None:
        self.pattern, self.settings, self.held_out = pattern, settings, held_out
        self.files, self.ignored = find(pattern)
        if held_out:
            # A folder often holds its own test split, which training must not see.
            apart = {file.resolve() for file in find(held_out)[0]}
            self.files = [file for file in self.files if file.resolve() not in apart] or self.files
        self.summary = ReadSummary()
        self._chosen = {str(role): name for role, name in (settings.data_fields or {}).items()}
        self._layouts: dict[tuple[str, ...], FieldLayout] = {}

    @property
    def size_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.files)

    def __iter__(self) -> Iterator[Example]:
        self.summary, self._layouts = ReadSummary(), {}
        for file in self.files:
            try:
                with files.unpacked(file) as stream:
                    yield from self._examples(file, stream)
            except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
                if reason := getattr(error, "strerror", None):
                    raise bad_data(f"Cannot read {file}: {reason}.", "Check its permissions.") from None
                raise _damaged(file, error) from None
        found = self.summary
        if found.skipped and not found.examples:
            remedy = "Correct the file, or name its fields."
            raise bad_data(f"Every record is broken. {found.problems[0]}", remedy)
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

    def check(self) -> ReadSummary:
        """Read the start, which shows most faults at once."""
        next(self.blocks(_CHECKED_CHARACTERS))
        return self.summary

    def _examples(self, file: Path, stream: IO[bytes]) -> Iterator[Example]:
        text = None if files.is_parquet(file, stream) else as_text(stream, self.settings.data_encoding)
        found = self.summary

        def refusal(number: int, cause: Broken, skippable: bool) -> UsageError:
            problem, remedy = str(cause), "Correct it."
            if text and isinstance(cause, formats.Undecodable):
                problem, remedy = f"is not {text.encoding.upper().removesuffix('-SIG')}", _NAME_ENCODING
            elif isinstance(cause, Unclear) and not (skippable and found.examples):
                remedy = _NAME_FIELDS
            elif skippable:
                remedy = _SKIP_BAD
            return bad_data(f"{file}, {'line' if text else 'row'} {number}, {problem}.", remedy)

        try:
            for number, record in self._records(file, stream, text):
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

    def _records(self, file: Path, stream: IO[bytes], text: TextIO | None) -> formats.NumberedRecords:
        if text is None:
            self.summary.formats["parquet"] = None
            return formats.parquet_rows(stream, self._chosen)
        opening = text.read(files.OPENING_CHARACTERS)
        text.seek(0)
        if not opening.strip(" \t\n\ufeff"):
            return iter(())
        format_ = self._format(file, opening)
        self.summary.encodings[text.encoding] = None
        if format_ in ("csv", "tsv"):
            header = tables.find_header(opening, self._chosen)
            self.summary.formats["tsv" if header.delimiter == "\t" else "csv"] = None
            return tables.rows(text, header, self._chosen)
        self.summary.formats[format_] = None
        if format_ == "json":
            return formats.json_values(text, self._chosen)
        return formats.json_lines(text) if format_ == "jsonl" else formats.passages(text)

    def _format(self, file: Path, opening: str) -> DataFormat:
        named = files.SUFFIXES.get(files.suffix(file), "text")
        opening = opening.lstrip(" \t\n\ufeff")
        if named == "parquet":
            raise _damaged(file, "it does not start as Parquet does")
        if named not in ("json", "jsonl") and not re.match(r'(\[\s*)?\{\s*"', opening):
            return "csv" if named == "text" and tables.looks_like_a_table(opening, self._chosen) else named
        lines = (line for line in opening.split("\n") if line.strip())
        first = next((line for line in lines if not line.startswith(formats.ASIDES)), "")
        if first.startswith("[") or first.strip() == "{":
            return "json"
        has_more = next(lines, None) is not None
        return "jsonl" if named == "jsonl" or (has_more and _is_json(first)) else "json"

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
                if layout not in self.summary.fields:
                    self.summary.fields.append(layout)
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
