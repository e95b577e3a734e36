"""The bytes that a node sends in a round, as a swarm grows past the size at which rounds are striped."""

from collections.abc import Iterator, Sequence
from statistics import mean

from benchmarks.speed.figures import Row
from benchmarks.speed.rig import Rig
from tests.harness import Node, until

ADAPTER_MB = 10
SIZES = (10, 16, 20)
WINDOW_S = 15
PATIENCE_S = 600
SETTLING_ROUNDS = 10


def _all_adopt(nodes: Sequence[Node], round_: int) -> None:
    for node in nodes:
        until(
            lambda node=node: any(each["round"] >= round_ for each in node.events("adopted")),
            f"round {round_} on {node.home.name}",
            PATIENCE_S,
        )


def _sent(nodes: Sequence[Node]) -> list[int]:
    return [sum(peer["sent_bytes"] for peer in node.peers()) for node in nodes]


def _settled_round(owner: Node, size: int) -> int:
    """The next with one candidate of each node. Newcomers bring a backlog, which is no round's cost."""
    last = max((each["round"] for each in owner.events("adopted")), default=0)
    for round_ in range(last + 1, last + SETTLING_ROUNDS):
        _all_adopt([owner], round_)
        head = owner.heads(1)[0]
        if len(head["candidates"]) == owner.events("adopted")[-1]["authors"] == size:
            return head["round"]
    raise AssertionError("the rounds do not settle: is the machine busy?")


def _measure(nodes: Sequence[Node], rounds: int) -> tuple[list[float], str]:
    """Each node's bytes for a round. And what those rounds were."""
    owner = nodes[0]
    first = _settled_round(owner, len(nodes))
    _all_adopt(nodes, first)
    before = _sent(nodes)
    _all_adopt(nodes, first + rounds)
    sent = [(new - old) / rounds for old, new in zip(before, _sent(nodes), strict=True)]
    heads = [head for head in owner.heads(rounds + 2) if first < head["round"] <= first + rounds]
    stripes = {each["round"]: each.get("stripes", 0) for each in owner.events("adopted")}
    return sent, ", ".join(f"{len(head['candidates'])} in {stripes.get(head['round'])}" for head in heads)


def _growing(rig: Rig, title: str, merge: dict[str, object]) -> Iterator[Row]:
    """The learners are numpy's, and take one step a round."""
    values, means = rig.size_bytes(ADAPTER_MB) // 4, {}
    nodes = [rig.found(merge, window=f"{WINDOW_S}s", min_peers=SIZES[0]).start()]
    for size in SIZES:
        nodes += [rig.join().start(wait=False) for _ in range(size - len(nodes))]
        for node in nodes:
            if len(node.children) == 1:
                node.learn("--size", values, "--step-s", WINDOW_S)
        if size > SIZES[0]:  # so that every head has them all, however busy this machine is
            nodes[0].cli("amend", "--min-peers", size)
        sent, rounds = _measure(nodes, rig.repeats)
        means[size] = mean(sent) / values
        measure = f"Bytes that a node sends for each value and round, among {size}, with {title}"
        ours = f"{means[size]:.2f}, and at most {max(sent) / values:.2f} (candidates in stripes: {rounds})"
        if merge:
            yield Row(measure, ours, "", "under 4.5", means[size] < 4.5)
        else:
            theirs = 2 * (size - 1) / size
            other = f"An all-reduce in 8 bits, calculated: {theirs:.2f}"
            yield Row(measure, ours, other, "two thirds", means[size] <= 2 / 3 * theirs)
    rig.end_run()
    growth = means[SIZES[-1]] / means[SIZES[0]] - 1
    yield Row(
        f"Growth from {SIZES[0]} to {SIZES[-1]}, with {title}",
        f"{growth:.0%}",
        "",
        "under 25%",
        growth < 0.25,
    )


def traffic(rig: Rig) -> Iterator[Row]:
    yield from _growing(rig, "`int2`", {})


def traffic_int8(rig: Rig) -> Iterator[Row]:
    yield from _growing(rig, "`int8`", {"codec": "int8"})
