"""Making the tip anew with more work in it, when no further head is to come.

The result has the tip's parent and more work, so fork choice prefers it, and no run goes past its budget.
Every node that holds the same things makes the same head, so nobody has to be ranked.
"""

from dataclasses import replace

from p2pd.core.recipe import Recipe
from p2pd.core.records import MAX_JOINS, SignedBranch, SignedCandidate, SignedHead
from p2pd.rounds.proposer import Proposal, fitting
from p2pd.rounds.rules import Rules
from p2pd.rounds.weighing import Context, weigh


def remade(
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
