"""Dialling a member back at its request, so that it learns whether others can reach it."""

import ipaddress
from functools import partial

import trio

from p2pd.core.network import Address
from p2pd.net.errors import LinkError
from p2pd.net.frames import MAX_GREETING_BYTES, DialBack, DialBackResult, DialBackResults, Problem
from p2pd.net.transport.connection import Connection, Stream
from p2pd.net.transport.handshake import HANDSHAKE_TIMEOUT_S, Transport, first_connection
from p2pd.net.transport.sockets import CONNECT_TIMEOUT_S, RESOLVE_TIMEOUT_S, resolve

TIMEOUT_S = RESOLVE_TIMEOUT_S + CONNECT_TIMEOUT_S + HANDSHAKE_TIMEOUT_S + 10


def may_dial(host: str, asker: str | None) -> bool:
    """No nearer than the asker itself, or the answers would map this machine's own network for it."""
    target = ipaddress.ip_address(host)
    target = getattr(target, "ipv4_mapped", None) or target
    if asker is None:
        return target.is_global
    source = ipaddress.ip_address(asker)
    if target.is_loopback or target.is_unspecified:
        return source.is_loopback
    return not target.is_link_local and (target.is_global or not source.is_global)


async def serve(transport: Transport, connection: Connection, stream: Stream, turns: trio.Semaphore) -> None:
    results: dict[Address, DialBackResult] = {}
    seen = connection.pipe.remote
    # Over WebSocket, what this node sees may be its own reverse proxy, with the asker anywhere.
    asker = None if seen.web else seen.host

    async def attempt(address: Address) -> None:
        problem = None
        try:
            hosts = await resolve(address)
            allowed = [each for each in hosts if may_dial(each.host, asker)]
            if not allowed:
                raise LinkError("private_address", f"{address.host_port} is private to another network.")
            dial = partial(transport.dial_at, address) if address.web else transport.dial
            (await first_connection(dial, allowed)).close()
        except LinkError as error:
            problem = Problem.of(error)
        results[address] = DialBackResult(address=str(address.of(None)), problem=problem)

    with trio.move_on_after(TIMEOUT_S):
        request = DialBack.decode(await stream.receive(MAX_GREETING_BYTES))
        at_source = [Address(seen.family, seen.host, port) for port in request.ports if asker]
        asked = [*map(Address.parse, request.addresses), *at_source]
        addresses = dict.fromkeys(each.of(connection.peer_id) for each in asked)
        async with turns, trio.open_nursery() as nursery:
            for address in addresses:
                nursery.start_soon(attempt, address)
        await stream.send(DialBackResults(results=tuple(results[each] for each in addresses)).encode())
        await connection.pipe.closed.wait()


async def ask(stream: Stream, request: DialBack) -> tuple[DialBackResult, ...]:
    with trio.move_on_after(TIMEOUT_S):
        await stream.send(request.encode())
        return DialBackResults.decode(await stream.receive(MAX_GREETING_BYTES)).results
    raise LinkError("no_answer", "The peer did not report on dialling back.", "Try again.")
