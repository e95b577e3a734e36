"""The `p2pd` command: its list of verbs, and how failures become messages and exit codes."""

import io
import os
import sys
from importlib import import_module
from typing import Annotated

import typer

from p2pd import __version__
from p2pd.core.errors import P2pdError, UsageError
from p2pd.core.redaction import redacted
from p2pd.core.startup import importing
from p2pd.core.text import printable

# A panel of `--help`, a module of `p2pd.cli` and its functions, in the order in which a shell offers them.
_COMMANDS = (
    ("Start", "demo.story", "demo"),
    ("Start", "home.commands", "init join run"),
    ("Start", "members.commands", "invite"),
    ("Start", "runs.commands", "next_"),
    ("Inspect", "members.commands", "invites"),
    ("Inspect", "data", "data"),
    ("Inspect", "runs.commands", "runs"),
    ("Steer", "members.commands", "revoke"),
    ("Steer", "store.commands", "pin"),
    ("Steer", "steering.amend", "finish"),
    ("Inspect", "reports.commands", "status peers heads events top report"),
    ("Inspect", "store.commands", "verify"),
    ("Inspect", "doctor.commands", "doctor ping"),
    ("Inspect", "store.export", "export"),
    ("Inspect", "store.adapters", "adapters"),
    ("Steer", "steering.commands", "pause resume connect wait"),
    ("Steer", "steering.amend", "amend rollback"),
    ("Inspect", "chat", "chat"),
    ("Inspect", "trackers.command", "track"),
    ("Containers and batch jobs", "container.commands", "up health"),
    ("Tensor files", "tensors.commands", "inspect convert merge"),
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


def make_app(verb: str | None = None) -> typer.Typer:
    """With that verb alone, if it is one, so that a command does not wait for the others' imports."""
    made = typer.Typer(
        help="Train one model together on a few machines, with no coordinator.",
        epilog="Found a run: `p2pd init run.toml --data text.txt`, `p2pd run`, `p2pd invite`.\n\n"
        "Join one: `p2pd join TOKEN --data text.txt`, `p2pd run`.",
        no_args_is_help=True,
        context_settings={"help_option_names": ["-h", "--help"]},
        pretty_exceptions_enable=False,
    )
    made.callback()(_options)
    places = {
        function.removesuffix("_"): (panel, module, function)
        for panel, module, functions in _COMMANDS
        for function in functions.split()
    }
    for name in [verb] if verb in places else places:
        panel, module, function = places[name]
        example = f"Example: p2pd {name} {_EXAMPLES[name]}" if name in _EXAMPLES else None
        command = getattr(import_module(f"p2pd.cli.{module}"), function)
        settings = {"allow_extra_args": name == "up"}  # which refuses them itself
        made.command(name, rich_help_panel=panel, epilog=example, context_settings=settings)(command)
    if verb not in places:
        made.add_typer(_config_app(), name="config", rich_help_panel="Inspect")
    return made


def _config_app() -> typer.Typer:
    from p2pd.cli.home.commands import config_check
    from p2pd.cli.runs.commands import config_show

    config = typer.Typer(help="Check and write settings files.", no_args_is_help=True)
    config.command("check", epilog="Example: p2pd config check && sudo systemctl reload p2pd")(config_check)
    config.command("show", epilog="Example: p2pd config show > second.toml")(config_show)
    return config


def __getattr__(name: str) -> typer.Typer:
    """`app` has every verb, and is made only for those who ask for it."""
    if name != "app":
        raise AttributeError(name)
    return make_app()


def _show_version(asked: bool) -> None:
    if asked:
        print(f"p2pd {__version__}")
        raise typer.Exit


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
        with importing():
            app = make_app(sys.argv[1] if sys.argv[1:] else None)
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
    print(f"error: {printable(redacted(error.message))}", file=sys.stderr)
    if error.remedy:
        print(printable(redacted(error.remedy)), file=sys.stderr)
    sys.exit(error.exit_code)
