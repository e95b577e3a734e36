"""What a daemon costs in memory and CPU: with a large head, at rest, and as the swarm grows."""

import time
from collections.abc import Iterator
from statistics import median

from benchmarks.speed.figures import MB, Row, cpu_s, folder_bytes, private_bytes, spread
from benchmarks.speed.rig import Rig
from p2pd.core.home import Home
from p2pd.store import shared_memory
from tests.harness import Node, until

IDLE_S = 5
GROWTH_WINDOW_S = 4


def _peak_mb(rig: Rig, size_bytes: int, rounds: int) -> tuple[float, float]:
    """The most private and shared MB that a daemon takes to found, serve, fetch, cut and merge."""
    owner = rig.found(window=f"{max(4, size_bytes // (200 * MB))}s", count=rounds).start()
    nodes, peak, shared = [owner, rig.join().start()], 0, 0
    rig.learn(owner, size_bytes)

    def merged() -> bool:
        nonlocal peak, shared
        shared = max(shared, folder_bytes(shared_memory.folder_of(Home(owner.home))))
        peak = max(peak, *(private_bytes(node.daemon.pid) for node in nodes))
        return all(any(each["round"] == rounds for each in node.events("adopted")) for node in nodes)

    until(merged, "the last round", timeout_s=300)
    rig.end_run()
    return peak / MB, shared / MB


def memory(rig: Rig) -> Iterator[Row]:
    sizes = rig.size_bytes(200), rig.size_bytes(2000)
    (small, small_shared), (large, large_shared) = _peak_mb(rig, sizes[0], 5), _peak_mb(rig, sizes[1], 1)
    yield Row(
        f"A daemon's peak memory with a {sizes[1] // MB} MB head",
        f"{large:.0f} MB private, {large_shared:.0f} MB shared",
        f"With a {sizes[0] // MB} MB head: {small:.0f} MB private, {small_shared:.0f} MB shared",
        "under 400 MB, and within 1.5 times",
        large < 400 and large < 1.5 * small,
    )


def idle(rig: Rig) -> Iterator[Row]:
    owner = rig.holder(MB)
    for node in [rig.join().start(wait=False) for _ in range(8)]:
        node.wait_state("serving")
    owner.wait(lambda status: status["peers"] == 8, "8 peers")
    shares = []
    for _ in range(rig.repeats):
        before_s, started_at = cpu_s([owner.daemon.pid]), time.monotonic()
        time.sleep(IDLE_S)
        shares.append(100 * (cpu_s([owner.daemon.pid]) - before_s) / (time.monotonic() - started_at))
    measure = "An idle daemon with 8 peers: share of a core"
    yield Row(measure, spread(shares, "%", 1), "", "under 2%", median(shares) < 2)


def _spent(node: Node) -> tuple[float, int]:
    return cpu_s([node.daemon.pid]), sum(peer["sent_bytes"] for peer in node.peers())


def growth(rig: Rig) -> Iterator[Row]:
    """The learners are numpy's, since 8 copies of PyTorch would take a minute to start."""
    owner = rig.found(window=f"{GROWTH_WINDOW_S}s").start()
    nodes, learner = [owner], ("--size", MB // 4, "--step-s", 1)
    owner.learn(*learner)
    for count in (2, 4, 8):  # larger swarms are striped, and `traffic.py` has those
        while len(nodes) < count:
            nodes.append(rig.join().start(wait=False))
            nodes[-1].learn(*learner)

        def all_merged(count: int = count) -> int | None:
            heads = owner.heads(1)
            authors = {each["peer_id"] for head in heads for each in head["candidates"]}
            return heads[0]["round"] if len(authors) == count else None

        first = until(all_merged, f"a head with {count} authors")
        before, started_at = [_spent(node) for node in nodes], time.monotonic()
        until(lambda last=first + rig.repeats: owner.events("adopted")[-1]["round"] >= last, "rounds")
        round_s = (time.monotonic() - started_at) / rig.repeats
        pairs = list(zip(before, map(_spent, nodes), strict=True))
        cpu = spread(((new[0] - old[0]) / rig.repeats for old, new in pairs), "CPU s")
        sent = spread(((new[1] - old[1]) / rig.repeats / MB for old, new in pairs), "MB sent")
        private = spread((private_bytes(node.daemon.pid) / MB for node in nodes), "MB private", 0)
        measure = f"A daemon's round among {count}: 1 MB, {GROWTH_WINDOW_S} s windows"
        yield Row(measure, f"{cpu}, {sent}, {private}; a round every {round_s:.1f} s")
