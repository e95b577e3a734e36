"""Which artifacts a node keeps. Records are never pruned."""

from collections.abc import Iterable
from dataclasses import dataclass

from p2pd.core.descriptor import ArtifactRef
from p2pd.core.records import SignedHead
from p2pd.store.ledger import Ledger

RECENT_ROUNDS = 4
MAX_LEASE_ROUNDS = 64


@dataclass(frozen=True)
class Retention:
    """`needed` is kept whatever the budget. `wanted` is kept while it fits, the most useful first."""

    needed: list[ArtifactRef]
    wanted: list[ArtifactRef]

    def keep(self, held: set[str], lengths: dict[str, int], budget_bytes: int) -> tuple[set[str], int]:
        """The ids to keep, and the bytes of those that no budget could free."""
        kept = held | {ref.id for ref in self.needed}
        used = needed_bytes = sum(lengths.get(id_, 0) for id_ in kept)
        for ref in self.wanted:
            if ref.id not in kept and used + lengths.get(ref.id, 0) <= budget_bytes:
                kept.add(ref.id)
                used += lengths.get(ref.id, 0)
        return kept, needed_bytes


def milestones(tip_round: int) -> list[int]:
    """For each power of two, the last two multiples. A round that leaves this list never comes back."""
    rounds = set()
    for power in range(RECENT_ROUNDS.bit_length() - 1, tip_round.bit_length()):
        last = tip_round >> power << power
        rounds |= {last, last - (1 << power)}
    return sorted(rounds, reverse=True)


def _inputs(signed: SignedHead) -> list[ArtifactRef]:
    """What it was merged from, besides its parent."""
    joined = [ref for branch in signed.branches or () for ref in branch.head.artifacts]
    return [each.candidate.delta for each in signed.candidates] + joined


def retention(ledger: Ledger, leases: Iterable[int]) -> Retention:
    """`leases` are the rounds that neighbours are catching up from."""
    genesis = ledger.run.genesis
    needed = [genesis.weights, *(file.artifact for file in genesis.base.files)]
    needed += [signed.head.weights for signed in ledger.pinned()]
    if best := ledger.best():
        needed.append(best.signed.head.weights)
    wanted: list[ArtifactRef] = []
    if (entry := ledger.tip()) is None:
        return Retention(needed, wanted)
    tip = entry.signed.head
    recent = ledger.ancestry(tip.id, RECENT_ROUNDS + 1)
    # The tip's parent and candidates let a neighbour recompute it, and this node a rival of it.
    needed += [*_inputs(recent[0]), *(ref for signed in recent[:2] for ref in signed.head.artifacts)]
    if leased := {round_ for round_ in leases if 0 <= tip.round - round_ <= MAX_LEASE_ROUNDS}:
        for signed in reversed(ledger.ancestry(tip.id, tip.round - min(leased) + 1)):
            wanted += signed.head.artifacts if signed.head.round in leased else ()
            wanted += _inputs(signed)
    for signed in recent:
        wanted += [*signed.head.artifacts, *_inputs(signed)]
    # A node that was away, or was led onto another branch, keeps the nearest heads that it does have.
    stored = ledger.held_weights()
    for milestone in milestones(tip.round):
        wanted += [ref for round_, ref in stored if round_ <= milestone][:1]
    # Until its history is whole again, it cannot tell which of the older ones matter.
    oldest = ledger.oldest()
    wanted += [ref for round_, ref in stored if oldest and round_ < oldest.signed.head.round]
    return Retention(needed, wanted)
