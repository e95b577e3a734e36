"""The heads that a running daemon holds without syncing them, since it can always make them again."""

import secrets
import shutil
from contextlib import suppress
from pathlib import Path

from p2pd.core.descriptor import Descriptor
from p2pd.store.shared_memory import SharedMemory
from p2pd.store.spare_files import SpareFiles

_NAME = "working"


class WorkingFiles:
    """Owns those files: in shared memory where they fit, and else beside the store. None outlives it."""

    def __init__(self, store_folder: Path, memory: SharedMemory) -> None:
        self.descriptors: dict[str, Descriptor] = {}
        self._memory = memory
        self._spares = SpareFiles()
        self._on_disk = store_folder / _NAME
        self._in_memory = memory.subfolder(_NAME, 0o750)
        self._folders = [folder for folder in (self._on_disk, self._in_memory) if folder]
        self._on_disk.mkdir(exist_ok=True)
        for path in (path for folder in self._folders for path in folder.iterdir()):
            path.unlink()

    def close(self) -> None:
        self.descriptors.clear()
        self._spares.clear()
        for folder in self._folders:
            shutil.rmtree(folder, ignore_errors=True)

    def were_removed(self) -> bool:
        """By someone else, since the last call."""
        return self._memory.restore()

    def new_draft(self, weights_bytes: int) -> Path:
        """For the next file of a run whose weights are this large. It may hold an earlier file's bytes."""
        name = secrets.token_hex(8)
        if self._in_memory and self._memory.has_room(weights_bytes):
            self._spares.move_to(self._in_memory / name)
            return self._in_memory / name
        self._spares.clear()
        return self._on_disk / name

    def is_in_memory(self, artifact_id: str) -> bool:
        return self._in_memory is not None and (self._in_memory / artifact_id).exists()

    def has_draft(self, path: Path) -> bool:
        return path.parent in self._folders

    def add(self, draft: Path, descriptor: Descriptor) -> None:
        draft.chmod(0o444)
        draft.replace(draft.with_name(descriptor.id))
        self.descriptors[descriptor.id] = descriptor

    def remove(self, artifact_id: str) -> None:
        if self.descriptors.pop(artifact_id, None):
            # On a disk it goes at once, and so with luck before it was ever written there.
            (self._on_disk / artifact_id).unlink(missing_ok=True)
            if self._in_memory:
                with suppress(FileNotFoundError):
                    self._spares.add(self._in_memory / artifact_id)
