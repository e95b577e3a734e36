"""Telling what kind of router stands before this node, from how members see one of its ports."""

from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from typing import Literal

from p2pd.core.network import Address
from p2pd.net.errors import LinkError
from p2pd.net.peers.admission import Admission
from p2pd.net.peers.observation import observe
from p2pd.net.transport.handshake import Transport

RouterKind = Literal["none", "keeps_ports", "steady_ports", "random_ports", "changes_ports"]

_MAX_ASKED = 3


@dataclass(frozen=True)
class Router:
    inside: Address
    outside: tuple[Address, ...]  # as each of one or two members sees it
    seen_by: str

    @property
    def kind(self) -> RouterKind:
        if all(each == self.inside for each in self.outside):
            return "none"
        if all(each.port == self.inside.port for each in self.outside):
            return "keeps_ports"
        if len(self.outside) == 1:
            return "changes_ports"  # one member cannot tell the next two apart
        return "steady_ports" if len(set(self.outside)) == 1 else "random_ports"


async def examine_router(
    transport: Transport, admission: Admission, members: Sequence[tuple[Address, Address]]
) -> Router | None:
    """`members` are IP addresses that plain TCP reaches, each with this node's own address towards it."""
    far = [(member, own) for member, own in members if not member.is_loopback]
    far = [(member, own) for member, own in far if not member.is_private] or far
    router = None
    with ExitStack() as stack:
        for member, own in list({pair[0].host: pair for pair in far}.values())[:_MAX_ASKED]:
            if router and (own.host != router.inside.host or len(router.outside) == 2):
                continue
            with suppress(LinkError):
                source = router.inside if router else replace(own, port=0)
                mapping = stack.enter_context(closing(await observe(transport, admission, member, source)))
                router = router or Router(mapping.inside, (), str(member.peer_id))
                router = replace(router, outside=(*router.outside, mapping.outside))
    return router
