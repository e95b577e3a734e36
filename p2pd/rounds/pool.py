"""The candidates of the last few rounds, and how far this node has got with each."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

from p2pd.core.holds import Holds
from p2pd.core.records import Candidate, Head, SignedCandidate
from p2pd.rounds.protocols import PROTOCOLS
from p2pd.rounds.weighing import MAX_BACKLOG, MAX_ROUNDS_LATE, Context

MAX_PER_AUTHOR = 8 * MAX_BACKLOG
MAX_ENTRIES = 8192
FETCHES_PER_AUTHOR = MAX_BACKLOG  # at once. More would pile up on a thin line, and crowd out the heads.
# With a tally no candidate is too old for a head. These say for how many heads one is kept.
KEPT_COUNTED = 3
KEPT_OPEN = 16
KEPT_REFUSED = 2 * KEPT_OPEN  # longer than anybody offers it


class Stage(Enum):
    FETCHING = "fetching"
    HELD = "held"
    LISTED = "listed"  # in a striped round, where only reducers pull its slices
    ABSENT = "absent"  # listed, but they could not get those for this tip
    REFUSED = "refused"  # remembered, so that it is not asked for again


@dataclass(slots=True)
class PoolEntry:
    signed: SignedCandidate
    candidate: Candidate
    stage: Stage
    seen_at: float
    heads_counted: int = 0  # how many tips in a row have counted it
    heads_missed: int = 0

    @property
    def is_usable(self) -> bool:
        """Whether a proposal may take it."""
        return self.stage is Stage.HELD or self.stage is Stage.LISTED


def within_reach(candidate: Candidate, tip: Head) -> bool:
    """Whether it could join the next head, or the one after, of a chain about as long as this one."""
    if candidate.start.epoch != tip.epoch:
        return False
    return PROTOCOLS[tip.version].tallies or -1 <= tip.round - candidate.start.round <= MAX_ROUNDS_LATE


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
        self._fetches: dict[str, str] = {}  # the author of each that is under way, in the pool or not
        self._context: Context | None = None

    def add(self, now: float, signed: SignedCandidate, stage: Stage) -> bool:
        candidate = signed.candidate
        if candidate.id not in self.entries:
            self._make_room(candidate.author)
            theirs = self._by_author.get(candidate.author, set())
            if len(theirs) >= MAX_PER_AUTHOR or len(self.entries) >= MAX_ENTRIES:
                return False
            entry = self.entries[candidate.id] = PoolEntry(signed, candidate, Stage.REFUSED, now)
            self._by_author[candidate.author] = theirs | {candidate.id}
            if self._is_open(candidate):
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

    def start_fetches(self, author: str) -> list[SignedCandidate]:
        """Those of its candidates whose turn it is, oldest first."""
        room = FETCHES_PER_AUTHOR - list(self._fetches.values()).count(author)
        entries = (self.entries[id_] for id_ in self._by_author.get(author, ()) if id_ not in self._fetches)
        waiting = [entry.candidate for entry in entries if entry.stage is Stage.FETCHING]
        first = sorted(waiting, key=lambda each: (each.offset or 0, each.sequence, each.id))[:room]
        self._fetches |= {each.id: author for each in first}
        return [self.entries[each.id].signed for each in first]

    def end_fetch(self, candidate_id: str) -> str:
        """Returns its author."""
        return self._fetches.pop(candidate_id)

    def forget(self, artifact_ids: frozenset[str]) -> list[Candidate]:
        """The store has lost these. Returns the open candidates that go with them."""
        gone = [entry.candidate for entry in self.held() if entry.candidate.delta.id in artifact_ids]
        for candidate_id, entry in list(self.entries.items()):
            if entry.candidate.delta.id in artifact_ids and entry.stage is Stage.HELD:
                self.remove(candidate_id)
        return gone

    def unrefused(self) -> list[Candidate]:
        return [entry.candidate for entry in self.entries.values() if entry.stage is not Stage.REFUSED]

    def has(self, candidate_id: str) -> bool:
        entry = self.entries.get(candidate_id)
        return entry is not None and entry.stage is Stage.HELD

    def held(self) -> list[PoolEntry]:
        return [entry for entry in self._open.values() if entry.stage is Stage.HELD]

    def usable(self) -> list[PoolEntry]:
        return self.open_in(Stage.HELD, Stage.LISTED)

    def open_in(self, *stages: Stage) -> list[PoolEntry]:
        return [entry for entry in self._open.values() if entry.stage in stages]

    def open_authors(self) -> set[str]:
        return {entry.candidate.author for entry in self._open.values() if entry.stage is not Stage.REFUSED}

    def open_of(self, author: str) -> list[PoolEntry]:
        return [self._open[id_] for id_ in self._by_author.get(author, ()) if id_ in self._open]

    def held_open_by(self, author: str) -> list[Candidate]:
        return [entry.candidate for entry in self.open_of(author) if entry.stage is Stage.HELD]

    def held_by(self, author: str) -> list[Candidate]:
        entries = (self.entries[id_] for id_ in self._by_author.get(author, ()))
        return [entry.candidate for entry in entries if entry.stage is Stage.HELD]

    def is_fetching(self) -> bool:
        return any(entry.stage is Stage.FETCHING for entry in self._open.values())

    def arriving(self, before: float) -> tuple[str, ...]:
        entries = self.entries.items()
        return tuple(
            id_ for id_, entry in entries if entry.stage is Stage.FETCHING and entry.seen_at < before
        )

    def move_to(self, context: Context, had_a_chance: Callable[[Candidate], bool]) -> list[Candidate]:
        """Follow a new tip. Returns the candidates that are given up, but for those that were refused."""
        self._context = context
        tip = context.parent
        for signed in context.line[0].candidates:  # a tip that is made anew needs its candidates each time
            if entry := self.entries.get(signed.candidate.id):
                entry.heads_counted = 0
        aged = [entry for entry in self.entries.values() if _ages_out(entry, tip, had_a_chance)]
        expired = [entry.candidate for entry in aged if entry.stage is not Stage.REFUSED]
        for entry in aged:
            self.remove(entry.candidate.id)
        self._open = {id_: entry for id_, entry in self.entries.items() if self._is_open(entry.candidate)}
        self.changed_authors = set(self._by_author)
        return expired

    def _is_open(self, candidate: Candidate) -> bool:
        """One that started from the tip's child belongs in the head after that."""
        context = self._context
        return bool(
            context and candidate.start.parent != context.parent.id and not context.obstacle(candidate)
        )

    def _make_room(self, author: str) -> None:
        if len(theirs := self._by_author.get(author, ())) >= MAX_PER_AUTHOR:
            entries = (self.entries[id_] for id_ in theirs)
            spare = [entry for entry in entries if entry.heads_counted or entry.heads_missed > KEPT_OPEN]
            if spare:
                self.remove(min(spare, key=lambda entry: (entry.seen_at, entry.candidate.id)).candidate.id)


def _ages_out(entry: PoolEntry, tip: Head, had_a_chance: Callable[[Candidate], bool]) -> bool:
    candidate = entry.candidate
    if not within_reach(candidate, tip):
        return True
    if not PROTOCOLS[tip.version].tallies:
        return False
    entry.heads_counted = entry.heads_counted + 1 if tip.has_counted(candidate) else 0
    if entry.heads_counted:
        return entry.heads_counted > KEPT_COUNTED
    if entry.stage is not Stage.FETCHING and had_a_chance(candidate):
        entry.heads_missed += 1
    return entry.heads_missed > (KEPT_REFUSED if entry.stage is Stage.REFUSED else KEPT_OPEN)
