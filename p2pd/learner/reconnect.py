"""Finding the daemon again after it has restarted."""

import logging
import time

from p2pd.control.learner_messages import Orders
from p2pd.core.errors import DaemonDownError
from p2pd.learner.link import DaemonLink

_POLL_S = 0.2

log = logging.getLogger("p2pd")


def reconnect(link: DaemonLink, loss: DaemonDownError, patience_s: float) -> Orders:
    """Returns the new session's first orders, or raises `loss` once patience has run out. Collective."""
    if patience_s and link.ranks.leads:
        log.warning(
            "The daemon has stopped. Training waits up to %g s for it, and keeps its work.", patience_s
        )
    heard_at = time.monotonic()

    def attempt() -> Orders | None:
        nonlocal heard_at
        try:
            orders = link.attach_again()
        except DaemonDownError:
            if time.monotonic() - heard_at >= patience_s:
                raise loss from None
            return None
        heard_at = time.monotonic()  # it is back, though it may take long to check its files
        return orders

    # One attempt a decision, so that no rank waits in a collective for longer than its timeout.
    while (orders := link.ranks.decide(attempt)) is None:
        time.sleep(_POLL_S)
    if link.ranks.leads:
        log.warning("The daemon is back, at round %d.", orders.tip.round)
    return orders
