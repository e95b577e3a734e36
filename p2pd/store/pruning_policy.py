"""Which artifacts a node keeps."""

from collections.abc import Container, Iterable
from dataclasses import dataclass

from p2pd.core.descriptor import ArtifactRef
from p2pd.store.ledger import Ledger
from p2pd.store.replay import merged_from
from p2pd.store.runs import KeptRun

RECENT_ROUNDS = 4
MAX_LEASE_ROUNDS = 64


@dataclass(frozen=True)
class Retention:
    """`needed` is kept whatever the budget. `wanted` is kept while it fits, the most useful first."""

    needed: list[ArtifactRef]
    wanted: list[ArtifactRef]

    def plus(self, earlier: Iterable[KeptRun]) -> "Retention":
        """With what earlier runs keep. The latest run comes first."""
        needed, wanted = list(self.needed), list(self.wanted)
        for run in sorted(earlier, key=lambda each: -each.number):
            needed += run.needed
            wanted += run.wanted
        return Retention(needed, wanted)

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


def retention(
    ledger: Ledger, leases: Iterable[int], spare: Iterable[ArtifactRef] = (), working: Container[str] = ()
) -> Retention:
    """`leases` are the rounds that neighbours are catching up from, and `spare` is the previous log.

    An old head that is only `working` would cost memory, and can be replayed.
    """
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
    needed += [*merged_from(recent[0]), *(ref for signed in recent[:2] for ref in signed.head.artifacts)]
    leased = sorted({round_ for round_ in leases if round_ <= tip.round})
    # A download may take any number of rounds. Only the replay that follows it is bounded.
    for entry in filter(None, map(ledger.at_round, leased)):
        wanted += entry.signed.head.artifacts
    if near := [round_ for round_ in leased if tip.round - round_ <= MAX_LEASE_ROUNDS]:
        for signed in reversed(ledger.ancestry(tip.id, tip.round - near[0] + 1)):
            wanted += merged_from(signed)
    for signed in recent:
        wanted += [ref for ref in signed.head.artifacts if ref.id not in working] + merged_from(signed)
    wanted += spare
    # A node that was away, or was led onto another branch, keeps the nearest heads that it does have.
    stored = ledger.held_weights()
    for milestone in milestones(tip.round):
        wanted += [ref for round_, ref in stored if round_ <= milestone][:1]
    # Until its history is whole again, it cannot tell which of the older ones matter.
    if above_gap := ledger.above_gap():
        wanted += [ref for round_, ref in stored if round_ < above_gap.round]
    return Retention(needed, wanted)
