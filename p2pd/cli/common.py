"""What all commands share: `--home`, `--json` and other options, and printing lines, rows and tables."""

import io
import json
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from p2pd.core.invite_tokens import MAX_TOKEN_CHARS, Token
from p2pd.core.text import as_text, printable

_LABEL_WIDTH = 15
_MAX_LINE = 1 << 16

HomeOption = Annotated[
    Path | None,
    typer.Option(
        "--home",
        metavar="DIR",
        readable=False,
        help="The node's folder. Default: $P2PD_HOME, else p2pd in $XDG_STATE_HOME or ~/.local/state.",
    ),
]
RunOption = Annotated[
    str | None,
    typer.Option(
        "--run", metavar="RUN", help="Another run of `p2pd runs`: its number or name, or `previous`."
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]
ForceOption = Annotated[bool, typer.Option("--force", help="Overwrite an existing output.")]
OwnerKeyOption = Annotated[
    Path | None,
    typer.Option("--owner-key", metavar="FILE", help="The owner's key, if it is not in the home."),
]
# Kinds of option that differ only in their help.
address_option = partial(typer.Option, metavar="ADDRESS")
path_option = partial(typer.Option, metavar="PATH")
time_option = partial(typer.Option, metavar="TIME")


def read_token(argument: str) -> Token:
    """`-` means stdin, which keeps the secret out of the shell's history."""
    if argument == "-":
        argument = as_text(io.BytesIO(sys.stdin.buffer.read(4 * MAX_TOKEN_CHARS))).read()
    return Token.parse(argument)


def say(line: str = "") -> None:
    print(printable(line, _MAX_LINE), flush=True)


def warn(line: str) -> None:
    print(f"warning: {printable(line)}", file=sys.stderr)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def _terminal_width() -> int | None:
    """None for a pipe or a file, which get everything uncut."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None


def print_rows(rows: Iterable[tuple[str, object]]) -> None:
    """Labels and values, without the values that are None. A terminal gets sentences wrapped."""
    width = _terminal_width()
    for label, value in rows:
        if value is not None:
            line = f"{label:<{_LABEL_WIDTH - 1}} {printable(str(value))}"
            if width and width > 2 * _LABEL_WIDTH and " " in str(value):
                indent = " " * _LABEL_WIDTH
                line = textwrap.fill(
                    line, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
                )
            print(line)


def table_lines(header: Sequence[str], rows: Iterable[Sequence[object]], width: int | None) -> list[str]:
    """Aligned columns. Those at the right that do not fit `width` are left out."""
    lines = [list(header), *([printable("-" if cell is None else str(cell)) for cell in row] for row in rows)]
    widths = [max(_cells(line[column]) for line in lines) for column in range(len(header))]
    while width and len(widths) > 1 and sum(widths) + 2 * (len(widths) - 1) > width:
        widths.pop()
    return ["  ".join(map(_padded, line, widths)).rstrip() for line in lines]


def _cells(text: str) -> int:
    """Its width on a terminal, where a Chinese letter takes two cells and an accent none."""
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def _padded(text: str, width: int) -> str:
    return text + " " * (width - _cells(text))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """One line a row, so that `grep` and `awk` work on it."""
    print("\n".join(table_lines(header, rows, _terminal_width())))
