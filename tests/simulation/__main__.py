"""Play a range of seeds, or replay one: `python -m tests.simulation FIRST [END] [--size N] [--stripes]`."""

import argparse
import sys
import time
from functools import partial
from multiprocessing import Pool
from typing import NamedTuple

from tests.simulation.chaos import play, play_striped

PROMISED_SHARE = 0.99  # of the work that honest nodes cut, over all seeds


class Outcome(NamedTuple):
    seed: int
    peers: int
    heads: int
    joins: int
    striped: int
    share: float  # of its work that the last head holds
    cpu_s: float


def attempt(story, seed):
    """None if the seed breaks a promise."""
    started = time.process_time()
    try:
        world = story(seed)
    except Exception as error:  # noqa: BLE001 - listed, and the seed replays it with its traceback
        print(f"seed {seed}: {type(error).__name__}: {error}", flush=True)
        return None
    heads = world.referee.heads.values()
    joins = sum(bool(signed.branches) for signed in heads)
    striped = sum(bool(signed.head.stripes) for signed in heads)
    cpu_s = time.process_time() - started
    return Outcome(seed, len(world.hosts), len(heads), joins, striped, world.kept_share, cpu_s)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("end", type=int, nargs="?", help="the seed after the last")
    parser.add_argument("--size", type=int, help="this many peers, in place of the seed's own choice")
    parser.add_argument("--protocol", type=int, default=2)
    parser.add_argument("--stripes", action="store_true", help="the family of seeds with striped rounds")
    parser.add_argument("--processes", type=int)
    options = parser.parse_args()
    story = partial(play, size=options.size, protocol=options.protocol)
    if options.stripes:
        story = partial(play_striped, size=options.size)
    if options.end is None:
        world = story(options.first)
        heads = len(world.referee.heads)
        print(
            f"{len(world.hosts)} peers, {heads} heads, {world.now:.0f} s, {world.kept_share:.2%} of the work."
        )
        return 0
    with Pool(options.processes) as pool:
        seeds = range(options.first, options.end)
        outcomes = pool.map(partial(attempt, story), seeds, chunksize=10)
    if not (passed := [outcome for outcome in outcomes if outcome]):
        return 1
    # Each seed counts alike, or the few with 1,000 times the work would hide the rest.
    share, failed = sum(each.share for each in passed) / len(passed), len(outcomes) - len(passed)
    worst = ", ".join(f"{each.seed} ({each.share:.1%})" for each in sorted(passed, key=lambda o: o.share)[:5])
    print(
        f"{len(passed)} passed and {failed} failed, with up to {max(each.peers for each in passed)} peers"
        f" and {sum(each.heads for each in passed)} heads, {sum(each.joins for each in passed)} with a join"
        f" and {sum(each.striped for each in passed)} striped,"
        f" in {sum(each.cpu_s for each in passed):.0f} s of CPU.\n"
        f"The last head holds {share:.2%} of the honest work, and under {PROMISED_SHARE:.0%} in"
        f" {sum(each.share < PROMISED_SHARE for each in passed)} seeds. The worst are {worst}."
    )
    return bool(failed) or share < PROMISED_SHARE


if __name__ == "__main__":
    sys.exit(main())
