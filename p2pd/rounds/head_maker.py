"""Making a head: proposing the tip's child in this node's turn, or the tip itself anew."""

import math
from dataclasses import dataclass
from typing import Protocol

from p2pd.core.descriptor import ArtifactRef
from p2pd.core.errors import BranchRefusal, Refusal
from p2pd.core.presence import Presence, SignedPresence
from p2pd.core.recipe import Recipe
from p2pd.core.records import Head, SignedBranch, SignedCandidate, SignedHead
from p2pd.core.stripes import Intent, SignedIntent, SignedReduction
from p2pd.rounds.actions import ForecastJob, JobResult, Outcome
from p2pd.rounds.agreement import AgreementResult
from p2pd.rounds.decisions import Decisions
from p2pd.rounds.follower import Follower
from p2pd.rounds.neighbours import Neighbours
from p2pd.rounds.pool import Pool
from p2pd.rounds.presences import Presences
from p2pd.rounds.proposer import Proposal, Proposer
from p2pd.rounds.remake import remade
from p2pd.rounds.striping import Striping
from p2pd.rounds.timeouts import Timeouts
from p2pd.rounds.validity import Validator
from p2pd.rounds.weighing import Context

IDLE_ROUNDS = 3  # after these, no further head is expected


class Signs(Protocol):
    def head(
        self,
        head: Head,
        candidates: tuple[SignedCandidate, ...],
        passed_over: tuple[str, ...],
        branches: tuple[SignedBranch, ...],
        presences: tuple[SignedPresence, ...],
        reductions: tuple[SignedReduction, ...],
    ) -> SignedHead: ...

    def intent(self, intent: Intent) -> SignedIntent: ...

    def presence(self, presence: Presence) -> SignedPresence: ...


@dataclass
class _Round:
    """What holds for one tip."""

    tip: Head
    since: float
    proposer: Proposer
    remake_at: float = -math.inf
    nothing_fits: bool = False  # as of the last try at making the tip anew


@dataclass
class HeadMaker:
    """Owns the one head that this node is making, from its proposal to its signature."""

    _me: str
    _signer: Signs
    _validator: Validator
    _timeouts: Timeouts
    _pool: Pool
    _follower: Follower
    _neighbours: Neighbours
    _presences: Presences
    _decisions: Decisions
    _striping: Striping

    def __post_init__(self) -> None:
        self.last_made: str | None = None  # that head's id
        self._round: _Round  # there is none before the first tip
        self._proposal: Proposal | None = None  # while it is being merged
        self._proposed_on: str | None = None  # the tip at that time

    @property
    def proposer(self) -> Proposer:
        return self._round.proposer

    @property
    def is_busy(self) -> bool:
        return self._proposal is not None

    @property
    def nothing_fits(self) -> bool:
        return self._round.nothing_fits

    def move_to(self, now: float, context: Context) -> None:
        proposer = Proposer(now, self._me, context, self._pool, self._neighbours, self._presences)
        self._round = _Round(context.parent, now, proposer)

    def propose(self, now: float, cut_at: float, excused: set[str]) -> bool:
        """If it is this node's turn. Returns False while too few authors are in."""
        proposer, rules = self.proposer, self._validator.rules
        proposer.turns_from = self._striping.others_until
        if self._striping.is_on and not self._round.tip.contributions:
            # Nobody is ranked yet. Until the candidates have spread, many would take themselves for first.
            proposer.not_before = max(proposer.not_before, cut_at + self._timeouts.grace_s)
        due_at = proposer.due_at(now, cut_at, rules, self._timeouts, excused)
        if due_at is None:
            return False
        if now < due_at:
            self._decisions.wake_by(due_at)
        elif not self._follower.expects_head(now):
            proposal = proposer.proposal(rules, self._branches(now))
            if proposal is None:
                return False
            self._merge(now, proposal)
        return True

    def forecast(self, now: float, excused: set[str]) -> None:
        rules = self._validator.rules
        if self._proposal or self._follower.jobs or self._striping.is_on or rules.reached(self._round.tip):
            return
        if recipe := self.proposer.forecast(now, rules, excused, self._branches(now)):
            self._decisions.put(ForecastJob(recipe))

    def remake(self, now: float) -> None:
        """Work that comes after the last head, or a branch when nobody trains, goes into the tip itself."""
        this, tree = self._round, self._follower.tree
        is_over = self._validator.rules.reached(this.tip)
        if self._proposal or not self._is_time_to_remake(now, is_over):
            return
        parent = tree.known.get(this.tip.parent)
        if self._validator.opens_epoch(this.tip) or not (parent and parent.held):
            return
        candidates = [each.signed for each in self._pool.usable()] if is_over else []
        branches = self._branches(now)
        if not (candidates or branches) or self._follower.expects_head(now):
            return
        made = (
            tree.known[this.tip.id].signed,
            tree.context(this.tip.parent),
            self._validator.rules_of(this.tip),
        )
        # A join keeps the tip's stripes. A candidate takes new ones, for which each author must be there.
        only_joined = remade(*made, [], branches) if this.tip.stripes and branches else None
        if proposal := only_joined or remade(*made, candidates, branches):
            self._merge(now, proposal)
        else:
            this.remake_at, this.nothing_fits = now + self._timeouts.status_s, True

    def reduced(self, now: float, verdict: AgreementResult) -> None:
        assert self._proposal
        is_current = self._round.tip.id == self._proposed_on
        if is_current and (proposal := self._striping.reduced(self._proposal, verdict)):
            self._merge(now, proposal)
        else:
            self.merged(now, JobResult.UNAVAILABLE)

    def merged(self, now: float, result: tuple[ArtifactRef, ...] | Outcome) -> None:
        proposal, self._proposal = self._proposal, None
        assert proposal
        self._striping.ended(has_failed=not isinstance(result, tuple))
        if self._round.tip.id != self._proposed_on:
            return  # another head came meanwhile, and a rival would only cost everyone a merge
        if isinstance(result, tuple):
            self._sign(proposal, result)
        else:
            self._note_failure(now, proposal.recipe, result)

    def _branches(self, now: float) -> tuple[SignedBranch, ...]:
        return self._follower.branches.to_join(now, self._neighbours)

    def _is_time_to_remake(self, now: float, is_over: bool) -> bool:
        this, timeouts = self._round, self._timeouts
        idle_at = this.since + IDLE_ROUNDS * timeouts.round_s + timeouts.patience_s
        if now < this.remake_at or not (is_over or now > idle_at):
            return False
        if not (self._striping.is_on or this.tip.stripes):
            return True
        # Each try keeps all the reducers busy, so nodes take turns.
        turns_from = max(this.since, self._striping.others_until)
        return now >= turns_from + this.proposer.rank * timeouts.takeover_s

    def _merge(self, now: float, proposal: Proposal) -> None:
        self._proposal, self._proposed_on = proposal, self._round.tip.id
        self._decisions.put(self._striping.job_for(now, proposal))

    def _sign(self, proposal: Proposal, artifacts: tuple[ArtifactRef, ...]) -> None:
        head, passed_over = proposal.head(artifacts)
        recipe = proposal.recipe
        signed = self._signer.head(
            head, recipe.candidates, passed_over, recipe.branches, recipe.presences, recipe.reductions
        )
        known = self._follower.learn(signed)
        known.held = known.valid = True
        self.last_made = head.id

    def _note_failure(self, now: float, recipe: Recipe, outcome: Outcome) -> None:
        this = self._round
        this.remake_at = now + self._timeouts.patience_s * self._striping.backoff
        # Stripes do not show whose values were too large, and what the tip holds has been merged before.
        blamable = () if recipe.stripes else recipe.candidates
        suspects = [signed for signed in blamable if not this.tip.has_counted(signed.candidate)]
        if isinstance(outcome, BranchRefusal):
            self._decisions.put(*self._follower.branches.refuse(outcome.head_id, outcome))
        elif isinstance(outcome, Refusal) and suspects:
            self._decisions.refuse(now, max(suspects, key=lambda each: each.candidate.norm), outcome)
        else:
            this.proposer.not_before = now + self._timeouts.takeover_s
