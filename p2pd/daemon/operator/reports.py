"""Answers to an operator's questions."""

import time
from collections import Counter
from typing import Literal

import trio

from p2pd import __version__
from p2pd.control import messages
from p2pd.control.history import heads_report
from p2pd.control.server import ControlConnection
from p2pd.daemon.learner.session import LearnerLink
from p2pd.daemon.learner.supervisor import Supervisor
from p2pd.daemon.maintenance.repair import Keeper
from p2pd.daemon.node import Node
from p2pd.daemon.operator import warnings
from p2pd.daemon.operator.steering import Steering
from p2pd.net.network import LinkInfo
from p2pd.rounds.machine import Machine

_MAX_TRANSFERS = 64


class Reports:
    def __init__(
        self, node: Node, link: LearnerLink, supervisor: Supervisor, keeper: Keeper, steering: Steering
    ) -> None:
        self._node = node
        self._link = link
        self._supervisor = supervisor
        self._keeper = keeper
        self._steering = steering

    @property
    def disk_trouble(self) -> bool:
        return self._node.disk.trouble is not None

    def headline(self) -> str:
        tip = self._machine.tip if self._machine else None
        where = f", round {tip.round}" if tip else ""
        return f"{self._state()}{where}, {len(self._node.network.neighbours())} peer(s)"

    def status(self) -> messages.StatusReport:
        node, machine, ledger, now = self._node, self._machine, self._node.store.ledger, trio.current_time()
        manifest, tip = ledger.manifest(), ledger.tip()  # the ledger's, so that what is shown is durable
        head = tip.signed.head if tip else None
        best, session = ledger.best(), self._link.session
        used, budget, free = self._keeper.usage()
        return messages.StatusReport(
            version=__version__,
            peer_id=node.identity.peer_id,
            name=node.settings.name,
            run=node.identity.run,
            run_name=manifest.settings.name if manifest else None,
            addresses=tuple(node.network.addresses),
            state=self._state(),
            peers=len(node.network.neighbours()),
            round=head.round if head else None,
            head=head.id if head else None,
            artifact=head.weights.id if head else None,
            epoch=head.epoch if head else None,
            tip_age_s=max(0.0, time.time() - tip.adopted_at) if tip and tip.adopted_at else None,
            count=machine.rules.count if machine else None,
            min_peers=machine.rules.min_peers if machine else None,
            eval_loss=ledger.latest_eval_loss(),
            best_round=best.signed.head.round if best else None,
            best_eval_loss=best.eval_loss if best else None,
            waiting_for=tuple(sorted(machine.awaited(now))) if machine else (),
            timing=_timing(machine, now) if machine else None,
            learner=self._learner(),
            work=self._work(),
            transfers=tuple(
                messages.TransferReport(
                    artifact=each.ref.id,
                    kind=each.kind,
                    received_bytes=each.received_bytes,
                    size_bytes=each.ref.length,
                    donors=each.donors,
                )
                for each in node.network.transfers()[:_MAX_TRANSFERS]
            ),
            disk=messages.DiskReport(used_bytes=used, budget_bytes=budget, free_bytes=free),
            warnings=(
                *warnings.about_the_disk(node, self._keeper),
                *(warnings.about_rounds(node, machine) if machine else ()),
                *warnings.about_learning(ledger, session.reading if session else None),
                *node.network.warnings(),
                *filter(None, [self._steering.warning]),
            ),
        )

    def peers(self) -> messages.PeersReport:
        machine, work = self._machine, Counter[str]()
        for head in machine.recent_heads() if machine else ():
            for part in head.contributions:
                work[part.author] += part.work
        links = {link.peer_id: link for link in self._node.network.neighbours()}
        listed = {*links, *(machine.faults.by_peer if machine else ())} - {self._node.identity.peer_id}
        return messages.PeersReport(
            peers=tuple(
                self._peer(id_, links.get(id_), work[id_] / (work.total() or 1)) for id_ in sorted(listed)
            )
        )

    async def heads(self, request: messages.GetHeads, _connection: ControlConnection) -> messages.HeadsReport:
        return await trio.to_thread.run_sync(heads_report, self._node.store, request)

    @property
    def _machine(self) -> Machine | None:
        return self._node.run.machine if self._node.run else None

    def _peer(self, peer_id: str, link: LinkInfo | None, share: float) -> messages.PeerReport:
        machine, now, last = self._machine, trio.current_time(), None
        conduct = machine.faults.by_peer.get(peer_id) if machine else None
        neighbour = machine.neighbours.get(peer_id) if machine else None
        status = neighbour.status if neighbour else None
        tip = status.tip if status else None
        if conduct:
            refusal, age_s = conduct.last, now - conduct.last_at
            last = messages.RefusalReport(reason=refusal.reason, message=refusal.message, age_s=age_s)
        return messages.PeerReport(
            peer_id=peer_id,
            name=self._node.names.get(peer_id) or (link.invite_name if link else None),
            connected=link is not None,
            address=link.address if link else None,
            inbound=link.inbound if link else False,
            round=tip.round if tip else None,
            head=tip.id if tip else None,
            holds_tip=bool(tip and machine and machine.tip and tip.id == machine.tip.id),
            training=status.training if status else False,
            work_share=share,
            rtt_s=link.rtt_s if link else None,
            sent_bytes=link.sent_bytes if link else 0,
            received_bytes=link.received_bytes if link else 0,
            refusals=dict(conduct.counts) if conduct else {},
            last_refusal=last,
            quarantined=machine.faults.quarantined(now, peer_id) if machine else False,
        )

    def _state(self) -> messages.State:
        node = self._node
        if node.disk.trouble:
            return "paused"
        if node.run is None:
            return "waiting_for_genesis"
        return node.run.machine.state if node.ready else "syncing"

    def _learner(self) -> messages.LearnerReport:
        session, supervisor = self._link.session, self._supervisor
        state: Literal["none", "starting", "attached", "restarting"] = "none"
        if session:
            state = "attached"
        elif supervisor.pid or supervisor.backing_off:
            state = "starting" if supervisor.pid else "restarting"
        first, last = (session.progress[0], session.progress[-1]) if session else (None, None)
        work_per_s = busy = None
        if first and last and (span_s := last.elapsed_s - first.elapsed_s) > 1e-3:
            work_per_s = (last.work - first.work) / span_s
            busy = min(1.0, max(0.0, 1 - (last.waited_s - first.waited_s) / span_s))
        reading = session.reading if session else None
        return messages.LearnerReport(
            state=state,
            pid=supervisor.pid,
            steps=last.steps if last else 0,
            work=last.work if last else 0,
            loss=last.loss if last else None,
            work_per_s=work_per_s,
            busy=busy,
            restarts=supervisor.restarts,
            last_error=self._link.last_error,
            data=messages.DataReport(**reading.model_dump(exclude={"op"})) if reading else None,
        )

    def _work(self) -> messages.WorkReport:
        (cut, merged), machine, open_ = self._node.store.ledger.own_work(), self._machine, 0
        if machine and machine.tip and not machine.rules.reached(machine.tip):
            open_ = sum(candidate.work for candidate in machine.pool.held_of(self._node.identity.peer_id))
        return messages.WorkReport(cut=cut, merged=merged, open=open_, lost=max(0, cut - merged - open_))


def _timing(machine: Machine, now: float) -> messages.TimingReport:
    return messages.TimingReport(
        window_s=machine.rules.window_s,
        grace_s=machine.timeouts.grace_s,
        takeover_s=machine.timeouts.takeover_s,
        until_cut_s=machine.until_cut_s(now),
    )
