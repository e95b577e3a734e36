"""What peers send: checked here for signatures, then answered from the ledger or given to the machine."""

import random
from collections.abc import Iterable

import structlog
import trio

from p2pd.core.errors import Refusal
from p2pd.core.manifest import Manifest
from p2pd.core.records import MAX_HEAD_CANDIDATES, SignedAmendment, SignedGenesis, SignedHead
from p2pd.core.text import short
from p2pd.daemon.node import Node
from p2pd.rounds.messages import MAX_AMENDMENTS, MAX_PAGE, Message, Records, Status, Want
from p2pd.tensors.inventory import layout_hash, schema_hash

log = structlog.get_logger()

_ASK_AGAIN_S = 2.0


def _page(heads: Iterable[SignedHead]) -> tuple[SignedHead, ...]:
    """As many as are quick to send and to verify, and at least one."""
    page: list[SignedHead] = []
    candidates = 0
    for signed in heads:
        candidates += len(signed.candidates)
        if page and candidates > MAX_HEAD_CANDIDATES:
            break
        page.append(signed)
    return tuple(page)


class Inbox:
    """The network's listener. Its methods must be quick, so whatever needs a commit goes to `run`."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._ledger = node.store.ledger
        self._manifest: Manifest | None = None
        self._ask_at = float("-inf")
        self._early: dict[str, Status] = {}  # heard before the genesis
        self._commits, self._to_commit = trio.open_memory_channel[tuple[str, Records]](1)

    async def run(self) -> None:
        node = self._node
        async for peer_id, found in self._to_commit:
            try:
                if found.genesis and node.run is None:
                    await trio.to_thread.run_sync(self._begin, found.genesis, found.amendments)
                    node.apply_revocations()
                    node.open_run()
                    while self._early:  # the next ones are seconds away
                        self._hear(*self._early.popitem())
                elif await trio.to_thread.run_sync(self._ledger.extend_history, found.heads):
                    self._ask_for_history(peer_id)
            except OSError as error:
                node.disk.failed(error)

    def _begin(self, genesis: SignedGenesis, amendments: tuple[SignedAmendment, ...]) -> None:
        """Revocations come first, so that a joiner never serves a revoked peer."""
        for signed in amendments:
            if signed.amendment.number == len(self._ledger.amendments()) + 1:
                self._ledger.add_amendment(signed)
        self._ledger.set_fact("genesis", genesis)

    def connected(self, peer_id: str) -> None:
        if run := self._node.run:
            run.machine.connected(peer_id)
            self._node.news.set()

    def disconnected(self, peer_id: str) -> None:
        self._node.names.pop(peer_id, None)
        self._early.pop(peer_id, None)
        if run := self._node.run:
            run.machine.disconnected(peer_id)
            self._node.news.set()

    def refused(self, peer_id: str, refusal: Refusal) -> None:
        if run := self._node.run:
            run.machine.blame(trio.current_time(), peer_id, refusal)
            self._node.news.set()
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
            self._node.names[peer_id] = message.name
        if message.status:
            self._hear(peer_id, message.status)
        if message.want:
            self._send(peer_id, Message(records=self._supply(message.want)))
        if message.records:
            self._take(peer_id, message.records)
        if message.want_history:
            self._send(peer_id, Message(history=_page(self._ledger.ancestry(message.want_history, MAX_PAGE))))
        if message.history:
            for signed in message.history:
                signed.verify(self._known_manifest())
            self._commit(peer_id, Records(heads=message.history))

    def _hear(self, peer_id: str, status: Status) -> None:
        now, run = trio.current_time(), self._node.run
        if run:
            run.machine.heard(now, peer_id, status)
            self._node.news.set()
        else:
            self._early[peer_id] = status
        # Asking at random times spreads the question over the neighbours, some of whom may not know.
        if now < self._ask_at:
            return
        if run is None:
            self._note_asking()
            self._send(peer_id, Message(want=Want(genesis=True, amendments_after=0)))
        else:
            self._ask_for_history(peer_id)

    def _note_asking(self) -> None:
        self._ask_at = trio.current_time() + random.uniform(0.5, 1.5) * _ASK_AGAIN_S

    def _ask_for_history(self, peer_id: str) -> None:
        self._note_asking()
        oldest = self._ledger.oldest()
        if oldest and oldest.signed.head.round > 0:
            self._send(peer_id, Message(want_history=oldest.signed.head.parent))

    def _take(self, peer_id: str, records: Records) -> None:
        manifest = self._known_manifest()
        for group in (records.amendments, records.heads, records.candidates):
            for signed in group:
                signed.verify(manifest)
        if run := self._node.run:
            run.machine.received(trio.current_time(), peer_id, records)
            self._node.news.set()
        elif records.genesis:
            records.genesis.verify(manifest)
            genesis = records.genesis.genesis
            if (genesis.schema_hash, genesis.layout_hash) != (
                schema_hash(genesis.tensors),
                layout_hash(genesis.tensors),
            ):
                raise Refusal("schema_hash", "The genesis's hashes are not those of its tensors.")
            self._commit(peer_id, Records(genesis=records.genesis, amendments=records.amendments))

    def _supply(self, want: Want) -> Records:
        ledger = self._ledger
        amendments = [] if want.amendments_after is None else ledger.amendments()[want.amendments_after :]
        return Records(
            genesis=ledger.genesis() if want.genesis else None,
            amendments=tuple(amendments[:MAX_AMENDMENTS]),
            heads=_page(ledger.ancestry(want.head, want.depth)) if want.head else (),
            candidates=tuple(signed for id_ in want.candidates if (signed := ledger.candidate(id_))),
        )

    def _commit(self, peer_id: str, found: Records) -> None:
        try:
            self._commits.send_nowait((peer_id, found))
        except trio.WouldBlock:
            return  # it is asked for again

    def _known_manifest(self) -> Manifest:
        self._manifest = self._manifest or self._ledger.manifest()
        assert self._manifest, "admission brings the manifest"
        return self._manifest

    def _send(self, peer_id: str, message: Message) -> None:
        self._node.network.send(peer_id, message.encode())
