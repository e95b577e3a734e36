"""`p2pd top`: one screen, redrawn every second."""

import os
import select
import sys
import termios
import tty
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise

from rich.console import Console
from rich.live import Live
from rich.text import Text

from p2pd.cli.common import table_lines
from p2pd.cli.reports import peer_rows, rows
from p2pd.control.client import Client
from p2pd.control.curves import bounded, mean_loss
from p2pd.control.messages import MAX_HEADS, HeadReport, PeerReport, StatusReport
from p2pd.core.errors import DaemonDownError, UsageError
from p2pd.core.events import Event
from p2pd.core.home import Home
from p2pd.core.text import bar_text, printable, short

_REFRESH_S = 1.0
_RECENT_HEADS = 16  # a held-out loss may come that long after its head
_LEAST_CHART_LINES = 6
_ACTIVITY_LINES = 4
_SCROLL_KEYS = {b"j": 1, b"\x1b[B": 1, b"k": -1, b"\x1b[A": -1}
_DOTS = ((0x01, 0x02, 0x04, 0x40), (0x08, 0x10, 0x20, 0x80))  # Braille's bits, by column and row
_STATE_STYLES = {"training": "green", "finished": "green", "serving": "cyan", "diverged": "red"}


@dataclass(frozen=True)
class Snapshot:
    """What the daemon said at one refresh."""

    status: StatusReport
    peers: Sequence[PeerReport]
    heads: Sequence[HeadReport]
    events: Sequence[Event]


def watch(home: Home) -> None:
    if not (sys.stdout.isatty() and sys.stdin.isatty()):
        raise UsageError("no_terminal", "`top` needs a terminal.", "Use `p2pd status` or `p2pd events -f`.")
    snapshot, console, keys = _look(home, None), Console(), sys.stdin.fileno()
    scrolled = 0
    with ExitStack() as stack:
        stack.callback(termios.tcsetattr, keys, termios.TCSADRAIN, termios.tcgetattr(keys))
        tty.setcbreak(keys)
        live = stack.enter_context(Live(console=console, screen=True, auto_refresh=False))
        while True:
            try:
                snapshot = _look(home, snapshot)
                lines, scrolled = screen(snapshot, console.width, console.height, scrolled)
            except DaemonDownError as down:
                lines = [_line(down.message, "bold red"), _line("Waiting for it. Press q to leave.")]
            for line in lines:
                line.truncate(console.width)
            live.update(Text("\n", no_wrap=True).join(lines), refresh=True)
            pressed, _, _ = select.select([keys], [], [], _REFRESH_S)
            if pressed:
                if (typed := os.read(keys, 64)).lower() in (b"q", b"\x1b", b""):
                    return
                scrolled += sum(step * typed.count(key) for key, step in _SCROLL_KEYS.items())


def _look(home: Home, before: Snapshot | None) -> Snapshot:
    with Client(home) as client:
        status = client.status()
        return Snapshot(status, client.peers(), _heads(client, status, before), client.events(8))


def _heads(client: Client, status: StatusReport, before: Snapshot | None) -> Sequence[HeadReport]:
    """Only the last few are asked for again, since with many trainers each is large."""
    if before is None:
        return client.heads(MAX_HEADS)
    if (before.status.head, before.status.eval_loss) == (status.head, status.eval_loss):
        return before.heads
    recent = client.heads(_RECENT_HEADS)
    for at, head in enumerate(before.heads):
        if recent and head.head == recent[0].head:
            return [*before.heads[:at], *recent][-MAX_HEADS:]
    return client.heads(MAX_HEADS)


def _line(text: str, style: str = "") -> Text:
    """`Text` reads no markup, and `printable` leaves no escape code."""
    return Text(printable(text), style)


def screen(snapshot: Snapshot, width: int, height: int, scrolled: int = 0) -> tuple[list[Text], int]:
    """The lines, and how far the table is in fact scrolled. Trainers get room first, and then the curve."""
    status, peers = snapshot.status, snapshot.peers
    above, below = _summary(status, peers), [_line(""), *_activity(snapshot)]
    own = peer_rows.own_entry(status, peers)
    everyone = [*filter(None, [own]), *peer_rows.by_name(peers)]
    room = height - len(above) - 2
    if len(everyone) + len(below) + _LEAST_CHART_LINES > room:
        below = []
    table, scrolled = _table(everyone, width, room, scrolled)
    spare = height - len(above) - len(table) - len(below)
    chart = _chart(snapshot.heads, width, spare) if spare >= _LEAST_CHART_LINES else []
    return [*above, *chart, *table, *below][:height], scrolled


def _summary(status: StatusReport, peers: Sequence[PeerReport]) -> list[Text]:
    title = _line(f"{status.run_name or short(status.run)}  ", "bold")
    title.append(status.state, _STATE_STYLES.get(status.state, "yellow"))
    title.append(f"  round {rows.round_text(status) or '-'}  artifact {short(status.artifact or '-')}")
    lines = [title]
    if status.learner.state != "none":
        lines.append(_line(f"learner  {rows.learner_text(status.learner)}"))
    if (timing := status.timing) and timing.until_cut_s is not None:
        doing = rows.next_text(status, {peer.peer_id: peer.name for peer in peers})
        lines.append(_line(f"round    {bar_text(1 - timing.until_cut_s / timing.window_s)} {doing}"))
    if progress := rows.progress_text(status):
        lines.append(_line(f"run      {bar_text(status.progress or 0.0)} {progress}"))
    if trainers := peer_rows.trainers_text(status, peers):
        lines.append(_line(f"trainers {trainers}"))
    held_up = rows.hold_up_text(status)
    problems = filter(
        None, [held_up and f"Held up by {held_up}.", *status.warnings, status.learner.last_error]
    )
    return lines + [_line(f"! {problem}", "yellow") for problem in problems][:3]


def _table(peers: Sequence[PeerReport], width: int, room: int, scrolled: int) -> tuple[list[Text], int]:
    header, *texts = table_lines(peer_rows.PEER_COLUMNS, map(peer_rows.peer_row, peers), width)
    lines = [_line(text, _peer_style(peer)) for text, peer in zip(texts, peers, strict=True)]
    if len(lines) <= room:
        return [_line(""), _line(header, "bold"), *(lines or [_line("No peers are connected.")])], 0
    shown = max(1, room - 1)
    scrolled = min(max(0, scrolled), len(lines) - shown)
    place = f"{scrolled + 1} to {scrolled + shown} of {len(lines)}. The arrow keys scroll."
    return [_line(""), _line(header, "bold"), *lines[scrolled:][:shown], _line(place, "dim")], scrolled


def _peer_style(peer: PeerReport) -> str:
    if peer_rows.peer_state(peer) in ("gone", "quarantined"):
        return "red"
    return "yellow" if peer.warnings else ""


def _activity(snapshot: Snapshot) -> list[Text]:
    downloads = [
        _line(f"{bar_text(rows.transfer_share(each))} {rows.transfer_text(each)}", "cyan")
        for each in snapshot.status.transfers[: _ACTIVITY_LINES - 1]
    ]
    events = [_line(e.line("%H:%M:%S"), "dim" if e.level == "info" else "yellow") for e in snapshot.events]
    return downloads + events[len(downloads) - _ACTIVITY_LINES :]


def _chart(heads: Sequence[HeadReport], width: int, height: int) -> list[Text]:
    held_out = any(head.eval_loss is not None for head in heads)
    losses = ((head.round, head.eval_loss if held_out else mean_loss(head)) for head in heads)
    points = [(round_, loss) for round_, loss in losses if loss is not None and bounded(loss) is not None]
    if height < 4 or len(points) < 2 or width < 20:
        return [_line(""), _line("The loss curve starts with the second round.", "dim")][: max(0, height)]
    values = [loss for _, loss in points]
    drawn = curve(points, width - 10, min(height - 2, 16))
    labels = {0: f"{max(values):.4g}", len(drawn) - 1: f"{min(values):.4g}"}
    name = "held-out loss" if held_out else "training loss"
    title = f"{name} {values[-1]:.4f}, rounds {points[0][0]} to {points[-1][0]}"
    axis = [_line(f"{labels.get(at, ''):>8} \u2502", "dim") for at in range(len(drawn))]
    body = [label + _line(row, "green") for label, row in zip(axis, drawn, strict=True)]
    return [_line(""), _line(title, "bold"), *body]


def curve(points: Sequence[tuple[int, float]], width: int, height: int) -> list[str]:
    """A line through the points, in Braille cells of 2 by 4 dots."""
    low, high = min(y for _, y in points), max(y for _, y in points)
    first, last = points[0][0], points[-1][0]
    dots = [
        ((x - first) / (last - first) * (2 * width - 1), (high - y) / (high - low or 1) * (4 * height - 1))
        for x, y in points
    ]
    cells = [[0] * width for _ in range(height)]
    for (x0, y0), (x1, y1) in pairwise(dots):
        steps = int(max(abs(x1 - x0), abs(y1 - y0))) + 1
        for step in range(steps + 1):
            x, y = round(x0 + (x1 - x0) * step / steps), round(y0 + (y1 - y0) * step / steps)
            cells[y // 4][x // 2] |= _DOTS[x % 2][y % 4]
    return ["".join(chr(0x2800 + cell) if cell else " " for cell in row) for row in cells]
