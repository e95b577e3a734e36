"""The network as the daemon sees it: neighbours, messages, gossip and artifacts."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import structlog
import trio

from p2pd.core.descriptor import ArtifactRef
from p2pd.core.errors import P2pdError, Refusal, UsageError
from p2pd.core.home import Identity
from p2pd.core.keys import Key
from p2pd.core.membership import Credential, Revocations
from p2pd.core.network import Address, NetworkSettings
from p2pd.core.stripes import UNCAPPED_BANDWIDTH
from p2pd.core.text import printable, short
from p2pd.net.diagnostics import speed
from p2pd.net.errors import LinkError, Rejected
from p2pd.net.frames import MESSAGES, SPEED, Hello, OperatorNotice, PeerRecord
from p2pd.net.gossip import Gossip
from p2pd.net.link import CONTROL_WINDOW_BYTES, MAX_MESSAGE_BYTES, Link
from p2pd.net.link_info import LinkInfo
from p2pd.net.peers.address_book import AddressBook
from p2pd.net.peers.admission import REMEDIES, Admission, Revoked, rejection
from p2pd.net.peers.connections import ConnectionManager
from p2pd.net.peers.cut_links import CutLinks
from p2pd.net.peers.dialer import TARGET_LINKS, Dialer
from p2pd.net.peers.own_addresses import LISTENING_FACT, Listening, dialable, own_hosts, remedy_for
from p2pd.net.peers.route_book import RouteBook
from p2pd.net.peers.side_links import SideLinks
from p2pd.net.relay.circuits import Circuits
from p2pd.net.relay.dialer import RelayDialer
from p2pd.net.relay.punching import HolePuncher
from p2pd.net.relay.service import RelayService
from p2pd.net.transfer.download import Transfer
from p2pd.net.transfer.fetcher import Fetcher
from p2pd.net.transfer.seeder import Seeder
from p2pd.net.transport.connection import Connection, Stream
from p2pd.net.transport.handshake import Transport
from p2pd.net.transport.pacing import Pacer
from p2pd.net.transport.pipe import BandwidthCaps
from p2pd.net.transport.proxy_choice import ProxyChoice
from p2pd.net.transport.sockets import open_ports
from p2pd.net.transport.tls import server_context
from p2pd.net.warnings import NetworkWarnings
from p2pd.store.store import Store

INTERFACE_POLL_S = 5.0
PING_TIMEOUT_S = 5.0

log = structlog.get_logger()
# libp2p logs each dropped connection and bad frame as an error. What matters is reported from here.
logging.getLogger("libp2p").setLevel(logging.CRITICAL)


class Listener(Protocol):
    """Called on the trio thread, so be quick. An `OSError` is logged, and any other error ends `run`."""

    def connected(self, peer_id: str) -> None:
        """Both sides are admitted, and the manifest is in the ledger.

        It comes again, with no `disconnected` between, when a direct link replaces a relayed one.
        """

    def disconnected(self, peer_id: str) -> None: ...

    def received(self, peer_id: str, payload: bytes) -> None:
        """A direct message, in the order sent. May raise `Refusal`."""

    def gossiped(self, peer_id: str, payload: bytes) -> None:
        """Gossip, once, from the neighbour that passed it on. Raise `Refusal` to stop it here."""

    def refused(self, peer_id: str, refusal: Refusal) -> None:
        """A member broke a rule of the wire, or `received` or `gossiped` refused."""


class LinkService(Protocol):
    """Adds its tasks and handlers to each new link. `detach` may come twice."""

    def attach(self, link: Link) -> None: ...

    def detach(self, link: Link) -> None: ...


@dataclass(frozen=True)
class Measurement:
    rtts_s: tuple[float | None, ...]  # None where a ping went unanswered
    upload_bytes_per_s: float
    download_bytes_per_s: float


class Network:
    """Owns the links, and the services that run over each of them."""

    def __init__(self, key: Key, identity: Identity, settings: NetworkSettings, store: Store) -> None:
        self._key = key
        self._identity = identity
        self._settings = settings
        self._store = store
        self._addresses: list[Address] = []
        self._hosts: set[str] = set()
        self._links: dict[str, Link] = {}
        self._warnings = NetworkWarnings()
        self._measuring = trio.Lock()
        self._book = AddressBook(key, identity, store.ledger)
        self._admission = Admission(key, identity, store.ledger, self._book.has_met)
        self._gossip = Gossip(key, identity.run, self._validate_gossip)
        self._fetcher = Fetcher(store.artifacts)
        self._seeder = Seeder(store.artifacts, self._fetcher.downloads)
        self._routes = RouteBook(key, identity, store.ledger, self._book)
        self._caps = BandwidthCaps()
        self._relay = RelayService(self._links, self._caps)
        self._services: list[LinkService] = [self._book, self._gossip, self._fetcher, self._seeder]
        self._side_links = SideLinks(self._links, min(TARGET_LINKS, settings.max_peers), self._on_aside)
        self._services += [self._routes, self._relay, self._side_links]
        self._dialer = Dialer(self._book, settings.max_peers, self._links, self._dial, self._routes.addresses)
        self._cut_links = CutLinks(self._warnings)
        self._transport: Transport | None = None
        self.reconfigure(settings)
        self._routes.on_addresses = self._dialer.heard_of
        self._admission.suggested = self._book.learn
        self._admission.heard_proof = lambda peer, proof: self._call(self._listener.gossiped, peer, proof)
        self._book.on_news = self._heard_of
        self._book.on_copy = self._on_copy
        self._fetcher.on_progress = self._seeder.changed.set

    def reconfigure(self, settings: NetworkSettings) -> None:
        """Take up the settings, but for `listen`, `announce`, `max_peers` and `transport`."""
        for peer_id in self._dialer.bootstrap:
            self._warnings.clear(peer_id)
        self._dialer.set_bootstrap(settings.bootstrap_for(self._identity.peer_id))
        self._caps.upload = Pacer(settings.upload_limit) if settings.upload_limit else None
        self._caps.download = Pacer(settings.download_limit) if settings.download_limit else None
        self._relay.enabled = settings.relay is not False
        self._proxies = ProxyChoice.of(settings)
        if self._transport:
            self._transport.proxies = self._proxies
            try:
                self._transport.tls = server_context(settings)
            except UsageError as error:
                self._warnings.report("tls", error.reason, f"{error} The certificate in use stays.")

    async def connect(self, address: Address) -> None:
        """Dial a member now. Raises why that failed."""
        peer_id = str(address.peer_id)
        if peer_id not in self._links:
            failure = await self._connections.dial(peer_id, [address])
            if failure and peer_id not in self._links:
                raise failure

    async def link_to(self, peer_id: str) -> None:
        """Link to any member now: directly if that works within a second, and else through a relay.

        On return it is a neighbour, for `send` and `fetch`. It returns at once if it is one already, both
        sides may call it at the same time, and cancelling it leaves the dial to finish alone. It takes
        a minute at worst, and raises `LinkError`: `unknown_peer`, `full` or `no_route`.

        The link stays until it breaks, and is not certain to come back by itself. A relayed one may be
        replaced by a direct one, which loses the messages in flight: see `Listener.connected`.
        """
        if peer_id in self._links:
            return
        if self._book.is_revoked(peer_id) or peer_id not in (*self._book.peer_ids(), *self._dialer.bootstrap):
            message = f"This node knows no member {short(peer_id)}."
            raise LinkError("unknown_peer", message, "Give its address, or check the id.")
        if len(self._side_links.mesh()) >= self._settings.max_peers:
            message = f"This node has its {self._settings.max_peers} peers already."
            raise LinkError("full", message, "Raise `max_peers` in node.toml.")
        await self._relay_dialer.link_to(peer_id)

    async def link_aside(self, peer_id: str) -> None:
        """As `link_to`, but a new link stays out of the mesh, and so does not count towards `max_peers`."""
        if self._book.is_revoked(peer_id):
            raise LinkError("revoked", f"Peer {short(peer_id)} has been revoked.")
        if peer_id not in self._links:
            await self._relay_dialer.link_to(peer_id)
            if link := self._links.get(peer_id):
                self._side_links.set_aside(link)

    def is_linked(self, peer_id: str) -> bool:
        return peer_id in self._links

    def is_aside(self, peer_id: str) -> bool:
        return peer_id in self._links and self._links[peer_id].aside

    @property
    def bandwidth(self) -> int:
        """The bytes a second with which this node can reduce stripes: none, if most would be relayed."""
        mesh, settings = self._side_links.mesh(), self._settings
        if 2 * sum(bool(link.relay or link.control.pipe.proxy) for link in mesh) > len(mesh):
            return 0
        return min(filter(None, (settings.upload_limit, settings.download_limit)), default=UNCAPPED_BANDWIDTH)

    def transfers(self) -> list[Transfer]:
        return [download.progress() for download in self._fetcher.downloads.values()]

    @property
    def addresses(self) -> list[str]:
        return [str(address.of(self._identity.peer_id)) for address in self._addresses]

    @property
    def dials_only(self) -> bool:
        return all(link.control.outbound or link.introduced or link.aside for link in self._links.values())

    def neighbours(self) -> list[LinkInfo]:
        return [LinkInfo.of(link) for link in self._links.values()]

    def warnings(self) -> list[str]:
        if self._admission.revoked.cover(self._identity.credential):
            revoked = "The owner revoked this node: peers that know of it refuse its links and its work."
            return [f"{revoked} {REMEDIES['revoked']}", *self._warnings.texts()]
        return self._warnings.texts()

    def send(self, peer_id: str, payload: bytes) -> None:
        """Dropped if the peer is no neighbour, its queue is full, or the payload is past 32 MiB."""
        if link := self._links.get(peer_id):
            link.send(payload)

    def publish(self, payload: bytes) -> None:
        """Dropped if too many are waiting, or the payload is past 256 KiB."""
        self._gossip.publish(payload)

    async def fetch(
        self, ref: ArtifactRef, *, patience_s: float, prefer: str | None = None, ask_all: bool = True
    ) -> bool:
        """Bring an artifact into the store. False after `patience_s` without progress.

        Without `ask_all`, only the preferred peer is asked for it.
        Whatever arrived is kept for the next attempt, also after cancellation or an `OSError`.
        """
        return await self._fetcher.fetch(ref, patience_s, prefer, ask_all)

    def prove_revocations_with(self, proof_for: Callable[[Credential], bytes]) -> None:
        """A revoked peer gets that payload whenever it is turned away, and hands it to its listener."""
        self._admission.proof_for = proof_for

    def set_revoked(self, revoked: Revocations) -> None:
        self._admission.revoked = revoked
        self._book.revoked = revoked
        for link in self._links.values():
            try:
                self._admission.check_revoked(link.hello)
            except Revoked as refusal:
                link.dismiss(refusal, refusal.proof)
                self._detach(link)
        for peer_id in filter(self._book.is_revoked, self._dialer.bootstrap):
            self._warnings.clear(peer_id)

    async def measure(self, peer_id: str, pings: int) -> Measurement:
        """Time round trips to a neighbour, then fill the link each way for a moment."""
        async with self._measuring:
            if (link := self._links.get(peer_id)) is None:
                raise LinkError("not_linked", f"Peer {short(peer_id)} is not connected.")
            rtts_s = tuple([await link.ping(PING_TIMEOUT_S) for _ in range(pings)])
            if not any(rtts_s):
                raise LinkError("no_answer", f"Peer {short(peer_id)} does not answer.", "Look at its log.")
            return Measurement(rtts_s, *await speed.measure(link))

    async def run(
        self, listener: Listener, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        """Started once it listens, which may raise `UsageError`. No peer's fault ends it after that."""
        self._listener = listener
        settings = self._settings
        with ExitStack() as stack:
            tls = server_context(settings)
            ports, bound = await open_ports(settings.listen, stack)
            listening = Listening(setting=settings.listen, bound=bound)
            with suppress(OSError):  # a node with a full disk can still serve
                await trio.to_thread.run_sync(self._store.ledger.set_fact, LISTENING_FACT, listening)
            self._find_addresses(listening)
            async with trio.open_nursery() as self._nursery:
                self._transport = Transport(self._key, self._nursery, stock=settings.transport == "stock")
                self._transport.tls, self._transport.proxies = tls, self._proxies
                if self._proxies.problem:
                    self._warnings.report("proxy", "bad_proxy", self._proxies.problem)
                self._start_services(self._transport)
                for port in ports:
                    self._nursery.start_soon(self._connections.listen, port)
                task_status.started()
                while True:
                    await trio.sleep(INTERFACE_POLL_S)
                    with suppress(OSError):  # out of files, for now
                        self._find_addresses(listening)

    def _start_services(self, transport: Transport) -> None:
        self._connections = connections = ConnectionManager(
            self._identity.peer_id,
            transport,
            self._admission,
            self._book,
            self._warnings,
            self._caps,
            self._settings.max_peers,
            self._links,
            self._open_link,
            self._nursery,
        )
        circuits = Circuits(self._routes, connections.answer, self._nursery)
        self._relay_dialer = RelayDialer(self._links, self._routes, self._dialer, connections, circuits)
        self._routes.on_relays = self._relay_dialer.heard_of
        self._services += [circuits, self._relay_dialer]
        if self._settings.listen:  # else it wants no connection from outside, by whatever way
            self._services.append(HolePuncher(connections, circuits))
        books, dialers = (self._book, self._routes), (self._dialer, self._relay_dialer)
        for each in (*books, *dialers, self._gossip, self._fetcher, self._seeder):
            self._nursery.start_soon(each.run)

    def _heard_of(self, peer_id: str) -> None:
        self._dialer.heard_of(peer_id)
        if self._transport:
            self._relay_dialer.heard_of(peer_id)

    def _find_addresses(self, listening: Listening) -> None:
        before, self._hosts = self._hosts, set(own_hosts())
        for link in self._links.values():
            if link.control.pipe.local.host in before - self._hosts:  # sooner than its silence would tell
                link.close(LinkError("moved", "This machine's address changed."))
        self._addresses = dialable(self._settings, listening.bound)
        self._routes.set_own_addresses(each for each in self._addresses if each.web)
        self._book.set_own(self._admission.instance, (each for each in self._addresses if not each.web))

    async def _dial(self, peer_id: str, addresses: list[Address]) -> P2pdError | None:
        failure = await self._connections.dial(peer_id, addresses)
        if not isinstance(failure, LinkError) or isinstance(failure, Rejected):
            return failure  # a refusal by either side is reported already
        if failure.reason == "duplicate" or peer_id in self._links or self._book.is_revoked(peer_id):
            return failure
        if peer_id in self._dialer.bootstrap and not self._links:
            remedy = remedy_for(addresses[0], failure)
            text = f"Bootstrap peer {short(peer_id)} is unreachable; retrying. {failure.message} {remedy}"
            self._warnings.report(peer_id, failure.reason, text, lasting=True)
        else:
            log.debug("dial failed", peer=short(peer_id), reason=failure.reason)
        return failure

    def _open_link(self, connection: Connection, hello: Hello) -> Link:
        link = Link(connection, hello, partial(self._refused, connection.peer_id))
        if relayed := self._links.get(link.peer_id):
            relayed.retire(LinkError("replaced", "A direct link took its place."))
            self._detach(relayed)
        self._links[link.peer_id] = link
        link.control_handlers[MESSAGES] = partial(self._read_messages, link)
        link.bulk_handlers[SPEED] = speed.serve
        link.note_handlers[OperatorNotice] = partial(self._on_notice, link)
        for service in self._services:
            service.attach(link)
        self._warnings.clear(link.peer_id)
        self._warnings.clear_lasting()  # bootstrap peers are only a way in
        self._cut_links.opened(link)
        self._nursery.start_soon(self._run_link, link)
        return link

    def _on_aside(self, link: Link) -> None:
        self._call(self._listener.disconnected if link.aside else self._listener.connected, link.peer_id)

    def _detach(self, link: Link) -> None:
        for service in self._services:
            service.detach(link)

    async def _run_link(self, link: Link) -> None:
        peer_id, opened_at = link.peer_id, trio.current_time()
        route, address = LinkInfo.of(link).route, link.control.pipe.remote.place
        log.info("peer connected", peer=short(peer_id), address=address, route=route)
        if not link.aside:
            self._call(self._listener.connected, peer_id)
        why = await link.run()
        self._detach(link)
        link.ended.set()
        if self._links.get(peer_id) is not link:
            return
        del self._links[peer_id]
        self._cut_links.ended(link, why, trio.current_time() - opened_at)
        log.info("peer disconnected", peer=short(peer_id), reason=why.reason)
        if isinstance(why, Refusal):
            self._refused(peer_id, why)
        self._call(self._listener.disconnected, peer_id)
        if not link.aside:
            self._dialer.lost(peer_id, trio.current_time() - opened_at)

    async def _read_messages(self, link: Link, stream: Stream) -> None:
        await stream.widen(CONTROL_WINDOW_BYTES)
        while True:
            payload = await stream.receive(MAX_MESSAGE_BYTES)
            if link.may_deliver():
                self._call(self._listener.received, link.peer_id, payload)
            await trio.lowlevel.checkpoint()

    def _validate_gossip(self, neighbour: str, author: str, payload: bytes) -> bool:
        return not self._book.is_revoked(author) and self._call(self._listener.gossiped, neighbour, payload)

    def _call(self, method: Callable[..., None], peer_id: str, *arguments: object) -> bool:
        """Call the listener, and return whether it raised nothing."""
        try:
            method(peer_id, *arguments)
            return True
        except OSError as error:
            log.error("listener failed", peer=short(peer_id), why=str(error))
        except Exception as error:  # noqa: BLE001
            if isinstance(error, Refusal) and method != self._listener.refused:
                self._refused(peer_id, error)
            else:
                # In a task of its own, or the calling link or download could take it for a routine failure.
                self._nursery.start_soon(_raise, error)
        return False

    def _refused(self, peer_id: str, refusal: Refusal) -> None:
        self._call(self._listener.refused, peer_id, refusal)

    def _on_notice(self, link: Link, notice: OperatorNotice) -> None:
        problem = notice.problem
        if problem.reason == "copied_identity":
            text = f"Peer {short(link.peer_id)} reports: {printable(problem.message)}"
            self._warnings.report("copy", problem.reason, f"{text} {REMEDIES[problem.reason]}")
        else:
            refused = rejection(link.peer_id, problem)
            self._warnings.report(link.peer_id, problem.reason, str(refused))
            link.close(refused)

    def _on_copy(self, record: PeerRecord) -> None:
        places = ", ".join(Address.parse(text).host_port for text in record.addresses[:3]) or "no address"
        text = f"Another running node ({places}) has this node's identity: a home was copied."
        self._warnings.report("copy", "copied_identity", f"{text} {REMEDIES['copied_identity']}")


async def _raise(error: Exception) -> None:
    raise error
