"""Making the tip anew with more work in it, when no further head is to come.

The result has the tip's parent and more work, so fork choice prefers it, and no run goes past its budget.
Every node that holds the same things makes the same head, so nobody has to be ranked.
"""

import math
from dataclasses import dataclass, replace

from p2pd.core.recipe import Recipe
from p2pd.core.records import MAX_JOINS, Head, SignedBranch, SignedCandidate, SignedHead
from p2pd.rounds.follower import Follower
from p2pd.rounds.neighbours import Neighbours
from p2pd.rounds.pool import Pool
from p2pd.rounds.proposer import Proposal, fitting
from p2pd.rounds.rules import Rules
from p2pd.rounds.timeouts import Timeouts
from p2pd.rounds.validity import Validator
from p2pd.rounds.weighing import Context, weigh


@dataclass
class Remaker:
    """Owns when the next try is due, and whether the last one found that nothing more fits."""

    _validator: Validator
    _timeouts: Timeouts
    _pool: Pool
    _follower: Follower
    _neighbours: Neighbours
    not_before: float = -math.inf
    is_stuck: bool = False

    def proposal(self, now: float, tip: Head) -> Proposal | None:
        tree = self._follower.tree
        parent = tree.known.get(tip.parent)
        if now < self.not_before or self._validator.opens_epoch(tip) or not (parent and parent.held):
            return None
        if self._follower.expects_head(now):
            return None
        is_over = self._validator.rules.reached(tip)
        candidates = [each.signed for each in self._pool.usable()] if is_over else []
        branches = self._follower.branches.to_join(now, self._neighbours)
        if not (candidates or branches):
            return None
        context, rules = tree.context(tip.parent), self._validator.rules_of(tip)
        proposal = _remade(tree.known[tip.id].signed, context, rules, candidates, branches)
        if proposal is None:
            self.not_before, self.is_stuck = now + self._timeouts.status_s, True
        return proposal


def _remade(
    tip: SignedHead,
    context: Context,
    rules: Rules,
    candidates: list[SignedCandidate],
    branches: tuple[SignedBranch, ...],
) -> Proposal | None:
    """`context` and `rules` are those that the tip was made in."""
    recipe, head = Recipe.of(tip, context.parent), tip.head
    for signed in sorted(candidates, key=lambda each: (-each.candidate.work, each.candidate.id)):
        more = tuple(sorted((*recipe.candidates, signed), key=lambda each: each.candidate.id))
        weighing = weigh(context, (each.candidate for each in more), rules)
        # One at a time, since a head takes only so many of one author's, and must drop none that it has.
        if sum(len(part.candidates) for part in weighing.contributions) == len(more):
            recipe = replace(recipe, contributions=weighing.contributions, candidates=more)
            recipe = replace(recipe, stripes=(), reductions=())  # those are of the fewer candidates
    widened = fitting(replace(recipe, branches=(*recipe.branches, *branches)[:MAX_JOINS]))
    if widened is None or widened.work <= head.work:
        return None
    return Proposal(widened, head.passed_over or (), rules)
