"""Everything at once, in network namespaces. It needs root.

    python -m tests.soak [--minutes 30] [--only STAGE ...] [--seed 0] [--keep DIR]

Six trainers and a hub teach a tiny NF4 base to call a tool, with LoRA and the default recipe and window.
They go in and out of stripes, and through kills, a partition and a harmful peer, to a queued second run.

So that two cores are enough, each learner has one thread and is held to a small share of a core, and
`stripe_above` is 4 where the default is 8.

Every stage waits for its conditions, and then fills its share of the time. So a short soak plays each
stage once, and lasts longer than it was asked to. One that fails keeps its homes and logs.
"""

import argparse
import shutil
import signal
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from tests.forking import SERVERS
from tests.harness import Cluster, environment
from tests.namespaces.internet import GET_TOOLS, Internet, obstacle, tool
from tests.net.servers import Servers
from tests.soak.fleet import Fleet
from tests.soak.story import STAGES, Story


def soak(folder, options):
    with ExitStack() as stack:
        stack.enter_context(SERVERS.opened(environment()))
        internet = stack.enter_context(Internet())
        servers = stack.enter_context(closing(Servers(folder)))
        cluster = stack.enter_context(closing(Cluster(folder)))
        fleet = stack.enter_context(closing(Fleet(internet, servers, cluster)))
        Story(fleet, 60 * options.minutes, options.seed).play(options.only)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument(
        "--only", nargs="*", choices=STAGES, default=STAGES, help="the stages between the start and the end"
    )
    parser.add_argument("--seed", type=int, default=0, help="chooses whom to kill")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="a new folder for the homes and the logs")
    options = parser.parse_args()
    if not options.minutes > 0 or (options.keep and options.keep.exists()):
        parser.error("give --minutes above 0, and a --keep that does not exist yet")
    if why := obstacle(shaping=True):
        sys.exit(f"The soak {why}.")
    if not tool("tinyproxy"):
        sys.exit(f"The soak needs `tinyproxy`; {GET_TOOLS}.")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the daemons are ended too
    folder = (options.keep or Path(tempfile.mkdtemp(prefix="p2pd-soak-"))).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    print(f"The homes and logs are in {folder}.", flush=True)
    soak(folder, options)
    if not options.keep:
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()
