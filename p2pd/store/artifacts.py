"""Artifact files. Each is one ordinary read-only file that appears by fsync and rename, then a commit.

A running daemon also has *working* artifacts, which are not synced. A link stands in the place of each, and
other processes do not count them as held.

Every method blocks on the disk and may be called from any thread.
"""

import errno
import os
import secrets
import shutil
import tempfile
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from blake3 import blake3

from p2pd.core.descriptor import ArtifactRef, Chunk, Descriptor
from p2pd.core.errors import Refusal
from p2pd.core.files import make_folder_durably, sync
from p2pd.core.holds import Holds
from p2pd.core.text import short
from p2pd.store.database import Database
from p2pd.store.working_files import WorkingFiles

_CACHED_DESCRIPTORS = 64
MIN_WORKING_BYTES = 128 << 10  # a smaller head costs the disk less than its record does


def _read_verified(path: Path, offset: int, chunk: Chunk) -> bytes | None:
    try:
        with path.open("rb", buffering=0) as file:
            data = os.pread(file.fileno(), chunk.length, offset)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.EIO):  # an unreadable sector is damage like any other
            return None
        raise
    return data if blake3(data).hexdigest() == chunk.hash else None


@contextmanager
def _removed_afterwards(path: Path) -> Iterator[Path]:
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)


class Artifacts:
    """Owns the store's folders, the `artifacts` and `chunks` tables, and the holds."""

    def __init__(self, folder: Path, database: Database) -> None:
        self.on_added: list[Callable[[str], None]] = []  # given its id, in the thread that added it
        self.holds = Holds()
        self._working: WorkingFiles | None = None
        self._db = database
        self._whole = folder / "artifacts"
        self._partial = folder / "partial"
        self._drafts = folder / "drafts"
        self._names_lock = threading.Lock()  # a file and its row come and go together
        self._lock = threading.Lock()
        self._descriptors: dict[str, Descriptor] = {}
        self._downloads: dict[str, Download] = {}
        self._damaged: list[ArtifactRef] = []
        for each in (self._whole, self._partial, self._drafts):
            make_folder_durably(each)

    def path(self, artifact_id: str) -> Path:
        return self._whole / artifact_id

    def has(self, artifact_id: str) -> bool:
        if artifact_id in self.holds.condemned:
            return False
        return artifact_id in self._unsynced or self.is_durable(artifact_id)

    def is_durable(self, artifact_id: str) -> bool:
        if artifact_id in self.holds.condemned:
            return False
        return self._db.value("SELECT 1 FROM artifacts WHERE id = ?", artifact_id) is not None

    def is_in_memory(self, artifact_id: str) -> bool:
        """Then this daemon has made it, and no disk can have damaged it since."""
        return self._working is not None and self._working.is_in_memory(artifact_id)

    def lengths(self) -> dict[str, int]:
        """Of the durable ones."""
        return dict(self._db.rows("SELECT id, length FROM artifacts"))

    def working_ids(self) -> set[str]:
        return set(self._unsynced)

    def total_bytes(self) -> int:
        return self._db.value("SELECT sum(length) FROM artifacts") or 0

    def descriptor(self, artifact_id: str) -> Descriptor | None:
        """Of an artifact that is whole, or being downloaded."""
        if download := self._downloads.get(artifact_id):
            return download.descriptor
        if working := self._unsynced.get(artifact_id):
            return working
        with self._lock:
            if artifact_id not in self._descriptors:
                record = self._db.value("SELECT descriptor FROM artifacts WHERE id = ?", artifact_id)
                if record is None:
                    return None
                if len(self._descriptors) >= _CACHED_DESCRIPTORS:
                    del self._descriptors[next(iter(self._descriptors))]
                self._descriptors[artifact_id] = Descriptor.decode(record)
            return self._descriptors[artifact_id]

    def read_chunk(self, artifact_id: str, index: int) -> bytes | None:
        """A verified chunk, or None if it is not held. A damaged one is never returned."""
        descriptor = self.descriptor(artifact_id)
        if descriptor is None or not 0 <= index < len(descriptor.chunks):
            return None
        place = descriptor.offsets[index], descriptor.chunks[index]
        download = self._downloads.get(artifact_id)
        if download and (data := download.read(index)):
            return data
        if not self.has(artifact_id):
            return None
        data = _read_verified(self.path(artifact_id), *place)
        if data is None:
            self.check(artifact_id)  # it may only have become durable at that moment
        return data

    def intact(self, artifact_id: str) -> bool:
        """Re-hash an artifact, and change nothing."""
        descriptor, path = self.descriptor(artifact_id), self.path(artifact_id)
        if descriptor is None or descriptor.id != artifact_id:
            return False
        if not path.exists() or path.stat().st_size != descriptor.length:
            return False
        return all(
            _read_verified(path, *place) for place in zip(descriptor.offsets, descriptor.chunks, strict=True)
        )

    def check(self, artifact_id: str) -> bool:
        """Re-hash an artifact. A damaged one stops being held; its sound chunks seed the next download."""
        if not self.has(artifact_id):
            return False
        if self.intact(artifact_id):
            return True
        self._demote(artifact_id)
        return False

    def evict(self, artifact_id: str) -> None:
        """Give its pages back to the kernel. The file stays."""
        with suppress(OSError), self.path(artifact_id).open("rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def report_damage(self, artifact_id: str) -> None:
        """For commands, which change no artifact themselves: the daemon looks into it."""
        self._db.write("UPDATE artifacts SET suspect = 1 WHERE id = ?", artifact_id)

    def check_suspects(self) -> None:
        if self._working and self._working.were_removed():
            for artifact_id in self.working_ids():
                self.check(artifact_id)
        for (artifact_id,) in self._db.rows("SELECT id FROM artifacts WHERE suspect"):
            if self.check(artifact_id):
                self._db.write("UPDATE artifacts SET suspect = 0 WHERE id = ?", artifact_id)

    def take_damaged(self) -> list[ArtifactRef]:
        """The artifacts found damaged since the last call."""
        with self._lock:
            damaged, self._damaged = self._damaged, []
        return damaged

    def draft(self) -> AbstractContextManager[Path]:
        """A place to write a file for `add`. Whatever is left there afterwards is removed."""
        return _removed_afterwards(self._drafts / secrets.token_hex(8))

    def working_draft(self, weights_bytes: int) -> AbstractContextManager[Path]:
        """As `draft`, for a file that need not be durable, in a run whose weights are this large."""
        if self._working and weights_bytes >= MIN_WORKING_BYTES:
            return _removed_afterwards(self._working.new_draft(weights_bytes))
        return self.draft()

    @contextmanager
    def scratch(self, weights_bytes: int) -> Iterator[Path]:
        """As `working_draft`. A user who may only read the store gets one too."""
        if os.access(self._drafts, os.W_OK):
            with self.working_draft(weights_bytes) as path:
                yield path
        else:
            with tempfile.TemporaryDirectory(prefix="p2pd-") as folder:
                yield Path(folder, "scratch")

    def add(self, path: Path, descriptor: Descriptor) -> None:
        """Move a draft, or a file on the same file system, into the store. The caller vouches for it."""
        if self._working and self._working.has_draft(path):
            self._add_working(self._working, path, descriptor)
        else:
            self._add_durable(path, descriptor)
        for notify in self.on_added:
            notify(descriptor.id)

    def make_durable(self, artifact_id: str) -> bool:
        """The caller holds it. Returns False if it is missing or damaged."""
        if self.is_durable(artifact_id):
            return True
        if not (self.check(artifact_id) and (descriptor := self.descriptor(artifact_id))):
            return False
        with self.draft() as draft:
            shutil.copyfile(self.path(artifact_id), draft)
            self._add_durable(draft, descriptor)
        return True

    def remove(self, artifact_ids: set[str]) -> None:
        """Remove what `holds.condemn` returned, except what has been added again since."""
        with self._names_lock:
            doomed = artifact_ids & self.holds.condemned
            try:
                self._forget(doomed)
            except OSError:
                # A disk too full for the commit needs the room first. After a crash, `recover` finishes this.
                self._unlink(doomed)
                self._forget(doomed)
            self._unlink(doomed)
            self.holds.condemned -= doomed

    def download(self, descriptor: Descriptor) -> "Download":
        """Start or resume a download, with every chunk that the node already has in place.

        The caller runs one download of an artifact at a time, and always calls its `close`.
        """
        download = Download(self, descriptor, self._partial / descriptor.id, self._downloads)
        try:
            for index in download.missing():
                chunk = descriptor.chunks[index]
                for other, offset in self._db.rows(
                    "SELECT artifact, offset FROM chunks WHERE hash = ? LIMIT 1", chunk.hash
                ):
                    if data := _read_verified(self.path(other), offset, chunk):
                        download.write(index, data)
        except BaseException:
            download.close()
            raise
        return download

    def missing_bytes(self, ref: ArtifactRef) -> int:
        """How much more of the disk it will take."""
        if self.has(ref.id):
            return 0
        partial = self._partial / ref.id
        return max(0, ref.length - (512 * partial.stat().st_blocks if partial.exists() else 0))

    def remove_partial_downloads(self, keep: set[str]) -> None:
        for path in self._partial.iterdir():
            if path.name not in keep and path.name not in self._downloads:
                path.unlink(missing_ok=True)

    def recover(self) -> None:
        """Clear what a crash left between two steps. Only the daemon calls this, before it starts."""
        for path in self._drafts.iterdir():
            path.unlink()
        lengths = self.lengths()
        self._remove_links()
        for path in self._whole.iterdir():
            if path.name not in lengths:
                path.replace(self._partial / path.name)
        for artifact_id, length in lengths.items():
            path = self.path(artifact_id)
            if not path.exists() or path.stat().st_size != length:
                self._demote(artifact_id)

    @contextmanager
    def working_in(self, files: WorkingFiles) -> Iterator[None]:
        """For the daemon's life."""
        self._working = files
        try:
            yield
        finally:
            self._working = None
            files.close()
            with suppress(OSError):  # the next daemon does that too
                self._remove_links()

    @property
    def _unsynced(self) -> dict[str, Descriptor]:
        return self._working.descriptors if self._working else {}

    def _add_durable(self, path: Path, descriptor: Descriptor) -> None:
        path.chmod(0o444)
        sync(path)
        with self._names_lock:
            path.replace(self.path(descriptor.id))
            sync(self._whole)
            self._record(descriptor)
            self.holds.condemned.discard(descriptor.id)
            self._remove_working([descriptor.id])

    def _add_working(self, working: WorkingFiles, path: Path, descriptor: Descriptor) -> None:
        with self._names_lock:
            self.holds.condemned.discard(descriptor.id)
            if not self.has(descriptor.id):
                link = self.path(descriptor.id)
                link.unlink(missing_ok=True)
                link.symlink_to(path.with_name(descriptor.id))
                working.add(path, descriptor)

    def _remove_working(self, artifact_ids: Collection[str]) -> None:
        for artifact_id in artifact_ids:
            if self._working:
                self._working.remove(artifact_id)

    def _remove_links(self) -> None:
        for path in self._whole.iterdir():
            if path.is_symlink() and not self.is_durable(path.name):
                path.unlink()

    def _record(self, descriptor: Descriptor) -> None:
        with self._db.transaction() as db:
            row = (descriptor.id, descriptor.length, descriptor.encode())
            db.execute("INSERT OR IGNORE INTO artifacts (id, length, descriptor) VALUES (?, ?, ?)", row)
            places = zip(descriptor.chunks, descriptor.offsets, strict=True)
            rows = ((chunk.hash, descriptor.id, offset) for chunk, offset in places)
            db.executemany("INSERT OR IGNORE INTO chunks VALUES (?, ?, ?)", rows)

    def _unlink(self, artifact_ids: Collection[str]) -> None:
        for artifact_id in artifact_ids:
            self.path(artifact_id).unlink(missing_ok=True)

    def _forget(self, artifact_ids: Collection[str]) -> None:
        durable = [(id_,) for id_ in artifact_ids if id_ not in self._unsynced]
        self._remove_working(artifact_ids)
        with self._db.transaction() as db:
            db.executemany("DELETE FROM artifacts WHERE id = ?", durable)
        with self._lock:
            for artifact_id in artifact_ids:
                self._descriptors.pop(artifact_id, None)

    def _demote(self, artifact_id: str) -> None:
        with self._names_lock:
            working = self._unsynced.get(artifact_id)
            length = self._db.value("SELECT length FROM artifacts WHERE id = ?", artifact_id)
            if (length := working.length if working else length) is None:
                return  # pruned while it was being read
            self._forget([artifact_id])
            if self.path(artifact_id).exists():
                self.path(artifact_id).replace(self._partial / artifact_id)
            self._unlink([artifact_id])
        with self._lock:
            self._damaged.append(ArtifactRef(id=artifact_id, length=length))


class Download:
    """A file being filled with verified chunks, which are served on as they arrive."""

    def __init__(
        self, artifacts: Artifacts, descriptor: Descriptor, path: Path, under_way: dict[str, "Download"]
    ) -> None:
        self.descriptor = descriptor
        self._artifacts = artifacts
        self._path = path
        self._under_way = under_way
        self._held: set[int] = set()
        if path.exists():
            path.chmod(0o644)
            places = enumerate(zip(descriptor.offsets, descriptor.chunks, strict=True))
            self._held = {index for index, place in places if _read_verified(path, *place)}
        path.touch()
        os.truncate(path, descriptor.length)
        under_way[descriptor.id] = self

    def missing(self) -> list[int]:
        return [index for index in range(len(self.descriptor.chunks)) if index not in self._held]

    def read(self, index: int) -> bytes | None:
        if index not in self._held:
            return None
        return _read_verified(self._path, self.descriptor.offsets[index], self.descriptor.chunks[index])

    def write(self, index: int, data: bytes) -> None:
        chunk = self.descriptor.chunks[index]
        if len(data) != chunk.length or blake3(data).hexdigest() != chunk.hash:
            raise Refusal(
                "bad_chunk", f"Chunk {index} of artifact {short(self.descriptor.id)} has the wrong hash."
            )
        with self._path.open("r+b") as file:
            file.seek(self.descriptor.offsets[index])
            file.write(data)
        self._held.add(index)

    def flush(self) -> None:
        sync(self._path)

    def finish(self) -> None:
        assert not self.missing()
        self._artifacts.add(self._path, self.descriptor)

    def close(self) -> None:
        """Stop serving from it. If it is unfinished, its chunks stay on disk for the next attempt."""
        self._under_way.pop(self.descriptor.id, None)
