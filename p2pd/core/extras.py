"""What an author says beside its candidate. It is signed, and bears on no verdict.

It travels as JSON text, so a node passes on whatever a later release adds, under the same id.
"""

from contextlib import suppress
from functools import lru_cache
from typing import Annotated

from pydantic import Field, StringConstraints, ValidationError

from p2pd.core.canonical import Count, Record

MAX_EXTRAS_CHARS = 1024
MAX_NAME_CHARS = 64

ExtrasText = Annotated[str, StringConstraints(min_length=1, max_length=MAX_EXTRAS_CHARS)]
DatasetId = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{16}$")]
PassWork = Annotated[int, Field(gt=0, lt=1 << 62)]
Elapsed = Annotated[float, Field(ge=0, le=1e12)]


class Timing(Record):
    """What a round costs on one node, in seconds."""

    step_s: Elapsed
    overhead_s: Elapsed  # for which cutting and adopting hold its learner up
    exchange_s: Elapsed  # from the order to cut until the next head
    follow_s: Elapsed  # to get hold of one round's candidates


class DatasetSize(Record):
    dataset: DatasetId
    work: PassWork  # of one pass


class Extras(Record):
    name: Annotated[str, StringConstraints(max_length=MAX_NAME_CHARS)] | None = None  # its author's own
    timing: Timing | None = None
    data: DatasetSize | None = None
    bandwidth: Count | None = None  # the bytes a second that it can reduce with, if something limits those

    def text(self) -> str:
        return self.model_dump_json(exclude_none=True)


@lru_cache(maxsize=1024)
def read_extras(text: str | None) -> Extras:
    """What cannot be read says nothing."""
    with suppress(ValidationError):
        return Extras.model_validate_json(text or "{}", extra="ignore")
    return Extras()
