"""What this node tells its peers about itself, unless node.toml says `telemetry = false`."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import trio

from p2pd.control.learner_messages import DeviceUse
from p2pd.core import telemetry
from p2pd.core.telemetry import DeviceGroup, Telemetry
from p2pd.daemon.driver.loop import Driver
from p2pd.daemon.operator.fleet import Fleet
from p2pd.daemon.operator.status_report import StatusReporter
from p2pd.daemon.settings import LiveSettings
from p2pd.net.network import Network
from p2pd.rounds.messages import Message

_TELL_S = 2.0


@dataclass
class OwnTelemetry:
    """Makes it from this node's status, and keeps nothing."""

    _settings: LiveSettings
    _network: Network
    _driver: Driver
    _status: StatusReporter
    _fleet: Fleet

    def for_candidate(self) -> Telemetry | None:
        if not self._settings.current.telemetry:
            return None
        learner = self._status.learner()
        return Telemetry(
            work_per_s=_figure(learner.work_per_s),
            learning_rate=_figure(learner.learning_rate),
            devices=device_groups(learner.devices) or None,
            warnings=self._warnings() or None,
            wait=self._fleet.waits.wait(),
        )

    async def tell_neighbours(self) -> None:
        """Its warnings, since a node whose learner has failed has no candidate to put them in."""
        told: tuple[str, ...] = ()
        while True:
            await trio.sleep(_TELL_S)
            view = self._driver.view()
            if view is None or not view.rules.protocol.measures:  # release 0.1.0 would refuse the message
                continue
            kinds = self._warnings() if self._settings.current.telemetry else ()
            if kinds or told:
                for link in self._network.neighbours():
                    self._network.send(link.peer_id, Message(warnings=kinds).encode())
            told = kinds

    def _warnings(self) -> tuple[str, ...]:
        with suppress(OSError):
            return self._status.warning_kinds()
        return ("disk",)


def _figure(value: float | None) -> float | None:
    """A learner may report anything, and the cut must go out all the same."""
    return float(f"{value:.6g}") if value is not None and 0 <= value <= telemetry.MAX_FIGURE else None


def device_groups(devices: Sequence[DeviceUse]) -> tuple[DeviceGroup, ...]:
    limit, by_make = telemetry.MAX_DEVICE_CHARS, defaultdict(list)
    for each in devices:
        by_make[each.name[:limit], each.memory_bytes].append(each.device[:limit])
    groups = [
        DeviceGroup(name=name, ids=tuple(ids[: telemetry.MAX_GROUP_DEVICES]), memory_bytes=memory_bytes)
        for (name, memory_bytes), ids in by_make.items()
    ]
    return tuple(groups[: telemetry.MAX_DEVICE_GROUPS])
