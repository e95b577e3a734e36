"""All that a report shows of one run, read from a home whose daemon may be up or down."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from p2pd.cli.reports.peer_rows import devices_text
from p2pd.control.client import Client
from p2pd.control.history import heads_report
from p2pd.control.learner_messages import devices_of
from p2pd.control.messages import HeadReport, PeerReport, StatusReport, read_heads
from p2pd.core.errors import DaemonDownError
from p2pd.core.events import Event
from p2pd.core.home import Home
from p2pd.core.manifest import Manifest
from p2pd.core.records import Head
from p2pd.core.telemetry import read_telemetry
from p2pd.core.text import printable
from p2pd.store.runs import find_run
from p2pd.store.store import Store, has_head

_MAX_HEADS = 20_000
_MAX_SETTING_CHARS = 200


@dataclass(frozen=True)
class LoadedRun:
    manifest: Manifest
    base_id: str | None
    own_id: str
    tip: Head
    heads: Sequence[HeadReport]
    events: Sequence[Event]
    names: Mapping[str, str | None]  # by peer id
    devices: Mapping[str, str | None]
    status: StatusReport | None  # this and `peers` need the daemon
    peers: Sequence[PeerReport]


def named_runs(home: Home, names: Sequence[str]) -> list[Home]:
    """Each once, and with no name the present one. `all` is those that this node holds a head of."""
    if not names:
        return [home]
    numbers: list[int] = []
    with Store(home) as store:
        listed, present = store.runs.listed(), store.runs.number
        for name in names:
            if name == "all":
                held = [run.number for run in reversed(listed.runs) if has_head(home, run.number)]
                numbers += held or [present]
            else:
                numbers.append(find_run(listed, name, present).number)
    return [home.at_run(str(number)) for number in dict.fromkeys(numbers)]


def load_run(home: Home) -> LoadedRun:
    with Store(home) as store:
        tip, events = store.find_head().head, store.events.last()
        heads = read_heads(partial(heads_report, store), _MAX_HEADS)
        manifest, genesis = store.ledger.run
        devices = _devices(store, tip)
    status: StatusReport | None = None
    peers: Sequence[PeerReport] = ()
    with suppress(DaemonDownError), Client(home) as client:
        if (live := client.status()).run == manifest.id:
            status, peers, events = live, client.peers(), list(client.events())
    names = {each.peer_id: each.name for head in heads for each in head.candidates}
    names |= {peer.peer_id: peer.name for peer in peers if peer.name}
    own_id = home.identity().peer_id
    names[own_id] = f"{home.settings().name or names.get(own_id) or ''} (this node)".strip()
    return LoadedRun(manifest, genesis.base.id, own_id, tip, heads, events, names, devices, status, peers)


def _devices(store: Store, tip: Head) -> dict[str, str | None]:
    """From each author's last candidate."""
    entries = map(store.ledger.at_round, sorted({each.round for each in tip.counted.authors}))
    candidates = (signed.candidate for entry in entries if entry for signed in entry.signed.candidates)
    return {each.author: devices_text(devices_of(read_telemetry(each.extras))) for each in candidates}


def flat_settings(manifest: Manifest) -> dict[str, str]:
    """As run.toml had them, by dotted name. Only the values are the owner's own words."""
    flat = {"protocol": str(manifest.version)}
    for table, settings in manifest.settings.model_dump(exclude_none=True, exclude={"name"}).items():
        named: dict[str, Any] = settings if isinstance(settings, dict) else {"": settings}
        for name, value in named.items():
            flat[f"{table}.{name}".rstrip(".")] = printable(str(value), _MAX_SETTING_CHARS)
    return flat
