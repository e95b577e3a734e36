"""`p2pd report`: one HTML file with no script, that fetches nothing."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

from p2pd.cli.reports import charts, peer_rows, rows
from p2pd.cli.reports.loaded_run import LoadedRun, flat_settings
from p2pd.control import curves
from p2pd.control.messages import CandidateReport, HeadReport, PeerReport
from p2pd.core.errors import UsageError
from p2pd.core.events import Event
from p2pd.core.files import write_atomically
from p2pd.core.text import duration_text, loss_text, printable, short

_SMALL_CHART = 150
_SPEED_ROUNDS = 3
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
td { font-variant-numeric: tabular-nums; overflow-wrap: break-word; max-width: 34em; }
time, td span { white-space: nowrap; } small { opacity: .6; } .legend { opacity: 1; }
.legend b { margin-right: 1.2em; } .wide { overflow-x: auto; }
svg { width: 100%; font-size: 12px; } text { fill: currentColor; } line { stroke: #8884; }
meter { width: 5em; }
"""


def _text(value: object) -> str:
    return escape(printable("-" if value is None else str(value)))


def _table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    """The cells are HTML already."""
    body = "".join("<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>" for row in lines)
    names = "".join(f"<th>{name}</th>" for name in header)
    return f'<div class="wide"><table><tr>{names}</tr>{body}</table></div>'


def _when(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(at))


def write_page(runs: Sequence[LoadedRun], out: Path) -> None:
    """The first run in depth, and the curves of all."""
    run, tip = runs[0], runs[0].tip
    if len(runs) > len(charts.COLOURS):
        message = f"A page can tell {len(charts.COLOURS)} runs apart, and these are {len(runs)}."
        raise UsageError("too_many_runs", message, "Name fewer, or compare them with `p2pd track`.")
    title = _text(run.manifest.settings.name)
    progress = run.status and rows.progress_text(run.status)
    of_one = f" of {title}" if len(runs) > 1 else ""
    page = f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{title}: p2pd</title><style>{_STYLE}</style>
<h1>{title}</h1>
<p>Round {tip.round}, with work {tip.work:,} in all{f": {_text(progress)}" if progress else ""}.
Artifact {tip.weights.id}.</p>
<p>As node {short(run.own_id)} saw it on {_when(time.time())} {_text(time.strftime("%Z"))}.</p>
{_overlay(runs) if len(runs) > 1 else _curves(run.heads)}
<h2>Trainers{of_one}</h2>{_trainers(run)}
<h2>Timeline{of_one}</h2>{_timeline(run.heads, run.events)}
</html>
"""
    write_atomically(out, page.encode())


def _figures(heads: Sequence[HeadReport]) -> dict[str, list[tuple[HeadReport, float]]]:
    figures = {
        "Training loss": [curves.mean_loss(head) for head in heads],
        "Held-out loss": [head.eval_loss for head in heads],
        "Learning rate": [curves.learning_rate(head) for head in heads],
        # Over a few rounds, since work that comes late makes one round look slow and the next fast.
        "Work a second": [
            curves.work_per_s(head, heads[max(0, at - _SPEED_ROUNDS)]) for at, head in enumerate(heads)
        ],
    }
    return {
        name: [(head, value) for head, value in zip(heads, values, strict=True) if value is not None]
        for name, values in figures.items()
    }


def _curves(heads: Sequence[HeadReport]) -> str:
    def in_rounds(x: float) -> str:
        return f"round {x:.0f}"

    points = {name: [(head.round, y) for head, y in each] for name, each in _figures(heads).items()}
    losses = {"training": points.pop("Training loss"), "held-out": points.pop("Held-out loss")}
    parts = ["<h2>Loss</h2>", charts.lines(losses, in_rounds) or "<p>No loss has been reported.</p>"]
    for name, each in points.items():
        if chart := charts.lines({name: each}, in_rounds, height=_SMALL_CHART):
            parts.append(f"<h2>{name}</h2>{chart}")
    return "".join(parts)


def _overlay(runs: Sequence[LoadedRun]) -> str:
    """Against work, since the rounds of two runs need not be equally long."""
    numbers = [run.manifest.number for run in runs]  # as `p2pd runs` has them, if that tells them apart
    if len(set(numbers)) < len(runs):
        numbers = list(range(1, len(runs) + 1))
    labels = [f"{number}. {run.manifest.settings.name}" for number, run in zip(numbers, runs, strict=True)]
    figures = [_figures(run.heads) for run in runs]
    parts = [f"<h2>Runs</h2>{_comparison(runs, labels)}"]
    for name in figures[0]:
        series = {
            label: [(head.work, y) for head, y in each[name]]
            for label, each in zip(labels, figures, strict=True)
        }
        if chart := charts.lines(series, lambda x: f"work {peer_rows.amount_text(x)}"):
            parts.append(f"<h2>{name}</h2>{chart}")
    return "".join(parts)


def _comparison(runs: Sequence[LoadedRun], labels: Sequence[str]) -> str:
    """A column for each run: how far it got, and the settings in which the runs differ."""
    results = [_results(run) for run in runs]
    settings = [{"base": run.base_id, **flat_settings(run.manifest)} for run in runs]
    names = sorted({name for each in settings for name in each})
    differing = [name for name in names if len({each.get(name) for each in settings}) > 1]
    lines = [[name, *(_text(each[name]) for each in results)] for name in results[0]]
    lines += [[_text(name), *(_text(each.get(name)) for each in settings)] for name in differing]
    header = [
        f'<span style="color:{colour}">{_text(label)}</span>'
        for colour, label in zip(charts.COLOURS, labels, strict=False)
    ]
    return _table(["", *header], lines)


def _results(run: LoadedRun) -> dict[str, object]:
    measured = [(head.eval_loss, head.round) for head in run.heads if head.eval_loss is not None]
    best = min(measured, default=None)
    return {
        "Rounds": run.tip.round,
        "Work": f"{run.tip.work:,}",
        "Training time": run.tip.clock_s and duration_text(round(run.tip.clock_s)),
        "Last training loss": loss_text(curves.mean_loss(run.heads[-1])),
        "Best held-out loss": best and f"{loss_text(best[0])} (round {best[1]})",
    }


def _trainers(run: LoadedRun) -> str:
    heads = run.heads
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
    for each in run.tip.counted.authors:  # it also counts the rounds whose records are gone
        if each.work:
            work[each.author], last_round[each.author] = each.work, each.round
    most, total = max(work.values(), default=1), work.total() or 1
    live = {peer.peer_id: peer for peer in run.peers}
    work.update({peer.peer_id: 0 for peer in run.peers if peer_rows.has_trained(peer)})  # not merged yet
    lines = []
    for peer_id, amount in work.most_common():
        own = by_peer[peer_id]
        late, capped = sum(each.rounds_late > 0 for each in own), sum(each.capped for each in own)
        lines.append(
            (
                f"{_text(run.names.get(peer_id))}<br><small>{short(peer_id)}</small>",
                f'<span><meter value="{amount / most:.4f}"></meter> {amount / total:.1%}</span>',
                f"{amount:,}",
                _text(peer_rows.amount_text(own[-1].work_per_s if own else None)),
                _text(run.devices.get(peer_id)),
                f"{len(own)}, {late}, {capped}",
                _text(last_round.get(peer_id)),
                _condition(live.get(peer_id)),
            )
        )
    header = (
        "Name",
        "Share",
        "Work",
        "Work/s",
        "Devices",
        "Candidates,<br>late, capped",
        "Last round",
        "Now",
    )
    table = _table(header, lines)
    if len(heads) > heads[-1].round:
        return table
    return f"{table}<p>Candidates are counted in the {len(heads):,} heads that this node has on record.</p>"


def _condition(peer: PeerReport | None) -> str:
    if peer is None:
        return "-"
    state = _text(peer_rows.peer_state(peer))
    if state == "gone":
        state = f"<b>gone</b>, seen {_text(peer_rows.seen_text(peer) or 'long ago')}"
    return "<br>".join([state, *(f"<b>{_text(kind)}</b>" for kind in peer.warnings)])


def _timeline(heads: Sequence[HeadReport], events: Sequence[Event]) -> str:
    adopted = [(head.adopted_at, head.round) for head in heads if head.adopted_at]
    faults = [(event.at, f"{event.name}: {event.detail}") for event in events if event.level != "info"]
    span_s = adopted[-1][0] - adopted[0][0] if adopted else 0
    time_format = "%m-%d %H:%M" if span_s > 43200 else "%H:%M:%S"
    chart = charts.lines(
        {"round": adopted}, lambda at: time.strftime(time_format, time.localtime(at)), faults
    )
    notable = [event for event in events if event.level != "info" or event.name in _NOTABLE]
    lines = []
    for event in reversed(notable[-_MAX_EVENT_ROWS:]):
        name = _text(event.name) if event.level == "info" else f"<b>{_text(event.name)}</b>"
        lines.append((f"<time>{_when(event.at)}</time>", name, _text(event.detail)))
    count = (
        f"The newest {_MAX_EVENT_ROWS} of {len(notable)} events." if len(notable) > _MAX_EVENT_ROWS else ""
    )
    return f"{chart}<p>Red marks are faults. {count}</p>" + _table(("Time", "Event", "Detail"), lines)
