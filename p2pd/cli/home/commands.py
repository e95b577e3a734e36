"""Commands that make a home, and the one that runs it."""

from pathlib import Path
from typing import Annotated, Any

import typer

from p2pd.cli.common import HomeOption, read_token, say
from p2pd.cli.data import EncodingOption, FieldOption, SkipBadOption, reading_table
from p2pd.cli.home.create import create, data_path, model_paths, script_words
from p2pd.cli.home.ownership import instance_of, refuse_to_run_as_root
from p2pd.core.config import DataSettings, RunFile, check_settings, load_settings
from p2pd.core.errors import UsageError
from p2pd.core.home import Home
from p2pd.core.keys import Key
from p2pd.core.manifest import Manifest
from p2pd.core.startup import importing
from p2pd.core.text import short
from p2pd.core.tokens import Token

commands = typer.Typer()

DataOption = Annotated[
    Path | None,
    typer.Option(metavar="PATH", help="A file, folder or pattern to train on; `p2pd data` previews it."),
]
EvalDataOption = Annotated[
    Path | None, typer.Option(metavar="PATH", help="Held-out data, for each head's loss.")
]
ScriptOption = Annotated[
    str | None, typer.Option(metavar="COMMAND", help="Your own training script, for the daemon to run.")
]
DevicesOption = Annotated[
    str | None,
    typer.Option(metavar="LIST", help="One rank each, as in cuda:0,cuda:1. Default: every GPU, else cpu."),
]
ListenOption = Annotated[
    list[str] | None, typer.Option(metavar="ADDRESS", help="Where to listen. Repeatable.")
]
AnnounceOption = Annotated[
    list[str] | None, typer.Option(metavar="ADDRESS", help="Where peers can reach this node. Repeatable.")
]
BootstrapOption = Annotated[
    list[str] | None, typer.Option(metavar="ADDRESS", help="A peer to dial, ending in /p2p/ID. Repeatable.")
]
NameOption = Annotated[str | None, typer.Option(metavar="TEXT", help="What peers see this node as.")]


def _node_table(
    data: Path | None,
    eval_data: Path | None,
    reading: dict[str, Any],
    script: str | None,
    devices: str | None,
    **others: object,
) -> dict[str, Any]:
    settings = check_settings(reading, DataSettings, "The options")
    table = reading | {
        "script": script and script_words(script),
        "data": data and data_path(data, settings),
        "eval_data": eval_data and data_path(eval_data, settings),
        "devices": devices and [device.strip().lower() for device in devices.split(",")],
    }
    return {name: value for name, value in (table | others).items() if value}


def _say_next(home: Home, *verbs: str) -> None:
    flag = "" if home == Home.locate() else f" --home {home.path}"
    steps = [f"p2pd {verb}{flag}" for verb in verbs]
    if unit := instance_of(home):
        steps = [f"sudo {step}" for step in (f"systemctl enable --now {unit}", *steps[1:])]
    say("Next: " + ", then ".join(f"`{step}`" for step in steps) + ".")


@commands.command(rich_help_panel="Start", epilog="Example: p2pd init configs/lora.toml --data corpus.txt")
def init(
    run_file: Annotated[Path, typer.Argument(metavar="RUN.TOML", help="The run's settings; see configs/.")],
    data: DataOption = None,
    eval_data: EvalDataOption = None,
    field: FieldOption = None,
    skip_bad: SkipBadOption = False,
    encoding: EncodingOption = None,
    script: ScriptOption = None,
    devices: DevicesOption = None,
    listen: ListenOption = None,
    announce: AnnounceOption = None,
    bootstrap: BootstrapOption = None,
    name: NameOption = None,
    home: HomeOption = None,
) -> None:
    """Found a run, with this node as its owner."""
    settings = load_settings(run_file, RunFile)
    reading = reading_table(field, skip_bad, encoding)
    table = _node_table(
        data,
        eval_data,
        reading,
        script,
        devices,
        listen=listen,
        announce=announce,
        bootstrap=bootstrap,
        name=name,
    )
    table |= model_paths(settings, run_file)
    if data and not settings.model:
        raise UsageError(
            "no_model",
            f"--data is for the built-in learner, and {run_file} has no [model] table.",
            "Add one, or leave --data out and attach your own script.",
        )
    owner, place = Key.generate(), Home.locate(home)
    manifest = Manifest(owner=owner.public, settings=settings.shared())
    peer_id = create(place, Token.issue(owner, manifest.id, name="owner"), table, (owner, manifest))
    say(f"Founded run {settings.name} ({short(manifest.id)}) in {place.path}, as peer {peer_id}.")
    if (needed := settings.rounds.min_peers) > 1:
        say(f"A round needs {needed} training nodes. `p2pd amend --min-peers N` changes that.")
    _say_next(place, "run", "invite")


@commands.command(rich_help_panel="Start", epilog="Example: p2pd join - --data corpus.txt < token.txt")
def join(
    token: Annotated[
        str, typer.Argument(metavar="TOKEN", help="From `p2pd invite`. With -, it is read from stdin.")
    ],
    data: DataOption = None,
    eval_data: EvalDataOption = None,
    field: FieldOption = None,
    skip_bad: SkipBadOption = False,
    encoding: EncodingOption = None,
    script: ScriptOption = None,
    devices: DevicesOption = None,
    listen: ListenOption = None,
    announce: AnnounceOption = None,
    bootstrap: BootstrapOption = None,
    name: NameOption = None,
    home: HomeOption = None,
) -> None:
    """Join a run with an invite token."""
    invite, place = read_token(token), Home.locate(home)
    peers = [*(bootstrap or ()), *invite.bootstrap]
    reading = reading_table(field, skip_bad, encoding)
    peer_id = create(
        place,
        invite,
        _node_table(
            data,
            eval_data,
            reading,
            script,
            devices,
            listen=listen,
            announce=announce,
            bootstrap=peers,
            name=name,
        ),
    )
    say(f"Joined run {short(invite.run)} in {place.path}, as peer {peer_id}.")
    _say_next(place, "run")


@commands.command(rich_help_panel="Start")
def run(home: HomeOption = None) -> None:
    """Run the daemon, until SIGTERM or Ctrl-C."""
    place = Home.locate(home)
    place.identity()  # fail before the slow imports
    refuse_to_run_as_root(place)
    with importing():
        from p2pd.daemon.main import run as run_daemon

    run_daemon(place)
