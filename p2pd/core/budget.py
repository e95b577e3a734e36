"""How long a run goes on, in the unit that its owner thinks in."""

from typing import Annotated, Self, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from p2pd.core.canonical import Record, added
from p2pd.core.text import duration_text
from p2pd.core.units import as_seconds, as_work

UNITS = ("count", "work", "epochs", "duration")

AmountT = TypeVar("AmountT", int, float)


def _above_zero(amount: AmountT) -> AmountT:
    if amount <= 0:
        raise ValueError(f"a budget of {amount:g} trains nothing; raise it, or leave it out for no end")
    return amount


RoundCount = Annotated[int, Field(lt=1 << 40), AfterValidator(_above_zero)]
TotalWork = Annotated[int, Field(lt=1 << 61), BeforeValidator(as_work), AfterValidator(_above_zero)]
Epochs = Annotated[float, Field(le=1e9), AfterValidator(_above_zero)]
Duration = Annotated[float, Field(le=1e10), BeforeValidator(as_seconds), AfterValidator(_above_zero)]


class Budget(Record):
    """At most one of these is set. With none, the run has no end."""

    count: RoundCount | None = None
    work: TotalWork | None = added()
    epochs: Epochs | None = added()
    duration: Duration | None = added()

    @model_validator(mode="after")
    def _has_one_unit(self) -> Self:
        given = [f"`{unit}`" for unit in UNITS if getattr(self, unit) is not None]
        if len(given) > 1:
            raise ValueError(f"{' and '.join(given)} each say when the run ends; keep one of them")
        return self

    @property
    def unit(self) -> str | None:
        return next((unit for unit in UNITS if getattr(self, unit) is not None), None)

    @property
    def text(self) -> str:
        """As in "the run ends at ..."."""
        if self.count:
            return f"round {self.count}"
        if self.work:
            return f"{self.work:,} work"
        if self.epochs:
            return f"{self.epochs:g} epoch(s)"
        return f"{duration_text(self.duration)} of training" if self.duration else "no point"

    @property
    def budget(self) -> "Budget":
        """These fields alone, of a record that has others too."""
        return Budget(count=self.count, work=self.work, epochs=self.epochs, duration=self.duration)
