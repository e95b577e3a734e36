"""Dialling a member back at its request, so that it learns whether others can reach it."""

import ipaddress

import trio

from p2pd.core.network import Address
from p2pd.net.errors import LinkError
from p2pd.net.frames import MAX_GREETING_BYTES, DialBack, DialBackResult, DialBackResults, Problem
from p2pd.net.transport.connection import Connection, Stream
from p2pd.net.transport.handshake import HANDSHAKE_TIMEOUT_S, Transport, first_connection
from p2pd.net.transport.sockets import CONNECT_TIMEOUT_S, RESOLVE_TIMEOUT_S, resolve

TIMEOUT_S = RESOLVE_TIMEOUT_S + CONNECT_TIMEOUT_S + HANDSHAKE_TIMEOUT_S + 10


def may_dial(host: str, asker: str) -> bool:
    """No nearer than the asker itself, or the answers would map this machine's own network for it."""
    target, source = ipaddress.ip_address(host), ipaddress.ip_address(asker)
    target = getattr(target, "ipv4_mapped", None) or target
    if target.is_loopback or target.is_unspecified:
        return source.is_loopback
    return not target.is_link_local and (target.is_global or not source.is_global)


async def serve(transport: Transport, connection: Connection, stream: Stream) -> None:
    results: dict[Address, DialBackResult] = {}
    seen = connection.pipe.remote

    async def attempt(address: Address) -> None:
        problem = None
        try:
            hosts = await resolve(address.of(connection.peer_id))
            allowed = [each for each in hosts if may_dial(each.host, seen.host)]
            if not allowed:
                raise LinkError("private_address", f"{address.host_port} is private to another network.")
            (await first_connection(transport.dial, allowed)).close()
        except LinkError as error:
            problem = Problem.of(error)
        results[address] = DialBackResult(address=str(address), problem=problem)

    with trio.move_on_after(TIMEOUT_S):
        request = DialBack.decode(await stream.receive(MAX_GREETING_BYTES))
        at_source = (Address(seen.family, seen.host, port) for port in request.ports)
        addresses = dict.fromkeys([*map(Address.parse, request.addresses), *at_source])
        async with trio.open_nursery() as nursery:
            for address in addresses:
                nursery.start_soon(attempt, address)
        await stream.send(DialBackResults(results=tuple(results[each] for each in addresses)).encode())
        await connection.pipe.closed.wait()


async def ask(stream: Stream, request: DialBack) -> tuple[DialBackResult, ...]:
    with trio.move_on_after(TIMEOUT_S):
        await stream.send(request.encode())
        return DialBackResults.decode(await stream.receive(MAX_GREETING_BYTES)).results
    raise LinkError("no_answer", "The peer did not report on dialling back.", "Try again.")
