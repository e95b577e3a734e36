"""Measure p2pd with real daemons on loopback, and hivemind in turn on the same work.

    make bench
    make bench ARGS="fetch round --repeats 5"

The whole needs an idle machine, 12 GB of memory and 20 GB in the temporary folder.
"""

import argparse
import os
import signal
import sys
import tempfile
import time
import traceback
from contextlib import closing
from pathlib import Path

from benchmarks.speed import footprint, restarts, rounds, routes, traffic, transfers
from benchmarks.speed.figures import Row, print_table
from benchmarks.speed.rig import Rig

PARTS = {
    "fetch": transfers.fetch,
    "donors": transfers.donors,
    "distance": transfers.distance,
    "routes": routes.routes,
    "round": rounds.round_,
    "adapter": rounds.adapter,
    "disk": rounds.disk,
    "replay": restarts.replay,
    "long": restarts.long_run,
    "memory": footprint.memory,
    "idle": footprint.idle,
    "growth": footprint.growth,
    "traffic": traffic.traffic,
    "traffic-int8": traffic.traffic_int8,
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; all by default")
    parser.add_argument("--hivemind", type=Path, help="a virtual environment that has hivemind")
    parser.add_argument("--repeats", type=int, default=3, choices=range(1, 21), metavar="1..20")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every size, for a quick look")
    parser.add_argument("--transport", default="fast", choices=("fast", "stock"))
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    if options.hivemind and not (options.hivemind / "bin/python").exists():
        parser.error(f"{options.hivemind} is no virtual environment; `make bench` makes one")
    return options


def main() -> None:
    options = parse()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the daemons are ended too
    table, failed, started = [], False, time.monotonic()
    for name in options.parts or PARTS:
        rows = []
        print(f"{time.monotonic() - started:4.0f} s  {name}", file=sys.stderr)
        with tempfile.TemporaryDirectory(prefix="p2pd-bench-") as folder:
            try:
                with closing(Rig(Path(folder), options)) as rig:
                    for row in PARTS[name](rig):
                        rows.append((row, os.getloadavg()[0]))
                        print(f"        {row.measure}: {row.ours}; {row.other}", file=sys.stderr)
            except Exception:  # noqa: BLE001 - the other parts are still worth having
                traceback.print_exc()
                rows.append((Row(name, "failed"), os.getloadavg()[0]))
                failed = True
        table += rows
    print_table(table)
    print(
        f"\nMedians, with the range. {len(os.sched_getaffinity(0))} cores, {options.transport} transport,"
        f" {options.repeats} repeats, {time.monotonic() - started:.0f} s in all."
        " The load is the last minute's, and includes the benchmark."
    )
    sys.exit(failed)


if __name__ == "__main__":
    main()
