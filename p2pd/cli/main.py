"""The `p2pd` command: its list of verbs, and how failures become messages and exit codes."""

import io
import os
import sys

import typer

from p2pd.cli import amend, demo, diagnose, export, files, keep, members, reports, setup
from p2pd.core.errors import P2pdError
from p2pd.core.text import printable

app = typer.Typer(
    help="Train one model together on a few machines, with no coordinator.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for group in (demo, setup, members, reports, keep, diagnose, amend, export, files):
    app.add_typer(group.commands)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may not fit the terminal's encoding
    try:
        app(prog_name="p2pd")
    except P2pdError as error:
        _fail(error)
    except BrokenPipeError:
        # The reader left, as `head` does. Keep Python from failing again when it flushes.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        _fail(
            P2pdError(
                "os_error",
                f"{place}{error.strerror or error}.",
                "Check the path, permissions and free space.",
            )
        )


def _fail(error: P2pdError) -> None:
    print(f"error: {printable(error.message)}", file=sys.stderr)
    if error.remedy:
        print(printable(error.remedy), file=sys.stderr)
    sys.exit(error.exit_code)
