"""The daemon's reports, as Prometheus metrics."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import get_args

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from p2pd import __version__
from p2pd.control.messages import PeerReport, State, StatusReport
from p2pd.core.text import printable

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def _family(name: str, text: str, samples: Sequence[tuple[dict[str, str], float | None]]) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"p2pd_{name}", text)
    for labels, value in samples:
        if value is not None:
            family.add_sample(f"p2pd_{name}", {k: printable(v) for k, v in labels.items()}, float(value))
    return family


@dataclass(frozen=True)
class _Snapshot(Collector):
    status: StatusReport
    peers: Sequence[PeerReport]

    def collect(self) -> Iterator[Metric]:
        status, learner, disk = self.status, self.status.learner, self.status.disk
        labels = {"version": __version__, "run": status.run, "peer_id": status.peer_id}
        yield _family("info", "This node and its run.", [(labels | {"run_name": status.run_name or ""}, 1)])
        states = [({"state": state}, state == status.state) for state in get_args(State)]
        yield _family("state", "1 for the state that the node is in.", states)
        for name, text, value in (
            ("round", "The tip's round.", status.round),
            ("tip_age_seconds", "Time since the tip was adopted.", status.tip_age_s),
            (
                "window_seconds",
                "Training time in a round.",
                status.timing.window_s if status.timing else None,
            ),
            ("progress_ratio", "The share of the run's budget that is spent.", status.progress),
            ("eta_seconds", "Time until the run's budget is spent.", status.eta_s),
            ("eval_loss", "Of the latest head that was measured.", status.eval_loss),
            ("peers", "Connected peers.", status.peers),
            ("warnings", "Warnings that p2pd status shows.", len(status.warnings)),
            ("downloads", "Artifacts being downloaded.", len(status.transfers)),
            ("learner_attached", "1 while a learner is attached.", learner.state == "attached"),
            ("learner_loss", "Recent training loss.", learner.loss),
            ("learner_learning_rate", "Of the last step.", learner.learning_rate),
            ("learner_busy_ratio", "Share of recent time that the learner trained.", learner.busy),
            ("learner_steps_total", "Steps since the learner attached.", learner.steps),
            ("learner_restarts_total", "Restarts of the learner.", learner.restarts),
            ("work_cut_total", "Work that this node has published.", status.work.cut),
            ("work_merged", "This node's work that is on the chain.", status.work.merged),
            ("work_lost", "This node's work that can no longer be merged.", status.work.lost),
            ("work_capped_total", "This node's merged work that was capped.", status.capped_work),
            ("work_late_total", "This node's merged work that came late.", status.late_work),
            ("absent_authors", "Trainers without whom the run has finished.", len(status.absent)),
            ("artifact_bytes", "Size of the stored artifacts.", disk.used_bytes),
            ("disk_budget_bytes", "What artifacts may take.", disk.budget_bytes),
            ("disk_free_bytes", "Free space under the home.", disk.free_bytes),
        ):
            yield _family(name, text, [({}, value)])
        yield from self._of_peers()

    def _of_peers(self) -> Iterator[Metric]:
        names = [({"peer_id": peer.peer_id, "name": peer.name or ""}, 1) for peer in self.peers]
        yield _family("peer_info", "A peer's name.", names)
        for name, text, field in (
            ("peer_round", "The round of a peer's tip.", "round"),
            ("peer_rtt_seconds", "Round trip to a peer.", "rtt_s"),
            ("peer_sent_bytes_total", "Sent over the present link.", "sent_bytes"),
            ("peer_received_bytes_total", "Received over the present link.", "received_bytes"),
            ("peer_work_per_second", "A trainer's speed, as it last said.", "work_per_s"),
            ("peer_last_seen_seconds", "Time since a trainer was heard from.", "last_seen_s"),
            ("peer_quarantined", "1 while a peer is quarantined.", "quarantined"),
        ):
            yield _family(name, text, [({"peer_id": p.peer_id}, getattr(p, field)) for p in self.peers])
        refusals = sum((Counter(peer.refusals) for peer in self.peers), Counter[str]())
        counts = [({"reason": reason}, count) for reason, count in refusals.items()]
        yield _family("refusals_total", "Refusals of what peers sent.", counts)


def render(status: StatusReport, peers: Sequence[PeerReport]) -> bytes:
    return generate_latest(_Snapshot(status, peers))
