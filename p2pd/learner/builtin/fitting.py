"""Choosing the fastest plan that fits, and the next one when it does not after all."""

import logging
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from p2pd.core.canonical import Record
from p2pd.core.errors import P2pdError
from p2pd.core.files import write_atomically
from p2pd.core.text import size_text
from p2pd.learner.builtin.footprint import Footprint
from p2pd.learner.builtin.plan import SHARDS_A_BASE, UPGRADE_TO_SHARD, Plan

_USABLE = 0.94  # the allocator loses some memory between its blocks

log = logging.getLogger("p2pd")


class _Lesson(Record):
    """That where the prediction says `chosen`, `lowered` is needed."""

    chosen: Plan
    lowered: Plan


class Fit:
    """Owns a rank's plan. `file` carries one that needs a restart over to the next start."""

    def __init__(self, footprint: Footprint, file: Path | None = None) -> None:
        self.footprint, self._file = footprint, file
        self._plans = footprint.wishes.plans(footprint.hardware)
        # A node's own `batch_size` is tried first, whatever the prediction.
        pinned = self._plans[0].rows if footprint.wishes.pins_rows else None
        allowed = [plan for plan in self._plans if pinned in (None, plan.rows)]
        smallest = min(allowed, key=footprint.peak_bytes)
        self.plan = self._chosen = next(filter(self._fits, allowed), smallest)
        self._stepped_down = False
        if (lesson := self._lesson()) and lesson.chosen == self._chosen and lesson.lowered in self._plans:
            self.plan, self._stepped_down = lesson.lowered, True

    @property
    def fits(self) -> bool:
        return self._fits(self.plan)

    @property
    def can_step_down(self) -> bool:
        """To a plan that fits."""
        return any(map(self._fits, self._plans))

    @property
    def prediction(self) -> str:
        needed, free = self.footprint.peak_bytes(self.plan), self.footprint.hardware.free_bytes
        return f"about {size_text(needed)} of the {size_text(free)} that is free, with {self.plan}"

    @property
    def remedy(self) -> str:
        """For when no plan fits."""
        wishes, size = self.footprint.wishes, self.footprint.size
        could_shard = wishes.sharded is False and self.footprint.hardware.count > 1
        needs_newer = size.frozen_bytes > 0 and not SHARDS_A_BASE
        ways = {
            "remove `batch_size` from node.toml": wishes.pins_rows and self.plan.rows > 1,
            "remove `gradient_checkpointing = false` from node.toml": wishes.checkpointing is False,
            "remove `shard = false` from node.toml": could_shard and not needs_newer,
            UPGRADE_TO_SHARD: could_shard and needs_newer,
            'set `precision = "bf16"` in node.toml': wishes.precision == "fp32",
            "give the node more or larger `devices`": True,
        }
        change = "an [adapter]" if size.trains_layers else "a smaller or quantised base"
        own = ", or ".join(way for way, applies in ways.items() if applies)
        return (
            f"{own[0].upper()}{own[1:]}. Or found a run with {change}, or with a shorter `sequence_length`."
        )

    @property
    def warnings(self) -> list[str]:
        if not self._stepped_down:
            return []
        return [f"The learner ran out of memory with {self._chosen}. It goes on with {self.plan}."]

    def step_down(self) -> None:
        """After running out of memory. Raises `P2pdError` unless the same step can be tried again at once."""
        lower = self._below(self._plans[self._plans.index(self.plan) + 1 :])
        # Sharded ranks are in the middle of a collective, from which only a restart frees them.
        if lower is None or lower.sharded:
            raise self._failure(f"with {self.plan}", lower)
        log.warning("The learner ran out of memory with %s. It goes on with %s.", self.plan, lower)
        self.plan, self._stepped_down = lower, True

    def failure_outside_a_pass(self, when: str) -> P2pdError:
        """No activations were held, so only sharding can help."""
        sharded = [plan for plan in self._plans if plan.sharded and not self.plan.sharded]
        return self._failure(when, self._below(sharded))

    def _below(self, plans: list[Plan]) -> Plan | None:
        """The prediction has just been wrong, so a plan that it thinks no smaller is still worth a try."""
        peak_bytes = self.footprint.peak_bytes
        smaller = [plan for plan in plans if peak_bytes(plan) < peak_bytes(self.plan)]
        return next(iter(smaller or plans), None)

    def _failure(self, when: str, lower: Plan | None) -> P2pdError:
        remedy = self.remedy
        if lower and self._file:
            write_atomically(
                self._file, _Lesson(chosen=self._chosen, lowered=lower).model_dump_json().encode()
            )
            remedy = f"It starts again with {lower}."
        return P2pdError("out_of_memory", f"The learner ran out of memory {when}.", remedy)

    def _fits(self, plan: Plan) -> bool:
        return self.footprint.peak_bytes(plan) <= _USABLE * self.footprint.hardware.free_bytes

    def _lesson(self) -> _Lesson | None:
        with suppress(OSError, ValidationError):
            return _Lesson.model_validate_json(self._file.read_bytes()) if self._file else None
        return None
