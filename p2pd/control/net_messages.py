"""What the commands that diagnose the network ask the daemon."""

from typing import Annotated, Literal

from pydantic import Field

from p2pd.core.canonical import Record, added
from p2pd.core.keys import PeerId

MAX_PINGS = 20


class GetLinks(Record):
    op: Literal["links"] = "links"


class LinkReport(Record):
    peer_id: str
    address: str
    inbound: bool  # the peer dialled this node
    route: str | None = added()  # direct, relayed or proxied
    via: str | None = added()  # the relay's peer id, or this node's proxy
    punched: bool | None = added()  # direct, through a hole in both sides' routers


class LinksReport(Record):
    links: tuple[LinkReport, ...]


class Connect(Record):
    op: Literal["connect"] = "connect"
    address: str  # or a member's peer id alone


class PingPeer(Record):
    op: Literal["ping"] = "ping"
    peer_id: PeerId
    count: Annotated[int, Field(ge=1, le=MAX_PINGS)] = 5


class PingReport(Record):
    peer_id: str
    rtt_s: float  # the median
    rtts_s: tuple[float | None, ...]  # None where a ping went unanswered
    upload_bytes_per_s: float
    download_bytes_per_s: float
