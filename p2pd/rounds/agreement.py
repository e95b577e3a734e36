"""One try at getting two reducers to agree on each stripe of a plan.

It ends with the stripes, or with the candidates that must be left out first, or with neither if there are too
few reducers. A reducer that is silent, slow or outvoted gets a spare beside it, and spoils nothing.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from statistics import median_low
from typing import NamedTuple

from p2pd.core.descriptor import ArtifactRef
from p2pd.core.membership import Revocations
from p2pd.core.records import MAX_REDUCTIONS, SignedCandidate
from p2pd.core.stripes import SignedReduction, Stripe, StripePlan, slicings_hash
from p2pd.rounds.seating import Seating, loads_of
from p2pd.rounds.stripe_messages import ASKS, MAX_SUSPECTS, Report, Suspect, Task

MAX_SEATS = 5  # of one stripe, without those that have dropped out
LATE_TIMES = 4  # a typical reducer's time. It is more than a reducer allows an author.


class Waits(NamedTuple):
    patience_s: float  # for one that is silent
    slack_s: float  # for one that is slower than most
    longest_s: float  # for the whole


class AgreementResult(NamedTuple):
    seating: Seating  # for the next try
    stripes: tuple[Stripe, ...] = ()
    reductions: tuple[SignedReduction, ...] = ()
    absent: frozenset[str] = frozenset()  # candidates
    suspects: tuple[Suspect, ...] = ()


@dataclass(eq=False)
class _Seat:
    reducer: str
    stripe: int
    spares: int  # how many came before it, beyond the first two
    asked_at: float
    heard_at: float
    ask_at: float = -math.inf
    needs_plan: bool = True
    report: Report | None = None  # its last
    took_s: float = 0.0
    must_show: bool = False
    is_late: bool = False  # a spare has been called, but its answer still counts
    is_out: bool = False

    @property
    def is_awaited(self) -> bool:
        return not self.is_out and (self.report is None or (self.must_show and not self.report.slicings))

    @property
    def signed(self) -> SignedReduction | None:
        return self.report.reduction if self.report and not self.is_out else None

    @property
    def lacks(self) -> tuple[str, ...]:
        return self.report.lacks if self.report and not self.is_out else ()


class Agreement:
    """Owns the seats of that try. Its caller sends the `tasks` until there is a `verdict`."""

    def __init__(
        self,
        now: float,
        number: int,
        plan: StripePlan,
        candidates: Mapping[str, SignedCandidate],
        seating: Seating,
        waits: Waits,
        revoked: Revocations,
    ) -> None:
        self._number = number
        self._plan = plan
        self._candidates = candidates
        self._seating = seating
        self._waits = waits
        self._revoked = revoked
        self._ends_at = now + waits.longest_s
        self._loads = loads_of(seating.seats)
        self._stripes = [
            [_Seat(reducer, stripe, 0, now, now) for reducer in reducers]
            for stripe, reducers in enumerate(seating.seats)
        ]
        for _ in range(2):
            for stripe, seats in enumerate(self._stripes):
                if len(seats) < 2:
                    self._call_spare(now, stripe)

    def tasks(self, now: float) -> list[tuple[str, Task]]:
        due = [seat for seat in self._seats() if seat.is_awaited and now >= seat.ask_at]
        tasks = [(seat.reducer, self._task(seat)) for seat in due]
        for seat in due:
            seat.ask_at, seat.needs_plan = now + self._waits.patience_s / ASKS, False
        return tasks

    def hear(self, now: float, peer_id: str, report: Report) -> None:
        if (report.number, report.plan_id) != (self._number, self._plan.id):
            return
        seats = self._stripes[report.stripe] if report.stripe < self._plan.count else []
        seat = next((each for each in seats if each.reducer == peer_id and each.is_awaited), None)
        if seat is None:
            return
        seat.heard_at = now
        if report.state == "needs_plan":
            seat.needs_plan = True
        elif report.state == "done" and self._is_sound(seat, report):
            seat.report, seat.took_s = report, seat.took_s or now - seat.asked_at
        elif report.state != "working":
            self.drop(peer_id)

    def drop(self, peer_id: str) -> None:
        """What it has already signed stands."""
        self._bench(peer_id)
        for seat in self._seats():
            seat.is_out |= seat.reducer == peer_id and seat.is_awaited

    def verdict(self, now: float) -> AgreementResult | None:
        self._note_delays(now)
        # A reducer that lacks a candidate may be at fault itself, which only the others' reports can show.
        are_all_in = not any(s.is_awaited and not (s.is_late or s.spares) for s in self._seats())
        if are_all_in:
            self._drop_the_cut_off()
            if absent := self._lacked(2):
                return self._without(absent)
        if conflicts := self._conflicts(now):
            return self._without(set(), conflicts)
        for stripe, seats in enumerate(self._stripes):
            hopeful = [s for s in seats if (s.is_awaited and not s.is_late) or (s.lacks and not are_all_in)]
            for _ in range(2 - len(self._votes(stripe)) - len(hopeful)):
                self._call_spare(now, stripe)
        undecided = [seats for stripe, seats in enumerate(self._stripes) if len(self._votes(stripe)) < 2]
        if not undecided and len(self._by_slicings()) == 1:
            return self._agreed()
        is_stuck = are_all_in and any(not any(seat.is_awaited for seat in seats) for seats in undecided)
        return self._without(self._lacked(1)) if is_stuck or now >= self._ends_at else None

    def _seats(self) -> Iterator[_Seat]:
        return (seat for seats in self._stripes for seat in seats)

    def _task(self, seat: _Seat) -> Task:
        return Task(
            number=self._number,
            plan_id=self._plan.id,
            stripe=seat.stripe,
            patience_s=self._waits.patience_s,
            slack_s=self._waits.slack_s,
            plan=self._plan if seat.needs_plan else None,
            show=seat.must_show,
        )

    def _is_sound(self, seat: _Seat, report: Report) -> bool:
        if report.reduction is None:
            return not seat.must_show and bool(report.lacks) and set(report.lacks) <= self._candidates.keys()
        said = report.reduction.reduction
        if (said.reducer, said.plan, said.stripe) != (seat.reducer, self._plan.id, seat.stripe):
            return False
        if report.lacks or self._revoked.cover(report.reduction.credential):
            return False
        shown = [each.slicing for each in report.slicings]
        expected = [(id_, author, self._plan.count) for id_, author in self._plan.authors.items() if shown]
        is_whole = [(each.candidate, each.author, each.count) for each in shown] == expected
        return not shown or (is_whole and slicings_hash(shown) == said.slicings)

    def _bench(self, peer_id: str) -> None:
        self._seating = replace(self._seating, benched=self._seating.benched | {peer_id})

    def _call_spare(self, now: float, stripe: int) -> None:
        seats = self._stripes[stripe]
        if sum(not seat.is_out for seat in seats) >= MAX_SEATS:
            return
        if spare := self._seating.spare(self._loads, [seat.reducer for seat in seats]):
            self._loads[spare] += 1
            seats.append(_Seat(spare, stripe, max(0, len(seats) - 1), now, now))

    def _typical_s(self) -> float | None:
        """Once half have answered."""
        seated = [seat for seat in self._seats() if not seat.is_out]
        times_s = [seat.took_s for seat in seated if seat.report]
        if not times_s or 2 * len(times_s) < len(seated):
            return None
        return max(median_low(times_s), self._seating.took_s)

    def _note_delays(self, now: float) -> None:
        typical_s = self._typical_s()
        allowed_s = math.inf if typical_s is None else LATE_TIMES * typical_s + 2 * self._waits.slack_s
        for seat in self._seats():
            if seat.is_awaited and now > seat.heard_at + self._waits.patience_s:
                self.drop(seat.reducer)
            # A spare has its links to make first, and each further one is given longer.
            elif seat.is_awaited and not seat.report and now > seat.asked_at + allowed_s * (1 + seat.spares):
                seat.is_late = True
                self._bench(seat.reducer)

    def _drop_the_cut_off(self) -> None:
        """Those that lack most candidates, where most reducers do not."""
        answered = [seat for seat in self._seats() if seat.report and not seat.is_out]
        poor = [seat for seat in answered if 2 * len(seat.lacks) > len(self._candidates)]
        if 2 * len(poor) < len(answered):
            for seat in poor:
                seat.is_out = True
                self._bench(seat.reducer)

    def _lacked(self, times: int) -> set[str]:
        """The candidates that so many reducers lack, of a stripe that is not agreed."""
        found: set[str] = set()
        for stripe, seats in enumerate(self._stripes):
            if any(seat.lacks for seat in seats) and len(self._votes(stripe)) < 2:
                counts = loads_of(set(seat.lacks) for seat in seats)
                found.update(id_ for id_, count in counts.items() if count >= times)
        return found

    def _votes(self, stripe: int) -> list[SignedReduction]:
        """For the result that has most."""
        by_result: dict[tuple[str, int], list[SignedReduction]] = defaultdict(list)
        for seat in self._stripes[stripe]:
            if signed := seat.signed:
                result: ArtifactRef = signed.reduction.artifact
                by_result[result.id, result.length].append(signed)
        return max(by_result.values(), key=len, default=[])

    def _by_slicings(self) -> dict[str, _Seat]:
        """The first seat that went by each set of slicings."""
        found: dict[str, _Seat] = {}
        for seat in self._seats():
            if seat.signed:
                found.setdefault(seat.signed.reduction.slicings, seat)
        return found

    def _conflicts(self, now: float) -> list[Suspect]:
        """Where reducers went by different slicings, two of them show theirs."""
        witnesses = list(self._by_slicings().values())[:2]
        if len(witnesses) < 2:
            return []
        for seat in witnesses:
            if not seat.must_show:
                seat.must_show, seat.heard_at, seat.ask_at = True, now, now
        shown = [seat.report.slicings for seat in witnesses if seat.report]
        return [
            Suspect(candidate=self._candidates[one.slicing.candidate], slicings=(one, other), stripe=0)
            for one, other in zip(*shown, strict=False)
            if one.slicing.id != other.slicing.id
        ]

    def _next_seating(self) -> Seating:
        benched = self._seating.benched
        seats = (tuple(s.reducer for s in each if s.reducer not in benched)[:2] for each in self._stripes)
        return replace(self._seating, seats=tuple(seats), took_s=self._typical_s() or self._seating.took_s)

    def _without(self, absent: set[str], conflicts: list[Suspect] | None = None) -> AgreementResult:
        suspects = {each.candidate.candidate.id: each for each in conflicts or ()}
        for seat in self._seats():
            for signed in seat.report.bad if seat.report else ():
                if (id_ := signed.slicing.candidate) in absent and id_ not in suspects:
                    candidate = self._candidates[id_]
                    suspects[id_] = Suspect(candidate=candidate, slicings=(signed,), stripe=seat.stripe)
        named = tuple(suspects.values())[:MAX_SUSPECTS]
        return AgreementResult(
            self._next_seating(), absent=frozenset(absent | suspects.keys()), suspects=named
        )

    def _agreed(self) -> AgreementResult:
        stripes, agreeing, outvoted = [], [], []
        for stripe, seats in enumerate(self._stripes):
            one, other = self._votes(stripe)[:2]
            artifact = one.reduction.artifact
            stripes.append(
                Stripe(artifact=artifact, reducers=(one.reduction.reducer, other.reduction.reducer))
            )
            agreeing += [one, other]
            outvoted += [s.signed for s in seats if s.signed and s.signed.reduction.artifact != artifact]
        return AgreementResult(
            self._next_seating(), tuple(stripes), tuple(agreeing + outvoted)[:MAX_REDUCTIONS]
        )
