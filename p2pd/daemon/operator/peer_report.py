"""What `p2pd peers` shows."""

from collections import Counter
from collections.abc import Mapping

from p2pd.control.messages import PeerReport, PeersReport, RefusalReport
from p2pd.daemon.driver.loop import Driver
from p2pd.net.network import LinkInfo, Network
from p2pd.rounds.faults import NO_FAULTS
from p2pd.rounds.view import View


def peers_report(network: Network, driver: Driver, names: Mapping[str, str], own_id: str) -> PeersReport:
    view, work = driver.view(), Counter[str]()
    for head in view.recent_heads if view else ():
        for part in head.contributions:
            work[part.author] += part.work
    links = {link.peer_id: link for link in network.neighbours()}
    listed = sorted({*links, *(view.faults if view else ())} - {own_id})
    total = work.total() or 1
    return PeersReport(
        peers=tuple(_peer(id_, names.get(id_), links.get(id_), view, work[id_] / total) for id_ in listed)
    )


def _peer(
    peer_id: str, name: str | None, link: LinkInfo | None, view: View | None, share: float
) -> PeerReport:
    faults = view.faults[peer_id] if view else NO_FAULTS
    status = view.statuses.get(peer_id) if view else None
    tip, last = status.tip if status else None, None
    if view and faults.counts:
        last = RefusalReport(reason=faults.reason, message=faults.message, age_s=view.now - faults.at)
    return PeerReport(
        peer_id=peer_id,
        name=name or (link.invite_name if link else None),
        connected=link is not None,
        address=link.address if link else None,
        inbound=link.inbound if link else False,
        route=link.route if link else None,
        via=link.via if link else None,
        round=tip.round if tip else None,
        head=tip.id if tip else None,
        holds_tip=bool(tip and view and view.tip and tip.id == view.tip.id),
        training=status.training if status else False,
        work_share=share,
        rtt_s=link.rtt_s if link else None,
        sent_bytes=link.sent_bytes if link else 0,
        received_bytes=link.received_bytes if link else 0,
        refusals=dict(faults.counts),
        last_refusal=last,
        quarantined=view is not None and faults.quarantined(view.now),
    )
