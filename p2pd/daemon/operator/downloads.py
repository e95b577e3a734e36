"""Showing how far long downloads have got: a bar under the log on a terminal, and an event now and then."""

import structlog
import trio

from p2pd.core.text import bar_text, duration_text, size_text
from p2pd.daemon.operator import logs
from p2pd.net.network import Network

log = structlog.get_logger()

_LOOK_S = 1.0
_LONG_S = 2.0
_LARGE_BYTES = 1_000_000
_EVENT_S = 60.0


async def show_long_ones(network: Network) -> None:
    first_seen: dict[str, tuple[float, int]] = {}  # by artifact: when, and how much of it was here
    logged_at = trio.current_time()
    try:
        while True:
            await trio.sleep(_LOOK_S)
            now = trio.current_time()
            transfers = {each.ref.id: each for each in network.transfers() if each.ref.length >= _LARGE_BYTES}
            first_seen = {id_: first_seen.get(id_, (now, t.received_bytes)) for id_, t in transfers.items()}
            long = [transfers[id_] for id_, (since, _) in first_seen.items() if now - since >= _LONG_S]
            if not long:
                logs.set_footer("")
                logged_at = now
                continue
            largest = max(long, key=lambda each: each.ref.length)
            since, had_bytes = first_seen[largest.ref.id]
            done, size = largest.received_bytes, largest.ref.length
            text = f"{size_text(done)} of {size_text(size)}"
            if (speed := (done - had_bytes) / (now - since)) > 0:
                text += f", {size_text(speed)}/s, {duration_text(round((size - done) / speed))} left"
            logs.set_footer(f"{largest.kind or 'artifact'} {bar_text(done / (size or 1))} {text}")
            if now - logged_at >= _EVENT_S:
                log.info("downloading", kind=largest.kind, progress=text)
                logged_at = now
    finally:
        logs.set_footer("")
