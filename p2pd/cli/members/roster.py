"""The invites and members that a node knows of. A token itself is never kept."""

import fcntl
import time
from dataclasses import dataclass, field
from typing import Literal

from p2pd.core.canonical import Record
from p2pd.core.errors import UsageError
from p2pd.core.home import Home, Identity
from p2pd.core.keys import PEER_ID
from p2pd.core.membership import Grant, Revocations, UnixTime
from p2pd.core.text import short
from p2pd.store.ledger import Ledger

MIN_ID_CHARS = 6
INVITES_FACT = "net.invites"


class Issued(Record):
    grant: Grant
    issued_at: UnixTime


class IssuedInvites(Record):
    """The ledger's list of the invites that were made on this node."""

    version: Literal[1] = 1
    invites: tuple[Issued, ...] = ()


def issued(ledger: Ledger) -> tuple[Issued, ...]:
    return (ledger.fact(INVITES_FACT, IssuedInvites) or IssuedInvites()).invites


def record_invite(home: Home, ledger: Ledger, grant: Grant) -> None:
    with home.identity_file.open("r+b") as lock:  # a script may run several `invite`s at once
        fcntl.flock(lock, fcntl.LOCK_EX)  # which NFS grants only on a file that is open for writing
        invites = (*issued(ledger), Issued(grant=grant, issued_at=int(time.time())))
        ledger.set_fact(INVITES_FACT, IssuedInvites(invites=invites))


@dataclass
class Invite:
    """One grant, and the peers that are known to have joined by it."""

    grant: Grant
    issued_at: int | None = None  # None if another node issued it
    members: list[str] = field(default_factory=list)

    @property
    def label(self) -> str:
        return f"{self.grant.name} ({short(self.grant.id)})" if self.grant.name else short(self.grant.id)

    def state(self, revoked: Revocations) -> str:
        if self.grant.id in revoked.grants:
            return "revoked"
        return "expired" if self.grant.expired(time.time()) else "open"


def invites(identity: Identity, ledger: Ledger) -> list[Invite]:
    """Those issued here, and those of every member that this node has heard of."""
    from p2pd.net.peers.saved_addresses import saved_book

    found = {identity.credential.grant.id: Invite(identity.credential.grant)}
    found |= {each.grant.id: Invite(each.grant, each.issued_at) for each in issued(ledger)}
    for credential in (identity.credential, *(known.record.credential for known in saved_book(ledger).known)):
        found.setdefault(credential.grant.id, Invite(credential.grant)).members.append(credential.peer_id)
    return list(found.values())


def find(text: str, known: list[Invite], revoked: Revocations) -> Invite | str:
    """The invite, or the peer id, that a user means."""
    name = text.strip().rpartition("/p2p/")[2]
    is_long = len(name) >= MIN_ID_CHARS
    named = [
        each
        for each in known
        if each.grant.name in (text, name) or (is_long and each.grant.id.startswith(name.lower()))
    ]
    # A name may be used again once its first invite is revoked.
    unrevoked = [each for each in named if each.grant.id not in revoked.grants]
    matches: list[Invite | str] = list(unrevoked or named[:1])
    matches += [peer_id for each in known for peer_id in each.members if is_long and peer_id.endswith(name)]
    if len(matches) > 1:
        options = ", ".join(short(m.grant.id) if isinstance(m, Invite) else m for m in matches)
        raise UsageError("ambiguous_member", f"`{name}` could mean several: {options}.", "Give one of those.")
    if matches:
        return matches[0]
    if PEER_ID.fullmatch(name):
        return name
    # It is not quoted, because it may be most of a token.
    raise UsageError(
        "unknown_member",
        "This node knows no invite or peer by that name.",
        "Give a name or id from `p2pd invites`, a peer's id, or the token itself."
        " A name that a node gave itself does not count, since any node can take it.",
    )
