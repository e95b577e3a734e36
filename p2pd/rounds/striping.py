"""The round machine's part in striped rounds.

In a crowd a node only *lists* candidates, and pulls none. The proposer has reducers merge them, says so
meanwhile, and makes the head from their stripes. If that gets nowhere, a modest swarm pulls whole candidates
after all.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import islice

from p2pd.core.errors import Refusal
from p2pd.core.extras import read_extras
from p2pd.core.records import Candidate, Head, SignedHead
from p2pd.core.stripes import UNCAPPED_BANDWIDTH, Intent, SignedIntent
from p2pd.rounds import actions
from p2pd.rounds.actions import Outcome
from p2pd.rounds.agreement import AgreementResult, Waits
from p2pd.rounds.decisions import Decisions
from p2pd.rounds.follower import Follower
from p2pd.rounds.messages import MAX_OPEN, Records
from p2pd.rounds.neighbours import Neighbours
from p2pd.rounds.pool import KEPT_COUNTED, KEPT_OPEN, Pool, Stage, within_reach
from p2pd.rounds.presences import quorum_of
from p2pd.rounds.proposer import Proposal, fitting
from p2pd.rounds.ranking import Ranking
from p2pd.rounds.reductions import outvoted
from p2pd.rounds.seating import Seating, seat
from p2pd.rounds.stripe_messages import MAX_SUSPECTS, Suspect
from p2pd.rounds.timeouts import Timeouts
from p2pd.rounds.validity import Validator
from p2pd.rounds.weighing import weigh

FIRST_RANKS = 4  # get each candidate from its author. Statuses bring it to the rest.
MAX_FAILURES = 2  # of proposers on one tip, before whole candidates are pulled
MAX_WHOLE_AUTHORS = 64  # with more, that would take longer than any further try
FEW_STRIPES = 4  # then most reducers may be stuck at once, and whole candidates cost little more
MAX_PREFETCHES = 3  # on one tip
PASSED_BY_HEADS = 2


@dataclass
class _Round:
    """What holds for one tip."""

    since: float
    gave_up: bool = False
    was_overdue: bool = False
    failures: int = 0  # anyone's, since the last fresh start
    own_failures: int = 0
    seating: Seating | None = None
    first_ranks: tuple[str, ...] | None = None
    intents: dict[str, float] = field(default_factory=dict)  # when each proposer's first came
    others_until: float = -math.inf
    prefetches: dict[str, float] = field(default_factory=dict)  # by intent: since when


@dataclass
class Striping:
    """Owns whether this round is striped here, its reducers' seats, and other proposers' intents."""

    _me: str
    _sign: Callable[[Intent], SignedIntent]
    _validator: Validator
    _timeouts: Timeouts
    _pool: Pool
    _follower: Follower
    _neighbours: Neighbours
    _decisions: Decisions
    is_on: bool = False
    bandwidth: int = UNCAPPED_BANDWIDTH  # this node's, in bytes a second

    def __post_init__(self) -> None:
        self._tip: SignedHead | None = None
        self._round = _Round(-math.inf)
        self._intent: SignedIntent | None = None  # this node's own
        self._checking: set[str] = set()

    @property
    def others_until(self) -> float:
        """Until then another proposer is taken to be at work."""
        return self._round.others_until

    @property
    def reported_bandwidth(self) -> int | None:
        is_limited = self.bandwidth != UNCAPPED_BANDWIDTH
        return self.bandwidth if self._validator.stripe_above and is_limited else None

    @property
    def keeps_failing(self) -> bool:
        return self._round.failures >= MAX_FAILURES or self._round.was_overdue

    @property
    def backoff(self) -> int:
        """A last head cannot be made anew while one of its authors is gone, which may be for good."""
        return 1 << min(self._round.own_failures, 10)

    def move_to(self, now: float, signed: SignedHead, old: Head | None) -> None:
        if (above := self._validator.stripe_above) is None:
            return
        if signed.head.stripes and self._round.prefetches:  # nodes adopt up to this far apart
            self._timeouts.note(transfer_s=now - min(self._round.prefetches.values()))
        self._tip, self._round, self._intent = signed, _Round(now), None
        if old:
            if signed.head.stripes != old.stripes:  # a tip that is made anew may keep its reductions
                for reducer, refusal in outvoted(signed).items():
                    self._decisions.blame(now, reducer, refusal)
            self._forget_the_passed_by(signed.head, old)
            self._reopen(now, signed.head, old)
            self._refuse_own_outliers(now, signed)
        authors = {part.author for part in signed.head.contributions}
        if max(len(authors), len(self._pool.open_authors())) > above:
            self._list()
        else:
            self._pull(now)

    def note_author(self, author: str) -> None:
        """Of a candidate that is about to be pooled."""
        above = self._validator.stripe_above
        if above is None or self.is_on:
            return
        if len(self._pool.open_authors() | {author}) > (MAX_WHOLE_AUTHORS if self._round.gave_up else above):
            self._list()

    def note_crowd(self) -> None:
        if self._tip and not (self.is_on or self._round.gave_up):
            self._list()

    def review(self, now: float) -> None:
        """Stop waiting for stripes that do not come."""
        this, timeouts = self._round, self._timeouts
        if not self.is_on or self._intent:
            return
        if self._follower.expects_head(now):
            return  # whole candidates would only slow that head's download
        due_at = max(this.since + 2 * timeouts.round_s, this.others_until) + timeouts.patience_s
        if this.failures < MAX_FAILURES and now < due_at:
            return
        if len(self._pool.open_authors()) <= MAX_WHOLE_AUTHORS:
            this.gave_up = True
            self._pull(now)
            return
        this.since, this.failures, this.seating, this.was_overdue = now, 0, None, True
        for entry in self._pool.open_in(Stage.ABSENT):
            self._pool.remove(entry.candidate.id)  # its author offers it again, if it is there

    # As a proposer

    def job_for(self, now: float, proposal: Proposal) -> actions.MergeJob | actions.ReduceJob:
        recipe, timeouts = proposal.recipe, self._timeouts
        if recipe.stripes:
            return actions.MergeJob(recipe, timeouts.patience_s)
        is_remade = self._tip and self._tip.head.stripes and recipe.parent.id != self._tip.head.id
        if not (self.is_on or is_remade) or all(self._pool.has(s.candidate.id) for s in recipe.candidates):
            return actions.MergeJob(recipe)
        if self._intent is None:
            self._intend(proposal)
        seating = self._round.seating or self._seat(now, proposal)
        longest_s = self._longest_s / 3 if len(seating.seats) <= FEW_STRIPES else self._longest_s
        waits = Waits(timeouts.patience_s, timeouts.least_grace_s, longest_s)
        return actions.ReduceJob(recipe, seating, waits, proposal.rules.revoked)

    def reduced(self, proposal: Proposal, verdict: AgreementResult) -> Proposal | None:
        """What to go on with: the proposal with its stripes, or without its absent candidates."""
        self._round.seating = verdict.seating
        for suspect in verdict.suspects:
            self.suspect(suspect, is_first=True)
        if verdict.stripes:
            recipe = replace(proposal.recipe, stripes=verdict.stripes, reductions=verdict.reductions)
            self._intend(proposal := replace(proposal, recipe=recipe))
            return proposal
        for candidate_id in verdict.absent:
            entry = self._pool.entries.get(candidate_id)
            if entry and entry.is_usable and entry.candidate.author != self._me:
                self._pool.set_stage(candidate_id, Stage.ABSENT)
        return self._without(proposal, verdict.absent) if verdict.absent else None

    def ended(self, *, has_failed: bool) -> None:
        if has_failed and self._intent:
            self._round.failures += 1
            self._round.own_failures += 1
        self._intent = None

    # As anyone

    def hear(self, now: float, signed: SignedIntent, *, pulls: bool) -> None:
        intent, this = signed.intent, self._round
        if self._tip is None or intent.tip != self._tip.head.id or intent.proposer == self._me:
            return
        is_new = intent.proposer not in this.intents
        is_barred = self._decisions.faults[intent.proposer].quarantined(now)
        if is_barred or self._validator.rules.revoked.cover(signed.credential):
            return
        if now > this.intents.setdefault(intent.proposer, now) + self._longest_s:
            return
        if is_new and -math.inf < this.others_until < now:  # the one before it has given up
            this.failures += 1
        this.others_until = now + self._timeouts.silence_s
        self.note_crowd()
        has_room = intent.id not in this.prefetches and len(this.prefetches) < MAX_PREFETCHES
        if intent.stripes and pulls and has_room and self._validator.stripes_fit(intent.stripes):
            this.prefetches[intent.id] = now
            self._decisions.put(actions.PrefetchJob(intent.stripes, self._timeouts.patience_s))

    def suspect(self, suspect: Suspect, *, is_first: bool = False) -> None:
        """Nobody is refused on another node's word, so this one looks for itself."""
        candidate = suspect.candidate.candidate
        if self._tip is None or not (suspect.is_coherent and within_reach(candidate, self._tip.head)):
            return
        entry = self._pool.entries.get(candidate.id)
        is_known = candidate.id in self._checking or (entry and entry.stage is Stage.REFUSED)
        if not is_known and len(self._checking) < MAX_SUSPECTS:
            self._checking.add(candidate.id)
            self._decisions.put(actions.SuspectJob(suspect, is_first, self._timeouts.patience_s))

    def checked(self, now: float, job: actions.SuspectJob, outcome: Outcome) -> None:
        self._checking.remove(job.suspect.candidate.candidate.id)
        if isinstance(outcome, Refusal):
            self._decisions.refuse(now, job.suspect.candidate, outcome)
            if job.is_first:
                self._decisions.put(actions.Announce(Records(suspect=job.suspect)))

    def is_under_way(self, now: float) -> bool:
        """Whether any proposer is having reducers merge."""
        return self._intent is not None or now < self._round.others_until

    def repeat(self, now: float) -> None:
        """What goes out with each status."""
        if self._intent:
            self._decisions.put(actions.Announce(Records(intent=self._intent)))
        if not self.is_on or self.is_under_way(now):
            return
        own = tuple(entry.signed for entry in self._pool.open_of(self._me) if entry.is_usable)
        for peer_id in self._first_ranks() if own else ():
            self._decisions.put(actions.Deliver(peer_id, Records(candidates=own)))

    def listed(self, now: float) -> tuple[str, ...] | None:
        """For a status. While a head is being made, the list would only cost bytes."""
        if not self.is_on or self.is_under_way(now):
            return None
        return tuple(entry.candidate.id for entry in self._pool.open_in(Stage.LISTED)[:MAX_OPEN]) or None

    def unpooled(self) -> list[Candidate]:
        """Those of a striped tip that the pool has not met."""
        merged = self._tip.candidates if self._tip and self._tip.head.stripes else ()
        return [signed.candidate for signed in merged if signed.candidate.id not in self._pool.entries]

    def passed_by(self) -> list[Candidate]:
        """This node's candidates whose slices do not get through. Further ones would only queue up."""
        if not self.is_on or self._round.was_overdue or self._tip is None:
            return []
        own = (entry for entry in self._pool.open_of(self._me) if entry.is_usable)
        oldest = self._tip.head.round - KEPT_OPEN
        return [
            entry.candidate
            for entry in own
            if entry.heads_missed >= PASSED_BY_HEADS and entry.candidate.start.round >= oldest
        ]

    @property
    def _longest_s(self) -> float:
        return self._timeouts.memory_s + 3 * self._timeouts.patience_s

    def _first_ranks(self) -> tuple[str, ...]:
        assert self._tip
        if self._round.first_ranks is None:
            first = Ranking(self._tip).first(FIRST_RANKS)
            self._round.first_ranks = tuple(peer_id for peer_id in first if peer_id != self._me)
        return self._round.first_ranks

    def _list(self) -> None:
        self.is_on = True
        for entry in self._pool.open_in(Stage.FETCHING):  # the nodes between may never pull it
            self._pool.set_stage(entry.candidate.id, Stage.LISTED)

    def _pull(self, now: float) -> None:
        self.is_on = False
        for entry in self._pool.open_in(Stage.LISTED, Stage.ABSENT):
            entry.seen_at = now
            self._pool.set_stage(entry.candidate.id, Stage.FETCHING)
            self._decisions.fetch_from(entry.candidate.author)

    def _forget_the_passed_by(self, tip: Head, old: Head) -> None:
        """Only its author can slice a candidate, so one that is gone must not hold up round after round.

        An author that is there offers it again. What a short fork has reopened gets one more chance.
        """
        stages = (Stage.LISTED, Stage.HELD, Stage.FETCHING) if tip.stripes else (Stage.LISTED,)
        for entry in self._pool.open_in(Stage.ABSENT, *stages):
            candidate = entry.candidate
            is_fresh = candidate.start.head == tip.id or old.has_counted(candidate)
            if candidate.author != self._me and (entry.stage is Stage.ABSENT or not is_fresh):
                self._pool.remove(candidate.id)

    def _reopen(self, now: float, tip: Head, old: Head) -> None:
        """After a short fork. A node need not have met a striped head's candidates outside that head."""
        if old.id == tip.parent or old.epoch != tip.epoch:
            return
        left = (known.signed for known in islice(self._follower.tree.line(old.id), KEPT_COUNTED))
        for signed in (each for head in left if head.head.stripes for each in head.candidates):
            is_new = signed.candidate.id not in self._pool.entries and not tip.has_counted(signed.candidate)
            if is_new and not self._validator.rules.revoked.cover(signed.credential):
                self._pool.add(now, signed, Stage.LISTED)

    def _refuse_own_outliers(self, now: float, signed: SignedHead) -> None:
        """Before the head came, this node may have known too few candidates to tell."""
        own = {entry.candidate.id: entry.signed for entry in self._pool.open_of(self._me) if entry.is_usable}
        if not (own and signed.head.stripes and signed.head.parent in self._follower.tree.known):
            return
        candidates = [each.candidate for each in (*signed.candidates, *own.values())]
        context = self._follower.tree.context(signed.head.parent)
        rules = self._validator.rules_of(signed.head)
        for candidate_id, refusal in weigh(context, candidates, rules).left_out.items():
            if candidate_id in own:
                self._decisions.refuse(now, own[candidate_id], refusal)

    def _intend(self, proposal: Proposal) -> None:
        assert self._tip
        head, stripes = self._tip.head, tuple(stripe.artifact for stripe in proposal.recipe.stripes)
        self._intent = self._sign(
            Intent(run=head.run, proposer=self._me, tip=head.id, stripes=stripes or None)
        )
        self._decisions.put(actions.Announce(Records(intent=self._intent)))

    def _seat(self, now: float, proposal: Proposal) -> Seating:
        assert self._tip
        bandwidths = {id_: s.bandwidth for id_, s in self._neighbours.fresh(now) if s.bandwidth is not None}
        for candidate in sorted((s.candidate for s in proposal.recipe.candidates), key=lambda c: c.span):
            reported = read_extras(candidate.extras).bandwidth
            bandwidths[candidate.author] = UNCAPPED_BANDWIDTH if reported is None else reported
        bandwidths[self._me] = self.bandwidth
        barred = {id_ for id_, faults in self._decisions.faults.items() if now < faults.recent_until}
        barred |= proposal.rules.revoked.peers
        return seat(self._tip.head, bandwidths, barred, self._validator.most_stripes)

    def _without(self, proposal: Proposal, absent: frozenset[str]) -> Proposal | None:
        """It takes nothing in that has come since, or the tries might never end."""
        assert self._tip
        recipe, rules, tip = proposal.recipe, proposal.rules, self._tip.head
        rest = [signed for signed in recipe.candidates if signed.candidate.id not in absent]
        context = self._follower.tree.context(recipe.parent.id)
        weighing = weigh(context, (each.candidate for each in rest), rules)
        kept = {id_ for part in weighing.contributions for id_ in part.candidates}
        candidates = tuple(signed for signed in rest if signed.candidate.id in kept)
        dropped = [signed.candidate for signed in recipe.candidates if signed.candidate.id not in kept]
        if not kept or any(map(tip.has_counted, dropped)):
            return None  # a head that is made anew must drop nothing
        smaller = fitting(replace(recipe, contributions=weighing.contributions, candidates=candidates))
        if smaller is None or smaller.work <= tip.work or len(quorum_of(smaller, rules)) < rules.min_peers:
            return None
        return replace(proposal, recipe=smaller)
