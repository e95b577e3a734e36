"""What a round costs, with PyTorch learners."""

import time
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from statistics import mean, median

from benchmarks.speed.figures import MB, Cost, Row, cpu_s, disk_bytes, loopback_bytes, spread, timing, wall_s
from benchmarks.speed.rig import Rig
from benchmarks.speed.rival import COMPRESSIONS, Rival
from tests.harness import Node, until

ROUND_MB = 100
ADAPTER_MB = 10
DISK_ROUNDS = 150
WARM_ROUNDS = 4  # until then, files in shared memory are new ones
MAX_TRIES = 4  # rounds for each that counts


def _training(rig: Rig, peers: int, window: str, *learner: object, **merge: object) -> list[Node]:
    """Nodes that all have a learner, in a run whose heads need them all."""
    owner = rig.found(merge, window=window, min_peers=peers)
    nodes = [owner.start(), *(rig.join().start(wait=False) for _ in range(peers - 1))]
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
    """From when the last learner begins its cut until the last has adopted. None if a cut is under way."""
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
    adopted_at = _all_adopted_at(nodes, round_ + 1)
    wall = adopted_at - max(node.events("learner cut")[-1]["began_at"] for node in nodes)
    return Cost(wall, cpu_s(pids) - cpu_before_s, loopback_bytes() - bytes_before)


def _between_rounds(nodes: Sequence[Node], rival: Rival, compression: str) -> Cost | None:
    """None if the swarm's next round got in its way."""
    before = [len(node.events("learner cut")) for node in nodes]
    time.sleep(1.5)  # the learners move their weights
    cost = rival.average(compression)
    is_quiet = all(node.status()["timing"]["until_cut_s"] for node in nodes)
    return cost if is_quiet and before == [len(node.events("learner cut")) for node in nodes] else None


def round_(rig: Rig) -> Iterator[Row]:
    size_bytes = rig.size_bytes(ROUND_MB)
    for peers in (2, 4):
        rival = rig.rival(peers, size_bytes)
        theirs: dict[str, list[Cost]] = {name: [] for name in COMPRESSIONS if rival and rival.average(name)}
        nodes, ours = _training(rig, peers, f"{2 + 2 * peers}s", size_bytes), list[Cost]()
        _all_adopted_at(nodes, WARM_ROUNDS)
        for name in islice(cycle(COMPRESSIONS), MAX_TRIES * rig.repeats):
            ours += filter(None, [_next_round(nodes)])
            if rival:
                theirs[name] += filter(None, [_between_rounds(nodes, rival, name)])
            if min(map(len, (ours, *theirs.values()))) >= rig.repeats:
                break
        assert ours and all(theirs.values()), "the two sides kept getting in each other's way"
        rig.end_run()
        measure = f"A round of {size_bytes // MB} MB among {peers}, last cut to last adopt"
        mine = f"{timing(ours)}, {_wire_mb(ours)}"
        if rival is None:
            yield Row(measure, mine)
            continue
        rival.close()
        ratio = wall_s(ours) / min(map(wall_s, theirs.values()))
        other = "; ".join(f"hivemind, {name}: {timing(c)}, {_wire_mb(c)}" for name, c in theirs.items())
        yield Row(measure, f"{mine}: {ratio:.2f} times as long", other, "0.5 times", ratio <= 0.5)


def _wire_mb(costs: Sequence[Cost]) -> str:
    return f"{median(cost.wire_bytes for cost in costs) / MB:.0f} MB sent"


def adapter(rig: Rig) -> Iterator[Row]:
    size_bytes, rounds = rig.size_bytes(ADAPTER_MB), 4 * rig.repeats
    nodes = _training(rig, 4, "2s", size_bytes, "--adapter", "--step-s", 0.1)
    _all_adopted_at(nodes, WARM_ROUNDS)
    before_s = [cpu_s([node.daemon.pid]) for node in nodes]
    _all_adopted_at(nodes, WARM_ROUNDS + rounds)
    costs = [(cpu_s([node.daemon.pid]) - each) / rounds for node, each in zip(nodes, before_s, strict=True)]
    measure = f"A daemon's CPU for a round of a {size_bytes // MB} MB adapter among 4"
    yield Row(measure, spread(costs, "s", 3), "", "under 0.15 s", median(costs) < 0.15)
    shares = [100 * node.status()["learner"]["busy"] for node in nodes]
    measure = "Share of time that a learner trains, with that adapter and 2 s windows"
    yield Row(measure, spread(shares, "%", 1), "", "98%", median(shares) >= 98)


def disk(rig: Rig) -> Iterator[Row]:
    size_bytes = rig.size_bytes(ADAPTER_MB)
    for title, merge, target in (("the defaults", {}, 1), ("`int8`", {"codec": "int8"}, 3)):
        nodes = _training(rig, 2, "auto", size_bytes, "--still-s", 0, **merge)
        _all_adopted_at(nodes, 1)
        pids = [child.pid for node in nodes for child in node.children]
        before = disk_bytes(pids)
        for round_ in range(1, 2 + DISK_ROUNDS, 10):  # the whole may outlast one wait
            _all_adopted_at(nodes, round_)
        each = (disk_bytes(pids) - before) / len(nodes) / DISK_ROUNDS / (size_bytes / 4)
        cuts = mean(len(head["candidates"]) for head in nodes[0].heads(DISK_ROUNDS)) / len(nodes)
        rig.end_run()
        measure = f"Bytes to a trainer's disk for each value and round, two nodes, with {title}"
        yield Row(measure, f"{each:.2f}, at {cuts:.2f} cuts a round", "", f"at most {target}", each <= target)
