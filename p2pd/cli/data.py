"""`p2pd data`, and the options that say how data is read."""

import json
from collections.abc import Iterator
from typing import Annotated, Any

import typer
from blake3 import blake3

from p2pd.cli.common import JsonOption, print_json, print_rows, say
from p2pd.core.canonical import pack
from p2pd.core.config import DataSettings, check_settings
from p2pd.core.errors import UsageError
from p2pd.core.files import expanded
from p2pd.core.text import printable, size_text
from p2pd.data.dataset import Dataset
from p2pd.data.examples import Example

FieldOption = Annotated[
    list[str] | None,
    typer.Option(metavar="ROLE=NAME", help="Which field to learn from, as in text=body. Repeatable."),
]
SkipBadOption = Annotated[bool, typer.Option("--skip-bad", help="Skip and count broken records.")]
EncodingOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="For files that are not Unicode, as in cp1252.")
]

_SHOWN_CHARACTERS = 200
_IGNORED_SHOWN = 5


def reading_table(field: list[str] | None, skip_bad: bool, encoding: str | None) -> dict[str, Any]:
    """These options as node.toml has them."""
    fields = {}
    for each in field or ():
        role, equals, name = each.partition("=")
        role, name = (role.strip().lower(), name) if equals else ("text", each)
        if role in fields:
            raise UsageError("bad_setting", f"--field names `{role}` twice.", "Give each role one field.")
        fields[role] = name
    table = {"data_fields": fields, "skip_bad_records": skip_bad, "data_encoding": encoding}
    return {name: value for name, value in table.items() if value}


def survey(dataset: Dataset, samples: int) -> dict[str, Any]:
    hasher, characters, first = blake3(), 0, list[Example]()
    for example in dataset:
        if example.kind in ("passage", "ending"):
            example = Example("text", example.value.strip("\n"))
        hasher.update(pack(example))
        characters += example.characters
        if len(first) < samples:
            first.append(example)
    found = dataset.summary
    return {
        "format": "+".join(found.formats),
        "encodings": list(found.encodings),
        "fields": found.fields,
        "files": [str(file) for file in dataset.files],
        "ignored_files": [str(file) for file in dataset.ignored],
        "size_bytes": dataset.size_bytes,
        "examples": found.examples,
        "characters": characters,
        "empty": found.empty,
        "skipped": found.skipped,
        "problems": found.problems,
        "samples": [example.record for example in first],
        "digest": hasher.hexdigest(),
    }


def _sample_rows(sample: dict[str, Any]) -> Iterator[tuple[str, str]]:
    turns = [
        (turn["role"], turn["content"] or json.dumps(turn.get("tool_calls", "")))
        for turn in sample.get("messages", ())
    ]
    for role, text in turns or sample.items():
        learnt = role in ("text", "completion", "assistant")
        yield f"{'*' if learnt else ' '} {role}", printable(text, _SHOWN_CHARACTERS)


def data(
    path: Annotated[str, typer.Argument(metavar="PATH", help="A file, a folder or a quoted pattern.")],
    field: FieldOption = None,
    skip_bad: SkipBadOption = False,
    encoding: EncodingOption = None,
    samples: Annotated[int, typer.Option(min=0, max=1000, metavar="N", help="Examples to show.")] = 3,
    json: JsonOption = False,
) -> None:
    """Read data as training would, check every record, and show what it holds. Needs no home."""
    settings = check_settings(reading_table(field, skip_bad, encoding), DataSettings, "The options")
    report = survey(Dataset(str(expanded(path)), settings), samples)
    if json:
        print_json(report)
        return
    ignored, encodings = report["ignored_files"], ", ".join(report["encodings"])
    unshown = f" and {len(ignored) - _IGNORED_SHOWN} more" if len(ignored) > _IGNORED_SHOWN else ""
    print_rows(
        [
            ("format", report["format"] + (f" ({encodings})" if encodings else "")),
            *(("fields", ", ".join(map("=".join, layout.items()))) for layout in report["fields"]),
            ("files", f"{len(report['files']):,}, {size_text(report['size_bytes'])}"),
            ("not read", (", ".join(ignored[:_IGNORED_SHOWN]) + unshown) if ignored else None),
            ("examples", f"{report['examples']:,}, with {report['characters']:,} characters"),
            ("empty", f"{report['empty']:,} with nothing to learn from" if report["empty"] else None),
            ("skipped", f"{report['skipped']:,} broken" if report["skipped"] else None),
            *(("problem", problem) for problem in report["problems"]),
            ("digest", report["digest"]),
        ]
    )
    for number, sample in enumerate(report["samples"], 1):
        say()
        say(f"Example {number}" + (" (* counts in the loss)" if number == 1 else ""))
        print_rows(_sample_rows(sample))
