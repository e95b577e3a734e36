"""Play a range of seeds, or replay one: `python -m tests.simulation FIRST [END] [--size N]`."""

import argparse
import sys
import time
from functools import partial
from multiprocessing import Pool

from tests.simulation.chaos import play


def attempt(size, seed):
    """The peers and heads of a seed that passes, or None; and its CPU time."""
    started = time.process_time()
    try:
        world = play(seed, size)
    except Exception as error:  # noqa: BLE001 - listed, and the seed replays it with its traceback
        print(f"seed {seed}: {type(error).__name__}: {error}", flush=True)
        return None, time.process_time() - started
    return (len(world.hosts), len(world.referee.heads)), time.process_time() - started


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
    with Pool() as pool:
        results = pool.map(partial(attempt, options.size), range(options.first, options.end), chunksize=10)
    passed = [result for result, _ in results if result]
    sizes, failed = [size for size, _ in passed], len(results) - len(passed)
    print(
        f"{len(passed)} passed and {failed} failed, with {min(sizes, default=0)} to {max(sizes, default=0)}"
        f" peers and {sum(heads for _, heads in passed)} heads in all,"
        f" in {sum(cpu_s for _, cpu_s in results):.0f} s of CPU."
    )
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
