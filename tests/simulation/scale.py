"""What a round costs each node as a simulated swarm grows: `python -m tests.simulation.scale 16 64 1000`."""

import argparse
import gc
import time
from collections import Counter
from contextlib import ExitStack
from statistics import mean
from typing import NamedTuple
from unittest import mock

from p2pd.core.run_defaults import STRIPE_ABOVE
from p2pd.rounds import machine
from p2pd.rounds.validity import Validator
from tests.simulation.lines import MeteredNetwork
from tests.simulation.world import World

MBIT = 125_000
MB = 1e6


class RoundCost(NamedTuple):
    authors: int
    stripes: int
    mean_bytes: float  # sent and received
    most_bytes: float
    round_s: float
    record_bytes: int


def metered(size, *, values=40_000_000, rate=100 * MBIT, window=20.0, stripe_above=STRIPE_ABOVE):
    """Not yet started. Every node has the genesis, since getting that is no round's cost."""
    merge = {"codec": "int2", "stripe_above": stripe_above}
    world = World(size, window=window, shape="mesh", network=MeteredNetwork, values=values, merge=merge)
    first = world.hosts[0].ledger.signed_tip
    for host in world.hosts:
        host.rate = rate
        host.artifacts.add(*first.head.artifacts)
        host.ledger.adopt(first)
        for other in world.random.sample(world.hosts, 1):  # which makes 8 links a node, on average
            world.network.wire(host, other)
    return world


def next_round(world):
    """From when all have adopted one round until all have the next."""
    network, began = world.network, world.now
    network.sent, network.received = Counter(), Counter()
    world.until_round(min(host.tip.round for host in world.hosts if host.awake) + 1)
    totals = [network.sent[host] + network.received[host] for host in world.hosts]
    signed = world.hosts[0].ledger.signed_tip
    authors, stripes = {part.author for part in signed.head.contributions}, signed.head.stripes or ()
    figures = mean(totals), max(totals), world.now - began, len(signed.encode())
    return RoundCost(len(authors), len(stripes), *figures)


def _shared(owner, name, key):
    """All nodes would work out the same, so one does it for all. A refusal is not kept."""
    function, results = getattr(owner, name), {}

    def once(*arguments):
        if (found := key(*arguments)) not in results:
            results[found] = function(*arguments)
        return results[found]

    return mock.patch.object(owner, name, once)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation.scale", description=__doc__)
    parser.add_argument("sizes", type=int, nargs="+", metavar="TRAINERS")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--whole", action="store_true", help="never stripe")
    parser.add_argument("--stripe-above", type=int, default=STRIPE_ABOVE)
    options = parser.parse_args()
    gc.set_threshold(1_000_000)  # the collector would take half of the time
    print("| Trainers | Round | Authors | Stripes | Mean MB | Busiest | Seconds | Head's kB | CPU s |")
    with ExitStack() as stack:
        stack.enter_context(_shared(Validator, "check_head", lambda _, signed, __: signed.head.id))
        stack.enter_context(_shared(Validator, "check_signers", lambda _, signed: signed.head.id))
        stack.enter_context(_shared(machine, "reported_timing", lambda line: line[0].head.id))
        for size in options.sizes:
            world = metered(size, stripe_above=None if options.whole else options.stripe_above).start()
            for round_ in range(1, options.rounds + 1):
                began, cost = time.process_time(), next_round(world)
                print(
                    f"| {size} | {round_} | {cost.authors} | {cost.stripes} | {cost.mean_bytes / MB:.1f}"
                    f" | {cost.most_bytes / MB:.1f} | {cost.round_s:.0f} | {cost.record_bytes / 1e3:.0f}"
                    f" | {time.process_time() - began:.0f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
