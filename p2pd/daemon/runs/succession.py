"""When this node leaves its run for another, and what it says of that meanwhile."""

from collections.abc import Callable
from dataclasses import dataclass

import trio

from p2pd.core.errors import UsageError
from p2pd.core.holds import Hold
from p2pd.core.home import Home
from p2pd.core.queued_runs import LastHead, ListedRun, RunList
from p2pd.core.text import printable
from p2pd.daemon.disk_health import DiskHealth
from p2pd.daemon.driver.loop import Driver
from p2pd.daemon.learner.seat import LearnerSeat
from p2pd.daemon.learner.supervisor import Supervisor
from p2pd.daemon.runs.causes import public_cause
from p2pd.daemon.runs.changeover import Changeover, Departure
from p2pd.daemon.runs.envelopes import RunNetwork
from p2pd.daemon.runs.notices import RunNotices
from p2pd.daemon.settings import LiveSettings
from p2pd.rounds.view import View
from p2pd.store.runs import absences
from p2pd.store.store import Store

AGREEMENT_S = 30.0  # for the owner's neighbours to arrive at its last head
CATCH_UP_S = 60.0  # without progress towards the last head of a run that the owner has left
_POLL_S = 0.25
_ABSENCES_SHOWN = 8


@dataclass
class Succession:
    """Owns that decision. The founder's node goes first, and its list then tells the others."""

    _home: Home
    _settings: LiveSettings
    _store: Store
    _disk: DiskHealth
    _network: RunNetwork
    _driver: Driver
    _seat: LearnerSeat
    _supervisor: Supervisor
    _notices: RunNotices
    _changeover: Changeover

    def __post_init__(self) -> None:
        self._identity = self._home.identity()
        self._number = self._network.run_number
        self._last_weights: Hold | None = None
        self._unchanged: tuple[object, float] = (None, trio.current_time())

    async def run(self, stop_daemon: Callable[[], None]) -> None:
        while True:
            try:
                await self._notices.circulate()
            except OSError as error:
                self._disk.failed(error)
            if self._notices.signed:
                runs = self._notices.signed.runs
                waits = runs.current > self._number and not self._agrees_to(runs.current_run)
                problem = None if waits else self._problem(runs)
                self._notices.say(runs.current_run.manifest.id, waits=waits, problem=problem)
                departure = self._follow(runs) if runs.current > self._number else self._lead(runs)
                if departure and self._may_leave():
                    self._changeover.begin(departure)
                    stop_daemon()
            await trio.sleep(_POLL_S)

    def warnings(self) -> list[str]:
        if self._notices.signed is None:
            return []
        runs, view, warnings = self._notices.signed.runs, self._driver.view(), []
        offer, is_over = runs.offer_to(self._number), view is not None and view.state == "finished"
        if offer and not self._agrees_to(offer):
            verb = "has gone on to" if offer.number == runs.current else "has queued"
            warnings.append(
                f"The owner {verb} {printable(offer.label)}. `p2pd runs` describes it, and `p2pd next` takes"
                " this node there. With `follow = true` in node.toml it goes by itself."
            )
        elif offer and is_over and self._learner_is_busy():
            warnings.append(f"This node goes on to {printable(offer.label)} once its learner has left.")
        elif offer and is_over and self._identity.founder and not self._home.owner_key_file.exists():
            warnings.append(f"Beginning the next run needs the owner's key, at {self._home.owner_key_file}.")
        warnings += filter(None, [self._changeover.trouble])
        if failure := self._changeover.founding_failure:
            warnings.append(f"This run cannot be founded. {failure.message} `p2pd next` queues another.")
        news = absences(runs, self._notices.news.values(), self._network.revoked)
        # Everybody waits for the founder's genesis, but the others' troubles are only the owner's concern.
        is_concerned = self._identity.founder or view is None
        others = [each for each in news if is_concerned and each.peer_id != self._identity.peer_id]
        return warnings + [each.sentence(runs.current) for each in others[:_ABSENCES_SHOWN]]

    def _agrees_to(self, run: ListedRun) -> bool:
        return self._store.runs.agrees_to(run, self._identity.founder or bool(self._settings.current.follow))

    def _problem(self, runs: RunList) -> str | None:
        if trouble := self._disk.trouble or self._changeover.trouble:
            return trouble
        if runs.current > self._number:
            return None
        failure = self._changeover.founding_failure or self._supervisor.failure
        return self._seat.shortage or (public_cause(failure) if failure else None)

    def _may_leave(self) -> bool:
        return not (self._disk.trouble or self._changeover.must_wait)

    def _lead(self, runs: RunList) -> Departure | None:
        view = self._driver.view()
        if view is None and self._changeover.trouble:
            return Departure()  # it stays in this run, and tries again to found it
        if not (runs.queued and self._identity.founder and self._home.owner_key_file.exists()):
            return None
        if view is None:
            return self._give_up_founding()
        if view.state != "finished" or not view.run_is_over or view.tip is None:
            self._unchanged_s(None)
            return None
        # Late work may still make the last head anew, and a node that has just started has heard of none.
        others = {each.author for each in view.tip.counted.authors} - {self._identity.peer_id}
        tips = {status.tip.id for status in view.fresh_statuses.values() if status.tip}
        is_agreed = tips == {view.tip.id} or not (tips or others)
        waited_s = self._unchanged_s(view.tip.id)
        return Departure() if (is_agreed or waited_s > AGREEMENT_S) and not self._learner_is_busy() else None

    def _give_up_founding(self) -> Departure | None:
        """A run that cannot be founded must not hold up those behind it."""
        if any(each.amendment.finish for each in self._store.ledger.amendments()):
            return Departure("The owner finished it before it was founded.")
        failure = self._changeover.founding_failure or self._supervisor.failure
        return Departure(public_cause(failure)) if isinstance(failure, UsageError) else None

    def _follow(self, runs: RunList) -> Departure | None:
        left, view = runs.run(self._number), self._driver.view()
        last = left.last if left else None
        if last and self._last_weights is None:  # own late work may soon make another head of it
            self._last_weights = Hold(self._store.artifacts.holds, [last.weights])
        if not self._agrees_to(runs.current_run):
            return None
        if last is None or view is None or view.tip is None or self._seat.shortage:
            return Departure()
        if self._has_arrived(view, last):
            return None if self._learner_is_busy() else Departure()
        downloaded = sum(each.received_bytes for each in self._network.transfers() if each.kind != "delta")
        return Departure() if self._unchanged_s(downloaded) > CATCH_UP_S else None

    def _has_arrived(self, view: View, last: LastHead) -> bool:
        assert view.tip
        is_there = self._store.ledger.head(last.id) is not None or view.tip.work >= last.work
        return view.state == "finished" and is_there

    def _learner_is_busy(self) -> bool:
        """It measures the last head's loss, and a script may evaluate or upload for as long as it likes."""
        is_wrapping_up = self._seat.was_taken and self._supervisor.pid is not None
        return self._seat.session is not None or (is_wrapping_up and bool(self._settings.current.script))

    def _unchanged_s(self, value: object) -> float:
        """How long it has been given this same value."""
        if value != self._unchanged[0]:
            self._unchanged = value, trio.current_time()
        return trio.current_time() - self._unchanged[1]
