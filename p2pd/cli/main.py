"""The `p2pd` command: its list of verbs, and how failures become messages and exit codes."""

import io
import os
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from p2pd import __version__
from p2pd.cli.chat import chat
from p2pd.cli.container.commands import health, up
from p2pd.cli.data import data
from p2pd.cli.demo.story import demo
from p2pd.cli.doctor.commands import doctor, ping
from p2pd.cli.home.commands import config_check, init, join, run
from p2pd.cli.members.commands import invite, invites, revoke
from p2pd.cli.reports.commands import events, heads, peers, report, status, top
from p2pd.cli.runs.commands import config_show, next_, runs
from p2pd.cli.steering.amend import amend, finish, rollback
from p2pd.cli.steering.commands import connect, pause, resume, wait
from p2pd.cli.store.adapters import adapters
from p2pd.cli.store.commands import pin, verify
from p2pd.cli.store.export import export
from p2pd.cli.tensors.commands import convert, inspect, merge
from p2pd.cli.trackers.command import track
from p2pd.core.errors import P2pdError, UsageError
from p2pd.core.text import printable

# Each with its panel in `--help`, in the order in which a shell offers them.
_COMMANDS: tuple[tuple[str, list[Callable[..., None]]], ...] = (
    ("Start", [demo, init, join, run, invite]),
    ("Start", [next_]),
    ("Inspect", [invites, data, runs]),
    ("Steer", [revoke, pin, finish]),
    ("Inspect", [status, peers, heads, events, top, report, verify, doctor, ping, export, adapters]),
    ("Steer", [pause, resume, connect, wait, amend, rollback]),
    ("Inspect", [chat, track]),
    ("Containers and batch jobs", [up, health]),
    ("Tensor files", [inspect, convert, merge]),
)
_EXAMPLES = {
    "init": "--model HuggingFaceTB/SmolLM2-135M-Instruct --lora --epochs 3 --data chats.jsonl",
    "next": "second.toml third.toml",
    "join": "- --data corpus.txt < token.txt",
    "data": "'chats/*.jsonl.gz'",
    "peers": "Xq3ZkP9a",
    "events": "--follow --json | jq .name",
    "report": "runs.html --run 1 --run 2",
    "chat": "--head best --base",
    "track": "mlflow --to http://localhost:5000 --follow",
    "connect": "b.example.org:4710/p2p/12D3KooW...",
    "wait": "--round 100 && p2pd export out/",
}

app = typer.Typer(
    help="Train one model together on a few machines, with no coordinator.",
    epilog="Found a run: `p2pd init run.toml --data text.txt`, `p2pd run`, `p2pd invite`.\n\n"
    "Join one: `p2pd join TOKEN --data text.txt`, `p2pd run`.",
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"]},
    pretty_exceptions_enable=False,
)
for panel, commands in _COMMANDS:
    for command in commands:
        name = command.__name__.removesuffix("_")
        example = f"Example: p2pd {name} {_EXAMPLES[name]}" if name in _EXAMPLES else None
        app.command(name, rich_help_panel=panel, epilog=example)(command)
config = typer.Typer(help="Check and write settings files.", no_args_is_help=True)
config.command("check", epilog="Example: p2pd config check && sudo systemctl reload p2pd")(config_check)
config.command("show", epilog="Example: p2pd config show > second.toml")(config_show)
app.add_typer(config, name="config", rich_help_panel="Inspect")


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
    except ModuleNotFoundError as error:
        from p2pd.core.training_packages import is_for_training, light_install_error

        if not is_for_training(error.name or ""):
            raise
        _fail(light_install_error(error.name or ""))
    except BrokenPipeError:
        # The reader left, as `head` does. Keep Python from failing again when it flushes.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        message = f"{place}{error.strerror or error}."
        _fail(P2pdError("os_error", message, "Check the path, permissions and free space."))


def _fail(error: P2pdError) -> None:
    print(f"error: {printable(error.message)}", file=sys.stderr)
    if error.remedy:
        print(printable(error.remedy), file=sys.stderr)
    sys.exit(error.exit_code)
