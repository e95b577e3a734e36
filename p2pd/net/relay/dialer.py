"""When to link through a relay, and through which: to fill the mesh, or on demand."""

import math
import random
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass

import structlog
import trio

from p2pd.core.errors import P2pdError
from p2pd.core.text import short
from p2pd.core.wakeup import Wakeup
from p2pd.net.errors import LinkError
from p2pd.net.link import Link
from p2pd.net.peers import dialer
from p2pd.net.peers.connections import ConnectionManager
from p2pd.net.peers.dialer import Dialer
from p2pd.net.peers.route_book import RouteBook
from p2pd.net.relay.circuits import Circuits
from p2pd.net.transport.connection import Connection

HEAD_START_S = 1.0  # of a direct dial, which may take 8 s to fail
MAX_RELAYED_DIALS = 4
ON_DEMAND_TIMEOUT_S = 45.0

_MAX_RETRY_S = 600.0
_SETTLE_S = 10.0
_STEADY_S = 10.0

log = structlog.get_logger()


@dataclass
class _Attempt:
    done: bool = False
    failure: P2pdError | None = None


class RelayDialer:
    """Owns the times at which members that no direct dial has reached are tried through a relay."""

    def __init__(
        self,
        links: Mapping[str, Link],
        routes: RouteBook,
        direct: Dialer,
        connections: ConnectionManager,
        circuits: Circuits,
    ) -> None:
        self._links = links
        self._routes = routes
        self._direct = direct
        self._connections = connections
        self._circuits = circuits
        self._due: dict[str, tuple[float, float]] = {}  # when, and after how long a wait
        self._dialling: set[str] = set()
        self._opened_at: dict[Link, float] = {}
        self._turns = trio.Semaphore(MAX_RELAYED_DIALS)
        self._wakeup = Wakeup()
        self._changed = trio.lowlevel.ParkingLot()

    def heard_of(self, peer_id: str) -> None:
        self._due.pop(peer_id, None)
        self._wakeup.set()

    def attach(self, link: Link) -> None:
        self._opened_at[link] = trio.current_time()
        self._wakeup.set()
        self._changed.unpark_all()

    def detach(self, link: Link) -> None:
        if (opened_at := self._opened_at.pop(link, None)) is None:
            return
        # A link that ends at once counts as a failed dial, or two nodes could make it anew without end.
        if link.relay and trio.current_time() - opened_at < _STEADY_S:
            self._back_off(link.peer_id)
        else:
            self._due.pop(link.peer_id, None)
        self._wakeup.set()

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            while True:
                now = trio.current_time()
                for peer_id in self._choose(now):
                    self._dialling.add(peer_id)
                    nursery.start_soon(self._fill, peer_id)
                waits = (due_at - now for due_at, _ in self._due.values() if due_at > now)
                await self._wakeup.wait(min(waits, default=math.inf))

    def _choose(self, now: float) -> list[str]:
        room = min(dialer.TARGET_LINKS, self._direct.max_peers) - len({*self._links, *self._dialling})
        unlinked = (peer for peer in self._direct.book.peer_ids() if peer not in self._links)
        wanted = [peer for peer in unlinked if self._shared_relays(peer)]
        linked = {peer: due for peer, due in self._due.items() if peer in self._links}  # for `detach`
        self._due = linked | {peer: self._due.get(peer) or self._first_try(peer, now) for peer in wanted}
        if room <= 0:
            return []
        random.shuffle(wanted)
        chosen: list[str] = []
        for peer in wanted:
            due_at, wait_s = self._due[peer]
            if due_at > now or peer in self._dialling:
                continue
            if self._connections.is_meeting(peer):
                self._due[peer] = now + HEAD_START_S, wait_s
            elif len(chosen) < room:
                chosen.append(peer)
        return chosen

    def _first_try(self, peer_id: str, now: float) -> tuple[float, float]:
        """The lower id goes first, so that the two seldom dial at once."""
        return now + HEAD_START_S * (1 if self._connections.peer_id < peer_id else 2), HEAD_START_S

    def _shared_relays(self, peer_id: str) -> list[Link]:
        links = (self._links.get(relay) for relay in self._routes.relays(peer_id))
        return [link for link in links if link and link.is_open and not link.relay]

    async def _fill(self, peer_id: str) -> None:
        failure = await self._dial_through(self._shared_relays(peer_id), peer_id)
        self._dialling.remove(peer_id)
        if failure:
            log.debug("relayed dial failed", peer=short(peer_id), reason=failure.reason)
            self._back_off(peer_id)
        self._wakeup.set()

    def _back_off(self, peer_id: str) -> None:
        if peer_id in self._due:  # else there has been news of it since
            wait_s = min(2 * self._due[peer_id][1], _MAX_RETRY_S)
            self._due[peer_id] = trio.current_time() + wait_s * random.uniform(0.5, 1.0), wait_s

    async def _dial_through(self, relays: list[Link], peer_id: str) -> P2pdError | None:
        """Try each, until one gets as far as the peer."""
        failure: P2pdError | None = LinkError("no_relay", f"No neighbour relays for peer {short(peer_id)}.")
        async with self._turns:
            for relay in sorted(relays, key=lambda link: link.rtt_s or math.inf):
                if peer_id in self._links:
                    return None

                async def connect(bulk: bool, relay: Link = relay) -> Connection:
                    pipe = await self._circuits.open(relay, peer_id, bulk)
                    return await self._connections.transport.secure(pipe, peer_id)

                failure = await self._connections.establish(peer_id, connect)
                if type(failure) is not LinkError or failure.reason == "duplicate":
                    break
        return failure

    async def link_to(self, peer_id: str) -> None:
        """Directly if that works within a moment, and else through any relay. Raises why neither did."""
        direct = _Attempt(done=True)
        if addresses := self._direct.addresses(peer_id):
            direct = self._begin(lambda: self._connections.dial(peer_id, addresses))
        await self._wait(peer_id, lambda: direct.done, HEAD_START_S)
        while peer_id not in self._links and not direct.done and self._connections.is_meeting(peer_id):
            await self._wait(peer_id, lambda: direct.done, HEAD_START_S)
        if peer_id in self._links:
            return
        relayed = self._begin(lambda: self._through_anyone(peer_id))
        await self._wait(peer_id, lambda: direct.done and relayed.done, ON_DEMAND_TIMEOUT_S)
        failures = [each.failure for each in (direct, relayed) if each.failure]
        if any(each.reason == "duplicate" for each in failures):  # another dial is about to succeed
            await self._wait(peer_id, lambda: False, _SETTLE_S)
        if peer_id not in self._links:
            whys = " ".join(each.message for each in failures) or "Nothing answered in time."
            remedy = "Check that it runs, and that both nodes are linked to one reachable member."
            raise LinkError("no_route", f"Cannot link to peer {short(peer_id)}. {whys}", remedy)

    async def _through_anyone(self, peer_id: str) -> P2pdError | None:
        """The relays that it names, then any neighbour, then those that this node must dial first."""
        named = self._shared_relays(peer_id)
        others = [link for link in self._circuits.reserved if link not in named]
        failure = None
        for relays in filter(None, (named, others)):
            if (failure := await self._dial_through(relays, peer_id)) is None:
                return None
        for relay in self._routes.relays(peer_id):
            addresses = self._direct.addresses(relay)
            if relay in self._links or relay == self._connections.peer_id or not addresses:
                continue
            await self._connections.dial(relay, addresses)
            if (failure := await self._dial_through(self._shared_relays(peer_id), peer_id)) is None:
                return None
        return failure or await self._dial_through([], peer_id)

    def _begin(self, dial: Callable[[], Awaitable[P2pdError | None]]) -> _Attempt:
        """Apart from the caller, whose cancellation would leave half a link."""
        attempt = _Attempt()

        async def run() -> None:
            attempt.failure, attempt.done = await dial(), True
            self._changed.unpark_all()

        self._connections.nursery.start_soon(run)
        return attempt

    async def _wait(self, peer_id: str, is_over: Callable[[], bool], timeout_s: float) -> None:
        with trio.move_on_after(timeout_s):
            while peer_id not in self._links and not is_over():
                await self._changed.park()
