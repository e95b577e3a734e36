"""Answers to an operator's questions."""

from typing import Literal

import trio

from p2pd.control import messages
from p2pd.control.server import Connection
from p2pd.core.text import short, size_text
from p2pd.daemon.keeper import Keeper
from p2pd.daemon.learner_link import LearnerLink
from p2pd.daemon.node import Node
from p2pd.daemon.supervisor import Supervisor
from p2pd.rounds.machine import Machine


class Reports:
    def __init__(self, node: Node, link: LearnerLink, supervisor: Supervisor, keeper: Keeper) -> None:
        self._node = node
        self._link = link
        self._supervisor = supervisor
        self._keeper = keeper

    async def status(self, _request: messages.GetStatus, _connection: Connection) -> messages.StatusReport:
        node, ledger = self._node, self._node.store.ledger
        machine = node.run.machine if node.run else None
        manifest, tip = ledger.manifest(), ledger.tip()  # the ledger's, so that what is shown is durable
        head = tip.signed.head if tip else None
        used, budget, free = self._keeper.usage()
        timing = (
            None
            if machine is None
            else messages.TimingReport(
                window_s=machine.rules.window_s,
                grace_s=machine.pace.grace_s,
                takeover_s=machine.pace.takeover_s,
            )
        )
        return messages.StatusReport(
            peer_id=node.identity.peer_id,
            run=node.identity.run,
            run_name=manifest.settings.name if manifest else None,
            addresses=tuple(node.swarm.addresses),
            state=self._state(),
            peers=len(node.swarm.neighbours()),
            round=head.round if head else None,
            head=head.id if head else None,
            artifact=head.weights.id if head else None,
            epoch=head.epoch if head else None,
            count=machine.rules.count if machine else None,
            min_peers=machine.rules.min_peers if machine else None,
            eval_loss=ledger.latest_eval_loss(),
            waiting_for=tuple(sorted(machine.awaited(trio.current_time()))) if machine else (),
            timing=timing,
            learner=self._learner(),
            work=self._work(machine),
            disk=messages.DiskReport(used_bytes=used, budget_bytes=budget, free_bytes=free),
            warnings=(
                *self._disk_warnings(),
                *(self._round_warnings(machine) if machine else ()),
                *node.swarm.warnings(),
            ),
        )

    async def peers(self, _request: messages.GetPeers, _connection: Connection) -> messages.PeersReport:
        node, now = self._node, trio.current_time()
        machine = node.run.machine if node.run else None
        links = {link.peer_id: link for link in node.swarm.neighbours()}
        conducts = machine.faults.by_peer if machine else {}
        peers = []
        for peer_id in sorted((links.keys() | conducts.keys()) - {node.identity.peer_id}):
            link, conduct = links.get(peer_id), conducts.get(peer_id)
            neighbour = machine.neighbours.get(peer_id) if machine else None
            status = neighbour.status if neighbour else None
            tip = status.tip if status else None
            last = (
                None
                if conduct is None
                else messages.RefusalReport(
                    reason=conduct.last.reason, message=conduct.last.message, age_s=now - conduct.last_at
                )
            )
            peers.append(
                messages.PeerReport(
                    peer_id=peer_id,
                    connected=link is not None,
                    address=link.address if link else None,
                    round=tip.round if tip else None,
                    head=tip.id if tip else None,
                    training=status.training if status else False,
                    rtt_s=link.rtt_s if link else None,
                    sent_bytes=link.sent_bytes if link else 0,
                    received_bytes=link.received_bytes if link else 0,
                    refusals=dict(conduct.counts) if conduct else {},
                    last_refusal=last,
                    quarantined=machine.faults.quarantined(now, peer_id) if machine else False,
                )
            )
        return messages.PeersReport(peers=tuple(peers))

    async def heads(self, request: messages.GetHeads, _connection: Connection) -> messages.HeadsReport:
        return await trio.to_thread.run_sync(messages.HeadsReport.of, self._node.store, request)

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
        return messages.LearnerReport(
            state=state,
            pid=supervisor.pid,
            steps=session.progress.steps if session else 0,
            work=session.progress.work if session else 0,
            loss=session.progress.loss if session else None,
            restarts=supervisor.restarts,
            last_error=self._link.last_error,
        )

    def _work(self, machine: Machine | None) -> messages.WorkReport:
        cut, merged = self._node.store.ledger.own_work()
        open_ = 0
        if machine and machine.tip and not machine.rules.reached(machine.tip):
            mine = (
                e.candidate for e in machine.pool.held() if e.candidate.author == self._node.identity.peer_id
            )
            open_ = sum(candidate.work for candidate in mine)
        return messages.WorkReport(cut=cut, merged=merged, open=open_, lost=max(0, cut - merged - open_))

    def _disk_warnings(self) -> list[str]:
        warnings, budget = [], self._node.settings.disk_budget
        if trouble := self._node.disk.trouble:
            warnings.append(
                f"{trouble} Make room under {self._node.home.path}; the node then resumes by itself."
            )
        if budget and self._keeper.needed_bytes > budget:
            warnings.append(
                f"The artifacts that cannot be pruned take {size_text(self._keeper.needed_bytes)},"
                " more than `disk_budget`. Raise it in node.toml, or unpin heads."
            )
        if missing := self._keeper.missing:
            warnings.append(f"{len(missing)} artifact(s) were damaged on disk, and are being fetched again.")
        return warnings

    def _round_warnings(self, machine: Machine) -> list[str]:
        now, warnings = trio.current_time(), []
        if machine.diverged and machine.diverged.refusal:
            warnings.append(
                f"Most authors build on a head that this node refused. {machine.diverged.refusal.message}"
                " Run `p2pd verify` here. If this node is sound, the owner can `p2pd rollback`;"
                " a restart of this daemon follows the majority instead."
            )
        if machine.state == "waiting_for_peers":
            warnings.append(
                f"A head needs candidates from {machine.rules.min_peers} peers."
                " Start more, or have the owner run `p2pd amend --min-peers N`."
            )
        notices = {"This node": machine.notice(now, self._node.identity.peer_id)}
        notices |= {f"Peer {short(id_)}": status.notice for id_, status in machine.neighbours.fresh(now)}
        told = set()
        for who, notice in notices.items():
            if notice and notice.reason not in told:
                told.add(notice.reason)
                warnings.append(f"{who} refused a record of this node's ({notice.reason}). {notice.message}")
        return warnings
