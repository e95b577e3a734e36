"""Finding the way to a head from an earlier one. A head is a function of its parent and its candidates."""

from collections.abc import Callable

from p2pd.core.descriptor import ArtifactRef
from p2pd.core.recipe import step_inputs
from p2pd.core.records import SignedHead
from p2pd.store.ledger import Ledger


def merged_from(signed: SignedHead) -> list[ArtifactRef]:
    """Besides its parent."""
    joined = [ref for branch in signed.branches or () for ref in branch.head.artifacts]
    return step_inputs(signed.head.stripes, signed.candidates) + joined


def replay_line(ledger: Ledger, signed: SignedHead, usable: Callable[[str], bool]) -> list[SignedHead]:
    """From the nearest head whose artifacts are `usable` up to this one. Empty if there is no way."""
    line = [signed]
    while not all(usable(ref.id) for ref in signed.head.artifacts):
        parent = ledger.head(signed.head.parent)
        if parent is None or parent.head.epoch != signed.head.epoch:
            return []
        if not all(usable(ref.id) for ref in merged_from(signed)):
            return []
        line.append(signed := parent)
    return line[::-1]


class HeldHeads:
    """Tells which heads' weights a node has or can replay. Ask oldest first, and each answer is quick."""

    def __init__(self, ledger: Ledger, stored: set[str]) -> None:
        self._ledger = ledger
        self._usable = stored

    def __call__(self, signed: SignedHead) -> bool:
        for each in replay_line(self._ledger, signed, self._usable.__contains__):
            self._usable |= {ref.id for ref in each.head.artifacts}
        return signed.head.weights.id in self._usable
