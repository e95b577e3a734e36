"""Which candidates may join a head, and how much each counts.

All of it is a function of the candidates and the last few ancestors, so that a proposer and every node
that checks it reach the same numbers.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median_high, median_low
from typing import NamedTuple

from p2pd.core.errors import Refusal
from p2pd.core.records import MAX_HEAD_CANDIDATES, Candidate, Contribution, Head, SignedHead
from p2pd.core.tally import MAX_AUTHORS
from p2pd.rounds.protocols import PROTOCOLS
from p2pd.rounds.rules import Rules

LOOKBACK = 4  # ancestors that a head's validity depends on
MAX_ROUNDS_LATE = 2  # without a tally
MAX_BACKLOG = 4  # candidates in one contribution

# Multiples of what is typical, or of what the other figure explains.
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
        self._tallies = PROTOCOLS[self.parent.version].tallies

    def rounds_late(self, candidate: Candidate) -> int:
        """One from another branch may be ahead, which is as far off."""
        return abs(self.parent.round - candidate.start.round)

    def obstacle(self, candidate: Candidate) -> str | None:
        """Why a candidate cannot join the next head, if it cannot."""
        if candidate.start.epoch != self.parent.epoch:
            return "off_chain"
        if self._tallies:
            tally = self.parent.counted
            if len(tally.authors) == MAX_AUTHORS and tally.of(candidate.author) is None:
                return "too_many_authors"
            return "counted_twice" if self.parent.has_counted(candidate) else None
        if (late := self.parent.round - candidate.start.round) < 0:
            return "off_chain"
        if late > MAX_ROUNDS_LATE:
            return "too_old"
        # Equal parents: it started from an ancestor, or from a sibling of one.
        if late >= len(self.line) or self.line[late].head.parent != candidate.start.parent:
            return "off_chain"
        return "counted_twice" if candidate.slot in self._counted else None

    @cached_property
    def _counted(self) -> set[tuple[str, str, int]]:
        return {each.candidate.slot for signed in self.line for each in signed.candidates}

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
    needs_outlier: bool = False  # one was only capped, since the head would else have too few authors

    @property
    def authors(self) -> int:
        return len({part.author for part in self.contributions})


class _Limits:
    """What a contribution may be, beside one that is typical."""

    def __init__(self, typical: Sequence[Size], rules: Rules) -> None:
        self._typical = typical  # it is judged by whichever allows most
        self._vouches = rules.protocol.work_vouches_for_norm
        self._max_weight = rules.max_weight

    def work(self, norm: float, times: int) -> float:
        """A norm grows at least with the square root of the steps behind it."""
        if not self._vouches:
            return times * self._typical[0].work
        ratios = [(each.work, max(1.0, norm / each.norm) if each.norm else 1.0) for each in self._typical]
        return max(times * work * ratio * ratio for work, ratio in ratios)

    def weight(self) -> float:
        return self._max_weight * max(each.work for each in self._typical) if self._vouches else math.inf

    def norm(self, work: int, times: float) -> float:
        """And at most in proportion to them. Beside a norm of zero, any is allowed."""
        if not any(each.norm for each in self._typical):
            return math.inf
        if not self._vouches:
            return times * self._typical[0].norm
        counted = min(work, self.weight())
        return max(times * each.norm * max(1.0, counted / each.work) for each in self._typical)

    def refusal(self, candidate: Candidate) -> Refusal | None:
        typical = self._typical[0]
        if candidate.work > self.work(candidate.norm, FAR):
            return Refusal(
                "work_outlier", f"It claims work {candidate.work}, where {typical.work} is typical."
            )
        if candidate.norm > self.norm(candidate.work, FAR):
            message = f"Its norm is {candidate.norm:.3g}, where {typical.norm:.3g} is typical."
            return Refusal("norm_outlier", message)
        return None


def weigh(context: Context, candidates: Iterable[Candidate], rules: Rules) -> Weighing:
    """Weigh candidates that have no obstacle. Weighing just those that it kept gives the same result."""
    groups = _group(candidates, rules.protocol.max_contributions)
    vouches = rules.protocol.work_vouches_for_norm
    left_out: dict[str, Refusal] = {}
    while groups:
        here = _median((group[0].author, _size(group)) for group in groups)
        recent = context.recent or here
        # Recent heads are a floor too: several short cuts must not make a normal one look huge.
        floor = Size(max(here.work, recent.work), max(here.norm, recent.norm))
        has_median = _authors(groups) >= MIN_AUTHORS_FOR_MEDIAN
        far: dict[str, Refusal] = {}
        if has_median:
            limits = _Limits([here, recent] if vouches else [floor], rules)
            far = {c.id: refusal for group in groups for c in group if (refusal := limits.refusal(c))}
            rest = [kept for group in groups if (kept := [c for c in group if c.id not in far])]
            # Leaving out an author whom the head needs would stall the run, so it is only capped.
            if far and not (vouches and _authors(rest) < rules.min_peers):
                groups, left_out = rest, left_out | far
                continue
        if vouches:
            # Round 1 may be a few steps at the foot of a warm-up, which say nothing of what is to come.
            typical = [here if context.parent.round == 1 else _grown(here, recent), recent]
        elif has_median:
            typical = [_grown(floor, recent)]
        else:
            typical = [context.recent] if context.recent else []
        contributions = _contributions(context, groups, _Limits(typical, rules) if typical else None)
        return Weighing(contributions, left_out, needs_outlier=bool(far))
    return Weighing((), left_out)


def _authors(groups: list[list[Candidate]]) -> int:
    return len({group[0].author for group in groups})


def _grown(size: Size, recent: Size) -> Size:
    """As far towards `size` as what is typical may grow in one round."""
    norm = min(size.norm, MAX_GROWTH * recent.norm) if recent.norm else size.norm
    return Size(min(size.work, MAX_GROWTH * recent.work), norm)


def _group(candidates: Iterable[Candidate], max_contributions: int) -> list[list[Candidate]]:
    """One group per learner and start, within the limits. The oldest go first; the rest stay open."""
    groups: dict[tuple[str, str, str], list[Candidate]] = {}
    per_author: Counter[str] = Counter()
    slots: set[tuple[str, str, int]] = set()
    taken: dict[str, list[Candidate]] = defaultdict(list)
    for candidate in sorted(candidates, key=lambda c: (c.start.round, c.sequence, c.id)):
        key = candidate.author, candidate.attach_id, candidate.start.head
        if candidate.slot in slots or len(slots) == MAX_HEAD_CANDIDATES:
            continue
        if candidate.offset is not None and any(_overlap(candidate, other) for other in taken[key[0]]):
            continue
        if key not in groups and per_author[candidate.author] < max_contributions:
            per_author[candidate.author] += 1
            groups[key] = []
        if key in groups and len(groups[key]) < MAX_BACKLOG:
            groups[key].append(candidate)
            slots.add(candidate.slot)
            taken[candidate.author].append(candidate)
    return list(groups.values())


def _overlap(one: Candidate, other: Candidate) -> bool:
    return one.span[0] < other.span[1] and other.span[0] < one.span[1]


def _contributions(
    context: Context, groups: list[list[Candidate]], limits: _Limits | None
) -> tuple[Contribution, ...]:
    parts = []
    counted: Counter[str] = Counter()
    for group in groups:
        work, norm = _size(group)
        scale = 1.0
        if limits:
            left = limits.weight() - counted[group[0].author]
            work = max(1, int(min(work, limits.work(norm, WORK_CAP), left)))
            counted[group[0].author] += work
            if norm > (allowed := limits.norm(work, NORM_CAP)):
                scale = allowed / norm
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
