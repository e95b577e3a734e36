"""Answers to the control requests that concern the network."""

from functools import partial
from statistics import median

from p2pd.control.messages import Done
from p2pd.control.net_messages import Connect, GetLinks, LinkReport, LinksReport, PingPeer, PingReport
from p2pd.control.server import ControlConnection, Handler
from p2pd.core.canonical import Record
from p2pd.core.errors import UsageError
from p2pd.core.keys import PEER_ID
from p2pd.core.network import Address, parse_address
from p2pd.net.network import Network


def handlers(network: Network, own_id: str) -> dict[type[Record], Handler]:
    return {
        GetLinks: partial(_links, network),
        Connect: partial(_connect, network, own_id),
        PingPeer: partial(_ping, network),
    }


async def _links(network: Network, _request: GetLinks, _connection: ControlConnection) -> LinksReport:
    links = (
        LinkReport(**{name: getattr(link, name) for name in LinkReport.model_fields})
        for link in network.neighbours()
    )
    return LinksReport(links=tuple(links))


async def _connect(network: Network, own_id: str, request: Connect, _connection: ControlConnection) -> Done:
    peer_id = request.address.strip().removeprefix("/p2p/")
    address = None if PEER_ID.fullmatch(peer_id) else Address.parse(parse_address(request.address, peer=True))
    if (address.peer_id if address else peer_id) == own_id:
        raise UsageError("own_peer", "That is this node's own address.", "Give another node's.")
    await (network.connect(address) if address else network.link_to(peer_id))
    return Done()


async def _ping(network: Network, request: PingPeer, _connection: ControlConnection) -> PingReport:
    measured = await network.measure(request.peer_id, request.count)
    return PingReport(
        peer_id=request.peer_id,
        rtt_s=median(rtt_s for rtt_s in measured.rtts_s if rtt_s is not None),
        rtts_s=measured.rtts_s,
        upload_bytes_per_s=measured.upload_bytes_per_s,
        download_bytes_per_s=measured.download_bytes_per_s,
    )
