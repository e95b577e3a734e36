"""A peer that speaks the wire by hand, so that a test can make it say what no daemon would."""

from contextlib import suppress

import trio

from p2pd.core.canonical import pack
from p2pd.core.network import Address
from p2pd.net import frames
from p2pd.net.errors import LinkError
from p2pd.net.frames import Greeting, Hello, Note
from p2pd.net.peers.admission import Admission
from p2pd.net.transport.connection import Connection, Stream
from p2pd.net.transport.handshake import Transport
from tests.net.support import PATIENCE_S, Node, until


class Rogue:
    def __init__(self, node: Node, target: Node) -> None:
        self.node = node
        self.target = target
        self.transport = Transport(node.key, node.nursery, stock=True)
        self.admission = Admission(node.key, node.identity, node.store.ledger, lambda peer_id: False)

    async def connect(self) -> Connection:
        return await self.transport.dial(Address.parse(self.target.address))

    def hello(self, **changes) -> Hello:
        return self.admission._hello("control").replace(**changes)

    async def greet(self, **fields) -> tuple[Connection, Stream, Greeting]:
        """Send any first frame, and return the answer."""
        connection = await self.connect()
        stream = await connection.open(frames.ADMISSION)
        await stream.send(pack({"version": frames.VERSION, "release": "0"} | fields))
        return connection, stream, Greeting.decode(await stream.receive(frames.MAX_GREETING_BYTES))

    async def join(self) -> "Rogue":
        """Become a neighbour, and take the target's streams as a daemon would."""
        self.control = await self._admitted("control")
        self.bulk = await self._admitted("bulk")
        await until(lambda: self.node.id in self.target.peers)
        return self

    async def _admitted(self, purpose) -> Connection:
        connection = await self.connect()
        await self.admission.request(connection, purpose)
        connection.pipe.inspect = lambda: None  # it holds nobody to a limit, least of all itself
        self.node.nursery.start_soon(self._take_streams, connection)
        return connection

    async def _take_streams(self, connection: Connection) -> None:
        offered = (frames.NOTES, frames.MESSAGES, frames.GOSSIP, frames.CHUNKS)
        with suppress(LinkError):
            while True:
                await connection.agree(await connection.accept(), offered)

    async def post(self, *bodies) -> None:
        stream = await self.control.open(frames.NOTES)
        with suppress(LinkError):
            await stream.send(*(Note(body=body).encode() for body in bodies))

    async def dropped_for(self) -> str:
        with trio.fail_after(PATIENCE_S):
            await self.control.pipe.closed.wait()
        await until(lambda: self.target.refusals)
        ((peer_id, reason),) = self.target.refusals
        assert peer_id == self.node.id
        return reason
