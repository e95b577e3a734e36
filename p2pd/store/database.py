"""The ledger's SQLite file: its schema, its version, and safe use from several threads."""

import errno
import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from p2pd.core.errors import P2pdError, UsageError, newer_format

# A ledger's version is its runs' protocol, so a release that cannot read its records refuses it untouched.
VERSION = 2

_SCHEMA = """
BEGIN;
CREATE TABLE facts (name TEXT PRIMARY KEY, record BLOB NOT NULL);
CREATE TABLE amendments (number INTEGER PRIMARY KEY, record BLOB NOT NULL);
CREATE TABLE heads (id TEXT PRIMARY KEY, round INTEGER NOT NULL, weights TEXT NOT NULL,
    adopted_at REAL, eval_loss REAL, pinned INTEGER NOT NULL DEFAULT 0, record BLOB NOT NULL);
CREATE INDEX heads_by_weights ON heads (weights);
CREATE INDEX pinned_heads ON heads (pinned) WHERE pinned;
CREATE INDEX heads_by_eval_loss ON heads (eval_loss, round) WHERE eval_loss IS NOT NULL;
CREATE TABLE chain (round INTEGER PRIMARY KEY, head TEXT NOT NULL REFERENCES heads,
    own_work INTEGER NOT NULL);
CREATE TABLE candidates (id TEXT PRIMARY KEY, round INTEGER NOT NULL, record BLOB NOT NULL);
CREATE TABLE counters (name TEXT PRIMARY KEY, value INTEGER NOT NULL);
CREATE TABLE artifacts (id TEXT PRIMARY KEY, length INTEGER NOT NULL, suspect INTEGER NOT NULL DEFAULT 0,
    descriptor BLOB NOT NULL);
CREATE TABLE chunks (hash TEXT NOT NULL, artifact TEXT NOT NULL REFERENCES artifacts ON DELETE CASCADE,
    offset INTEGER NOT NULL, PRIMARY KEY (hash, artifact)) WITHOUT ROWID;
CREATE INDEX chunks_by_artifact ON chunks (artifact);
CREATE TABLE events (number INTEGER PRIMARY KEY, fault INTEGER NOT NULL, record TEXT NOT NULL);
CREATE INDEX events_by_kind ON events (fault, number);
PRAGMA user_version = {version};
COMMIT;
"""


def damaged(path: Path, how: str) -> P2pdError:
    remedy = "Restore it from a backup, or join the run again in a new home."
    return P2pdError("ledger_damaged", f"{path} {how}.", remedy)


class Database:
    """One connection writes and another reads, so a read never waits for a commit's fsync."""

    def __init__(self, path: Path, version_if_new: int = VERSION) -> None:
        self._path = path
        self._write_lock = threading.Lock()
        self._read_lock = threading.Lock()
        with self._explained():
            self._writer = self._connect()
            version = self._writer.execute("PRAGMA user_version").fetchone()[0]
            if version > VERSION:
                self._writer.close()
                raise newer_format(str(path), version, VERSION)
            if version == 0:
                self._writer.execute("PRAGMA journal_mode = WAL")
                self._writer.executescript(_SCHEMA.format(version=version_if_new))
            self._writer.executescript("PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON")
            self._reader = self._connect()

    def close(self) -> None:
        with self._write_lock, self._read_lock:
            self._reader.close()
            self._writer.close()

    def rows(self, query: str, *values: Any) -> list[Any]:
        with self._read_lock, self._explained():
            return self._reader.execute(query, values).fetchall()

    def value(self, query: str, *values: Any) -> Any:
        rows = self.rows(query, *values)
        return rows[0][0] if rows else None

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """Commit whole and durably, or not at all. A full disk is an `OSError`, as it is for files."""
        with self._write_lock, self._explained(), self._writer:
            self._writer.execute("BEGIN IMMEDIATE")
            yield self._writer

    def write(self, statement: str, *values: Any) -> None:
        with self.transaction() as connection:
            connection.execute(statement, values)

    def copy_to(self, empty_file: Path) -> None:
        """As one file with no log beside it. The caller syncs it."""
        with self._write_lock, self._explained():
            self._writer.execute("VACUUM INTO ?", (empty_file.absolute().as_uri(),))

    def _connect(self) -> sqlite3.Connection:
        # With the daemon down there is no log file, and a user who may only read the home cannot make one.
        at_rest = not os.access(self._path.parent, os.W_OK) and not Path(f"{self._path}-wal").exists()
        uri = self._path.absolute().as_uri() + ("?immutable=1" if at_rest else "")
        return sqlite3.connect(uri, timeout=30, isolation_level=None, check_same_thread=False, uri=True)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
                number = errno.ENOSPC if code == sqlite3.SQLITE_FULL else errno.EIO
                raise OSError(number, str(error), str(self._path)) from error
            if code in (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY):
                raise UsageError(
                    "home_unreadable", f"Cannot open {self._path}: {error}.", "Run as the home's user."
                ) from None
            if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise damaged(self._path, f"is damaged: {error}") from None
            raise
