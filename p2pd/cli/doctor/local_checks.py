"""What `p2pd doctor` checks on this machine: permissions, disk, genesis and data."""

import os
import shlex
import shutil
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from p2pd.core.config import NodeSettings
from p2pd.core.errors import P2pdError
from p2pd.core.home import Home
from p2pd.core.scripts import script_command
from p2pd.core.text import size_text
from p2pd.data.dataset import Dataset
from p2pd.store.store import Store

CheckOutcome = Literal["ok", "warn", "fail"]

LEAST_FREE_BYTES = 64 << 20
ROOMY_BYTES = 1 << 30

_HEADS_OF_ROOM = 8  # two heads with their momentum, and a round's candidates


@dataclass(frozen=True)
class Check:
    """One line of the doctor's report, and what to do about it."""

    name: str
    outcome: CheckOutcome
    message: str
    remedy: str = ""
    reason: str | None = None

    @classmethod
    def of(cls, name: str, error: P2pdError, outcome: CheckOutcome = "fail") -> Self:
        return cls(name, outcome, error.message, error.remedy, error.reason)


def permissions(home: Home) -> list[Check]:
    found = []

    def fail(message: str, remedy: str) -> None:
        found.append(Check("permissions", "fail", message, remedy, "permissions"))

    for path in filter(Path.exists, (home.node_key_file, home.owner_key_file)):
        if (mode := stat.S_IMODE(path.stat().st_mode)) & 0o077:
            remedy = f"Run `chmod 600 {shlex.quote(str(path))}`."
            fail(f"Other users may use {path}: its mode is {mode:04o}.", remedy)
    folder = shlex.quote(str(home.path))
    if home.path.stat().st_mode & 0o002:
        fail(f"Every user may write to {home.path}.", f"Run `chmod o-w {folder}`.")
    for path in filter(Path.exists, (home.path, home.ledger_file, home.store_folder)):
        if not os.access(path, os.R_OK | os.W_OK):
            remedy = f"Run as its user, or take it over with `chown -R USER {folder}`."
            fail(f"You may not write to {path}.", remedy)
    return found or [Check("permissions", "ok", "The keys are private, and the home is writable.")]


def disk(home: Home, settings: NodeSettings, store: Store) -> Check:
    free_bytes, used_bytes = shutil.disk_usage(home.path).free, sum(store.artifacts.lengths().values())
    signed = store.ledger.genesis()
    base = [file.artifact for file in signed.genesis.base.files] if signed else []
    rounds_bytes = _HEADS_OF_ROOM * signed.genesis.weights.length if signed else 0
    run_bytes = sum(ref.length for ref in base) + rounds_bytes
    state = f"{size_text(free_bytes)} is free, and artifacts take {size_text(used_bytes)}."
    remedy = "Free some space, or move the home to a larger disk."
    if free_bytes < LEAST_FREE_BYTES or free_bytes + used_bytes < run_bytes:
        needed = size_text(max(run_bytes, used_bytes + LEAST_FREE_BYTES))
        return Check("disk", "fail", f"{state} The run needs about {needed}.", remedy, "disk_full")
    if settings.disk_budget and settings.disk_budget < run_bytes:
        message = f"`disk_budget` is below the {size_text(run_bytes)} or so that the run needs."
        return Check("disk", "warn", message, "Raise it in node.toml.", "disk_budget")
    if free_bytes < ROOMY_BYTES:
        return Check("disk", "warn", state, remedy, "disk_low")
    return Check("disk", "ok", state)


def genesis(home: Home, settings: NodeSettings, store: Store) -> Iterator[Check]:
    """Two ways to wait for it for ever."""
    if store.ledger.genesis() or home.owner_key_file.exists():
        return
    if settings.model_source:
        message = f"The run has no genesis yet, and making it needs the owner's key at {home.owner_key_file}."
        remedy = "Put the key back until `p2pd status` shows round 0."
        yield Check("configuration", "fail", message, remedy, "not_the_owner")
    elif not settings.bootstrap and not store.ledger.manifest():
        message = "This node has met no peer, and knows none to dial."
        remedy = "Add a member's address to `bootstrap` in node.toml, or this node's to a member's."
        yield Check("configuration", "warn", message, remedy, "no_bootstrap")


def data(home: Home, settings: NodeSettings) -> Iterator[Check]:
    if settings.script:
        try:
            script_command(settings.script, home.path)
        except P2pdError as error:
            yield Check.of("data", error)
        else:
            yield Check("data", "ok", f"The script `{shlex.join(settings.script)}` reads its own.")
    elif not settings.data:
        yield Check("data", "ok", "None is set, so this node starts no learner. It stores and serves.")
    named = [(each.path, each.reading(settings)) for each in settings.datasets]
    if settings.eval_data:
        named.append((settings.eval_data, settings))
    for path, reading in named:
        try:
            dataset = Dataset(path, reading)
            kinds = " and ".join(dataset.check().formats)
        except P2pdError as error:
            yield Check.of("data", error)
        else:
            yield Check("data", "ok", f"{path} is {size_text(dataset.size_bytes)} of {kinds}.")
