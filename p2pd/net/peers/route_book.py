"""Members' ways in that release 0.1.0 cannot read: WebSocket addresses and relays.

They travel beside the peer records, on a stream of their own, which such a node declines.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Literal

import trio
from pydantic import Field

from p2pd.core.canonical import Record
from p2pd.core.home import Identity
from p2pd.core.keys import Key
from p2pd.core.network import Address
from p2pd.core.wakeup import Wakeup
from p2pd.net import frames
from p2pd.net.errors import LinkError
from p2pd.net.frames import RouteNote, RouteRecord
from p2pd.net.link import Link
from p2pd.net.peers.address_book import AddressBook
from p2pd.net.peers.saved_addresses import MAX_KNOWN
from p2pd.net.transport.connection import Stream
from p2pd.net.transport.pacing import Pacer
from p2pd.store.ledger import Ledger

ROUTES_FACT = "net.routes"
RECORDS_PER_S = 500

_SHARE_INTERVAL_S = 0.1
_SAVE_INTERVAL_S = 1.0


class SavedRoutes(Record):
    version: Literal[1] = 1
    records: Annotated[tuple[RouteRecord, ...], Field(max_length=MAX_KNOWN)] = ()


@dataclass
class _Unshared:
    peers: set[str]
    wakeup: Wakeup = field(default_factory=Wakeup)


class RouteBook:
    """Owns this node's own route record, the newest of every other member, and who has yet to hear which."""

    def __init__(self, key: Key, identity: Identity, ledger: Ledger, book: AddressBook) -> None:
        self.on_addresses: Callable[[str], None] = lambda peer_id: None
        self.on_relays: Callable[[str], None] = lambda peer_id: None
        self._key = key
        self._identity = identity
        self._ledger = ledger
        self._book = book
        self._saved = ledger.fact(ROUTES_FACT, SavedRoutes) or SavedRoutes()
        self._known = {record.peer_id: record for record in self._saved.records}
        self._own: RouteRecord | None = None
        self._own_addresses: tuple[str, ...] = ()
        self._own_relays: tuple[str, ...] = ()
        self._unshared: dict[Link, _Unshared] = {}
        self._wake_saver = Wakeup()
        book.on_issue = self._issue

    def addresses(self, peer_id: str) -> list[Address]:
        record = self._known.get(peer_id)
        return [Address.parse(text).of(peer_id) for text in record.addresses] if record else []

    def relays(self, peer_id: str) -> tuple[str, ...]:
        return self._known[peer_id].relays if peer_id in self._known else ()

    def set_own_addresses(self, addresses: Iterable[Address]) -> None:
        if (texts := tuple(map(str, addresses))) != self._own_addresses:
            self._own_addresses = texts
            self._issue()

    def set_own_relays(self, relays: Iterable[str]) -> None:
        if (listed := tuple(relays)[: frames.MAX_RELAYS]) != self._own_relays:
            self._own_relays = listed
            self._issue()

    def _issue(self) -> None:
        if peer_record := self._book.own:
            revision = self._own.revision + 1 if self._own else 0
            self._own = RouteRecord.sign(
                self._key, peer_record, revision, self._own_addresses, self._own_relays
            )
            self._share(self._identity.peer_id)

    def _share(self, peer_id: str, source: Link | None = None) -> None:
        for link, unshared in self._unshared.items():
            if link is not source and link.peer_id != peer_id:
                unshared.peers.add(peer_id)
                unshared.wakeup.set()

    def attach(self, link: Link) -> None:
        unshared = self._unshared[link] = _Unshared({self._identity.peer_id, *self._known} - {link.peer_id})
        link.control_handlers[frames.ROUTES] = partial(self._read, link)
        link.tasks.append(partial(self._write, link, unshared))

    def detach(self, link: Link) -> None:
        self._unshared.pop(link, None)

    async def _write(self, link: Link, unshared: _Unshared) -> None:
        try:
            stream = await link.control.open(frames.ROUTES)
        except LinkError:  # declined
            self.detach(link)
            return
        proxied = True if link.control.pipe.proxy else None
        while True:
            while unshared.peers and not link.aside:
                count = min(len(unshared.peers), frames.MAX_RECORDS_PER_NOTE)
                records = filter(None, (self._record_of(unshared.peers.pop()) for _ in range(count)))
                await stream.send(RouteNote(records=tuple(records), proxied=proxied).encode())
                await trio.sleep(_SHARE_INTERVAL_S)
            await unshared.wakeup.wait()

    def _record_of(self, peer_id: str) -> RouteRecord | None:
        if peer_id == self._identity.peer_id:
            return self._own
        return None if self._book.is_revoked(peer_id) else self._known.get(peer_id)

    async def _read(self, link: Link, stream: Stream) -> None:
        pacer = Pacer(RECORDS_PER_S)
        while True:
            note = RouteNote.decode(await stream.receive(frames.MAX_NOTE_BYTES))
            link.peer_uses_proxy = bool(note.proxied)
            for record in note.records if link.is_open else ():
                self._learn(record, link)
            await pacer.spend(1 + len(note.records))

    def _learn(self, record: RouteRecord, source: Link) -> None:
        """Raises `Refusal` for a forged record."""
        peer_id, old = record.peer_id, self._known.get(record.peer_id)
        if peer_id == self._identity.peer_id or self._book.revoked.cover(record.credential):
            return
        if old and record.rank <= old.rank:
            return
        record.verify(self._identity.run, self._identity.owner)
        if old is None and not self._make_room():
            return
        self._known[peer_id] = record
        self._share(peer_id, source)
        if record.addresses != (old.addresses if old else ()):
            self.on_addresses(peer_id)
            self._wake_saver.set()
        self.on_relays(peer_id)

    def _make_room(self) -> bool:
        if len(self._known) < MAX_KNOWN:
            return True
        unmet = next((peer for peer in self._known if not self._book.has_met(peer)), None)
        if unmet:
            del self._known[unmet]
        return unmet is not None

    async def run(self) -> None:
        try:
            while True:
                await self._wake_saver.wait()
                await self._save()
                await trio.sleep(_SAVE_INTERVAL_S)
        finally:
            with trio.CancelScope(shield=True):
                await self._save()

    async def _save(self) -> None:
        """Only addresses are worth keeping: a member's relays are told anew with every link."""
        snapshot = SavedRoutes(records=tuple(each for each in self._known.values() if each.addresses))
        if snapshot == self._saved:
            return
        with suppress(OSError):
            await trio.to_thread.run_sync(self._ledger.set_fact, ROUTES_FACT, snapshot)
            self._saved = snapshot
            return
        self._wake_saver.set()  # the disk is full, which the daemon reports; try again
