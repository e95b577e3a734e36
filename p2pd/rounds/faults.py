"""What each peer was refused for, and quarantine for those who keep at it.

Quarantine only keeps a peer out of this node's own proposals. It never makes a head invalid.
"""

from dataclasses import dataclass

from p2pd.core.errors import Refusal
from p2pd.rounds.messages import RefusalNotice

STRIKES = 3
_MAX_PEERS = 1024
_LONG_AGO = float("-inf")


@dataclass(frozen=True)
class PeerFaults:
    """One peer's latest refusal, and the tally of all."""

    reason: str = ""
    message: str = ""
    at: float = _LONG_AGO
    counts: tuple[tuple[str, int], ...] = ()  # by reason
    strikes_at: tuple[float, ...] = ()
    recent_until: float = _LONG_AGO
    quarantined_until: float = _LONG_AGO

    def notice(self, now: float) -> RefusalNotice | None:
        if now > self.recent_until:
            return None
        return RefusalNotice(reason=self.reason, message=self.message[:400])

    def quarantined(self, now: float) -> bool:
        return now < self.quarantined_until


NO_FAULTS = PeerFaults()


class Faults(dict[str, PeerFaults]):
    """By peer, for the last peers that were refused."""

    def note(self, now: float, peer_id: str, refusal: Refusal, memory_s: float) -> None:
        old = self.pop(peer_id, NO_FAULTS)
        counts = dict(old.counts)
        counts[refusal.reason] = counts.get(refusal.reason, 0) + 1
        strikes_at, until = (*old.strikes_at, now)[-STRIKES:], old.quarantined_until
        if len(strikes_at) == STRIKES and now - strikes_at[0] <= memory_s:
            strikes_at, until = (), now + memory_s
        self[peer_id] = PeerFaults(
            refusal.reason, refusal.message, now, tuple(counts.items()), strikes_at, now + memory_s, until
        )
        if len(self) > _MAX_PEERS:
            del self[next(iter(self))]

    def __missing__(self, _peer_id: str) -> PeerFaults:
        return NO_FAULTS
