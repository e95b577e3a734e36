"""The candidates of the last few rounds, and how far this node has got with each."""

from collections import Counter
from dataclasses import dataclass
from enum import Enum

from p2pd.core.records import Candidate, Head, SignedCandidate
from p2pd.rounds.weighing import MAX_BACKLOG, MAX_ROUNDS_LATE, Context

MAX_PER_AUTHOR = MAX_BACKLOG * (MAX_ROUNDS_LATE + 4)
MAX_ENTRIES = 8192


class Stage(Enum):
    FETCHING = "fetching"
    HELD = "held"
    REFUSED = "refused"  # remembered, so that it is not asked for again


@dataclass(slots=True)
class PoolEntry:
    signed: SignedCandidate
    candidate: Candidate
    stage: Stage
    seen_at: float


def within_reach(candidate: Candidate, tip: Head) -> bool:
    """Whether it could join the next head, or the one after, of a chain about as long as this one."""
    return candidate.start.epoch == tip.epoch and -1 <= tip.round - candidate.start.round <= MAX_ROUNDS_LATE


class Pool:
    """Merged candidates stay until they are too old, because a reorg reopens them."""

    def __init__(self) -> None:
        self.entries: dict[str, PoolEntry] = {}
        self.open: dict[str, PoolEntry] = {}  # those with no obstacle to joining the next head
        self.changes = 0
        self._context: Context | None = None
        self._per_author: Counter[str] = Counter()

    def add(self, now: float, signed: SignedCandidate, stage: Stage) -> bool:
        candidate = signed.candidate
        if candidate.id in self.entries:
            self.set_stage(candidate.id, stage)
            return True
        if self._per_author[candidate.author] >= MAX_PER_AUTHOR or len(self.entries) >= MAX_ENTRIES:
            return False
        entry = self.entries[candidate.id] = PoolEntry(signed, candidate, stage, now)
        self._per_author[candidate.author] += 1
        if self._context and not self._context.obstacle(candidate):
            self.open[candidate.id] = entry
        self.changes += 1
        return True

    def set_stage(self, candidate_id: str, stage: Stage) -> None:
        self.entries[candidate_id].stage = stage
        self.changes += 1

    def holds(self, candidate_id: str) -> bool:
        entry = self.entries.get(candidate_id)
        return entry is not None and entry.stage is Stage.HELD

    def held(self) -> list[PoolEntry]:
        return [entry for entry in self.open.values() if entry.stage is Stage.HELD]

    def unrefused(self) -> list[Candidate]:
        return [entry.candidate for entry in self.entries.values() if entry.stage is not Stage.REFUSED]

    def held_of(self, author: str) -> list[Candidate]:
        return [entry.candidate for entry in self.held() if entry.candidate.author == author]

    def remove(self, candidate_id: str) -> None:
        author = self.entries.pop(candidate_id).candidate.author
        self.open.pop(candidate_id, None)
        self._per_author[author] -= 1
        if not self._per_author[author]:
            del self._per_author[author]
        self.changes += 1

    def move_to(self, context: Context) -> list[Candidate]:
        """Follow a new tip. Returns the candidates that fell out of reach."""
        self._context = context
        expired = [
            e.candidate for e in self.entries.values() if not within_reach(e.candidate, context.parent)
        ]
        for candidate in expired:
            self.remove(candidate.id)
        self.open = {
            id_: entry for id_, entry in self.entries.items() if not context.obstacle(entry.candidate)
        }
        self.changes += 1
        return expired
