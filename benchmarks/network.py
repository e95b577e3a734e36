"""A run with default timing over poor lines: 100 ms round trips, 1% loss and 20 Mbit/s.

    sudo python -m benchmarks.network [--rounds 8] [--megabytes 10] [--congestion cubic]

Three daemons with light learners run in network namespaces, which need root and the tools that
`scripts/prerequisites.sh test` installs. A round takes over a minute.
"""

import argparse
import statistics
import sys
import tempfile
from contextlib import closing
from itertools import pairwise
from pathlib import Path

from p2pd.core.manifest import RoundSettings
from tests.harness import Cluster
from tests.namespaces import poor_lines
from tests.namespaces.internet import Internet, obstacle


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=8, choices=range(2, 51), metavar="2..50")
    parser.add_argument("--megabytes", type=int, default=10, help="of float32 weights")
    parser.add_argument("--congestion", default="cubic", choices=("cubic", "bbr"), help="TCP's algorithm")
    options = parser.parse_args()
    if why := obstacle(shaping=True):
        sys.exit(f"This benchmark {why}.")
    with (
        tempfile.TemporaryDirectory() as folder,
        Internet() as internet,
        closing(Cluster(Path(folder))) as cluster,
    ):
        outcome = poor_lines.train(
            internet,
            cluster,
            rounds=options.rounds,
            window_s=RoundSettings().window,
            values=options.megabytes * 250_000,
            congestion=options.congestion,
            to_the_end=True,
        )
    ping, heads = outcome.ping, outcome.heads
    rounds_s = [later["adopted_at"] - earlier["adopted_at"] for earlier, later in pairwise(heads)]
    candidates = [candidate for head in heads for candidate in head["candidates"]]
    print(f"round trip      {ping['rtt_s'] * 1000:.0f} ms")
    for way in ("upload", "download"):
        print(f"{way:<15} {ping[f'{way}_bytes_per_s'] * 8 / 1e6:.1f} Mbit/s")
    print(f"work merged     {outcome.merged} of {outcome.cut} ({outcome.merged / outcome.cut:.1%})")
    print(f"candidates      {len(candidates)}, {sum(each['rounds_late'] > 0 for each in candidates)} late")
    print(f"a round takes   {statistics.median(rounds_s):.1f} s ({min(rounds_s):.1f} to {max(rounds_s):.1f})")
    print(f"disconnections  {outcome.disconnections}")


if __name__ == "__main__":
    main()
