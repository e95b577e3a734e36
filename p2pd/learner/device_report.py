"""What `p2pd status` is told about a learner's devices."""

import platform
import resource
from collections.abc import Sequence
from typing import Any

import torch

from p2pd.control.learner_messages import MAX_DATA_WARNINGS, Devices, DeviceUse
from p2pd.core.text import printable
from p2pd.learner import host_memory
from p2pd.learner.ranks import RankSet


class DeviceReport:
    """Owns what this rank adds to the facts about its device."""

    def __init__(self, device: torch.device, ranks: RankSet) -> None:
        self._device, self._ranks = device, ranks
        self.plan: dict[str, Any] = {}
        self.warnings: Sequence[str] = ()

    def gather(self) -> Devices:
        """Collective."""
        own = _use_of(self._device).replace(**self.plan)
        ranks = self._ranks.gather((own, self.warnings))
        warnings = list(dict.fromkeys(printable(each, 900) for _, of_rank in ranks for each in of_rank))
        return Devices(devices=tuple(use for use, _ in ranks), warnings=tuple(warnings[:MAX_DATA_WARNINGS]))


def _use_of(device: torch.device) -> DeviceUse:
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        peak_bytes = torch.cuda.max_memory_reserved(device)
        return DeviceUse(
            device=str(device), name=card.name, memory_bytes=card.total_memory, peak_bytes=peak_bytes
        )
    if device.type != "cpu":
        return DeviceUse(device=str(device), name=device.type)
    return DeviceUse(
        device="cpu",
        name=platform.machine(),
        memory_bytes=host_memory.total_bytes(),
        peak_bytes=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
    )
