"""Which candidates may join a head, and how much each counts.

All of it is a function of the candidates and the last few ancestors, so that a proposer and every node
that checks it reach the same numbers.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median_high, median_low
from typing import NamedTuple

from p2pd.core.errors import Refusal
from p2pd.core.records import MAX_HEAD_CANDIDATES, Candidate, Contribution, Head, SignedHead

LOOKBACK = 4  # ancestors that a head's validity depends on
MAX_ROUNDS_LATE = 2
MAX_BACKLOG = 4  # candidates in one contribution
MAX_CONTRIBUTIONS = 3  # per author and head

# Multiples of what is typical. They let an honest node be ten times faster than the rest.
WORK_CAP = 10
NORM_CAP = 5.0
FAR = 100
MAX_GROWTH = 4  # of what is typical, over recent heads, so that a hand-picked majority gains little
MIN_AUTHORS_FOR_MEDIAN = 3


class Size(NamedTuple):
    work: int
    norm: float


def _median(sizes: Iterable[tuple[str, Size]]) -> Size:
    """The lower median over authors of their largest contribution."""
    largest: dict[str, Size] = {}
    for author, size in sizes:
        other = largest.get(author, size)
        largest[author] = Size(max(size.work, other.work), max(size.norm, other.norm))
    return Size(median_low(s.work for s in largest.values()), median_low(s.norm for s in largest.values()))


def _size(candidates: Iterable[Candidate]) -> Size:
    work, norm = 0, 0.0
    for candidate in candidates:  # not sum(), whose float rounding differs between Python versions
        work += candidate.work
        norm += candidate.norm
    return Size(work, norm)


def _capped_median(signed: SignedHead) -> Size:
    by_id = {each.candidate.id: each.candidate for each in signed.candidates}
    return _median(
        (part.author, Size(part.work, part.scale * _size(by_id[id_] for id_ in part.candidates).norm))
        for part in signed.head.contributions
    )


class Context:
    """A parent and its ancestors in the same epoch, newest first: all that the next head is judged by."""

    def __init__(self, line: Sequence[SignedHead]) -> None:
        self.line = line
        self.parent: Head = line[0].head
        self._counted = {each.candidate.slot for signed in line for each in signed.candidates}

    def rounds_late(self, candidate: Candidate) -> int:
        return self.parent.round - candidate.start.round

    def obstacle(self, candidate: Candidate) -> str | None:
        """Why a candidate cannot join the next head, if it cannot."""
        late = self.rounds_late(candidate)
        if candidate.start.epoch != self.parent.epoch or late < 0:
            return "off_chain"
        if late > MAX_ROUNDS_LATE:
            return "too_old"
        # Equal parents: it started from an ancestor, or from a sibling of one.
        if late >= len(self.line) or self.line[late].head.parent != candidate.start.parent:
            return "off_chain"
        return "counted_twice" if candidate.slot in self._counted else None

    @cached_property
    def recent(self) -> Size | None:
        medians = [_capped_median(signed) for signed in self.line if signed.candidates]
        if not medians:
            return None
        return Size(median_high(m.work for m in medians), median_high(m.norm for m in medians))


@dataclass(frozen=True)
class Weighing:
    contributions: tuple[Contribution, ...]
    left_out: dict[str, Refusal]  # by candidate id

    @property
    def authors(self) -> int:
        return len({part.author for part in self.contributions})

    @property
    def work(self) -> int:
        return sum(part.work for part in self.contributions)


def weigh(context: Context, candidates: Iterable[Candidate]) -> Weighing:
    """Weigh candidates that have no obstacle. Weighing just those that it kept gives the same result."""
    groups = _group(candidates)
    left_out: dict[str, Refusal] = {}
    while groups:
        here = _median((group[0].author, _size(group)) for group in groups)
        recent = context.recent or here
        if len({group[0].author for group in groups}) < MIN_AUTHORS_FOR_MEDIAN:
            return Weighing(_contributions(context, groups, context.recent), left_out)
        # Recent heads are a floor too: several short cuts must not make a normal one look huge.
        floor = Size(max(here.work, recent.work), max(here.norm, recent.norm))
        far = {c.id: refusal for group in groups for c in group if (refusal := _far_above(c, floor))}
        if not far:
            norm = min(floor.norm, MAX_GROWTH * recent.norm) if recent.norm else floor.norm
            typical = Size(min(floor.work, MAX_GROWTH * recent.work), norm)
            return Weighing(_contributions(context, groups, typical), left_out)
        left_out |= far
        groups = [kept for group in groups if (kept := [c for c in group if c.id not in far])]
    return Weighing((), left_out)


def _group(candidates: Iterable[Candidate]) -> list[list[Candidate]]:
    """One group per learner and start, within the limits. The oldest go first; the rest stay open."""
    groups: dict[tuple[str, str, str], list[Candidate]] = {}
    per_author: Counter[str] = Counter()
    slots: set[tuple[str, str, int]] = set()
    for candidate in sorted(candidates, key=lambda c: (c.start.round, c.sequence, c.id)):
        key = candidate.author, candidate.attach_id, candidate.start.head
        if candidate.slot in slots or len(slots) == MAX_HEAD_CANDIDATES:
            continue
        if key not in groups and per_author[candidate.author] < MAX_CONTRIBUTIONS:
            per_author[candidate.author] += 1
            groups[key] = []
        if key in groups and len(groups[key]) < MAX_BACKLOG:
            groups[key].append(candidate)
            slots.add(candidate.slot)
    return list(groups.values())


def _far_above(candidate: Candidate, typical: Size) -> Refusal | None:
    if candidate.work > FAR * typical.work:
        return Refusal("work_outlier", f"It claims work {candidate.work}, where {typical.work} is typical.")
    if typical.norm and candidate.norm > FAR * typical.norm:
        return Refusal(
            "norm_outlier", f"Its norm is {candidate.norm:.3g}, where {typical.norm:.3g} is typical."
        )
    return None


def _contributions(
    context: Context, groups: list[list[Candidate]], typical: Size | None
) -> tuple[Contribution, ...]:
    parts = []
    for group in groups:
        work, norm = _size(group)
        scale = 1.0
        if typical:
            work = min(work, WORK_CAP * typical.work)
            if norm > NORM_CAP * typical.norm > 0:
                scale = NORM_CAP * typical.norm / norm
        parts.append(
            Contribution(
                author=group[0].author,
                candidates=tuple(candidate.id for candidate in group),
                work=work,
                weight=work / (1 + context.rounds_late(group[0])),
                scale=scale,
            )
        )
    return tuple(sorted(parts, key=lambda part: part.candidates))
