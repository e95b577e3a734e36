"""The address book: members' signed records, passed between neighbours and kept across restarts."""

import random
from collections.abc import Callable, Iterable
from contextlib import suppress

import trio

from p2pd.core.home import Identity
from p2pd.core.keys import Key
from p2pd.core.membership import Revocations
from p2pd.core.network import Address
from p2pd.core.wakeup import Wakeup
from p2pd.net.frames import MAX_RECORDS_PER_NOTE, PeerRecord, Peers
from p2pd.net.link import Link
from p2pd.net.peers.saved_addresses import BOOK_FACT, MAX_KNOWN, KnownPeer, SavedBook, saved_book
from p2pd.net.transport.pacing import TokenBucket
from p2pd.store.ledger import Ledger

_SHARE_INTERVAL_S = 0.1
_SAVE_INTERVAL_S = 1.0


class AddressBook:
    """Owns this node's own record, the newest of every other member, and who has yet to hear which."""

    def __init__(self, key: Key, identity: Identity, ledger: Ledger) -> None:
        self.on_news: Callable[[str], None] = lambda peer_id: None
        self.on_copy: Callable[[PeerRecord], None] = lambda record: None
        self.on_issue: Callable[[], None] = lambda: None
        self._key = key
        self._identity = identity
        self._ledger = ledger
        saved = saved_book(ledger)
        self._sequence = saved.sequence
        self._known = {known.record.peer_id: known for known in saved.known}
        self.own: PeerRecord | None = None
        self.revoked = Revocations()
        self._unshared: dict[Link, set[str]] = {}
        self._overtaken = 0
        self._behind = False
        self._reissue_rate = TokenBucket(per_s=1 / 60, burst=6)
        self._wake_sharer = Wakeup()
        self._wake_saver = Wakeup()

    def peer_ids(self) -> list[str]:
        return [peer for peer in self._known if not self.is_revoked(peer)]

    def has_met(self, peer_id: str) -> bool:
        return peer_id in self._known and self._known[peer_id].met

    def was_reached(self, peer_id: str) -> bool:
        return peer_id in self._known and self._known[peer_id].reached_at is not None

    def is_revoked(self, peer_id: str) -> bool:
        known = self._known.get(peer_id)
        return self.revoked.cover(known.record.credential) if known else peer_id in self.revoked.peers

    def addresses(self, peer_id: str) -> list[Address]:
        return self._known[peer_id].addresses if peer_id in self._known else []

    def sample(self) -> tuple[PeerRecord, ...]:
        records = (self._known[peer].record for peer in self.peer_ids())
        dialable = [record for record in records if record.addresses]
        return tuple(random.sample(dialable, min(len(dialable), MAX_RECORDS_PER_NOTE)))

    def set_own(self, instance: str, addresses: Iterable[Address]) -> None:
        texts = tuple(map(str, addresses))
        if self.own is None or self.own.addresses != texts:
            self._issue(instance, texts)
        self._outrank_others()

    def attach(self, link: Link) -> None:
        self._unshared[link] = set(self.peer_ids()) - {link.peer_id}
        link.note_handlers[Peers] = lambda peers: self.learn(peers.records, link)
        if self.own:
            link.post(Peers(records=(self.own,)))
        self._wake_sharer.set()

    def detach(self, link: Link) -> None:
        self._unshared.pop(link, None)

    def learn(self, records: Iterable[PeerRecord], source: Link | None = None) -> None:
        """Raises `Refusal` for a forged record."""
        for record in records:
            peer_id, known = record.peer_id, self._known.get(record.peer_id)
            # A node's own word beats any sequence, which goes back if its home is restored from a backup.
            direct = source is not None and source.peer_id == peer_id
            outranked = known is not None and record.rank <= known.record.rank
            if self.revoked.cover(record.credential) or (outranked and not direct):
                continue
            record.verify(self._identity.run, self._identity.owner)
            if peer_id == self._identity.peer_id:
                self._heard_own_record(record)
                continue
            if source and known and outranked and known.record != record:
                source.post(Peers(records=(known.record,)))  # so that it can go past the old one
            self._keep(record, source, direct)

    def _keep(self, record: PeerRecord, source: Link | None, direct: bool) -> None:
        peer_id, old = record.peer_id, self._known.get(record.peer_id)
        new = old.replace(record=record) if old else KnownPeer(record=record)
        if source and direct:
            new = new.replace(met=True)
            remote = source.control.pipe.remote
            if source.dialled and remote.is_dialable and not remote.web:  # a name may resolve to a wildcard
                new = new.replace(reached_at=str(remote))
        if new == old:
            return
        if old is None and not self._make_room(direct):
            return
        self._known.pop(peer_id, None)
        self._known[peer_id] = new
        self._wake_saver.set()
        if old is None or old.record != record:
            for link in self._unshared:
                if link is not source:
                    self._unshared[link].add(peer_id)
            self._wake_sharer.set()
            self.on_news(peer_id)

    def _make_room(self, direct: bool) -> bool:
        """Hearsay displaces only hearsay, so a member cannot flush out the peers that this node has met."""
        if len(self._known) < MAX_KNOWN:
            return True
        unmet = (peer for peer, known in self._known.items() if not known.met)
        linked = {link.peer_id for link in self._unshared}
        unlinked = (peer for peer in self._known if direct and peer not in linked)
        oldest = next(unmet, None) or next(unlinked, None)
        if oldest:
            del self._known[oldest]
        return oldest is not None

    def _heard_own_record(self, record: PeerRecord) -> None:
        own = self.own
        if own is None or record.instance == own.instance or record.sequence < own.sequence:
            return
        # Once may be a record from before a restore. Again and again, it is a copy that is running now.
        self._overtaken += 1
        if self._overtaken > 2:
            self.on_copy(record)
        self._sequence, self._behind = max(self._sequence, record.sequence), True
        self._outrank_others()

    def _outrank_others(self) -> None:
        """Two running copies do this in turn for as long as they both run, so it is rationed."""
        if self.own and self._behind and self._reissue_rate.take():
            self._issue(self.own.instance, self.own.addresses)

    def _issue(self, instance: str, addresses: tuple[str, ...]) -> None:
        self._sequence, self._behind = min(self._sequence + 1, (1 << 62) - 1), False
        self.own = PeerRecord.sign(self._key, self._identity.credential, instance, self._sequence, addresses)
        for link in self._unshared:
            link.post(Peers(records=(self.own,)))
        self._wake_saver.set()
        self.on_issue()

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._keep_saved)
            while True:
                await self._wake_sharer.wait()
                for link, unshared in self._unshared.items():
                    if link.aside:
                        unshared.clear()
                    batch = [unshared.pop() for _ in range(min(len(unshared), MAX_RECORDS_PER_NOTE))]
                    if records := tuple(self._known[peer].record for peer in batch if peer in self._known):
                        link.post(Peers(records=records))
                    if unshared:
                        self._wake_sharer.set()
                await trio.sleep(_SHARE_INTERVAL_S)

    async def _keep_saved(self) -> None:
        saved = None
        try:
            while True:
                await self._wake_saver.wait()
                saved = await self._save()
                await trio.sleep(_SAVE_INTERVAL_S)
        finally:
            if saved != self._snapshot():
                with trio.CancelScope(shield=True):
                    await self._save()

    def _snapshot(self) -> SavedBook:
        return SavedBook(sequence=self._sequence, known=tuple(self._known.values()))

    async def _save(self) -> SavedBook | None:
        snapshot = self._snapshot()
        with suppress(OSError):
            await trio.to_thread.run_sync(self._ledger.set_fact, BOOK_FACT, snapshot)
            return snapshot
        self._wake_saver.set()  # the disk is full, which the daemon reports; try again
        return None
