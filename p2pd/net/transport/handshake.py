"""Making a connection of a pipe: libp2p's Noise handshake, then yamux."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, cast

import trio
from libp2p.crypto import ed25519, x25519
from libp2p.peer.id import ID
from libp2p.security.noise.patterns import PatternXX

from p2pd.core.keys import Key
from p2pd.core.network import Address
from p2pd.net.errors import LinkError
from p2pd.net.transport.connection import Connection, negotiate
from p2pd.net.transport.fast_muxer import FastConnection
from p2pd.net.transport.noise_records import NoiseRecords
from p2pd.net.transport.sockets import Pipe, connect, resolve
from p2pd.net.transport.stock_muxer import StockConnection

NOISE = "/noise"
YAMUX = "/yamux/1.0.0"
HANDSHAKE_TIMEOUT_S = 20.0
STRANGER_BYTES = 128 << 10  # all that a connection may send before it is admitted

_NEXT_ADDRESS_AFTER_S = 0.25

Dial = Callable[[Address], Awaitable[Connection]]


class Transport:
    """Owns the Noise identity, and makes connections. Their tasks live in `nursery` until they close."""

    def __init__(self, key: Key, nursery: trio.Nursery, *, stock: bool = False) -> None:
        self._stock = stock
        self._nursery = nursery
        pair = ed25519.create_new_key_pair(key.seed)
        self._noise = PatternXX(
            ID.from_pubkey(pair.public_key), pair.private_key, x25519.create_new_key_pair().private_key
        )

    async def upgrade(self, pipe: Pipe, dialer: bool) -> Connection:
        def inspect() -> None:
            if pipe.received_bytes > STRANGER_BYTES:
                raise LinkError("too_large", "The peer sent too much before it was admitted.")

        pipe.inspect = inspect
        self._nursery.start_soon(pipe.pump)
        failure = LinkError(
            "no_handshake",
            f"{pipe.remote.host_port} took the connection, but no p2pd handshake followed.",
            "Another program may hold that port, or the daemon there is frozen. Check the port.",
        )
        try:
            with trio.move_on_after(HANDSHAKE_TIMEOUT_S), suppress(Exception):  # a stranger's bytes
                connection = await self._shake_hands(pipe, dialer)
                self._nursery.start_soon(connection.run)
                return connection
            raise failure
        except BaseException:
            pipe.fail(failure)
            raise

    async def _shake_hands(self, pipe: Pipe, dialer: bool) -> Connection:
        await negotiate(pipe, [NOISE], dialer)
        if dialer:
            session = await self._noise.handshake_outbound(cast(Any, pipe), None)
        else:
            session = await self._noise.handshake_inbound(cast(Any, pipe))
        if self._stock:
            await negotiate(session, [YAMUX], dialer)
            return StockConnection(pipe, session)
        records = NoiseRecords(pipe, session)
        await negotiate(records, [YAMUX], dialer)
        return FastConnection(pipe, session.get_remote_peer().to_base58(), dialer, records)

    async def dial(self, address: Address) -> Connection:
        """Connect to the peer that the address names, at whichever of its hosts answers first."""
        return await first_connection(self._dial_host, await resolve(address))

    async def _dial_host(self, address: Address) -> Connection:
        connection = await self.upgrade(await connect(address), dialer=True)
        if connection.peer_id != address.peer_id:
            connection.close()
            raise LinkError(
                "wrong_peer_id",
                f"The node at {address.host_port} has peer id {connection.peer_id}, not {address.peer_id}.",
                "Check the host and port, or copy the address from `p2pd status` on that node.",
            )
        return connection


async def first_connection(dial: Dial, addresses: Sequence[Address]) -> Connection:
    """Dial the addresses a moment apart, and keep the first to answer. Else raise the first one's error."""
    made: list[Connection] = []
    errors: dict[int, LinkError] = {}

    async def attempt(index: int, failed: trio.Event) -> None:
        try:
            made.append(await dial(addresses[index]))
            nursery.cancel_scope.cancel()
        except LinkError as error:
            errors[index] = error
            failed.set()

    try:
        async with trio.open_nursery() as nursery:
            for index in range(len(addresses)):
                failed = trio.Event()
                nursery.start_soon(attempt, index, failed)
                with trio.move_on_after(_NEXT_ADDRESS_AFTER_S):
                    await failed.wait()
        if not made:
            raise errors[0]
        return made.pop(0)
    finally:
        for spare in made:
            spare.close()
