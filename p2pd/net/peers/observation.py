"""Asking a member, by libp2p's identify, which address a router has given one of this node's ports."""

from contextlib import suppress
from dataclasses import dataclass

import trio
from libp2p.identity.identify.pb.identify_pb2 import Identify

from p2pd.core.errors import Refusal
from p2pd.core.network import Address
from p2pd.net.errors import LinkError
from p2pd.net.frames import IDENTIFY
from p2pd.net.peers.admission import Admission
from p2pd.net.transport.connection import Connection
from p2pd.net.transport.handshake import Transport
from p2pd.net.transport.protobuf import address_bytes, read_address, receive_message, send_message
from p2pd.net.transport.sockets import connect

ANSWER_TIMEOUT_S = 5.0


@dataclass(frozen=True)
class PortMapping:
    """A router keeps it while the connection is open."""

    connection: Connection
    outside: Address

    @property
    def inside(self) -> Address:
        return self.connection.pipe.local

    def close(self) -> None:
        self.connection.close()


async def serve(connection: Connection) -> None:
    """Answer once, on an admitted probe."""
    with suppress(LinkError):
        stream = await connection.accept()
        if await connection.agree(stream, [IDENTIFY]):
            await send_message(stream, Identify(observed_addr=address_bytes(connection.pipe.remote)))


async def seen_as(connection: Connection) -> Address:
    with trio.move_on_after(ANSWER_TIMEOUT_S):
        answer = await receive_message(await connection.open(IDENTIFY), Identify)
        return read_address(answer.observed_addr)
    raise LinkError("no_answer", "The peer did not say how it sees this node. Release 0.1.0 does not.")


async def observe(
    transport: Transport, admission: Admission, member: Address, source: Address
) -> PortMapping:
    """Dial a member's IP address from `source`, whose port may be 0. The caller closes the result."""
    connection = await transport.secure(await connect(member, source), member.peer_id)
    try:
        await admission.request(connection, "probe")
        return PortMapping(connection, await seen_as(connection))
    except BaseException as error:
        connection.close()
        if isinstance(error, Refusal):
            raise LinkError(error.reason, error.message) from None
        raise
