"""`p2pd report`: one HTML file with no script, that fetches nothing."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from html import escape
from pathlib import Path

from p2pd.cli.reports import charts
from p2pd.cli.reports.rows import mean_loss
from p2pd.control.client import Client
from p2pd.control.history import heads_report
from p2pd.control.messages import CandidateReport, HeadReport, read_heads
from p2pd.core.errors import DaemonDownError
from p2pd.core.events import Event
from p2pd.core.files import write_atomically
from p2pd.core.home import Home
from p2pd.core.tally import Tally
from p2pd.core.text import printable, short
from p2pd.store.store import Store

_MAX_HEADS = 20_000
_MAX_EVENT_ROWS = 200
_NOTABLE = {
    "started",
    "stopped",
    "amended",
    "joined",
    "peer connected",
    "peer disconnected",
    "paused",
    "resumed",
}
_STYLE = """
:root { color-scheme: light dark; }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 920px; margin: 2em auto; padding: 0 1em; }
h1 { margin-bottom: 0; overflow-wrap: anywhere; } h2 { margin: 1.8em 0 .4em; font-size: 1.15em; }
p { margin: .3em 0; opacity: .8; overflow-wrap: anywhere; }
table { border-collapse: collapse; width: 100%; font-size: 14px; }
th, td { text-align: left; padding: .25em .8em .25em 0; border-bottom: 1px solid #8884; vertical-align: top; }
td { font-variant-numeric: tabular-nums; } td:first-child { white-space: nowrap; }
td:last-child { overflow-wrap: anywhere; }
svg { width: 100%; font-size: 12px; } text { fill: currentColor; } line { stroke: #8884; }
meter { width: 8em; }
"""


def _text(value: object) -> str:
    return escape(printable("-" if value is None else str(value)))


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The cells are HTML already."""
    body = "".join("<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>" for row in rows)
    return "<table><tr>" + "".join(f"<th>{name}</th>" for name in header) + f"</tr>{body}</table>"


def _when(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(at))


def write_page(home: Home, out: Path) -> None:
    with Store(home) as store:
        heads = read_heads(partial(heads_report, store), _MAX_HEADS)
        events, manifest = store.events.last(), store.ledger.manifest()
        tip = store.find_head()
        recent = (each for entry in store.ledger.chain(256) for each in entry.signed.candidates)
        names = {each.candidate.author: each.credential.grant.name for each in recent}
    me = home.identity().peer_id
    with suppress(DaemonDownError), Client(home) as client:
        names |= {peer.peer_id: peer.name for peer in client.peers()}
        events = events if store.is_earlier_run else list(client.events())
    names[me] = f"{home.settings().name or names.get(me) or ''} (this node)".strip()
    assert manifest, "a head comes after the manifest"
    title = _text(manifest.settings.name)
    page = f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{title}: p2pd</title><style>{_STYLE}</style>
<h1>{title}</h1>
<p>Round {tip.head.round}, with work {tip.head.work:,} in all. Artifact {tip.head.weights.id}.</p>
<p>As node {short(me)} saw it on {_when(time.time())} {_text(time.strftime("%Z"))}.</p>
<h2>Loss</h2>{_loss(heads)}
<h2>Contribution</h2>{_contribution(heads, names, tip.head.counted)}
<h2>Timeline</h2>{_timeline(heads, events)}
</html>
"""
    write_atomically(out, page.encode())


def _loss(heads: Sequence[HeadReport]) -> str:
    series = {
        "training": [(head.round, mean_loss(head)) for head in heads],
        "held-out": [(head.round, head.eval_loss) for head in heads],
    }
    known = {name: [(x, y) for x, y in points if y is not None] for name, points in series.items()}
    return charts.lines(known, lambda x: f"round {x:.0f}") or "<p>No loss has been reported.</p>"


def _contribution(heads: Sequence[HeadReport], names: dict[str, str | None], tally: Tally) -> str:
    by_peer: dict[str, list[CandidateReport]] = defaultdict(list)
    last_round = {}
    for head in heads:
        for candidate in head.candidates:
            by_peer[candidate.peer_id].append(candidate)
            last_round[candidate.peer_id] = head.round
    work = Counter({peer_id: sum(each.work for each in own) for peer_id, own in by_peer.items()})
    for head in heads:
        for join in head.joined:
            work.update(join.authors)
            last_round |= {author: max(head.round, last_round.get(author, 0)) for author in join.authors}
    for each in tally.authors:  # it also counts the rounds whose records are gone
        if each.work:
            work[each.author], last_round[each.author] = each.work, each.round
    rows = (
        (
            short(peer_id),
            _text(names.get(peer_id)),
            f'<meter value="{amount / work.total():.4f}"></meter> {amount / work.total():.1%}',
            f"{amount:,}",
            str(len(by_peer[peer_id])),
            str(len([each for each in by_peer[peer_id] if each.rounds_late > 0])),
            str(len([each for each in by_peer[peer_id] if each.capped])),
            str(last_round[peer_id]),
        )
        for peer_id, amount in work.most_common()
    )
    table = _table(("Peer", "Name", "Share", "Work", "Candidates", "Late", "Capped", "Last round"), rows)
    if len(heads) > heads[-1].round:
        return table
    return f"{table}<p>Candidates are counted in the {len(heads):,} heads that this node has on record.</p>"


def _timeline(heads: Sequence[HeadReport], events: Sequence[Event]) -> str:
    adopted = [(head.adopted_at, head.round) for head in heads if head.adopted_at]
    faults = [(event.at, f"{event.name}: {event.detail}") for event in events if event.level != "info"]
    span_s = adopted[-1][0] - adopted[0][0] if adopted else 0
    time_format = "%m-%d %H:%M" if span_s > 43200 else "%H:%M:%S"
    chart = charts.lines(
        {"round": adopted}, lambda at: time.strftime(time_format, time.localtime(at)), faults
    )
    notable = [event for event in events if event.level != "info" or event.name in _NOTABLE]
    rows = []
    for event in reversed(notable[-_MAX_EVENT_ROWS:]):
        name = _text(event.name) if event.level == "info" else f"<b>{_text(event.name)}</b>"
        rows.append((_when(event.at), name, _text(event.detail)))
    count = (
        f"The newest {_MAX_EVENT_ROWS} of {len(notable)} events." if len(notable) > _MAX_EVENT_ROWS else ""
    )
    return f"{chart}<p>Red marks are faults. {count}</p>" + _table(("Time", "Event", "Detail"), rows)
