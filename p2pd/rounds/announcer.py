"""Telling the neighbours how this node stands."""

import math
from dataclasses import dataclass
from typing import Any

from p2pd.rounds.decisions import Decisions
from p2pd.rounds.follower import SHORT_REPLAY, Follower
from p2pd.rounds.messages import MAX_OPEN, Status, TipSummary, TrainerStatus
from p2pd.rounds.neighbours import Neighbours
from p2pd.rounds.pool import Pool
from p2pd.rounds.presences import Presences
from p2pd.rounds.striping import Striping
from p2pd.rounds.timeouts import Timeouts
from p2pd.rounds.validity import Validator


@dataclass
class Announcer:
    """Owns when the next status is due, and which tips it has lately offered to nodes that are far behind."""

    _me: str
    _validator: Validator
    _timeouts: Timeouts
    _pool: Pool
    _follower: Follower
    _neighbours: Neighbours
    _presences: Presences
    _decisions: Decisions
    _striping: Striping

    def __post_init__(self) -> None:
        self.due_at = -math.inf
        self._said: tuple[bool, str | None] = False, None
        self._offered_until: dict[int, float] = {}  # by round

    def hurry(self) -> None:
        self.due_at = -math.inf

    def is_due(self, now: float, training: bool) -> bool:
        """A download's lease goes out at once, or short rounds would have its head pruned first."""
        return now >= self.due_at or self._said != (training, self._follower.downloading())

    def offered_rounds(self, now: float) -> set[int]:
        """Their heads are kept as if leased, since a round may be over before a lease can get here."""
        return {round_ for round_, until in self._offered_until.items() if now < until}

    def send(self, now: float, *, training: bool, trainer: TrainerStatus | None, has_learner: bool) -> None:
        self.due_at, self._said = now + self._timeouts.status_s, (training, self._follower.downloading())
        status = self._status(now, training, trainer, has_learner)
        for peer_id in self._neighbours:
            notice = self._decisions.faults[peer_id].notice(now)
            self._decisions.send(peer_id, status.replace(notice=notice) if notice else status)
        self._striping.repeat(now)
        if status.tip:
            self._note_offer(now, status.tip.round)

    def _note_offer(self, now: float, round_: int) -> None:
        tips = (status.tip for _, status in self._neighbours.fresh(now))
        if any(tip is None or tip.round + SHORT_REPLAY < round_ for tip in tips):
            self._offered_until = {each: until for each, until in self._offered_until.items() if now < until}
            self._offered_until[round_] = now + self._timeouts.silence_s

    def _status(self, now: float, training: bool, trainer: TrainerStatus | None, has_learner: bool) -> Status:
        tip, rules = self._follower.tip, self._validator.rules
        more: dict[str, Any] = {}
        if rules.protocol.measures:
            more["trainer"] = trainer
            more["arriving"] = self._pool.arriving(now - self._timeouts.least_grace_s)[:MAX_OPEN] or None
        if rules.protocol.tallies and tip:
            more["branches"] = self._follower.branches.offered() or None
            more["presences"] = self._presences.to_pass_on(tip, rules, self._me) or None
        if self._validator.stripe_above:
            more["listed"] = self._striping.listed(now)
            more["bandwidth"] = None if has_learner else self._striping.bandwidth or None
        return Status(
            tip=TipSummary(id=tip.id, epoch=tip.epoch, round=tip.round, work=tip.work) if tip else None,
            amendments=len(self._validator.amendments),
            last_amendment=rules.last_amendment,
            training=training,
            open=tuple(entry.candidate.id for entry in self._pool.held()[:MAX_OPEN]),
            lease=self._follower.lease(),
            **more,
        )
