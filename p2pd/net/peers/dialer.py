"""Whom to dial, and when."""

import random
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field

import trio

from p2pd.core.errors import P2pdError
from p2pd.core.network import Address
from p2pd.core.wakeup import Wakeup
from p2pd.net.link import Link
from p2pd.net.peers.address_book import AddressBook
from p2pd.net.peers.admission import Revoked

TARGET_LINKS = 8
MAX_DIALS = 8

_FIRST_RETRY_S = 0.2
_RETRY_SHARE = 0.25  # of how long the peer has been failing
_MAX_RETRY_S = 30.0
_MAX_UNREACHED_RETRY_S = 600.0
_MIN_REFUSED_RETRY_S = 2.0
_STEADY_S = 10.0
_IDLE_S = 60.0


@dataclass
class _Backoff:
    failing_since: float
    due_at: float


@dataclass
class Dialer:
    """Owns the retry times. Keeps a link to every bootstrap peer, and to enough others for a connected mesh.

    A peer whose link was lost is dialled again even when there are enough. Otherwise the two halves of a
    partition would each fill up with their own, and never meet again.

    Links that a relay brought about take no place in the mesh, and a relayed peer is still dialled.
    """

    book: AddressBook
    max_peers: int
    linked: Mapping[str, Link]
    dial: Callable[[str, list[Address]], Awaitable[P2pdError | None]]  # makes the link, or returns why not
    web_addresses: Callable[[str], list[Address]] = lambda peer_id: []
    bootstrap: dict[str, list[Address]] = field(default_factory=dict)
    _dialling: set[str] = field(default_factory=set)
    _lost: set[str] = field(default_factory=set)
    _told: set[str] = field(default_factory=set)  # of their revocation
    _backoffs: dict[str, _Backoff] = field(default_factory=dict)
    _wakeup: Wakeup = field(default_factory=Wakeup)

    def set_bootstrap(self, addresses: Iterable[Address]) -> None:
        self.bootstrap = {}
        for address in addresses:
            self.bootstrap.setdefault(str(address.peer_id), []).append(address)
            self.heard_of(str(address.peer_id))

    def addresses(self, peer_id: str) -> list[Address]:
        known = [
            *self.bootstrap.get(peer_id, ()),
            *self.book.addresses(peer_id),
            *self.web_addresses(peer_id),
        ]
        return list(dict.fromkeys(known))

    def _is_reachable(self, peer_id: str) -> bool:
        return self.book.was_reached(peer_id) or bool(self.web_addresses(peer_id))

    def heard_of(self, peer_id: str) -> None:
        """A new record means a restart or a new address, so past failures say nothing."""
        self._backoffs.pop(peer_id, None)
        self._wakeup.set()

    def lost(self, peer_id: str, lasted_s: float) -> None:
        if lasted_s > _STEADY_S:
            self._backoffs.pop(peer_id, None)
        self._lost.add(peer_id)
        self._back_off(peer_id)

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            while True:
                now = trio.current_time()
                for peer_id, addresses in self._choose(now):
                    self._dialling.add(peer_id)
                    nursery.start_soon(self._attempt, peer_id, addresses)
                waits = (backoff.due_at - now for backoff in self._backoffs.values() if backoff.due_at > now)
                await self._wakeup.wait(min(waits, default=_IDLE_S))

    def _choose(self, now: float) -> list[tuple[str, list[Address]]]:
        known = {*self.bootstrap, *self.book.peer_ids()}
        direct = {peer for peer, link in self.linked.items() if not link.relay}
        self._lost = (self._lost & known) - direct
        self._backoffs = {peer: backoff for peer, backoff in self._backoffs.items() if peer in known}
        waiting = {peer for peer, backoff in self._backoffs.items() if backoff.due_at > now}
        idle = known.difference(direct, self._dialling, waiting)
        # A revoked hub may be the only way to other members, so it is dialled until it has heard why.
        untold = self.bootstrap.keys() - self._told
        due = [peer for peer in idle if peer in untold or not self.book.is_revoked(peer)]
        random.shuffle(due)
        due.sort(key=lambda peer: (peer not in self.bootstrap, not self._is_reachable(peer)))
        # A dial to a peer that has been failing will most likely fail, so it holds no place in the mesh.
        mesh = [link for link in self.linked.values() if not link.aside]
        introduced = sum(link.introduced for link in mesh)
        links = len(mesh) - introduced + len(self._dialling.difference(self._backoffs))
        dials = len(self._dialling.difference(self.bootstrap))
        chosen = []
        for peer in due:
            if peer in self.bootstrap:
                limit = self.max_peers
            elif dials >= MAX_DIALS:
                break
            else:
                limit = min(self.max_peers, 2 * TARGET_LINKS if peer in self._lost else TARGET_LINKS)
            if links >= limit or (links + introduced >= self.max_peers and peer not in self.linked):
                continue
            if addresses := self.addresses(peer):
                chosen.append((peer, addresses))
                if peer not in self._backoffs:
                    links += 1
                if peer not in self.bootstrap:
                    dials += 1
        return chosen

    async def _attempt(self, peer_id: str, addresses: list[Address]) -> None:
        failure = await self.dial(peer_id, addresses)
        self._dialling.remove(peer_id)
        if isinstance(failure, Revoked):
            self._told.add(peer_id)
        if failure:
            lasting = failure.reason in ("revoked", "invite_expired", "wrong_run", "other_version", "full")
            self._back_off(peer_id, _MIN_REFUSED_RETRY_S if lasting else _FIRST_RETRY_S)
        self._wakeup.set()

    def _back_off(self, peer_id: str, least_s: float = _FIRST_RETRY_S) -> None:
        now = trio.current_time()
        backoff = self._backoffs.setdefault(peer_id, _Backoff(now, now))
        # A peer that was never reached is probably behind NAT, and will do the dialling.
        reachable = peer_id in self.bootstrap or self._is_reachable(peer_id)
        share = _RETRY_SHARE if reachable or peer_id in self._lost else 1.0
        most_s = _MAX_RETRY_S if reachable else _MAX_UNREACHED_RETRY_S
        wait_s = min(most_s, max(least_s, share * (now - backoff.failing_since)))
        backoff.due_at = now + wait_s * random.uniform(0.5, 1.0)
        self._wakeup.set()
