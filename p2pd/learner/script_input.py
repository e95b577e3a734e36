"""Checking the figures that a training loop passes to its `Swarm`, and making records of them."""

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import SupportsIndex

from pydantic import ValidationError

from p2pd.control.learner_messages import MAX_DATA_WARNINGS, Evaluated, Reading
from p2pd.core.canonical import digest
from p2pd.core.errors import UsageError
from p2pd.core.extras import DatasetSize
from p2pd.core.records import LOTS, MAX_WORK, Coverage
from p2pd.core.text import printable


def work(value: SupportsIndex) -> int:
    try:
        amount = operator.index(value)
    except TypeError:
        amount = -1
    if not 0 <= amount <= MAX_WORK:
        raise UsageError(
            "bad_work",
            f"`work` must be a whole number from 0 to 2**40, not {value!r}.",
            "Pass the tokens or examples that this step trained on.",
        )
    return amount


def evaluated(head: str, loss: float, sample: str | None, wins: float | None) -> Evaluated:
    name = None if sample is None else digest("sample", sample)
    with _wanting("`wins` from 0 to 1"):
        return Evaluated(head=head, loss=float(loss), sample=name, wins=None if wins is None else float(wins))


def coverage(dataset: str, passes: int, taken: int) -> Coverage:
    with _wanting(f"16 lowercase hex digits, 0 to 2**40 passes and up to {LOTS} bits"):
        return Coverage(dataset=dataset, passes=operator.index(passes), taken=f"{operator.index(taken):x}")


def dataset_size(run: str, name: str, pass_work: SupportsIndex) -> DatasetSize:
    with _wanting("a name, and the work of one pass as a whole number above 0"):
        return DatasetSize(dataset=digest("dataset", [run, name])[:16], work=operator.index(pass_work))


def reading(
    passes: int, shared_with: int, skipped: int, truncated: int, empty: int, warnings: Sequence[str]
) -> Reading:
    with _wanting("whole numbers from 0 up"):
        return Reading(
            passes=operator.index(passes),
            shared_with=operator.index(shared_with),
            skipped=operator.index(skipped),
            truncated=operator.index(truncated),
            empty=operator.index(empty),
            warnings=tuple(printable(each, 500) for each in warnings[:MAX_DATA_WARNINGS]) or None,
        )


@contextmanager
def _wanting(wanted: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValidationError):
        raise UsageError("bad_data_report", "The data report is not valid.", f"Pass {wanted}.") from None
