"""What `p2pd peers` shows."""

from collections import Counter

from p2pd.control.learner_messages import devices_of
from p2pd.control.messages import PeerReport, PeersReport, RefusalReport
from p2pd.core.telemetry import Telemetry
from p2pd.daemon.driver.loop import Driver
from p2pd.daemon.operator.fleet import Fleet
from p2pd.daemon.operator.sightings import Sighting
from p2pd.daemon.operator.time_left import mean_round_s
from p2pd.daemon.peers.inbox import Inbox
from p2pd.net.link_info import LinkInfo
from p2pd.net.network import Network
from p2pd.rounds.faults import NO_FAULTS
from p2pd.rounds.messages import Status
from p2pd.rounds.view import View


def peers_report(network: Network, driver: Driver, inbox: Inbox, fleet: Fleet, own_id: str) -> PeersReport:
    view, work = driver.view(), Counter[str]()
    for head in view.recent_heads if view else ():
        for part in head.contributions:
            work[part.author] += part.work
    links = {link.peer_id: link for link in network.neighbours()}
    if view:
        fleet.note(view)
    sightings, total, reports = fleet.sightings.by_peer, work.total() or 1, []
    for id_ in sorted({*links, *sightings, *(view.faults if view else ())} - {own_id}):
        peer = _peer(id_, inbox.names.get(id_), links.get(id_), view, work[id_] / total)
        standing = None
        if view and id_ in sightings:
            peer = _as_trainer(peer, view, sightings[id_], work[id_])
            standing = fleet.sightings.standing(view, id_)
        state = _state(peer, standing, view.fresh_statuses.get(id_) if view else None)
        training = state == "training" or (peer.quarantined and peer.training)
        warnings = inbox.warnings.get(id_, peer.warnings)
        reports.append(peer.replace(state=state, training=training, warnings=warnings))
    return PeersReport(peers=tuple(reports))


def unlinked_peer(peer_id: str, name: str | None) -> PeerReport:
    return _peer(peer_id, name, None, None, 0.0)


def _state(peer: PeerReport, standing: str | None, heard: Status | None) -> str:
    """A frozen neighbour keeps its link, so a trainer's own word counts only while it is heard."""
    if peer.quarantined:
        return "quarantined"
    if standing == "revoked" or (standing and not (heard and peer.connected)):
        return standing
    if not peer.connected:
        return "unlinked"
    if peer.training:
        return "training"
    return "syncing" if heard and heard.lease is not None else "serving"


def _as_trainer(peer: PeerReport, view: View, sighting: Sighting, recent_work: int) -> PeerReport:
    candidate, telemetry = sighting.candidate, sighting.telemetry or Telemetry()
    counted = view.tip.counted.of(peer.peer_id) if view.tip else None
    work_per_s = telemetry.work_per_s
    if recent_work and not view.rules.protocol.measures:  # there the heads are all there is to go by
        rounds = len([head for head in view.recent_heads if head.round])
        work_per_s = recent_work / (rounds * mean_round_s(view))
    if peer.head is None and candidate:
        start = candidate.start
        peer = peer.replace(round=start.round, head=start.head)
        peer = peer.replace(holds_tip=view.tip is not None and start.head == view.tip.id)
    return peer.replace(
        name=peer.name or sighting.name,
        last_seen_s=None if sighting.seen_at is None else max(0.0, view.now - sighting.seen_at),
        work=counted.work if counted else recent_work,
        work_per_s=work_per_s,
        loss=candidate.loss if candidate else None,
        learning_rate=telemetry.learning_rate,
        devices=devices_of(telemetry),
        warnings=telemetry.warnings or (),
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
