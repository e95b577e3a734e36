"""The `p2pd` command: its list of verbs, and how failures become messages and exit codes."""

import io
import os
import sys
from typing import Annotated

import typer

from p2pd import __version__
from p2pd.cli import data, demo
from p2pd.cli.doctor import commands as doctor
from p2pd.cli.home import commands as setup
from p2pd.cli.home import config
from p2pd.cli.members import commands as members
from p2pd.cli.reports import commands as reports
from p2pd.cli.steering import amend
from p2pd.cli.steering import commands as steer
from p2pd.cli.store import commands as store
from p2pd.cli.store import export
from p2pd.cli.tensors import commands as tensors
from p2pd.core.errors import P2pdError, UsageError
from p2pd.core.text import printable

app = typer.Typer(
    help="Train one model together on a few machines, with no coordinator.",
    epilog="Found a run: `p2pd init run.toml --data text.txt`, `p2pd run`, `p2pd invite`.\n\n"
    "Join one: `p2pd join TOKEN --data text.txt`, `p2pd run`.",
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"]},
    pretty_exceptions_enable=False,
)
for group in (demo, setup, members, data, reports, store, doctor, config, steer, amend, export, tensors):
    app.add_typer(group.commands)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"p2pd {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
    home: Annotated[str | None, typer.Option(hidden=True)] = None,
) -> None:
    if home is not None:
        raise UsageError(
            "misplaced_option", "--home goes after the command.", "Write `p2pd status --home DIR`."
        )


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
