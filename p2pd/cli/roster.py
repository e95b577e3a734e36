"""The invites and members that a node knows of. A token itself is never kept."""

import fcntl
import time
from typing import Literal

from p2pd.core.canonical import Record
from p2pd.core.home import Home
from p2pd.core.membership import Grant, UnixTime
from p2pd.store.ledger import Ledger

INVITES_FACT = "net.invites"


class Issued(Record):
    grant: Grant
    issued_at: UnixTime


class IssuedInvites(Record):
    version: Literal[1] = 1
    invites: tuple[Issued, ...] = ()


def issued(ledger: Ledger) -> tuple[Issued, ...]:
    return (ledger.fact(INVITES_FACT, IssuedInvites) or IssuedInvites()).invites


def record_invite(home: Home, ledger: Ledger, grant: Grant) -> None:
    with home.identity_file.open("rb") as lock:  # a script may run several `invite`s at once
        fcntl.flock(lock, fcntl.LOCK_EX)
        invites = (*issued(ledger), Issued(grant=grant, issued_at=int(time.time())))
        ledger.set_fact(INVITES_FACT, IssuedInvites(invites=invites))
