"""`p2pd data` for people to read."""

import json
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from typing import Any

from p2pd.cli.common import print_rows, say
from p2pd.core.text import list_text, printable, size_text
from p2pd.data.examples import is_learnt, reasoning_of

_SHOWN_CHARACTERS = 200
_RUN_CHARACTERS = 1000
_IGNORED_SHOWN = 5


def print_survey(report: dict[str, Any]) -> None:
    print_rows(_summary_rows(report))
    for index, sample in enumerate(report["samples"]):
        say()
        say(f"Example {index + 1}" + ("" if index else " (* counts in the loss)"))
        if "rendered" not in report:
            print_rows(_sample_rows(sample))
            continue
        print_rows(_token_rows(report["rendered"][index], report["sequence_length"], sample))
        if rejected := report["rendered_rejected"][index]:
            say(f"Example {index + 1}, as rejected")
            print_rows(_token_rows(rejected, report["sequence_length"], sample))


def _summary_rows(report: dict[str, Any]) -> Iterator[tuple[str, str | None]]:
    def count(name: str, what: str) -> str | None:
        return f"{report[name]:,} {what}" if report[name] else None

    encodings = ", ".join(report["encodings"])
    yield "format", report["format"] + (f" ({encodings})" if encodings else "")
    for layout in report["fields"]:
        yield "fields", ", ".join(f"{role}={name}" for role, name in layout.items())
    yield "unused fields", ", ".join(report["unused_fields"]) or None
    yield "files", f"{len(report['files']):,}, {size_text(report['size_bytes'])}"
    yield "not read", list_text(report["ignored_files"], _IGNORED_SHOWN) or None
    yield "examples", f"{report['examples']:,}, with {report['characters']:,} characters"
    yield "pairs", count("pairs", "of a chosen and a rejected answer, for DPO")
    if "tokens" in report:
        length = report["sequence_length"]
        yield "tokens", f"{report['tokens']:,}, of which {report['work']:,} count in the loss"
        yield "lengths", ", ".join(f"{name} {value:,}" for name, value in report["lengths"].items())
        yield "truncated", f"{report['truncated']:,} at a sequence length of {length:,}"
        yield "cut off", count("cut_off", f"left out, with nothing to learn in the first {length:,} tokens")
    yield "empty", count("empty", "with nothing to learn from")
    yield "labelled false", count("labelled_false", "left out")
    yield "skipped", count("skipped", "broken")
    for problem in report["problems"]:
        yield "problem", problem
    yield "digest", report["digest"]


def _sample_rows(sample: dict[str, Any]) -> Iterator[tuple[str, str]]:
    rows = []
    for name, value in sample.items():
        if isinstance(value, str):
            rows.append((name != "prompt", name, value))
        elif name in ("messages", "chosen", "rejected"):
            rows += [
                (is_learnt(turn), turn["role"] if name == "messages" else name, _said(turn)) for turn in value
            ]
    for learnt, label, text in rows:
        yield f"{'*' if learnt else ' '} {label}", printable(text, _SHOWN_CHARACTERS)


def _said(turn: dict[str, Any]) -> str:
    thought, calls = reasoning_of(turn), turn.get("tool_calls")
    parts = thought and f"({thought})", turn["content"], calls and json.dumps(calls, ensure_ascii=False)
    return " ".join(filter(None, parts))


def _token_rows(
    tokens: list[dict[str, Any]], length: int, sample: dict[str, Any]
) -> Iterator[tuple[str, str]]:
    """A row for each run of tokens that count, or do not."""
    kept = len(tokens) if "text" in sample else length  # plain text flows on into the next row
    runs = [(counts, "token(s)", list(run)) for counts, run in groupby(tokens[:kept], itemgetter("counts"))]
    if cut := tokens[kept:]:
        runs.append((False, "cut", cut))
    for counts, what, run in runs:
        text = "".join(token["text"] for token in run)
        if len(text) > _RUN_CHARACTERS:  # its ends show where the template and the answer meet
            text = f"{text[: _RUN_CHARACTERS // 2]} [...] {text[-_RUN_CHARACTERS // 2 :]}"
        yield f"{'*' if counts else ' '} {len(run):,} {what}", text
