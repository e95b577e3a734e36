"""What `p2pd up` does before the daemon starts. It may be killed at any point, and run again."""

import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from typing import Any

import typer

from p2pd.cli.common import say, warn
from p2pd.cli.container import variables
from p2pd.cli.container.founding import init_arguments
from p2pd.cli.container.settings_file import apply_settings
from p2pd.cli.container.variables import INIT_ARGS, JOIN_ARGS, TOKEN, TOKEN_FILE
from p2pd.cli.home.ownership import make_folder, refuse_to_run_as_root
from p2pd.control.client import Client
from p2pd.core.config import NodeSettings
from p2pd.core.config_reader import check_settings
from p2pd.core.errors import P2pdError, UsageError
from p2pd.core.file_system import file_system_of
from p2pd.core.files import write_atomically
from p2pd.core.home import Home
from p2pd.core.invite_tokens import Token
from p2pd.core.lease import LEASE_S
from p2pd.core.lock import locked
from p2pd.core.redaction import may_hold_secret, redacted
from p2pd.core.training_packages import require_training_packages
from p2pd.data.mixing import every_dataset

_LOCK_WAIT_S = 2 * LEASE_S  # an NFS server keeps a dead machine's lock for 90 s
_POLL_S = 0.5
_UNFINISHED = "unfinished"  # a file in a home that is being made


def prepare(home: Home) -> None:
    """Everything that the environment alone can get wrong is refused before the home is touched."""
    variables.check_names()
    given = variables.given_settings()
    has_home = home.identity_file.exists()
    token = _token_for_old_home(home) if has_home else _token_for_new_home(home)
    if "data" in given:
        _require_trainer()
    if not has_home:
        _check_data(given)
        make_folder(home)
    refuse_to_run_as_root(home)
    with _wait_for_lock(home):
        if not home.identity_file.exists():
            _make_home(home, token, given)
        (home.path / _UNFINISHED).unlink(missing_ok=True)
        apply_settings(home, given, token.bootstrap if token else ())
    for dataset in every_dataset(home.settings()):
        dataset.check()


def _require_trainer() -> None:
    try:
        require_training_packages()
    except UsageError as error:
        remedy = f"Unset P2PD_DATA, or use the trainer's image. Outside a container: {error.remedy}"
        raise UsageError(error.reason, error.message, remedy) from None


def _check_data(given: dict[str, Any]) -> None:
    for dataset in every_dataset(check_settings(given, NodeSettings, "The P2PD_ variables")):
        dataset.check()


def _token_for_new_home(home: Home) -> Token | None:
    """None if the node is to found a run."""
    token, founds = variables.given_token(), bool(variables.arguments(INIT_ARGS))
    if token and founds:
        raise UsageError(
            "bad_setting",
            f"A token and {INIT_ARGS} are both given.",
            "Keep the token to join a run, or the other to found one.",
        )
    if not token and not founds:
        file = variables.value_of(TOKEN_FILE)
        lack = f"{TOKEN_FILE} names {file}, which is missing or empty" if file else "no token is given"
        raise UsageError(
            "no_home",
            f"{home.path} is not a p2pd home, and {lack}.",
            f"Set {TOKEN} or {TOKEN_FILE} to join a run, or {INIT_ARGS} to found one."
            " If this node has joined before, mount its volume.",
        )
    return token


def _token_for_old_home(home: Home) -> Token | None:
    """A member needs none, but a new one may tell where its peers have moved."""
    owner = home.identity().owner
    try:
        token = variables.given_token()
    except (P2pdError, OSError) as error:
        warn(redacted(f"The token is passed over, since this node has joined already. {error}"))
        return None
    if token and token.owner != owner:
        raise UsageError(
            "wrong_run",
            f"The token is for another run than the one in {home.path}.",
            "To join that too, set P2PD_HOME to a new folder. Nothing was changed.",
        )
    return token


def _wait_for_lock(home: Home) -> ExitStack:
    """The daemon before this one may still be leaving, or its machine may have died with the lease."""
    held, began, has_said = ExitStack(), time.monotonic(), False
    while True:
        try:
            held.enter_context(locked(home))
            return held
        except P2pdError as error:
            is_taken = error.reason in ("already_running", "home_elsewhere")
            if not is_taken or time.monotonic() - began > _LOCK_WAIT_S or _daemon_answers(home):
                raise
            if not has_said:
                say(f"{error.message} Waiting up to {_LOCK_WAIT_S:g} s for that to end.")
            has_said = True
        time.sleep(_POLL_S)


def _daemon_answers(home: Home) -> bool:
    with suppress(P2pdError), Client(home) as client:
        return bool(client.status())
    return False


def _make_home(home: Home, token: Token | None, given: dict[str, Any]) -> None:
    unfinished = home.path / _UNFINISHED
    ledger = [home.ledger_file.with_name(home.ledger_file.name + end) for end in ("", "-wal", "-shm")]
    made = [home.node_key_file, home.owner_key_file, home.settings_file, *ledger]
    if unfinished.exists():  # no peer has heard of these keys
        for file in made:
            file.unlink(missing_ok=True)
    elif not any(file.exists() for file in made):  # else they are a damaged home's, and the command refuses
        write_atomically(unfinished, b"")
    try:
        if token:
            _run_command(home, ["join", "-", *variables.arguments(JOIN_ARGS)], token.text())
        else:
            _run_command(home, ["init", *init_arguments(given)], "")
        if not home.identity_file.exists():
            variable = JOIN_ARGS if token else INIT_ARGS
            raise UsageError("no_home", f"{variable} made no home.", "Leave out --dry-run and --help.")
    except (typer.Exit, UsageError):
        if not any(file.exists() for file in made):
            unfinished.unlink(missing_ok=True)
        raise
    if file_system_of(home.path) == "overlay":
        loss = "it joins as a new node" if token else "the owner's key is lost"
        warn(f"{home.path} is on no volume. Once this container is removed, {loss}. Mount one there.")


def _run_command(home: Home, arguments: list[str], stdin: str) -> None:
    command = [sys.executable, "-P", "-m", "p2pd", *arguments, "--home", str(home.path)]
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, errors="replace", check=False)
    for line in done.stdout.splitlines():
        if not line.startswith("Next: "):  # which is what this command goes on to do
            say(redacted(line))
    print(_without_passwords(done.stderr, arguments), end="", file=sys.stderr)
    if done.returncode:
        raise typer.Exit(max(done.returncode, 1))


def _without_passwords(complaint: str, arguments: list[str]) -> str:
    """A usage error quotes the argument, and may break it over several lines of a box."""
    if complaint.startswith("Usage:") and any(map(may_hold_secret, arguments)):
        variable = JOIN_ARGS if arguments[0] == "join" else INIT_ARGS
        return f"error: `p2pd {arguments[0]}` does not take {variable}.\nSee `p2pd {arguments[0]} --help`.\n"
    return redacted(complaint)
