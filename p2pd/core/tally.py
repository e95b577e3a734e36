"""Whose work a chain has counted.

Each author lays its candidates end to end on a line of its own work, and a tally holds the spans of each
line that are counted. So one head shows whether a candidate may still join it, however late that is, and two
heads show what work each has that the other lacks, however long ago they parted.
"""

from bisect import bisect_left
from collections.abc import Iterable
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import Field, StringConstraints, model_validator

from p2pd.core.canonical import Count, Record
from p2pd.core.keys import PeerId
from p2pd.core.membership import Credential, Revocations

MAX_AUTHORS = 4096
MAX_SPANS = 16
_GRANT_DIGITS = 16

Span = tuple[Count, Count]  # from, and up to


def _overlap(spans: Iterable[Span], others: tuple[Span, ...]) -> int:
    return sum(max(0, min(end, to) - max(start, since)) for start, end in spans for since, to in others)


def _united(spans: Iterable[Span]) -> tuple[Span, ...]:
    """With too many, the oldest gaps are closed. What lay in them can then never count."""
    united: list[Span] = []
    for start, end in sorted(spans):
        if united and start <= united[-1][1]:
            united[-1] = united[-1][0], max(end, united[-1][1])
        else:
            united.append((start, end))
    if (extra := len(united) - MAX_SPANS) > 0:
        united[: extra + 1] = [(united[0][0], united[extra][1])]
    return tuple(united)


class AuthorTally(Record):
    author: PeerId
    grant: Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{16}$")]  # how the id of its invite begins
    spans: Annotated[tuple[Span, ...], Field(max_length=MAX_SPANS)] = ()
    work: Count = 0  # in those spans, without the gaps that were closed
    round: Count = 0  # of the last head that counted any
    left: Literal[True] | None = None  # its latest candidate was marked `last`
    done_at: Count | None = None  # it has said that it trains no further than this

    @model_validator(mode="after")
    def _spans_are_orderly(self) -> Self:
        ends = [end for span in self.spans for end in span]
        if any(before >= after for before, after in pairwise(ends)) or self.work > self.end:
            raise ValueError("spans must be apart and in order, and hold the work")
        return self

    @classmethod
    def of(cls, credential: Credential, **fields: Any) -> Self:
        return cls(author=credential.peer_id, grant=credential.grant.id[:_GRANT_DIGITS], **fields)

    @property
    def end(self) -> int:
        return self.spans[-1][1] if self.spans else 0

    @property
    def is_done(self) -> bool:
        return self.done_at is not None and self.end <= self.done_at

    def is_revoked(self, revoked: Revocations) -> bool:
        return self.author in revoked.peers or any(id_.startswith(self.grant) for id_ in revoked.grants)

    def work_beyond(self, other: "AuthorTally | None") -> int:
        length = sum(end - start for start, end in self.spans)
        return min(self.work, length - _overlap(self.spans, other.spans if other else ()))

    def united(self, other: "AuthorTally", round_: int) -> Self:
        gained = other.work_beyond(self)
        done_at = [each.done_at for each in (self, other) if each.done_at is not None]
        return self.replace(
            spans=_united([*self.spans, *other.spans]),
            work=self.work + gained,
            round=round_ if gained else self.round,
            left=other.left if other.end > self.end else self.left,
            done_at=max(done_at, default=None),
        )


class Tally(Record):
    authors: Annotated[tuple[AuthorTally, ...], Field(max_length=MAX_AUTHORS)] = ()

    @model_validator(mode="after")
    def _authors_are_sorted(self) -> Self:
        if any(before.author >= after.author for before, after in pairwise(self.authors)):
            raise ValueError("authors must be sorted, each once")
        return self

    def of(self, author: str) -> AuthorTally | None:
        at = bisect_left(self.authors, author, key=lambda each: each.author)
        return self.authors[at] if at < len(self.authors) and self.authors[at].author == author else None

    def covers(self, author: str, span: Span) -> bool:
        """Whether any of this span is counted."""
        found = self.of(author)
        return found is not None and _overlap([span], found.spans) > 0

    def work_beyond(self, other: "Tally") -> dict[str, int]:
        """By author, the work that is counted here and not there."""
        beyond = {each.author: each.work_beyond(other.of(each.author)) for each in self.authors}
        return {author: work for author, work in beyond.items() if work}

    def plus(self, more: Iterable[AuthorTally], round_: int) -> Self:
        """Raises `ValidationError` past `MAX_AUTHORS`."""
        by_author = {each.author: each for each in self.authors}
        for each in more:
            own = by_author.get(each.author) or AuthorTally(author=each.author, grant=each.grant)
            by_author[each.author] = own.united(each, round_)
        return type(self)(authors=tuple(by_author[author] for author in sorted(by_author)))


EMPTY_TALLY = Tally()
