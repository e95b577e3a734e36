"""A dataset as numbered, compressed blocks in one SQLite file, so that any format can be read in any order.

The first blocks are written at once. A process of its own writes the rest while training goes on, which
also checks every record long before training would meet it.
"""

import json
import os
import sqlite3
import subprocess
import sys
import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path

from blake3 import blake3

from p2pd.core.canonical import Record, digest
from p2pd.core.config import DataSettings
from p2pd.core.errors import P2pdError, UsageError
from p2pd.core.records import LOTS
from p2pd.core.text import printable
from p2pd.data.dataset import Dataset
from p2pd.data.examples import Example

_BLOCKS_A_COMMIT = 512
_POLL_S = 0.02
_VERSION = 2  # a spool of another version is written anew
_SCHEMA = """
PRAGMA page_size = 32768; PRAGMA journal_mode = WAL;
CREATE TABLE blocks (number INTEGER PRIMARY KEY, examples BLOB NOT NULL);
CREATE TABLE state (record TEXT NOT NULL);
INSERT INTO state VALUES ('');
"""


class SpoolState(Record):
    """What the writer tells the readers: which data this is, how far it has got, and why it stopped."""

    source: str  # changes with any file's path, size or time, and with the settings
    block_characters: int
    identity: str = ""  # equal on nodes that hold the same dataset
    blocks: int = 0
    complete: bool = False
    skipped: int = 0
    empty: int = 0
    refusal: tuple[str, str] | None = None  # what is wrong with the data, and the remedy
    failure: str | None = None  # why writing stopped; unlike a refusal, worth another try

    @property
    def all_blocks(self) -> int:
        """Until the writer has got to the end, guessed from the size of the files."""
        size_bytes = 0 if self.complete else int(self.identity.partition("+")[2] or 0)
        return max(self.blocks, size_bytes // self.block_characters)


def block_characters(sequence_length: int) -> int:
    """A block holds a few rows: enough for most to be unbroken text, few enough to mix a batch."""
    return max(1024, 8 * sequence_length)


class Spool(AbstractContextManager["Spool"]):
    """The reading end. Each rank has its own."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._db = sqlite3.connect(file, timeout=60, check_same_thread=False)  # one thread at a time reads
        self.state = self._look()

    def __exit__(self, *_: object) -> None:
        self._db.close()

    def block(self, number: int) -> list[Example] | None:
        """Waits until it is written. None if the data ends before it."""
        while not self.state.complete:
            self.state = self._look()
            if number < self.state.blocks:
                break
            time.sleep(_POLL_S)
        if number >= self.state.blocks:
            return None
        try:
            (packed,) = self._db.execute("SELECT examples FROM blocks WHERE number = ?", (number,)).fetchone()
            return [Example(*each) for each in json.loads(zlib.decompress(packed))]
        except (sqlite3.DatabaseError, zlib.error, TypeError) as error:
            self._file.unlink(missing_ok=True)
            raise P2pdError(
                "spool_damaged", f"{self._file} was damaged: {error}.", "It is made anew."
            ) from None

    def _look(self) -> SpoolState:
        state = _state(self._db)
        if state.refusal:
            raise UsageError("bad_data", *state.refusal)
        if state.failure:
            raise _write_failed(self._file, state.failure)
        return state


@contextmanager
def spooling(dataset: Dataset, file: Path, characters: int) -> Iterator[None]:
    """Have `file` hold `dataset`, or be on its way to that. What an earlier call wrote is kept."""
    stamps = [(ascii(str(path)), path.stat().st_size, path.stat().st_mtime_ns) for path in dataset.files]
    settings = dataset.settings.model_dump_json(include=set(DataSettings.model_fields))
    source = digest("spool", [_VERSION, stamps, settings, characters])
    fresh = SpoolState(source=source, block_characters=characters)
    try:
        with closing(_opened(file, fresh)) as db:
            state = _save(db, _state(db).replace(failure=None))
            if not state.identity:
                state = _write(db, dataset, limit=LOTS)
    except sqlite3.OperationalError as error:
        raise _write_failed(file, str(error)) from None
    if state.refusal:
        raise UsageError("bad_data", *state.refusal)
    if state.complete:
        yield
        return
    arguments = [str(file), settings, dataset.pattern, dataset.held_out or ""]
    command = [sys.executable, "-P", "-m", __name__, *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as writer:
        threading.Thread(target=_watch, args=(writer, file), daemon=True).start()
        yield


def _watch(writer: subprocess.Popen[bytes], file: Path) -> None:
    """Readers would else wait for ever on a writer that has died."""
    if code := writer.wait():
        try:
            with closing(sqlite3.connect(file, timeout=60)) as db:
                _save(db, _state(db).replace(failure=f"its writer ended with code {code}"))
        except sqlite3.OperationalError as error:
            print(_write_failed(file, str(error)), file=sys.stderr, flush=True)
            os._exit(1)  # with the disk full, there is no other way to tell them


def _opened(file: Path, fresh: SpoolState) -> sqlite3.Connection:
    db = sqlite3.connect(file, timeout=60)
    try:
        if _state(db).source == fresh.source:
            return db
    except (sqlite3.DatabaseError, ValueError, TypeError):
        pass  # new, damaged, or from another release
    db.close()
    for ending in ("", "-wal", "-shm"):
        Path(f"{file}{ending}").unlink(missing_ok=True)
    file.touch(mode=0o600)  # the home's group may not be meant to read the data
    db = sqlite3.connect(file, timeout=60)
    db.executescript(_SCHEMA)
    _save(db, fresh)
    return db


def _write(db: sqlite3.Connection, dataset: Dataset, limit: int | None = None) -> SpoolState:
    """Add the blocks that are missing. With a limit, this is the start, which also gives the identity."""
    db.execute("PRAGMA synchronous = NORMAL")
    state, hasher, count = _state(db), blake3(), 0

    def progress(**changes: object) -> SpoolState:
        found = dataset.summary
        return state.replace(blocks=count, skipped=found.skipped, empty=found.empty, **changes)

    try:
        for count, block in enumerate(dataset.blocks(state.block_characters), 1):
            if count <= state.blocks:
                continue
            db.execute("INSERT INTO blocks VALUES (?, ?)", (count - 1, zlib.compress(_as_json(block), 1)))
            if limit:
                hasher.update(_as_json([example.identity for example in block]))
                if count == limit:
                    # The rest is not read yet, so its size has to stand for it.
                    return _save(db, progress(identity=f"{hasher.hexdigest()}+{dataset.size_bytes}"))
            elif count % _BLOCKS_A_COMMIT == 0:
                _save(db, progress())
    except UsageError as error:
        if limit:
            raise
        db.rollback()
        if error.message.startswith("Cannot read"):  # mending that changes no file's time
            return _save(db, _state(db).replace(failure=printable(error.message).rstrip(".")))
        return _save(db, _state(db).replace(refusal=(printable(error.message), error.remedy)))
    return _save(db, progress(complete=True, identity=state.identity or hasher.hexdigest()))


def _as_json(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


def _state(db: sqlite3.Connection) -> SpoolState:
    return SpoolState.model_validate_json(db.execute("SELECT record FROM state").fetchall()[0][0])


def _save(db: sqlite3.Connection, state: SpoolState) -> SpoolState:
    db.execute("UPDATE state SET record = ?", (state.model_dump_json(),))
    db.commit()
    return state


def _write_failed(file: Path, cause: str) -> P2pdError:
    return P2pdError(
        "spool_failed",
        f"Cannot copy the data to {file}: {cause}.",
        "Check that its disk has room for about half of the data's uncompressed size.",
    )


def _write_the_rest(file: str, settings: str, pattern: str, held_out: str) -> None:
    def leave_with_the_learner() -> None:
        os.read(0, 1)
        os._exit(0)

    os.nice(10)  # loading the model comes first
    threading.Thread(target=leave_with_the_learner, daemon=True).start()
    try:
        with closing(sqlite3.connect(file, timeout=60)) as db:
            _write(db, Dataset(pattern, DataSettings.model_validate_json(settings), held_out))
    except (sqlite3.OperationalError, UsageError) as error:
        sys.exit(f"Cannot copy the data to {file}: {error}")


if __name__ == "__main__":
    _write_the_rest(*sys.argv[1:])
