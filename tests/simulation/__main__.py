"""Play a range of seeds, or replay one: `python -m tests.simulation FIRST [END] [--size N]`."""

import argparse
import sys
import time
from collections import Counter

from tests.simulation.chaos import play


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("end", type=int, nargs="?", help="the seed after the last")
    parser.add_argument("--size", type=int, help="this many peers, in place of the seed's own choice")
    options = parser.parse_args()
    if options.end is None:
        world = play(options.first, options.size)
        print(f"Passed: {len(world.hosts)} peers, {len(world.referee.heads)} heads, {world.now:.0f} s.")
        return 0
    sizes, heads, failed = Counter(), 0, 0
    for seed in range(options.first, options.end):
        try:
            world = play(seed, options.size)
        except Exception as error:  # noqa: BLE001 - listed, and the seed replays it with its traceback
            failed += 1
            print(f"seed {seed}: {type(error).__name__}: {error}", flush=True)
        else:
            sizes[len(world.hosts)] += 1
            heads += len(world.referee.heads)
    print(
        f"{sizes.total()} passed and {failed} failed, with {min(sizes, default=0)} to {max(sizes, default=0)}"
        f" peers and {heads} heads in all, in {time.process_time():.0f} s of CPU."
    )
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
