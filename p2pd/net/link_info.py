"""What the operator is told about a link."""

from dataclasses import dataclass
from typing import Literal, Self

from p2pd.net.link import Link

Route = Literal["direct", "relayed", "proxied"]


@dataclass(frozen=True)
class LinkInfo:
    peer_id: str
    address: str
    invite_name: str | None
    rtt_s: float | None
    sent_bytes: int
    received_bytes: int
    inbound: bool  # the peer dialled this node
    route: Route
    via: str | None  # the relay's peer id, or this node's proxy
    punched: bool

    @classmethod
    def of(cls, link: Link) -> Self:
        pipe = link.control.pipe
        route: Route = "proxied" if pipe.proxy or link.peer_uses_proxy else "direct"
        return cls(
            link.peer_id,
            f"{pipe.remote.of(link.relay)}/p2p-circuit" if link.relay else str(pipe.remote),
            link.hello.credential.grant.name,
            link.rtt_s,
            *link.traffic,
            inbound=not link.control.outbound,
            route="relayed" if link.relay else route,
            via=link.relay or (str(pipe.proxy) if pipe.proxy else None),
            punched=pipe.punched,
        )
