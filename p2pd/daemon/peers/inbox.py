"""What peers send: checked here for signatures, then answered from the ledger or posted to the driver."""

from functools import cached_property

import structlog

from p2pd.core.errors import Refusal
from p2pd.core.manifest import Manifest
from p2pd.core.text import short
from p2pd.daemon.driver.loop import Driver
from p2pd.daemon.peers.backfill import Backfill
from p2pd.daemon.peers.record_requests import page_of_heads, wanted_records
from p2pd.net.network import Network
from p2pd.rounds import events
from p2pd.rounds.messages import MAX_PAGE, Message, Records
from p2pd.store.ledger import Ledger
from p2pd.tensors.inventory import layout_hash, schema_hash

log = structlog.get_logger()


class Inbox:
    """The network's listener, so it commits nothing itself. Owns neighbours' names and warnings."""

    def __init__(self, ledger: Ledger, network: Network, driver: Driver, backfill: Backfill) -> None:
        self.names: dict[str, str] = {}
        self.warnings: dict[str, tuple[str, ...]] = {}
        self._ledger = ledger
        self._network = network
        self._events = driver.events
        self._stripes = driver.stripes
        self._has_genesis = driver.has_genesis
        self._backfill = backfill

    def connected(self, peer_id: str) -> None:
        self._events.post(events.PeerConnected(peer_id))

    def disconnected(self, peer_id: str) -> None:
        self.names.pop(peer_id, None)
        self.warnings.pop(peer_id, None)
        self._events.post(events.PeerDisconnected(peer_id))

    def refused(self, peer_id: str, refusal: Refusal) -> None:
        if self._has_genesis.is_set():
            self._events.post(events.PeerRefused(peer_id, refusal.with_traceback(None)))
        else:
            log.warning("refused", peer=short(peer_id), reason=refusal.reason, why=refusal.message)

    def gossiped(self, peer_id: str, payload: bytes) -> None:
        records = Message.decode(payload).records
        if records is None:
            raise Refusal("malformed", "Gossip may carry only records.")
        self._take(peer_id, records)

    def received(self, peer_id: str, payload: bytes) -> None:
        message = Message.decode(payload)
        if message.name:
            self.names[peer_id] = message.name
        if message.warnings is not None:
            self.warnings[peer_id] = message.warnings
        if message.status and not self._network.is_aside(peer_id):  # one may cross the note that says so
            for presence in message.status.presences or ():
                presence.verify(self._manifest)
            self._events.post(events.StatusHeard(peer_id, message.status))
            self._backfill.heard_from(peer_id)
        if message.want:
            self._network.send(peer_id, Message(records=wanted_records(self._ledger, message.want)).encode())
        if message.want and message.want.listed:
            self._events.post(events.ListedWanted(peer_id, message.want.listed))
        if message.stripes and self._has_genesis.is_set():
            message.stripes.verify(self._manifest)
            self._stripes.hear(peer_id, message.stripes)
        if message.records:
            self._take(peer_id, message.records)
        if message.want_history:
            page = page_of_heads(self._ledger, message.want_history, MAX_PAGE)
            self._network.send(peer_id, Message(history=page).encode())
        if message.history:
            for signed in message.history:
                signed.verify(self._manifest)
            self._backfill.take(peer_id, Records(heads=message.history))

    def _take(self, peer_id: str, records: Records) -> None:
        for group in (records.amendments, records.heads, records.candidates, records.presences or ()):
            for signed in group:
                signed.verify(self._manifest)
        for single in (records.intent, records.suspect):
            if single:
                single.verify(self._manifest)
        if self._has_genesis.is_set():
            self._events.post(events.RecordsReceived(peer_id, records))
        elif records.genesis:
            records.genesis.verify(self._manifest)
            genesis = records.genesis.genesis
            hashes = schema_hash(genesis.tensors), layout_hash(genesis.tensors)
            if (genesis.schema_hash, genesis.layout_hash) != hashes:
                raise Refusal("schema_hash", "The genesis's hashes are not those of its tensors.")
            self._backfill.take(peer_id, records)

    @cached_property
    def _manifest(self) -> Manifest:
        manifest = self._ledger.manifest()
        assert manifest, "admission brings the manifest"
        return manifest
