"""Lighter branches, kept until the work that only they hold is joined to the chain.

Whoever leaves a tip keeps it, unless the new one counts all of its work. So no adopted work is ever held by
nobody. A branch is offered in statuses and spreads like a candidate, and a proposer that holds it joins it.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

from p2pd.core.errors import Refusal
from p2pd.core.holds import Holds
from p2pd.core.recipe import join_of
from p2pd.core.records import MAX_JOINS, Head, SignedBranch, SignedHead
from p2pd.core.text import short
from p2pd.rounds.actions import Action, BranchJob, BranchNotJoined, JobResult, Outcome
from p2pd.rounds.messages import MAX_BRANCHES, Status
from p2pd.rounds.neighbours import Neighbours
from p2pd.rounds.pool import Pool
from p2pd.rounds.timeouts import Timeouts
from p2pd.rounds.tree import SUFFIX, Tree
from p2pd.rounds.validity import Validator

_MAX_REFUSED = 64


@dataclass
class _Branch:
    signed: SignedHead
    is_own: bool  # it was this node's tip
    held_at: float | None = None  # since when its bytes are here and screened
    is_pulling: bool = False
    retry_at: float = float("-inf")

    @property
    def head(self) -> Head:
        return self.signed.head


class Branches:
    """Owns the branches, the verdicts on those that may not be joined, and a hold on the others' bytes."""

    def __init__(
        self, validator: Validator, timeouts: Timeouts, tree: Tree, pool: Pool, holds: Holds
    ) -> None:
        self._refused: dict[str, Refusal] = {}
        self._validator = validator
        self._timeouts = timeouts
        self._tree = tree
        self._pool = pool
        self._holds = holds
        self._branches: dict[str, _Branch] = {}
        self._tip: Head | None = None

    @property
    def displaced(self) -> tuple[Head, ...]:
        return tuple(branch.head for branch in self._branches.values() if branch.is_own)

    def has(self, head_id: str) -> bool:
        return head_id in self._branches and self._branches[head_id].held_at is not None

    def move_to(self, tip: Head, left: Iterable[SignedHead]) -> None:
        """Follow a new tip, from those that were `left` for it."""
        self._tip = tip
        for signed in left:
            if self._lacks_work_of(signed.head):
                self._add(signed).is_own = True
        for head_id, branch in list(self._branches.items()):
            if not self._lacks_work_of(branch.head):
                self._remove(head_id)
        while len(self._branches) > MAX_BRANCHES:
            least = min(self._branches.values(), key=lambda each: (each.is_own, each.head.work))
            self._remove(least.head.id)

    def forget(self, artifact_ids: frozenset[str]) -> None:
        """The store has lost these."""
        for branch in self._branches.values():
            if any(ref.id in artifact_ids for ref in branch.head.artifacts):
                branch.held_at = None

    def hear(self, status: Status) -> list[str]:
        """Take up the branches that a neighbour offers. Returns the heads whose records are missing."""
        missing = []
        for head_id in status.branches or ():
            if head_id in self._branches or head_id in self._refused or len(self._branches) >= MAX_BRANCHES:
                continue
            known = self._tree.known.get(head_id)
            if known and not self._lacks_work_of(known.head):
                continue
            if gap := self._tree.gap(head_id):
                missing.append(gap)
            elif known:
                self._add(known.signed)
        return missing

    def next_actions(self, now: float, neighbours: Neighbours) -> list[Action]:
        """Start to get and screen each branch whose work the open candidates cannot bring."""
        out: list[Action] = []
        for head_id, branch in list(self._branches.items()):
            assert self._tip
            if branch.is_pulling or head_id in self._refused:
                continue
            donor = next((id_ for id_, s in neighbours.fresh(now) if head_id in (s.branches or ())), None)
            if refusal := self._refusal(branch):
                out += self.refuse(head_id, refusal)
            elif branch.held_at is None and not (branch.is_own or donor):
                self._remove(head_id)
            elif branch.held_at is None and now >= branch.retry_at and self._needs_join(branch):
                branch.is_pulling = True
                older = (known.signed for known in islice(self._tree.line(branch.head.parent), SUFFIX))
                out.append(BranchJob((branch.signed, *older), self._tip, donor, self._timeouts.patience_s))
        return out

    def screened(self, now: float, head_id: str, outcome: Outcome) -> list[Action]:
        if (branch := self._branches.get(head_id)) is None:
            return []
        branch.is_pulling = False
        if isinstance(outcome, Refusal):
            return self.refuse(head_id, outcome)
        branch.held_at = now if outcome is JobResult.OK else None
        branch.retry_at = now + self._timeouts.takeover_s
        return []

    def refuse(self, head_id: str, refusal: Refusal) -> list[Action]:
        """This node's own stays on its disk, for the owner to export or to roll back to."""
        if (branch := self._branches.get(head_id)) is None:
            return []
        self._refused[head_id] = refusal.with_traceback(None)
        if len(self._refused) > _MAX_REFUSED:
            del self._refused[next(iter(self._refused))]
        if not branch.is_own:
            self._remove(head_id)
        return [BranchNotJoined(branch.head, refusal)]

    def why_not(self, head_id: str) -> str | None:
        refusal = self._refused.get(head_id)
        return f"({refusal.reason}). {refusal.message}" if refusal else None

    def offered(self) -> tuple[str, ...]:
        return tuple(branch.head.id for branch in self._ready())

    def is_waiting(self) -> bool:
        """Whether one is on its way to being joined."""
        return any(id_ not in self._refused and self._needs_join(b) for id_, b in self._branches.items())

    def to_join(self, now: float, neighbours: Neighbours) -> tuple[SignedBranch, ...]:
        """Those that the training neighbours hold too, so that the round need not wait for a download."""
        if not self._branches:
            return ()
        offers = [status.branches or () for _, status in neighbours.fresh(now) if status.training]
        spread = [
            branch.signed.as_branch
            for branch in self._ready()
            if all(branch.head.id in offer for offer in offers)
            or now >= (branch.held_at or 0.0) + self._timeouts.memory_s
        ]
        return tuple(spread[:MAX_JOINS])

    def _ready(self) -> list[_Branch]:
        """The heaviest first, since it may hold all that the others do."""
        held = (b for id_, b in self._branches.items() if b.held_at is not None and id_ not in self._refused)
        return sorted(filter(self._needs_join, held), key=lambda each: (-each.head.work, each.head.id))

    def _lacks_work_of(self, head: Head) -> bool:
        tip = self._tip
        if tip is None or head.epoch != tip.epoch:
            return False
        if not self._validator.rules.protocol.tallies:
            return head.work > tip.work  # it can never be joined, but a rollback can bring it back
        return join_of(head, tip.counted, tip.work) is not None

    def _needs_join(self, branch: _Branch) -> bool:
        """A short fork only reopens its candidates, unless those would have to join a striped last head."""
        assert self._tip
        if self._tip.stripes and self._validator.rules.reached(self._tip):
            return True
        lacking = sum(branch.head.counted.work_beyond(self._tip.counted).values())
        candidates = (entry.candidate for entry in self._pool.usable())
        return lacking > sum(each.work for each in candidates if branch.head.has_counted(each))

    def _refusal(self, branch: _Branch) -> Refusal | None:
        assert self._tip
        head, rules = branch.head, self._validator.rules
        if not rules.protocol.tallies:
            return Refusal(
                "protocol_1", f"Branch {short(head.id)} has more work, but the other reached the end."
            )
        if rules.revoked.cover(branch.signed.credential):
            return Refusal("revoked_branch", f"Branch {short(head.id)} was proposed by a revoked peer.")
        if not branch.is_own and (known := self._tree.known.get(head.id)):
            self._tree.judge(head.id)
            if known.refusal:
                return known.refusal
        try:
            self._validator.screen_branch(head, self._tip.epoch, self._tip.counted, rules.revoked)
        except Refusal as refusal:
            return refusal
        return None

    def _add(self, signed: SignedHead) -> _Branch:
        if signed.head.id not in self._branches:
            self._holds.take(signed.head.artifacts)
            self._branches[signed.head.id] = _Branch(signed, is_own=False)
        return self._branches[signed.head.id]

    def _remove(self, head_id: str) -> None:
        self._holds.release(self._branches.pop(head_id).head.artifacts)
