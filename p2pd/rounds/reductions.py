"""What the reductions that travel with a striped head show. It takes nothing but that head's records."""

from p2pd.core.errors import Refusal
from p2pd.core.recipe import plan_of
from p2pd.core.records import SignedHead
from p2pd.core.text import short


def check_reductions(signed: SignedHead) -> None:
    """Two members signed each stripe, for this very merge, and all went by the same slicings."""
    head, said = signed.head, [each.reduction for each in signed.reductions or ()]
    if head.stripes is None:
        return
    if not head.contributions:
        raise Refusal("too_few_peers", "It has no author.")
    try:
        plan = plan_of(head.parent, head.contributions, signed.candidates, len(head.stripes))
    except ValueError:
        raise Refusal("bad_reductions", "Its contributions make no plan.") from None
    if any(each.plan != plan.id or each.stripe >= plan.count for each in said):
        raise Refusal("bad_reductions", "It has a reduction of another merge.")
    if len({each.slicings for each in said}) > 1:
        raise Refusal("bad_reductions", "Its reducers went by different slices.")
    results = {(each.stripe, each.reducer): each.artifact for each in said}
    if len(results) < len(said):
        raise Refusal("bad_reductions", "It has two reductions of one stripe by one reducer.")
    for index, stripe in enumerate(head.stripes):
        agreeing = {id_ for id_ in stripe.reducers if results.get((index, id_)) == stripe.artifact}
        if len(agreeing) < 2:
            raise Refusal("bad_reductions", f"Its stripe {index} lacks the word of two reducers.")


def outvoted(signed: SignedHead) -> dict[str, Refusal]:
    """The reducers that signed other bytes than two others did, from the same slices."""
    found, head = {}, signed.head
    for said in (each.reduction for each in signed.reductions or ()):
        assert head.stripes
        if said.artifact != (stripe := head.stripes[said.stripe]).artifact:
            others = " and ".join(map(short, stripe.reducers))
            found[said.reducer] = Refusal(
                "wrong_reduction",
                f"It merged stripe {said.stripe} of round {head.round} to {short(said.artifact.id)},"
                f" where {others} both got {short(stripe.artifact.id)}.",
            )
    return found
