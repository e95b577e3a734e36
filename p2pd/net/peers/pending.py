"""Inbound connections that have not proven membership yet."""

from collections import Counter
from ipaddress import ip_network

from p2pd.net.errors import LinkError
from p2pd.net.transport.pipe import Pipe

MAX_WAITING = 128
_NEGOTIATION_BYTES = 32


class PendingConnections:
    """Owns the waiting list. When full, a newcomer displaces someone, or idlers would shut members out."""

    def __init__(self) -> None:
        self._sources: dict[Pipe, str] = {}  # oldest first

    def enter(self, pipe: Pipe) -> None:
        if len(self._sources) >= MAX_WAITING:
            crowds = Counter(self._sources.values())
            # From the source with the most connections, the oldest of those that have said least.
            victim = min(self._sources, key=lambda p: (-crowds[self._sources[p]], _stage(p)))
            self.leave(victim)
            victim.fail(LinkError("displaced", "Too many connections are waiting for admission."))
        host = pipe.remote.host
        # One IPv6 customer has a whole /64 to send from.
        self._sources[pipe] = str(ip_network((host, 64), strict=False)) if ":" in host else host

    def leave(self, pipe: Pipe) -> None:
        self._sources.pop(pipe, None)


def _stage(pipe: Pipe) -> int:
    """How far it has come: silent, choosing a protocol, or in the Noise handshake."""
    if pipe.received_bytes == 0:
        return 0
    return 1 if pipe.received_bytes <= _NEGOTIATION_BYTES else 2
