"""What `p2pd status` shows."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import Literal

from p2pd import __version__
from p2pd.control import messages
from p2pd.core.extras import read_extras
from p2pd.core.home import Identity
from p2pd.core.tally import AuthorTally
from p2pd.core.text import printable, short
from p2pd.daemon.disk_health import DiskHealth
from p2pd.daemon.driver.loop import Driver
from p2pd.daemon.learner.seat import LearnerSeat
from p2pd.daemon.learner.supervisor import Supervisor
from p2pd.daemon.maintenance.disk_space import DiskSpace
from p2pd.daemon.operator import warnings, work_warnings
from p2pd.daemon.operator.fleet import Fleet
from p2pd.daemon.operator.time_left import time_left_s
from p2pd.daemon.operator.work_report import work_report
from p2pd.daemon.settings import LiveSettings
from p2pd.net.network import Network
from p2pd.rounds.view import View
from p2pd.store.ledger import ChainEntry, Ledger

_MAX_TRANSFERS = 64
_RECENT_HEADS = 8


@dataclass
class StatusReporter:
    """Reads every other part, and changes none."""

    _identity: Identity
    _settings: LiveSettings
    _ledger: Ledger
    _disk: DiskHealth
    _space: DiskSpace
    _network: Network
    _driver: Driver
    _seat: LearnerSeat
    _supervisor: Supervisor
    _home_warnings: Callable[[], dict[str, list[str]]]  # by kind
    _fleet: Fleet

    @property
    def is_healthy(self) -> bool:
        has_diverged = self._state(self._driver.view()) == "diverged"
        return not (has_diverged or self._disk.trouble or self.learner().state == "restarting")

    def headline(self) -> str:
        view = self._driver.view()
        where = f", round {view.tip.round}" if view and view.tip else ""
        return f"{self._state(view)}{where}, {len(self._network.neighbours())} peer(s)"

    def report(self) -> messages.StatusReport:
        view, ledger = self._driver.view(), self._ledger
        manifest, tip = ledger.manifest(), ledger.tip()  # the ledger's, so that what is shown is durable
        head = tip.signed.head if tip else None
        stripe_above = manifest.settings.merge.stripe_above if manifest else None
        best = ledger.best()
        measured = _last_measured(ledger) if best else None
        session = self._seat.session
        work = work_report(ledger, view, self._identity.peer_id)
        absent = work_warnings.absent_authors(view, self._identity.peer_id) if view else []
        tip_age_s = max(0.0, time.time() - tip.adopted_at) if tip and tip.adopted_at else None
        return messages.StatusReport(
            version=__version__,
            peer_id=self._identity.peer_id,
            name=self._settings.current.name,
            run=manifest.id if manifest else self._identity.run,
            run_number=manifest.number if manifest else None,
            run_name=manifest.settings.name if manifest else None,
            addresses=tuple(self._network.addresses),
            state=self._state(view),
            healthy=self.is_healthy,
            peers=len(self._network.neighbours()),
            round=head.round if head else None,
            head=head.id if head else None,
            artifact=head.weights.id if head else None,
            epoch=head.epoch if head else None,
            tip_age_s=tip_age_s,
            count=view.rules.count if view else None,
            protocol=manifest.version if manifest else None,
            budget=view.rules.budget if view and view.rules.budget.unit else None,
            progress=view.rules.progress(head) if view and head else None,
            eta_s=time_left_s(view, tip_age_s or 0.0) if view else None,
            min_peers=view.rules.min_peers if view else None,
            learning_rate=view.rules.learning_rate if view else None,
            finishing=view is not None and view.rules.ends_after is not None,
            eval_loss=measured.eval_loss if measured else None,
            eval_round=measured.signed.head.round if measured else None,
            eval_wins=ledger.latest_eval_wins(),
            best_round=best.signed.head.round if best else None,
            best_eval_loss=best.eval_loss if best else None,
            absent=tuple(each.author for each in absent),
            waiting_for=tuple(sorted(view.awaited)) if view else (),
            held_up_by=self._fleet.hold_up(view) if view else None,
            timing=_timing(view) if view else None,
            learner=self.learner(),
            work=work,
            capped_work=view.setbacks.capped_work if view else 0,
            late_work=view.setbacks.late_work if view else 0,
            transfers=tuple(
                messages.TransferReport(
                    artifact=each.ref.id,
                    kind=each.kind,
                    received_bytes=each.received_bytes,
                    size_bytes=each.ref.length,
                    donors=each.donors,
                )
                for each in self._network.transfers()[:_MAX_TRANSFERS]
            ),
            disk=self._space.usage(),
            warnings=(
                *chain(*self._home_warnings().values()),
                *(warnings.about_rounds(view, self._identity.peer_id) if view else ()),
                *(warnings.about_stripes(view, stripe_above) if view else ()),
                *(work_warnings.about_own_work(view, work) if view else ()),
                *work_warnings.about_the_absent(absent, self._name_of),
                *warnings.about_learning(ledger, session.reading if session else None),
                *map(printable, session.devices.warnings if session else ()),
                *self._network.warnings(),
                *filter(None, [self._settings.warning]),
            ),
        )

    def warning_kinds(self) -> tuple[str, ...]:
        """Of the warnings that are about this node alone. Peers are told these, and not the words."""
        view, session = self._driver.view(), self._seat.session
        reading = session.reading if session else None
        work = work_report(self._ledger, view, self._identity.peer_id)
        found = {
            "learner_failed": session is None and self._seat.last_error and not (view and view.run_is_over),
            "diverged": view and view.diverged,
            **self._home_warnings(),
            **(work_warnings.own_work_by_kind(view, work) if view else {}),
            "device": session and session.devices.warnings,
            "data": warnings.about_data(reading),
            "network": self._network.warnings(),
            "settings": self._settings.warning,
        }
        return tuple(kind for kind, holds in found.items() if holds)

    def _state(self, view: View | None) -> messages.State:
        if self._disk.trouble:
            return "paused"
        if view is None:
            return "waiting_for_genesis"
        return view.state if self._seat.ready or self._seat.shortage else "syncing"

    def learner(self) -> messages.LearnerReport:
        session, supervisor = self._seat.session, self._supervisor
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
            last_error=self._seat.last_error,
            data=messages.DataReport(**reading.model_dump(exclude={"op", "warnings"})) if reading else None,
            devices=session.devices.devices if session else (),
            learning_rate=last.learning_rate if last else None,
        )

    def _name_of(self, absent: AuthorTally) -> str:
        """With the name that it gave in the last head that holds a candidate of its own."""
        entry, peer_id = self._ledger.at_round(absent.round), absent.author
        for signed in entry.signed.candidates if entry else ():
            name = read_extras(signed.candidate.extras).name or signed.credential.grant.name
            if signed.candidate.author == peer_id and name:
                return f"{printable(name)} {short(peer_id)}"
        return short(peer_id)


def _last_measured(ledger: Ledger) -> ChainEntry | None:
    """With short rounds a learner measures only some heads."""
    measured = [entry for entry in ledger.chain(_RECENT_HEADS) if entry.eval_loss is not None]
    return measured[-1] if measured else None


def _timing(view: View) -> messages.TimingReport:
    timing = view.pace.timing
    return messages.TimingReport(
        window_s=view.pace.window_s,
        grace_s=view.grace_s,
        takeover_s=view.takeover_s,
        until_cut_s=view.until_cut_s,
        window_limit=view.pace.limit,
        step_s=timing.step_s if timing else None,
        exchange_s=max(timing.exchange_s, timing.follow_s) if timing else None,
        overhead_s=timing.overhead_s if timing else None,
    )
