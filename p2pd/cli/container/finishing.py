"""When a node that is paid for by the hour may leave a finished run."""

import time
from collections.abc import Sequence
from contextlib import suppress

from p2pd.cli.runs.overview import is_last_run
from p2pd.control.client import Client
from p2pd.control.messages import PeerReport, StatusReport
from p2pd.core.errors import P2pdError
from p2pd.core.home import Home

_POLL_S = 1.0
# A node that starts on a finished run must have time to hear of a raised budget.
_LINGER_S = 15.0
_SERVE_S = 300.0


def may_leave(finished_s: float, peers: Sequence[PeerReport]) -> bool:
    """This node may be the only one that a neighbour can get the last head from."""
    is_needed = any(peer.connected and not peer.holds_tip for peer in peers)
    return finished_s >= (_SERVE_S if is_needed else _LINGER_S)


def is_finished(status: StatusReport) -> bool:
    """A script may still be evaluating or uploading."""
    return status.state == "finished" and status.learner.state in ("none", "restarting")


def wait_until_finished(home: Home) -> None:
    since, head = time.monotonic(), None
    while True:
        time.sleep(_POLL_S)
        with suppress(P2pdError, OSError), Client(home) as client:
            status = client.status()
            if is_finished(status) and status.head == head:
                if may_leave(time.monotonic() - since, client.peers()) and is_last_run(home, status):
                    return
                continue
            head = status.head
        since = time.monotonic()
