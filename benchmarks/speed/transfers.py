"""A new node fetches a head: from one donor, from several, and from afar."""

import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from statistics import median

from benchmarks.speed.figures import MB, Cost, Row, cpu_s, spread, timing, wall_s
from benchmarks.speed.rig import Rig, logged_at
from tests.harness import Node

HEAD_MB = 512
CAP = "30MB/s"
DYING_CAP = "60MB/s"
ROUND_TRIP_S = 0.1


class Watch:
    """Asks a fetching daemon for its status, again and again."""

    def __init__(self, size_bytes: int) -> None:
        self.answers_s: list[float] = []
        self.seen: list[tuple[float, int]] = []  # when, and the bytes received by then
        self._size_bytes = size_bytes

    def __call__(self, joiner: Node) -> None:
        asked_at = time.monotonic()
        status = joiner.status()
        for transfer in status["transfers"] if status else ():
            self.answers_s.append(time.monotonic() - asked_at)
            if not self.seen or transfer["received_bytes"] > self.seen[-1][1]:
                self.seen.append((time.monotonic(), transfer["received_bytes"]))

    @property
    def share(self) -> float:
        return self.seen[-1][1] / self._size_bytes if self.seen else 0.0

    @property
    def bytes_per_s(self) -> float:
        """From the first chunk to the last."""
        (first_at, first), *_, (last_at, last) = (each for each in self.seen if each[1])
        return (last - first) / (last_at - first_at)


def _fetch(rig: Rig, holders: Sequence[Node], meanwhile: Callable[[Node], None] = lambda _: None) -> Cost:
    """From a new daemon's first link until it has adopted the head: hashed, synced, screened, committed."""
    joiner = rig.join(listen=[], bootstrap=[holder.status()["addresses"][0] for holder in holders])
    joiner.start(wait=False)
    linked_at = logged_at(joiner, "peer connected")
    pids = [joiner.daemon.pid, holders[0].daemon.pid]
    before_s = cpu_s(pids)
    adopted_at = logged_at(joiner, "adopted", lambda: meanwhile(joiner))
    cost = Cost(adopted_at - linked_at, cpu_s(pids) - before_s)
    joiner.kill()
    shutil.rmtree(joiner.home)
    return cost


def _race(measure: str, size_bytes: int, ours: Sequence[Cost], theirs: Sequence[Cost]) -> Row:
    mine = f"{timing(ours)}, {size_bytes / MB / wall_s(ours):.0f} MB/s"
    if not theirs:
        return Row(measure, mine)
    ratio, other = wall_s(theirs) / wall_s(ours), f"hivemind, into memory: {timing(theirs)}"
    return Row(measure, f"{mine}: {ratio:.2f} times as fast", other, "2 times", ratio >= 2)


def fetch(rig: Rig) -> Iterator[Row]:
    size_bytes = rig.size_bytes(HEAD_MB)
    owner, rival = rig.holder(size_bytes), rig.rival(2, size_bytes)
    measure = f"Fetch {size_bytes // MB} MB, verified and on disk"
    pairs = [(_fetch(rig, [owner]), rival and rival.fetch()) for _ in range(1 + rig.repeats)][1:]
    ours, theirs = zip(*pairs, strict=True)
    yield _race(measure, size_bytes, ours, theirs if rival else ())
    _fetch(rig, [owner], watch := Watch(size_bytes))
    answers = spread((1000 * each for each in watch.answers_s), "ms", 0)
    yield Row("`status` during that fetch", answers, "", "100 ms at worst", max(watch.answers_s) <= 0.1)


def donors(rig: Rig) -> Iterator[Row]:
    size_bytes = rig.size_bytes(HEAD_MB)
    owner = rig.holder(size_bytes)
    others = [rig.join(upload_limit=CAP).start(wait=False) for _ in range(2)]
    for other in others:
        other.wait_until_up().wait_state("serving")
    owner.stop()
    owner.configure(upload_limit=CAP)
    owner.start().wait_state("serving")
    three = [_fetch(rig, [owner, *others]) for _ in range(rig.repeats)]
    for other in others:
        other.stop()
    one = [_fetch(rig, [owner]) for _ in range(rig.repeats)]
    ratio = wall_s(one) / wall_s(three)
    yield Row(
        f"Fetch {size_bytes // MB} MB from 3 donors, each capped at {CAP}",
        f"{spread((each.wall_s for each in three), 's')}: {ratio:.2f} times as fast",
        f"One such donor: {spread((each.wall_s for each in one), 's')}",
        "2.5 times",
        ratio >= 2.5,
    )
    yield _dying_donor(rig, owner, others[0].start(), size_bytes)


def _dying_donor(rig: Rig, survivor: Node, victim: Node, size_bytes: int) -> Row:
    relays = [rig.behind_relay(node, 0, upload_limit=DYING_CAP) for node in (survivor, victim)]
    extra = []
    for _ in range(rig.repeats):
        if victim.daemon.poll() is not None:
            victim.start().wait_state("serving")
        before, watch = sum(relay.carried_bytes for relay in relays), Watch(size_bytes)

        def kill_in_time(joiner: Node, watch: Watch = watch) -> None:
            watch(joiner)
            if watch.share >= 0.8:
                victim.kill()

        _fetch(rig, [survivor, victim], kill_in_time)
        assert victim.daemon.poll() is not None, "the fetch was over before the donor could be killed"
        extra.append(100 * ((sum(relay.carried_bytes for relay in relays) - before) / size_bytes - 1))
    measure = "One of 2 donors killed at 80%: bytes beyond the head's"
    return Row(measure, spread(extra, "%"), "", "under 5%", median(extra) < 5)


def distance(rig: Rig) -> Iterator[Row]:
    size_bytes = rig.size_bytes(HEAD_MB)
    owner = rig.holder(size_bytes)
    rig.behind_relay(owner, ROUND_TRIP_S / 2)
    rates = []
    for _ in range(rig.repeats):
        _fetch(rig, [owner], watch := Watch(size_bytes))
        rates.append(watch.bytes_per_s / MB)
    measure = f"One stream at {1000 * ROUND_TRIP_S:.0f} ms round trip"
    yield Row(measure, spread(rates, "MB/s", 0), "", "100 MB/s", median(rates) >= 100)
