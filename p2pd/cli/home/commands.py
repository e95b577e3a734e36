"""`p2pd init`, `join`, `run` and `config check`."""

import inspect
import shlex
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from p2pd.cli.common import HomeOption, address_option, path_option, print_rows, read_token, say, warn
from p2pd.cli.data_options import EncodingOption, FieldOption, SkipBadOption, reading_table
from p2pd.cli.home.create import (
    create,
    data_path,
    data_setting,
    model_paths,
    require_held_out,
    require_unused,
    script_words,
)
from p2pd.cli.home.ownership import instance_of, refuse_to_run_as_root
from p2pd.cli.home.planning import RunOptions, plan_run
from p2pd.cli.home.run_file import run_file_text
from p2pd.core.config import DataSettings, NodeSettings, RunFile
from p2pd.core.config_reader import check_settings, load_settings
from p2pd.core.errors import UsageError
from p2pd.core.home import Home
from p2pd.core.invite_tokens import Token
from p2pd.core.keys import Key
from p2pd.core.scripts import script_command
from p2pd.core.startup import importing
from p2pd.core.text import short
from p2pd.core.training_packages import require_training_packages
from p2pd.data.mixing import every_dataset

_no_file = partial(typer.Option, rich_help_panel="With no file")


def _node_table(
    data: Annotated[
        list[Path] | None,
        path_option(help="A file, folder or pattern to train on; `p2pd data` previews it. Repeatable."),
    ] = None,
    share: Annotated[
        list[float] | None, typer.Option(metavar="N", help="For each --data in turn, its share of the mix.")
    ] = None,
    eval_data: Annotated[Path | None, path_option(help="Held-out data, for each head's loss.")] = None,
    eval_split: Annotated[
        str | None, typer.Option(metavar="SHARE", help="Hold this much of the data out instead, as in 5%.")
    ] = None,
    field: FieldOption = None,
    skip_bad: SkipBadOption = False,
    encoding: EncodingOption = None,
    script: Annotated[
        str | None, typer.Option(metavar="COMMAND", help="Your own training script, for the daemon to run.")
    ] = None,
    devices: Annotated[
        str | None,
        typer.Option(
            metavar="LIST", help="One rank each, as in cuda:0,cuda:1. Default: every GPU, else cpu."
        ),
    ] = None,
    listen: Annotated[list[str] | None, address_option(help="Where to listen. Repeatable.")] = None,
    announce: Annotated[
        list[str] | None, address_option(help="Where peers can reach this node. Repeatable.")
    ] = None,
    bootstrap: Annotated[
        list[str] | None, address_option(help="A peer to dial, ending in /p2p/ID. Repeatable.")
    ] = None,
    proxy: Annotated[
        str | None,
        typer.Option(metavar="URL", help="An HTTP or SOCKS5 proxy to dial through. Default: $https_proxy."),
    ] = None,
    name: Annotated[str | None, typer.Option(metavar="TEXT", help="What peers see this node as.")] = None,
) -> dict[str, Any]:
    """The options that `init` and `join` share, as node.toml has them."""
    reading = reading_table(field, skip_bad, encoding) | ({"eval_split": eval_split} if eval_split else {})
    settings = check_settings(reading, DataSettings, "The options")
    table = reading | {"listen": listen, "announce": announce, "bootstrap": bootstrap, "name": name}
    table |= {
        "proxy": proxy,
        "script": script and script_words(script),
        "data": data_setting(data or [], share or [], settings),
        "eval_data": eval_data and data_path(eval_data, settings.replace(eval_split=None)),
        "devices": devices and [device.strip().lower() for device in devices.split(",")],
    }
    return {setting: value for setting, value in table.items() if value}


def _with_node_options(command: Callable[..., None]) -> Callable[..., None]:
    """Typer finds options in a signature, so show it those of `_node_table` in place of `**options`."""
    *own, home, _ = inspect.signature(command).parameters.values()
    options = inspect.signature(_node_table).parameters.values()
    command.__signature__ = inspect.Signature([*own, *options, home])  # type: ignore[attr-defined]
    return command


def _home_flag(home: Home) -> str:
    return "" if home == Home.locate() else f" --home {shlex.quote(str(home.path))}"


def _say_next(home: Home, *verbs: str) -> None:
    steps = [f"p2pd {verb}{_home_flag(home)}" for verb in verbs]
    if unit := instance_of(home):
        steps = [f"sudo {step}" for step in (f"systemctl enable --now {unit}", *steps[1:])]
    say("Next: " + ", then ".join(f"`{step}`" for step in steps) + ".")


@_with_node_options
def init(
    run_file: Annotated[
        Path | None,
        typer.Argument(metavar="[RUN.TOML]", help="The run's settings; see configs/. Or give --model."),
    ] = None,
    model: Annotated[
        str | None, _no_file("--model", metavar="MODEL", help="A hub id, a folder, or tiny.")
    ] = None,
    lora: Annotated[bool, _no_file("--lora", help="Train an adapter, and not every weight.")] = False,
    nf4: Annotated[bool, _no_file("--nf4", help="With --lora: hold the base in 4 bits.")] = False,
    epochs: Annotated[float | None, _no_file(metavar="N", help="Passes over all nodes' data.")] = None,
    work: Annotated[str | None, _no_file(metavar="AMOUNT", help="Or tokens in all, as in 10M.")] = None,
    duration: Annotated[str | None, _no_file(metavar="TIME", help="Or training time, as in 8h.")] = None,
    learning_rate: Annotated[float | None, _no_file(metavar="RATE", help="Default: by the job.")] = None,
    sequence_length: Annotated[int | None, _no_file(metavar="N", help="Default: by the data.")] = None,
    min_peers: Annotated[int | None, _no_file(metavar="N", help="Authors that a head needs.")] = None,
    patience: Annotated[
        int | None, _no_file(metavar="N", help="Stop after N held-out losses with no new low.")
    ] = None,
    run_name: Annotated[str | None, _no_file(metavar="TEXT", help="Default: after the model.")] = None,
    dry_run: Annotated[bool, _no_file("--dry-run", help="Found nothing, and print the run.toml.")] = False,
    home: HomeOption = None,
    **options: Any,
) -> None:
    """Found a run, with this node as its owner."""
    train = _given(learning_rate=learning_rate, sequence_length=sequence_length)
    rounds = _given(epochs=epochs, work=work, duration=duration, min_peers=min_peers, patience=patience)
    flags = _given(model=model, lora=lora, nf4=nf4, run_name=run_name, dry_run=dry_run) | train | rounds
    place = Home.locate(home)
    if run_file and flags:
        flag = next(iter(flags)).replace("_", "-")
        raise UsageError(
            "bad_setting", f"--{flag} is for a run with no file.", f"Put the setting in {run_file}."
        )
    if run_file:
        _found(place, load_settings(run_file, RunFile), run_file, _node_table(**options))
        return
    if not model:
        raise UsageError(
            "no_model", "Name the model to train.", "Give --model, or a run's file as in configs/."
        )
    table = _node_table(**options)
    if not dry_run:
        require_unused(place)  # before the model is looked at
    node = check_settings(table, NodeSettings, "The options")
    plan = plan_run(RunOptions(model, run_name, lora, nf4, train, rounds), node)
    if dry_run:
        print(run_file_text(plan.table, (f"{label}: {value}" for label, value in plan.rows)), end="")
    else:
        print_rows(
            [*plan.rows, ("settings", f"`p2pd config show{_home_flag(place)}` prints them as a run.toml")]
        )
    for warning in plan.warnings:
        warn(warning)
    if not dry_run:
        _found(place, check_settings(plan.table, RunFile, "The options"), Path("run.toml"), table)


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None and value is not False}


def _found(place: Home, settings: RunFile, run_file: Path, table: dict[str, Any]) -> None:
    table = table | model_paths(settings, run_file)
    if "data" in table and not settings.model:
        raise UsageError(
            "no_model",
            f"--data is for the built-in learner, and {run_file} has no [model] table.",
            "Add one, or leave --data out and attach your own script.",
        )
    if settings.start:
        raise UsageError(
            "bad_start",
            f"{run_file} starts from an earlier run, and a new home has none.",
            "Queue it with `p2pd next`, or name an export as `checkpoint` in [model].",
        )
    if settings.rounds.patience:
        require_held_out(
            check_settings(table, NodeSettings, "The options"), settings, "Stopping by `patience`"
        )
    owner = Key.generate()
    manifest = settings.manifest(owner.public)
    token = Token.issue(owner, manifest.id, name="owner", protocol=manifest.version)
    peer_id = create(place, token, table, (owner, manifest))
    say(f"Founded run {settings.name} ({short(manifest.id)}) in {place.path}, as peer {peer_id}.")
    if (needed := settings.rounds.min_peers) > 1:
        say(f"A round needs {needed} training nodes. `p2pd amend --min-peers N` changes that.")
    _say_next(place, "run", "invite")


@_with_node_options
def join(
    token: Annotated[
        str, typer.Argument(metavar="TOKEN", help="From `p2pd invite`. With -, it is read from stdin.")
    ],
    follow: Annotated[
        bool, typer.Option("--follow", help="Go on to the runs that the owner queues.")
    ] = False,
    home: HomeOption = None,
    **options: Any,
) -> None:
    """Join a run with an invite token."""
    invite, place = read_token(token), Home.locate(home)
    options["bootstrap"] = [*(options["bootstrap"] or ()), *invite.bootstrap]
    peer_id = create(place, invite, _node_table(**options) | _given(follow=follow))
    say(f"Joined run {short(invite.run)} in {place.path}, as peer {peer_id}.")
    _say_next(place, "run")


def run(home: HomeOption = None) -> None:
    """Run the daemon, until SIGTERM or Ctrl-C."""
    place = Home.locate(home)
    place.identity()  # fail before the slow imports
    refuse_to_run_as_root(place)
    settings = place.settings()
    if settings.data and not settings.script:
        require_training_packages()
    with importing():
        from p2pd.daemon.main import run as run_daemon

    run_daemon(place)


def config_check(
    file: Annotated[
        Path | None,
        typer.Argument(metavar="[FILE]", help="A run's file, or a node.toml. Default: this home's."),
    ] = None,
    home: HomeOption = None,
) -> None:
    """Check a settings file, and that the files it names are there."""
    if file and file.name != "node.toml":
        model_paths(load_settings(file, RunFile), file)
    else:
        place = Home(file.absolute().parent) if file else Home.locate(home)
        if file is None:
            place.identity()
        settings = place.settings()
        for dataset in every_dataset(settings):
            dataset.check()
        if settings.script:
            script_command(settings.script, place.path)
        file = place.settings_file
    say(f"{file} is valid.")
