"""What each peer was refused for, and quarantine for those who keep at it."""

from collections import Counter, deque
from dataclasses import dataclass, field

from p2pd.core.errors import Refusal
from p2pd.rounds.messages import RefusalNotice

STRIKES = 3
_MAX_PEERS = 1024


@dataclass
class PeerFaults:
    last: Refusal
    last_at: float
    counts: Counter[str] = field(default_factory=Counter)
    strikes_at: deque[float] = field(default_factory=lambda: deque(maxlen=STRIKES))
    recent_until: float = float("-inf")
    quarantined_until: float = float("-inf")


class Faults:
    """Quarantine only keeps a peer out of this node's own proposals. It never makes a head invalid."""

    def __init__(self) -> None:
        self.by_peer: dict[str, PeerFaults] = {}

    def note(self, now: float, peer_id: str, refusal: Refusal, memory_s: float) -> None:
        refusal = refusal.with_traceback(None)  # a traceback would keep the refused bytes alive
        conduct = self.by_peer.pop(peer_id, None) or PeerFaults(refusal, now)
        self.by_peer[peer_id] = conduct
        if len(self.by_peer) > _MAX_PEERS:
            del self.by_peer[next(iter(self.by_peer))]
        conduct.last, conduct.last_at, conduct.recent_until = refusal, now, now + memory_s
        conduct.counts[refusal.reason] += 1
        conduct.strikes_at.append(now)
        if len(conduct.strikes_at) == STRIKES and now - conduct.strikes_at[0] <= memory_s:
            conduct.quarantined_until = now + memory_s
            conduct.strikes_at.clear()

    def notice(self, now: float, peer_id: str) -> RefusalNotice | None:
        """A peer's latest refusal, while it is recent."""
        conduct = self.by_peer.get(peer_id)
        if conduct is None or now > conduct.recent_until:
            return None
        return RefusalNotice(reason=conduct.last.reason, message=conduct.last.message[:400])

    def quarantined(self, now: float, peer_id: str) -> bool:
        conduct = self.by_peer.get(peer_id)
        return conduct is not None and now < conduct.quarantined_until
