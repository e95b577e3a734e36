"""A run over long, lossy, thin lines. The suite has a short form of it, and the benchmark the full one."""

from dataclasses import dataclass

from tests.harness import finish
from tests.namespaces.support import found, join, ping, start, wait_linked

ROUND_TRIP_MS = 100
LOSS_PERCENT = 1
MBIT_PER_S = 20


@dataclass(frozen=True)
class Outcome:
    ping: dict
    cut: int  # and no longer waiting for a head
    merged: int
    heads: list
    disconnections: int


def train(internet, cluster, *, rounds, window_s, values, congestion, to_the_end):
    """At the end of a run, a late candidate is lost for want of another round."""
    hosts = [internet.host() for _ in range(3)]
    for host in hosts:  # a round trip crosses two lines twice
        internet.shape(
            host,
            delay_ms=ROUND_TRIP_MS // 4,
            loss_percent=LOSS_PERCENT,
            mbit_per_s=MBIT_PER_S,
            congestion=congestion,
        )
    owner = found(cluster, hosts[0], window=f"{window_s}s", **({"count": rounds} if to_the_end else {}))
    nodes = [owner, *(join(cluster, host) for host in hosts[1:])]
    start(*nodes)
    wait_linked(nodes[-1], *nodes[:-1])
    measured = ping(nodes[-1], owner)
    for node in nodes:
        node.learn("--size", values, "--step-s", window_s / 60)
    for round_ in range(rounds + 1):
        owner.wait_round(round_)
    if to_the_end:
        finish(nodes)
    work = [node.status()["work"] for node in nodes]
    return Outcome(
        measured,
        sum(each["cut"] - each["open"] for each in work),
        sum(each["merged"] for each in work),
        owner.heads(),
        sum(len(node.events("peer disconnected")) for node in nodes),
    )
