"""Options and output that commands share."""

import json
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from p2pd.core.text import printable

HomeOption = Annotated[
    Path | None,
    typer.Option(
        "--home", metavar="DIR", help="The node's folder. Default: $P2PD_HOME, else ~/.local/state/p2pd."
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]
ForceOption = Annotated[bool, typer.Option("--force", help="Overwrite an existing output.")]
OwnerKeyOption = Annotated[
    Path | None,
    typer.Option("--owner-key", metavar="FILE", help="The owner's key, if it is not in the home."),
]


def say(line: str = "") -> None:
    print(printable(line), flush=True)


def warn(line: str) -> None:
    print(f"warning: {printable(line)}", file=sys.stderr)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Plain aligned columns, one line a row, so that `grep` and `awk` work on it."""
    lines = [list(header), *([printable("-" if cell is None else str(cell)) for cell in row] for row in rows)]
    widths = [max(len(line[column]) for line in lines) for column in range(len(header))]
    for line in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())
