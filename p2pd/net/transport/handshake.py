"""Making a connection of a pipe: libp2p's Noise handshake, then yamux."""

import ssl
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar, cast

import trio
from libp2p.crypto import ed25519, x25519
from libp2p.peer.id import ID
from libp2p.security.noise.patterns import PatternXX

from p2pd.core.keys import Key
from p2pd.core.network import Address
from p2pd.core.proxy import Proxy
from p2pd.net.errors import LinkError
from p2pd.net.transport.connection import Connection, negotiate
from p2pd.net.transport.dialling import pipe_through, pipe_to
from p2pd.net.transport.fast_muxer import FastConnection
from p2pd.net.transport.noise_records import NoiseRecords
from p2pd.net.transport.pipe import Pipe
from p2pd.net.transport.proxy_choice import ProxyChoice
from p2pd.net.transport.sockets import resolve
from p2pd.net.transport.stock_muxer import StockConnection
from p2pd.net.transport.tunnels import cut_by
from p2pd.net.transport.websocket import answer_websocket

NOISE = "/noise"
YAMUX = "/yamux/1.0.0"
HANDSHAKE_TIMEOUT_S = 20.0
STRANGER_BYTES = 128 << 10  # all that a connection may send before it is admitted

_NEXT_ADDRESS_AFTER_S = 0.25
_NEXT_WAY_AFTER_S = 2.0

ChoiceT = TypeVar("ChoiceT")


class Transport:
    """Owns the Noise identity, and makes connections. Their tasks live in `nursery` until they close."""

    def __init__(self, key: Key, nursery: trio.Nursery, *, stock: bool = False) -> None:
        self.proxies = ProxyChoice()
        self.tls: ssl.SSLContext | None = None  # for those who dial this node with wss://
        self.greeting = Counter[str | None]()  # by peer id, the dials that are in their handshake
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
        try:
            with trio.move_on_after(HANDSHAKE_TIMEOUT_S), suppress(Exception):  # a stranger's bytes
                if not dialer and not pipe.punched:
                    await answer_websocket(pipe, self.tls)
                    await pipe.wait_for_bytes()  # js-libp2p can miss a message that comes with the upgrade
                connection = await self._shake_hands(pipe, dialer)
                self._nursery.start_soon(connection.run)
                return connection
            raise _no_handshake(pipe)
        except BaseException:
            pipe.fail(_no_handshake(pipe))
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

    async def secure(self, pipe: Pipe, peer_id: str | None, dialer: bool = True) -> Connection:
        """`upgrade`, with a peer that must prove this id."""
        self.greeting[peer_id] += 1
        try:
            connection = await self.upgrade(pipe, dialer)
        finally:
            self.greeting -= Counter([peer_id])
        if connection.peer_id != peer_id:
            connection.close()
            raise LinkError(
                "wrong_peer_id",
                f"The node at {pipe.remote.place} has peer id {connection.peer_id}, not {peer_id}.",
                "Check the host and port, or copy the address from `p2pd status` on that node.",
            )
        return connection

    async def dial(self, address: Address) -> Connection:
        """Connect to the peer that the address names, with the proxy or without as the settings say."""
        errors: dict[Proxy | None, LinkError] = {}

        async def attempt(proxy: Proxy | None) -> Connection:
            try:
                return await self.dial_by(proxy, address)
            except LinkError as error:
                errors[proxy] = error
                raise

        try:
            return await first_connection(attempt, self.proxies.ways_to(address), _NEXT_WAY_AFTER_S)
        except LinkError:
            if len(errors) == 1:
                raise
            direct, (proxied,) = errors.pop(None), errors.values()
            message = f"{proxied.message} Without the proxy: {direct.message}"
            raise LinkError(proxied.reason, message, proxied.remedy) from None

    async def dial_by(self, proxy: Proxy | None, address: Address) -> Connection:
        """Through this proxy, or with None at whichever of the address's hosts answers first."""
        if proxy:
            return await self.secure(await pipe_through(proxy, address), address.peer_id)
        return await first_connection(partial(self.dial_at, address), await resolve(address))

    async def dial_at(self, address: Address, host: Address) -> Connection:
        return await self.secure(await pipe_to(address, host), address.peer_id)


def _no_handshake(pipe: Pipe) -> LinkError:
    place = pipe.remote.place
    if pipe.opening.startswith(b"HTTP/"):
        return LinkError(
            "not_p2pd",
            f"{place} is a web server, and no p2pd node.",
            "Check the port. If a node stands behind that server, dial it with wss:// or ws://.",
        )
    if pipe.proxy and pipe.failure and not pipe.remote.web:
        return cut_by(pipe.proxy, pipe.remote)
    return LinkError(
        "no_handshake",
        f"{place} took the connection, but no p2pd handshake followed.",
        "Another program may hold that port, or the daemon there is frozen. Check the port.",
    )


async def first_connection(
    dial: Callable[[ChoiceT], Awaitable[Connection]],
    choices: Sequence[ChoiceT],
    apart_s: float = _NEXT_ADDRESS_AFTER_S,
) -> Connection:
    """Dial the choices a moment apart, and keep the first to answer. Else raise the first one's error."""
    made: list[Connection] = []
    errors: dict[int, LinkError] = {}

    async def attempt(index: int, failed: trio.Event) -> None:
        try:
            made.append(await dial(choices[index]))
            nursery.cancel_scope.cancel()
        except LinkError as error:
            errors[index] = error
            failed.set()

    try:
        async with trio.open_nursery() as nursery:
            for index in range(len(choices)):
                failed = trio.Event()
                nursery.start_soon(attempt, index, failed)
                with trio.move_on_after(apart_s):
                    await failed.wait()
        if not made:
            raise errors[0]
        return made.pop(0)
    finally:
        for spare in made:
            spare.close()
