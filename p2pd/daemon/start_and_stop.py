"""Getting the tip back from its checkpoint when the daemon starts, and making one when it stops."""

import time

import structlog

from p2pd.store.checkpoints import Checkpoints
from p2pd.store.store import Store

log = structlog.get_logger()


def replay_tip(store: Store, checkpoints: Checkpoints) -> None:
    before, began = store.ledger.tip(), time.monotonic()
    try:
        rounds = checkpoints.restore()
    except OSError as error:
        log.warning("tip not replayed", why=f"{error.strerror}. It is made or fetched once there is room.")
        return
    if rounds:
        log.info("replayed", rounds=rounds, took_s=round(time.monotonic() - began, 2))
    if before and (after := store.ledger.tip()) and after.signed != before.signed:
        why = f"A file on the way to round {before.signed.head.round} is damaged. Peers may have that round."
        log.warning("fell back", round=after.signed.head.round, why=why)


def sync_tip(checkpoints: Checkpoints) -> None:
    try:
        checkpoints.maintain(is_last=True)
    except OSError as error:
        log.warning("no checkpoint", why=f"{error.strerror}. The next start replays the tip instead.")
