"""The folders where the daemon and its learner leave tensors for each other."""

import errno
import os
import secrets
import shutil
import stat
import time
from contextlib import suppress
from itertools import product
from pathlib import Path

import structlog
import trio
from pydantic import ValidationError

from p2pd.control.learner_messages import NOTE_SUFFIX, SPARE_CUT, CutNote
from p2pd.core.errors import UsageError
from p2pd.core.genesis import Genesis
from p2pd.core.records import Head
from p2pd.store.artifacts import MIN_WORKING_BYTES, Artifacts
from p2pd.store.shared_memory import SharedMemory

log = structlog.get_logger()

_HEADS_KEPT = 3
_MODE = 0o2770  # a learner may be another user in the group
_MAX_NOTE_BYTES = 1 << 16
_NO_HARD_LINK = (errno.EPERM, errno.EACCES, errno.EXDEV, errno.EOPNOTSUPP, errno.ENOSYS)


class Handover:
    """Owns one in the home, and one in shared memory. Heads and the base are hard links into the store.

    So nothing is copied, and pruning takes nothing from a learner.
    """

    def __init__(self, folder: Path, artifacts: Artifacts, memory: SharedMemory) -> None:
        self.folder = folder
        self.base_folder = folder / "base"
        self._artifacts = artifacts
        self._memory = memory
        self._shared = memory.subfolder(folder.name, _MODE)
        self._folders = [each for each in (folder, self._shared) if each]
        self._heads: dict[Path, int] = {}  # oldest first, each with its artifact's time of change
        if not self.noted_cuts():
            shutil.rmtree(folder, ignore_errors=True)
        shutil.rmtree(self.base_folder, ignore_errors=True)
        self.base_folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(_MODE)
        self.clear()

    def close(self) -> None:
        self.clear()

    def shared_folder(self, weights_bytes: int) -> Path | None:
        """If a run whose weights are this large should use it."""
        is_worth_it = weights_bytes >= MIN_WORKING_BYTES and self._memory.has_room(weights_bytes)
        return self._shared if is_worth_it else None

    def clear(self) -> None:
        """Remove whatever a learner that is gone has left, but for noted cuts. Litter stops nothing."""
        self._heads.clear()
        spared = {note.cut.file + suffix for note in self.noted_cuts() for suffix in ("", NOTE_SUFFIX)}
        try:
            for path in (path for folder in self._folders for path in folder.iterdir()):
                if path.name in spared:
                    continue
                if path.is_symlink() or not path.is_dir():
                    path.unlink(missing_ok=True)
                elif path != self.base_folder:
                    shutil.rmtree(path, ignore_errors=True)
        except OSError as error:
            log.warning("hand-over folder not emptied", why=str(error))

    def offer_base(self, genesis: Genesis) -> None:
        for file in genesis.base.files:
            self._offer(file.artifact.id, self.base_folder / file.name)

    async def offer_head(self, head: Head, folder: Path) -> Path:
        """To a learner that was given `folder`. It sees the home's in any case."""
        source = self._artifacts.path(head.weights.id).stat()
        if source.st_dev != folder.stat().st_dev:  # noqa: ASYNC240 - it is cached
            folder = self.folder
        path = folder / f"head-{head.weights.id}.safetensors"
        changed_ns = source.st_mtime_ns  # a repair changes it
        if self._heads.pop(path, None) != changed_ns or not path.exists():
            await trio.to_thread.run_sync(self._offer, head.weights.id, path)
        self._heads[path] = changed_ns
        if len(self._heads) > _HEADS_KEPT:
            oldest = next(iter(self._heads))
            del self._heads[oldest]
            oldest.unlink(missing_ok=True)
        return path

    def taken(self, name: str) -> Path:
        """A learner's file. Not through a link, or the daemon could be made to publish its keys."""
        for path in (folder / name for folder in self._folders):
            with suppress(FileNotFoundError):
                if stat.S_ISREG(path.lstat().st_mode):
                    return path
        raise UsageError(
            "bad_handover", f"{self.folder / name} is not a plain file.", "Write it before naming it."
        )

    def noted_cuts(self) -> list[CutNote]:
        """The whole cuts that have not been discarded, each learner's in their order."""
        # Nothing here is synced, so after a power cut a note says nothing of its file's bytes.
        booted_at = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
        notes = []
        for path in (path for folder in self._folders for path in folder.glob(f"*{NOTE_SUFFIX}")):
            with suppress(OSError, UsageError, ValidationError), self.taken(path.name).open("rb") as file:
                note = CutNote.model_validate_json(file.read(_MAX_NOTE_BYTES))
                written_at = self.taken(note.cut.file).stat().st_mtime
                if path.name == note.cut.file + NOTE_SUFFIX and written_at > booted_at:
                    notes.append(note)
        return sorted(notes, key=lambda note: (note.attach_id, note.cut.sequence))

    def leave_as_spare(self, name: str) -> None:
        """For a cut that is committed, which its learner will never have to send again."""
        if self._shared:
            with suppress(OSError):  # it is on the disk
                (self._shared / name).replace(self._shared / SPARE_CUT)

    def discard(self, name: str) -> None:
        """Remove a cut that is dealt with."""
        for suffix, folder in product((NOTE_SUFFIX, ""), self._folders):
            with suppress(OSError):  # `clear` reports litter
                (folder / f"{name}{suffix}").unlink()

    def _offer(self, artifact_id: str, path: Path) -> None:
        source = self._artifacts.path(artifact_id).resolve()
        if path.exists() and path.samefile(source):
            return
        draft = path.with_name(f"daemon-{secrets.token_hex(8)}")
        try:
            _link_or_copy(source, draft)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)  # half a copy would keep a full disk full


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno not in _NO_HARD_LINK:
            raise
        shutil.copyfile(source, target)
