"""Where every merge starts: a proposal's, a forecast's, a check of a peer's head, and a repair's."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from p2pd.core.errors import Refusal
from p2pd.core.holds import Hold
from p2pd.core.recipe import Recipe
from p2pd.core.records import Head
from p2pd.daemon.driver.event_queue import EventQueue
from p2pd.daemon.runtime import Flag, Runtime
from p2pd.rounds.events import MergeTimed
from p2pd.store.merging import Merger, Refs


@dataclass
class _Forecast:
    recipe: Recipe
    done: Flag
    outdated: Flag
    refs: Refs | None = None


class Merges:
    """Owns the turn to merge, since one merge uses every core, and the result of the tip's forecast."""

    def __init__(self, runtime: Runtime, events: EventQueue, merger: Merger) -> None:
        self._runtime = runtime
        self._events = events
        self._merger = merger
        self._turn = runtime.semaphore(1)
        self._forecast: _Forecast | None = None

    async def run(
        self, recipe: Recipe, hold: Hold, *, expected: Refs | None = None, check_inputs: bool = False
    ) -> Refs:
        """Raises `Refusal` for what cannot be merged, and `FileNotFoundError` for a missing input."""
        hold.add(*recipe.inputs)
        async with self._turn:
            started = self._runtime.now()
            are_sound = partial(self._merger.inputs_sound, recipe, only_on_disk=True)
            if check_inputs and not await self._runtime.in_thread(are_sound):
                raise FileNotFoundError(recipe.parent.id)
            refs = await self._runtime.in_thread(self._merger.store, recipe, hold, expected)
            self._events.post(MergeTimed(self._runtime.now() - started))
            return refs

    async def inputs_sound(self, recipe: Recipe) -> bool:
        return await self._runtime.in_thread(self._merger.inputs_sound, recipe)

    async def screen_branch(self, branch: Head, tip: Head) -> None:
        await self._runtime.in_thread(self._merger.screen_branch, branch, tip)

    async def forecast(self, recipe: Recipe, hold: Hold) -> None:
        """Returns only after `drop_forecast`, so the result is held for as long as it can be of use."""
        forecast = self._forecast = _Forecast(recipe, self._runtime.flag(), self._runtime.flag())
        with suppress(Refusal, OSError):  # the real merge meets it again, and knows what to do
            forecast.refs = await self.run(recipe, hold)
        forecast.done.set()
        await forecast.outdated.wait()

    async def forecast_of(self, recipe: Recipe) -> Refs | None:
        forecast = self._forecast
        if forecast is None or forecast.recipe.parent.id != recipe.parent.id:
            return None
        if (forecast.recipe.contributions, forecast.recipe.joins) != (recipe.contributions, recipe.joins):
            return None
        await forecast.done.wait()
        return forecast.refs

    def drop_forecast(self) -> None:
        if self._forecast:
            self._forecast.outdated.set()
        self._forecast = None
