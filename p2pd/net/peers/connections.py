"""Turning connections, dialled or accepted, into at most one link for each member."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import structlog
import trio

from p2pd.core.errors import P2pdError, Refusal
from p2pd.core.network import Address
from p2pd.core.text import short
from p2pd.net.errors import LinkError, Rejected
from p2pd.net.frames import Hello, OperatorNotice, Problem
from p2pd.net.link import Link
from p2pd.net.peers import dialback, observation
from p2pd.net.peers.address_book import AddressBook
from p2pd.net.peers.admission import REMEDIES, Admission, TooManyPeers
from p2pd.net.peers.pending import PendingConnections
from p2pd.net.transport.connection import Connection
from p2pd.net.transport.handshake import Transport, first_connection
from p2pd.net.transport.pipe import BandwidthCaps, Pipe
from p2pd.net.transport.sockets import Port
from p2pd.net.warnings import NetworkWarnings

ALIVE_TIMEOUT_S = 8.0
MAX_PROBES = 4

# These sort themselves out within moments.
_ROUTINE = ("duplicate", "no_link")

log = structlog.get_logger()


@dataclass
class ConnectionManager:
    """Owns each connection from its dial or accept until a link takes it over."""

    peer_id: str
    transport: Transport
    admission: Admission
    book: AddressBook
    warnings: NetworkWarnings
    caps: BandwidthCaps
    max_peers: int
    links: Mapping[str, Link]
    open_link: Callable[[Connection, Hello], Link]
    nursery: trio.Nursery
    _pending: PendingConnections = field(default_factory=PendingConnections)
    _probes: trio.Semaphore = field(default_factory=lambda: trio.Semaphore(MAX_PROBES))
    _admitting: dict[str, tuple[Connection, trio.Event]] = field(default_factory=dict)

    async def listen(self, port: Port) -> None:
        while True:
            pipe = await port.accept()
            self._pending.enter(pipe)
            self.nursery.start_soon(self.answer, pipe)

    def is_meeting(self, peer_id: str) -> bool:
        """Whether a connection with that peer stands, and is yet to become a link."""
        return peer_id in self._admitting or peer_id in self.transport.greeting

    async def dial(self, peer_id: str, addresses: list[Address]) -> P2pdError | None:
        """Make a link, or return why not."""
        made: list[Connection] = []

        async def connect(bulk: bool) -> Connection:
            if bulk:  # the way that worked
                return await self.transport.dial_by(made[0].pipe.proxy, made[0].pipe.remote.of(peer_id))
            made.append(await first_connection(self.transport.dial, addresses))
            return made[0]

        return await self.establish(peer_id, connect)

    async def establish(
        self, peer_id: str, connect: Callable[[bool], Awaitable[Connection]]
    ) -> P2pdError | None:
        """As `dial`. `connect(False)` gives the control connection, and then `connect(True)` the bulk one."""
        connection = link = None
        try:
            connection = await connect(False)
            old = self.links.get(peer_id)
            if peer_id in self._admitting or (old and not _is_better(connection, old)):
                raise LinkError("duplicate", "The peer dialled first.")
            async with self._turn(connection):
                hello, _ = await self.admission.request(connection, "control")
                if old and old.is_open and old.hello.instance != hello.instance:
                    raise LinkError("duplicate", "Another process with that identity is linked.")
                link = self._link(connection, hello)
            connection = await connect(True)
            await self.admission.request(connection, "bulk")
            link.attach_bulk(connection, self.caps)
        except (LinkError, Refusal) as error:
            if connection:
                self._report(peer_id, connection.pipe.remote, error)
            for made in (connection, link):
                if made:
                    made.close(LinkError(error.reason, error.message))
            return error
        return None

    async def answer_secured(self, connection: Connection) -> None:
        await self.answer(connection.pipe, connection)

    async def answer(self, pipe: Pipe, connection: Connection | None = None) -> None:
        try:
            connection = connection or await self.transport.upgrade(pipe, dialer=False)
            if await self._admit(connection):
                return
        except (LinkError, Refusal) as error:
            if connection:
                self._report(connection.peer_id, pipe.remote, error)
        except Exception:  # anyone can get this far, and no stranger may stop the node, even through a bug
            log.exception("admission failed", address=pipe.remote.host_port)
        finally:
            self._pending.leave(pipe)
        await pipe.close()

    async def _admit(self, connection: Connection) -> bool:
        """Returns whether a link has taken the connection over."""
        async with self.admission.hear(connection) as (hello, stream):
            if hello.purpose != "probe":
                async with self._turn(connection):
                    self._pending.leave(connection.pipe)
                    if hello.purpose == "control":
                        await self._make_room(connection, hello)
                        await self.admission.admit(connection, stream, hello)
                        self._link(connection, hello)
                    else:
                        link = self.links.get(connection.peer_id)
                        fits = link is not None and link.relay == connection.pipe.relay
                        if link is None or not fits or link.hello.instance != hello.instance:
                            raise Refusal("no_link", "There is no link for this bulk connection.")
                        await self.admission.admit(connection, stream, hello)
                        link.attach_bulk(connection, self.caps)
                return True
            if connection.pipe.relay:  # it would be answered as if it came from the relay
                raise Refusal("malformed", "A probe cannot go through a relay.")
            await self.admission.admit(connection, stream, hello)
        self.nursery.start_soon(observation.serve, connection)
        await dialback.serve(self.transport, connection, stream, self._probes)
        return False

    @asynccontextmanager
    async def _turn(self, connection: Connection) -> AsyncIterator[None]:
        """One admission a peer at a time. When two nodes dial each other, the lower id's dial stands."""
        peer_id = connection.peer_id
        while peer_id in self._admitting:
            other, over = self._admitting[peer_id]
            if other.outbound and self.peer_id < peer_id:
                raise Refusal("duplicate", "Both nodes dialled at once.")
            await over.wait()
        self._admitting[peer_id] = connection, trio.Event()
        try:
            yield
        finally:
            _, over = self._admitting.pop(peer_id)
            over.set()

    async def _make_room(self, connection: Connection, hello: Hello) -> None:
        """A second connection from a member is a restart if the first one is dead, and else a copy."""
        peer_id = connection.peer_id
        if old := self.links.get(peer_id):
            if _is_better(connection, old) and old.hello.instance == hello.instance:
                return
            if await old.ping(ALIVE_TIMEOUT_S) is None:
                old.close(LinkError("replaced", "The peer connected again."))
                await old.ended.wait()
            elif old.hello.instance == hello.instance:
                raise Refusal("duplicate", "These nodes are linked already.")
            else:
                hosts = f"{old.control.pipe.remote.host} and {connection.pipe.remote.host}"
                copied = Refusal(
                    "copied_identity",
                    f"Two running nodes, at {hosts}, share the identity {short(peer_id)}: a home was copied.",
                )
                old.post(OperatorNotice(problem=Problem.of(copied)))
                raise copied
        elif sum(not link.aside for link in self.links.values()) + len(self._admitting) > self.max_peers:
            raise TooManyPeers(f"It has its {self.max_peers} peers already.", self.book.sample())

    def _link(self, connection: Connection, hello: Hello) -> Link:
        self.admission.check_revoked(hello)  # an amendment may have come during admission
        return self.open_link(connection, hello)

    def _report(self, peer_id: str, address: Address, error: P2pdError) -> None:
        if error.reason in _ROUTINE:
            return
        if isinstance(error, Rejected):
            self.warnings.report(peer_id, error.reason, str(error))
        elif isinstance(error, Refusal):
            remedy = REMEDIES[error.reason] if error.reason in ("copied_identity", "other_version") else ""
            text = f"Refused node {short(peer_id)} at {address.host}: {error.message} {remedy}"
            self.warnings.report(peer_id, error.reason, text.strip())


def _is_better(connection: Connection, link: Link) -> bool:
    """A direct connection takes the place of a relayed link."""
    return bool(link.relay) and not connection.pipe.relay
