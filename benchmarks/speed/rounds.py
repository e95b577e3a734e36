"""What a round costs, with PyTorch learners."""

import time
from collections.abc import Iterator, Sequence
from itertools import islice
from statistics import median

from benchmarks.speed.figures import MB, Cost, Row, cpu_s, loopback_bytes, spread, timing, wall_s
from benchmarks.speed.rig import Rig
from tests.harness import Node, until

ROUND_MB = 100
ADAPTER_MB = 10
LINK = "50Mbit/s"
MAX_TRIES = 4  # rounds for each that counts


def _training(rig: Rig, peers: int, window_s: float, *learner: object, **settings: object) -> list[Node]:
    """Nodes that all have a learner, in a run whose heads need them all."""
    owner = rig.found(window=f"{window_s}s", min_peers=peers)
    owner.configure(**settings)
    nodes = [owner.start(), *(rig.join(**settings).start(wait=False) for _ in range(peers - 1))]
    for node in nodes:
        rig.learn(node, *learner)
    for node in nodes:
        node.wait(lambda status: status["learner"]["state"] == "attached", "its learner")
    return nodes


def _all_adopted_at(nodes: Sequence[Node], round_: int) -> float:
    def adopted_at(node: Node) -> float:
        def found() -> list[float]:
            return [each["at"] for each in node.events("learner adopted") if each["round"] >= round_]

        return until(found, f"round {round_} in the learner of {node.home.name}")[0]

    return max(map(adopted_at, nodes))


def _next_round(nodes: Sequence[Node]) -> Cost | None:
    """From the first order to cut until the last learner has adopted. None if a cut is under way."""
    round_ = max(node.status()["round"] for node in nodes)
    _all_adopted_at(nodes, max(round_, 1))
    statuses = [(node.status(), time.time()) for node in nodes]
    if any(status["round"] != round_ or not status["timing"]["until_cut_s"] for status, _ in statuses):
        _all_adopted_at(nodes, round_ + 1)
        return None
    cut_at = min(at + status["timing"]["until_cut_s"] for status, at in statuses)
    time.sleep(max(0.0, cut_at - time.time() - 0.01))
    pids = [child.pid for node in nodes for child in node.children]
    cpu_before_s, bytes_before = cpu_s(pids), loopback_bytes()
    wall = _all_adopted_at(nodes, round_ + 1) - cut_at
    return Cost(wall, cpu_s(pids) - cpu_before_s, loopback_bytes() - bytes_before)


def round_(rig: Rig) -> Iterator[Row]:
    size_bytes = rig.size_bytes(ROUND_MB)
    for peers in (2, 4):
        nodes = _training(rig, peers, 2 + peers, size_bytes)
        _all_adopted_at(nodes, 1)  # each side's first round warms it up
        tries = (_next_round(nodes) for _ in range(MAX_TRIES * rig.repeats))
        ours = list(islice(filter(None, tries), rig.repeats))
        assert ours, "no round began with every learner on the tip"
        rig.end_run()
        measure = f"A round of {size_bytes // MB} MB among {peers}, cut to last adopt"
        sent = (
            f"Bytes on the wire in that round of {peers}",
            spread((c.wire_bytes / MB for c in ours), "MB", 0),
        )
        if (rival := rig.rival(peers, size_bytes)) is None:
            yield from (Row(measure, timing(ours)), Row(*sent))
            continue
        theirs = [rival.average() for _ in range(1 + rig.repeats)][1:]
        rival.close()
        ratio = wall_s(ours) / wall_s(theirs)
        mine, other = f"{timing(ours)}: {ratio:.2f} times as long", f"hivemind: {timing(theirs)}"
        yield Row(measure, mine, other, "no longer", ratio <= 1)
        if peers == 4:
            share = median(c.wire_bytes for c in ours) / median(c.wire_bytes for c in theirs)
            other = f"hivemind: {spread((c.wire_bytes / MB for c in theirs), 'MB', 0)}"
            yield Row(sent[0], f"{sent[1]}: {share:.0%}", other, "55%", share <= 0.55)


def busy(rig: Rig) -> Iterator[Row]:
    size_bytes = rig.size_bytes(ADAPTER_MB)
    learner = size_bytes, "--tensor-bytes", 25_000, "--step-s", 0.1  # as many tensors as a rank-8 LoRA has
    nodes = _training(rig, 3, 10, *learner, upload_limit=LINK, download_limit=LINK)
    _all_adopted_at(nodes, rig.repeats)
    steps = [node.status()["learner"]["steps"] for node in nodes]
    shares = [
        100 * node.wait(lambda status, n=n: status["learner"]["steps"] > n)["learner"]["busy"]
        for node, n in zip(nodes, steps, strict=True)  # the next report includes the last adopt
    ]
    measure = f"Share of time that a learner trains: {size_bytes // MB} MB, 10 s windows, {LINK}, 3 nodes"
    yield Row(measure, spread(shares, "%", 1), "", "98%", median(shares) >= 98)
