"""The candidates of the last few rounds, and how far this node has got with each."""

from dataclasses import dataclass
from enum import Enum

from p2pd.core.holds import Holds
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
    """Owns the candidates within reach, and a hold on each delta that is not refused.

    Merged candidates stay until they are too old, because a reorg reopens them.
    """

    def __init__(self, holds: Holds) -> None:
        self.entries: dict[str, PoolEntry] = {}
        self.changed_authors: set[str] = set()  # since the proposer last looked
        self._holds = holds
        self._open: dict[str, PoolEntry] = {}  # those with no obstacle to joining the next head
        self._by_author: dict[str, set[str]] = {}
        self._context: Context | None = None

    def add(self, now: float, signed: SignedCandidate, stage: Stage) -> bool:
        candidate = signed.candidate
        if candidate.id not in self.entries:
            theirs = self._by_author.get(candidate.author, set())
            if len(theirs) >= MAX_PER_AUTHOR or len(self.entries) >= MAX_ENTRIES:
                return False
            entry = self.entries[candidate.id] = PoolEntry(signed, candidate, Stage.REFUSED, now)
            self._by_author[candidate.author] = theirs | {candidate.id}
            if self._context and not self._context.obstacle(candidate):
                self._open[candidate.id] = entry
        self.set_stage(candidate.id, stage)
        return True

    def set_stage(self, candidate_id: str, stage: Stage) -> None:
        entry = self.entries[candidate_id]
        if stage is not Stage.REFUSED:
            self._holds.take([entry.candidate.delta])
        if entry.stage is not Stage.REFUSED:
            self._holds.release([entry.candidate.delta])
        entry.stage = stage
        self.changed_authors.add(entry.candidate.author)

    def remove(self, candidate_id: str) -> None:
        self.set_stage(candidate_id, Stage.REFUSED)  # gives up its hold
        author = self.entries.pop(candidate_id).candidate.author
        self._open.pop(candidate_id, None)
        self._by_author[author].remove(candidate_id)
        if not self._by_author[author]:
            del self._by_author[author]

    def forget(self, artifact_ids: frozenset[str]) -> None:
        """The store has lost these. A neighbour that has such a candidate will offer it again."""
        for candidate_id, entry in list(self.entries.items()):
            if entry.candidate.delta.id in artifact_ids and entry.stage is Stage.HELD:
                self.remove(candidate_id)

    def unrefused(self) -> list[Candidate]:
        return [entry.candidate for entry in self.entries.values() if entry.stage is not Stage.REFUSED]

    def has(self, candidate_id: str) -> bool:
        entry = self.entries.get(candidate_id)
        return entry is not None and entry.stage is Stage.HELD

    def held(self) -> list[PoolEntry]:
        return [entry for entry in self._open.values() if entry.stage is Stage.HELD]

    def open_of(self, author: str) -> list[PoolEntry]:
        return [self._open[id_] for id_ in self._by_author.get(author, ()) if id_ in self._open]

    def held_of(self, author: str) -> list[Candidate]:
        return [entry.candidate for entry in self.open_of(author) if entry.stage is Stage.HELD]

    def move_to(self, context: Context) -> list[Candidate]:
        """Follow a new tip. Returns the candidates that fell out of reach."""
        self._context = context
        candidates = [entry.candidate for entry in self.entries.values()]
        expired = [candidate for candidate in candidates if not within_reach(candidate, context.parent)]
        for candidate in expired:
            self.remove(candidate.id)
        self._open = {id_: e for id_, e in self.entries.items() if not context.obstacle(e.candidate)}
        self.changed_authors = set(self._by_author)
        return expired
