"""Inbound connections that have not proven membership yet."""

from collections import Counter
from ipaddress import ip_network

from p2pd.net.errors import LinkError
from p2pd.net.transport.sockets import Pipe

MAX_WAITING = 128


class PendingConnections:
    """When it is full a newcomer displaces someone, or idle connections could keep members out for good."""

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
    """0 if it is silent, 1 if it has not reached the Noise handshake, else 2."""
    return (pipe.received_bytes > 0) + (pipe.received_bytes > 32)
