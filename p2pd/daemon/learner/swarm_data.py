"""How much distinct data the swarm trains on, which is what a budget in `epochs` counts passes over."""

from collections import defaultdict
from statistics import median_high

from p2pd.core.extras import DatasetSize, read_extras
from p2pd.core.records import MAX_TOTAL
from p2pd.rounds.view import View

_MEMORY_ROUNDS = 100  # a slow or restarting node's data still belongs to the run


class SwarmData:
    """Owns each author's latest word on its dataset."""

    def __init__(self) -> None:
        self._sizes: dict[str, tuple[int, DatasetSize]] = {}  # with the round in which it said so

    def pass_work(self, view: View, own_id: str, own: DatasetSize) -> int:
        round_ = view.tip.round if view.tip else 0
        for candidate in sorted(view.candidates, key=lambda each: (each.start.round, each.sequence)):
            if size := read_extras(candidate.extras).data:
                self._sizes[candidate.author] = round_, size
        self._sizes[own_id] = round_, own
        estimates = defaultdict(list)
        for author, (said_in, size) in list(self._sizes.items()):
            if abs(round_ - said_in) > _MEMORY_ROUNDS or author in view.rules.revoked.peers:
                del self._sizes[author]
            else:
                estimates[size.dataset].append(size.work)
        total = sum(median_high(each) for each in estimates.values())
        return min(max(total, own.work), MAX_TOTAL - 1)
