"""How much room the store may take, and whether the disk has it."""

import shutil
from pathlib import Path

import trio

from p2pd.control.messages import DiskReport
from p2pd.core.files import sync
from p2pd.core.text import size_text
from p2pd.daemon.disk_health import DiskHealth
from p2pd.daemon.settings import LiveSettings
from p2pd.store.artifacts import Artifacts

SPARE_BYTES = 1 << 20


class DiskSpace:
    """Owns the budget, and the decision that a disk is full or works again."""

    def __init__(self, folder: Path, artifacts: Artifacts, settings: LiveSettings, disk: DiskHealth) -> None:
        self._folder = folder
        self._artifacts = artifacts
        self._settings = settings
        self._disk = disk

    def usage(self) -> DiskReport:
        """By default artifacts may take half of the room."""
        used, free = self._artifacts.total_bytes(), shutil.disk_usage(self._folder).free
        budget = self._settings.current.disk_budget or (used + free) // 2
        return DiskReport(used_bytes=used, budget_bytes=budget, free_bytes=free)

    def pruning_budget(self) -> int:
        """When the disk is full, going on matters more than old heads."""
        return 0 if self._disk.full else self.usage().budget_bytes

    def shortage(self, base_bytes: int, kept_bytes: int) -> str | None:
        """Why a base that is this large has no room beside what cannot be pruned."""
        free, budget = shutil.disk_usage(self._folder).free, self._settings.current.disk_budget
        needs = f"The base needs {size_text(base_bytes)} more on the disk"
        if base_bytes and free < base_bytes + SPARE_BYTES:
            return f"{needs}, and {size_text(free)} is free."
        if base_bytes and budget and kept_bytes + base_bytes > budget:
            return f"{needs}, and `disk_budget` leaves {size_text(max(0, budget - kept_bytes))}."
        return None

    async def check(self, needed_bytes: int) -> None:
        free = shutil.disk_usage(self._folder).free
        if free < needed_bytes + SPARE_BYTES:
            needed = size_text(needed_bytes + SPARE_BYTES)
            trouble = f"The disk is full: {size_text(free)} is free, and a round needs {needed}."
            self._disk.pause(trouble, full=True)
        elif self._disk.trouble is not None and await trio.to_thread.run_sync(self._can_write):
            self._disk.resume()

    def _can_write(self) -> bool:
        """Free space says nothing of quotas, or of a disk that has gone read-only."""
        try:
            with self._artifacts.draft() as draft:
                draft.write_bytes(bytes(SPARE_BYTES // 2))
                sync(draft)
        except OSError:
            return False
        return True
