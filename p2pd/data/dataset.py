"""A file, a folder or a pattern as one stream of examples."""

import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import IO, Any, TextIO

from p2pd.core.config import DataSettings
from p2pd.core.errors import UsageError
from p2pd.core.text import as_text, printable
from p2pd.data import files, formats, tables
from p2pd.data.examples import EXTRA, Broken, Example, misfit
from p2pd.data.files import DataFormat, bad_data, find
from p2pd.data.layouts import FieldLayout, Unclear, layout_of, layouts
from p2pd.data.records import RecordReader
from p2pd.data.split import draw_of, split_bound
from p2pd.data.turns import truth_of

_CHECKED_CHARACTERS = 1 << 20
PROBLEMS_KEPT = 5
_LAYOUTS_KEPT = 1024
_NAMES_KEPT = 100
_LABELS_SAMPLED = 1000
SKIP_BAD = "Correct it, or skip such records with `--skip-bad` (`skip_bad_records` in node.toml)."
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
    pairs: int = 0
    labelled_false: int = 0
    problems: list[str] = field(default_factory=list)  # of the first few that were skipped
    formats: dict[DataFormat, None] = field(default_factory=dict)
    encodings: dict[str, None] = field(default_factory=dict)
    fields: list[FieldLayout] = field(default_factory=list)
    unused_fields: dict[str, None] = field(default_factory=dict)
    message_fields: dict[str, None] = field(default_factory=dict)  # which only a template can use

    def unused(self, is_in_template: Callable[[str], bool] = lambda _: False) -> list[str]:
        of_messages = [f"messages.{name}" for name in self.message_fields if not is_in_template(name)]
        return [*self.unused_fields, *of_messages]


class Dataset:
    """A pattern's files. Iterating raises `UsageError` at a broken record, unless the settings skip those.

    It leaves out the files that `held_out` names, and the examples that `eval_split` holds out. With
    `evaluating`, it has only those examples.
    """

    def __init__(
        self, pattern: str, settings: DataSettings, held_out: str | None = None, *, evaluating: bool = False
    ) -> None:
        self.pattern, self.settings, self.held_out = pattern, settings, held_out
        self._evaluating = evaluating
        self._has_binary_labels: dict[Path, bool] = {}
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
            except MemoryError:
                raise bad_data(f"{file} needs more memory to unpack than there is.", "Unpack it.") from None
        self._require_examples()

    def _require_examples(self) -> None:
        found = self.summary
        if found.labelled_false and not found.examples:
            raise bad_data(
                f"Every record in {self.pattern} is labelled false.", "Only those labelled true are learnt."
            )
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
        self.start()
        return self.summary

    def start(self) -> list[Example]:
        """The examples of about the first megabyte."""
        share = self.settings.eval_split if self._evaluating else None
        return next(self.blocks(int(_CHECKED_CHARACTERS * (share or 1))))

    def notices(self, is_in_template: Callable[[str], bool]) -> list[str]:
        """What reading has passed over so far, though nothing was wrong with it."""
        notices = []
        if unused := self.summary.unused(is_in_template):
            notices.append(f"These fields of {self.pattern} are not used: {', '.join(unused)}.")
        if self.summary.labelled_false:
            notices.append(f"The records in {self.pattern} that are labelled false are left out.")
        return notices

    def _examples(self, file: Path, stream: IO[bytes]) -> Iterator[Example]:
        text = self._text(file, stream)
        found = self.summary
        place = f"{printable(str(file))}, {'line' if text else 'row'}"

        def refusal(number: int, cause: Broken, skippable: bool) -> UsageError:
            problem, remedy = str(cause), "Correct it."
            if text and isinstance(cause, formats.Undecodable):
                problem, remedy = f"is not {text.encoding.upper().removesuffix('-SIG')}", _NAME_ENCODING
            elif isinstance(cause, Unclear) and not (skippable and found.examples):
                remedy = _NAME_FIELDS
            elif skippable:
                remedy = SKIP_BAD
            return bad_data(f"{place} {number}, {problem}.", remedy)

        try:
            for number, record in self._records(file, stream, text):
                try:
                    example = record if isinstance(record, Example) else self._example(record, file, not text)
                except Broken as cause:
                    if not self.settings.skip_bad_records:
                        raise refusal(number, cause, True) from None
                    found.skipped += 1
                    if len(found.problems) < PROBLEMS_KEPT:
                        found.problems.append(refusal(number, cause, True).message)
                    continue
                if example is None:
                    found.labelled_false += 1
                elif example.is_empty:
                    found.empty += 1
                elif self._is_held_out(example) == self._evaluating:
                    found.examples += 1
                    found.pairs += int(example.is_pair)
                    yield example._replace(origin=f"{place} {number}") if example.is_chat else example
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

    def _example(self, record: Any, file: Path, columnar: bool) -> Example | None:
        """None if its answer is labelled false."""
        if isinstance(record, Broken):
            raise record
        if not isinstance(record, dict):
            raise Broken('is not a JSON object such as {"text": "..."}')
        layout = self._layout(record)
        reader = RecordReader(record, layout, columnar=columnar)
        verdict = self._verdict(record, layout, file) if "label" in layout else None
        if verdict is False:
            return None
        example = reader.example()
        used = reader.used | {layout["label"]} if verdict else reader.used
        if len(used) < len(record):
            # A field of the layout that is null is merely absent.
            absent = {name for name in layout.values() if record[name] in (None, "")}
            _note(self.summary.unused_fields, (name for name in record if name not in used | absent))
        if example.is_chat:
            extra = (name for turn in example.turns for name in turn.get(EXTRA, ()) if name != "content")
            _note(self.summary.message_fields, extra)
        return example

    def _layout(self, record: dict[str, Any]) -> FieldLayout:
        """If all of its fields leave that unclear, those that are null do not count."""
        with suppress(Unclear):
            layout = self._layout_of(tuple(record))
            if "chosen" not in layout or record[layout["chosen"]] is not None:
                return layout
        with suppress(Unclear):
            return self._layout_of(tuple(name for name, value in record.items() if value is not None))
        return self._layout_of(tuple(record))

    def _layout_of(self, names: tuple[str, ...]) -> FieldLayout:
        if (layout := self._layouts.get(names)) is None:
            layout = layout_of(names, self._chosen)
            if len(self._layouts) < _LAYOUTS_KEPT and len(names) < _LAYOUTS_KEPT:
                self._layouts[names] = layout
                # A label that nobody named may turn out to be an unused field.
                shown = {
                    role: name for role, name in layout.items() if role != "label" or role in self._chosen
                }
                if shown not in self.summary.fields:
                    self.summary.fields.append(shown)
        return layout

    def _verdict(self, record: dict[str, Any], layout: FieldLayout, file: Path) -> bool | None:
        """None if the label is no verdict on the answer, but something like its topic."""
        label = record[layout["label"]]
        verdict = truth_of(label)
        if "label" in self._chosen and verdict is None:
            raise misfit(label, self._chosen["label"], "true or false")
        if verdict is None or "label" in self._chosen or truth_of(label, digits=False) is not None:
            return verdict
        if "text" in layout:
            return None  # its 0 and 1 are classes, as in a file of reviews
        # 0 and 1 may as well be the first two of several classes.
        if file not in self._has_binary_labels:
            self._has_binary_labels[file] = not self._chosen and self._labels_are_binary(file)
        return verdict if self._has_binary_labels[file] else None

    def _labels_are_binary(self, file: Path) -> bool:
        with files.unpacked(file) as stream, suppress(formats.Unreadable):
            for _, record in islice(self._records(file, stream, self._text(file, stream)), _LABELS_SAMPLED):
                ways = layouts(record, {}) if isinstance(record, dict) else []
                labels = (record[way["label"]] for way in ways if "label" in way)
                if any(label not in (None, "") and truth_of(label) is None for label in labels):
                    return False
        return True

    def _is_held_out(self, example: Example) -> bool:
        return self._split_bound is not None and draw_of(example) < self._split_bound

    @cached_property
    def _split_bound(self) -> float | None:
        if not (share := self.settings.eval_split):
            return None
        whole = Dataset(self.pattern, self.settings.replace(eval_split=None), self.held_out)
        return split_bound(whole, share, self.pattern)

    def _text(self, file: Path, stream: IO[bytes]) -> TextIO | None:
        return None if files.is_parquet(file, stream) else as_text(stream, self.settings.data_encoding)


def _note(kept: dict[str, None], names: Iterable[str]) -> None:
    for name in islice(names, _NAMES_KEPT):
        if len(kept) < _NAMES_KEPT:
            kept[printable(name, 80)] = None


def _is_json(line: str) -> bool:
    try:
        json.loads(line, strict=False)
    except (ValueError, RecursionError):
        return False
    return True


def _damaged(file: Path, cause: object) -> UsageError:
    reason = printable(str(cause), 200).rstrip(".")
    return bad_data(f"{file} is damaged or cut short: {reason}.", "Copy or export it again.")
