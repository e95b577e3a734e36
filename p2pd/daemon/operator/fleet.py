"""Watching all trainers of the run, neighbours or not."""

from collections.abc import Mapping
from contextlib import suppress

import trio

from p2pd.control.messages import HoldUpReport
from p2pd.daemon.driver.loop import Driver
from p2pd.daemon.operator import hold_ups
from p2pd.daemon.operator.sightings import Sightings
from p2pd.rounds.view import View
from p2pd.store.ledger import Ledger

_LOOKS_A_ROUND = 7  # prime, so that the looks do not fall into step with the cuts
_LOOK_S = 0.15, 1.0


class Fleet:
    """Owns the sightings and this node's waits. It only looks on: nothing in the rounds depends on it."""

    def __init__(self, ledger: Ledger, driver: Driver, names: Mapping[str, str], own_id: str) -> None:
        self.sightings = Sightings(ledger)
        self.waits = hold_ups.WaitMeter()
        self._driver = driver
        self._names = names  # of neighbours
        self._own_id = own_id
        self._tip_id: str | None = None

    async def run(self) -> None:
        await self._driver.has_genesis.wait()
        while view := self._driver.view():
            if view.tip and view.tip.id != self._tip_id:
                with suppress(OSError):  # the disk has a warning of its own
                    entries = await trio.to_thread.run_sync(self.sightings.unread_heads, view.tip)
                    self.sightings.note_heads(view, entries)
                    # A view may be ahead of the ledger by one commit.
                    if entries and entries[-1].signed.head.id == view.tip.id:
                        self._tip_id = view.tip.id
            self.note(view)
            self.waits.sample(view)
            await trio.sleep(min(max(view.pace.round_s / _LOOKS_A_ROUND, _LOOK_S[0]), _LOOK_S[1]))

    def note(self, view: View) -> None:
        if self._tip_id:  # until the ledger has dated them, old candidates would pass for new
            self.sightings.note_view(view, self._names)

    def hold_up(self, view: View) -> HoldUpReport | None:
        if view.tip is None or view.run_is_over:
            return None
        since = view.tip.round - hold_ups.ROUNDS
        recent = {id_: each for id_, each in self.sightings.by_peer.items() if each.round > since}
        active = {id_: recent[id_] for id_ in recent if self.sightings.standing(view, id_) == "training"}
        waits = {id_: each.telemetry.wait if each.telemetry else None for id_, each in active.items()}
        if self._own_id in waits:
            waits[self._own_id] = self.waits.wait()
        timings = {id_: each.extras.timing for id_, each in active.items() if each.extras.timing}
        found = hold_ups.slowest_link(view, timings) or hold_ups.waited_for(waits)
        return found and found.replace(name=active[found.peer_id].name)
