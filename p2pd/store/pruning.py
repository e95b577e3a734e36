"""Which artifacts a node keeps. Records are never pruned."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from p2pd.core.descriptor import ArtifactRef
from p2pd.core.genesis import Genesis
from p2pd.core.records import SignedHead
from p2pd.store.ledger import Ledger

RECENT_ROUNDS = 4
MAX_LEASE_ROUNDS = 64


@dataclass(frozen=True)
class Retention:
    """`needed` is kept whatever the budget. `wanted` is kept while it fits, the most useful first."""

    needed: list[ArtifactRef]
    wanted: list[ArtifactRef]

    def keep(self, held: dict[str, int], budget_bytes: int) -> set[str]:
        kept = {ref.id for ref in self.needed}
        used = sum(held.get(id_, 0) for id_ in kept)
        for ref in self.wanted:
            if ref.id not in kept and used + held.get(ref.id, 0) <= budget_bytes:
                kept.add(ref.id)
                used += held.get(ref.id, 0)
        return kept


def milestones(tip_round: int) -> list[int]:
    """For each power of two, the last two multiples. A round that leaves this list never comes back."""
    rounds = set()
    for power in range(RECENT_ROUNDS.bit_length() - 1, tip_round.bit_length()):
        last = tip_round >> power << power
        rounds |= {last, last - (1 << power)}
    return sorted(rounds, reverse=True)


def _deltas(signed: SignedHead) -> Iterator[ArtifactRef]:
    return (each.candidate.delta for each in signed.candidates)


def retention(
    ledger: Ledger, genesis: Genesis, in_use: Iterable[ArtifactRef], leases: Iterable[int]
) -> Retention:
    """`leases` are the rounds that neighbours are catching up from."""
    needed = [*in_use, genesis.weights, *(file.artifact for file in genesis.base.files)]
    needed += [signed.head.weights for signed in ledger.pinned()]
    needed += [best.signed.head.weights] if (best := ledger.best()) else []
    wanted: list[ArtifactRef] = []
    recent = [entry.signed for entry in ledger.chain(RECENT_ROUNDS + 1)][::-1]
    if not recent:
        return Retention(needed, wanted)
    tip_round = recent[0].head.round
    # The tip's parent and candidates let a neighbour recompute it, and this node a rival of it.
    needed += [*_deltas(recent[0]), *(ref for signed in recent[:2] for ref in signed.head.artifacts)]
    leased = {round_ for round_ in leases if 0 <= tip_round - round_ <= MAX_LEASE_ROUNDS}
    if leased:
        for entry in ledger.chain(tip_round - min(leased) + 1):
            wanted += entry.signed.head.artifacts if entry.signed.head.round in leased else ()
            wanted += _deltas(entry.signed)
    for signed in recent:
        wanted += [*signed.head.artifacts, *_deltas(signed)]
    # A node that was away, or was led onto another branch, keeps the nearest heads that it does have.
    held = ledger.held_weights()
    for milestone in milestones(tip_round):
        wanted += [ref for round_, ref in held if round_ <= milestone][:1]
    # Until its history is whole again, it cannot tell which of the older ones matter.
    oldest = ledger.oldest()
    wanted += [ref for round_, ref in held if oldest and round_ < oldest.signed.head.round]
    return Retention(needed, wanted)
