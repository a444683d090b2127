"""The SQLite file under --storage: its format, its lock and its transactions. docs/reference/server.md describes it."""

import contextlib
import sqlite3
import threading
from collections.abc import Iterator
from pathlib import Path

from visualgen.errors import ServerError

FORMAT = 1
SCHEMA = f"""
BEGIN;
CREATE TABLE jobs (
    id TEXT PRIMARY KEY,
    status TEXT NOT NULL DEFAULT 'queued',  -- or completed, or failed
    created_at REAL NOT NULL,
    completed_at REAL,
    starts INTEGER NOT NULL DEFAULT 0,
    deaths INTEGER NOT NULL DEFAULT 0,      -- of the worker, while it ran this job
    fingerprint TEXT NOT NULL,
    format TEXT NOT NULL,
    error TEXT,                             -- JSON
    summary TEXT NOT NULL,                  -- JSON: the part of the job object that never changes
    plan TEXT NOT NULL                      -- JSON
);
CREATE INDEX jobs_by_age ON jobs (completed_at);
CREATE TABLE first_frames (
    id TEXT PRIMARY KEY REFERENCES jobs ON DELETE CASCADE,
    pixels BLOB NOT NULL                    -- RGB bytes, row by row, at the plan's size
);
CREATE TABLE results (
    receipt_id TEXT PRIMARY KEY,
    owner TEXT NOT NULL,                    -- the id of a job, or of a synchronous request
    position INTEGER NOT NULL,
    created_at REAL NOT NULL,
    file TEXT,                              -- its name in files/, unless it left in the reply
    receipt TEXT NOT NULL                   -- JSON
);
CREATE INDEX results_by_owner ON results (owner);
CREATE INDEX results_by_age ON results (created_at);
PRAGMA user_version = {FORMAT};
COMMIT;
"""


class StorageError(ServerError):
    pass


class Database:
    def __init__(self, folder: Path) -> None:
        self.folder, self._lock = folder.expanduser().absolute(), threading.RLock()
        path = self.folder / "jobs.sqlite3"
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # prompts are private
            self._connection = sqlite3.connect(path, timeout=0, check_same_thread=False)
            self._connection.row_factory = sqlite3.Row
            # The lock keeps a second server out, and ends with this process however that ends.
            self._connection.executescript(
                "PRAGMA locking_mode = EXCLUSIVE; PRAGMA foreign_keys = ON; BEGIN EXCLUSIVE; END"
            )
            (found,) = self._connection.execute("PRAGMA user_version").fetchone()
            if found > FORMAT:
                raise StorageError(f"{path} has format {found}, and this visualgen reads {FORMAT}: upgrade it")
            self._connection.execute("PRAGMA journal_mode = WAL")
            self.is_new = not found
            if self.is_new:
                self._connection.executescript(SCHEMA)
        except (OSError, sqlite3.Error) as error:
            cause = "another server is using it" if "locked" in str(error) else error
            raise StorageError(f"cannot open {path}: {cause}. Pass another --storage") from None

    @contextlib.contextmanager
    def transaction(self, *, durable: bool = False) -> Iterator[sqlite3.Connection]:
        """Any commit survives kill -9. A durable one also waits for the disk, and so survives a power cut."""
        try:
            with self._lock, self._connection:
                self._connection.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
                yield self._connection
        except (OSError, sqlite3.OperationalError) as error:
            raise StorageError(f"the server's storage failed: {error}") from None

    def select(self, query: str, *values: object) -> list[sqlite3.Row]:
        with self.transaction() as connection:
            return connection.execute(query, values).fetchall()

    def first(self, query: str, *values: object) -> sqlite3.Row | None:
        return next(iter(self.select(query, *values)), None)

    def close(self) -> None:
        with self._lock:
            self._connection.close()
