"""The folder under --storage: a SQLite database, finished files in files/, and unfinished work in media/.

A file is always written before the row that names it. So a kill can leave a file without a row, which the next start
removes, but no job without its media.
"""

import contextlib
import errno
import io
import json
import logging
import os
import re
import secrets
import shutil
import sqlite3
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from visualgen.errors import RequestError, quote
from visualgen.files import remove_partial_files, write_atomically
from visualgen.request.receipt import ReceiptJson
from visualgen.server.database_file import NO_SUCH_FILE, DatabaseFiles, find_files, write_again
from visualgen.server.storage_format import CREATE_KEYS_TABLE, CREATE_TABLES, FORMAT, upgrade_from_format_1
from visualgen.server.stored_modes import CLIP_SUFFIX, JobMedia
from visualgen.server.worker import StorageError, WorkerOutput

log = logging.getLogger(__name__)

# Only what has one of these names is ours to remove.
RESULT_FILE_NAME = re.compile(r"(image|video)_[0-9a-f]{32}_\d\.\w+")
MEDIA_FOLDER_NAME = re.compile(r"video_[0-9a-f]{32}")
EXPIRY_BATCH_SIZE = 200


@dataclass(frozen=True)
class StoredResult:
    path: Path
    receipt: ReceiptJson


def new_id(kind: str) -> str:
    """Make an id that sorts by age, so that a list can go on after one that has been deleted."""
    microseconds = time.time_ns() // 1000
    return f"{kind}_{microseconds:014x}{secrets.token_hex(9)}"


def not_found(kind: str, id: str) -> RequestError:
    return RequestError(
        f"{kind} {quote(id)} not found: it was deleted, has expired, or was never on this server", status=404
    )


def sync_folder(folder: Path) -> None:
    """Wait until the names in a folder are on the disk, where a power cut cannot take them."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def move_aside_if_used(folder: Path, our_names: re.Pattern[str]) -> None:
    """Rename a folder of ours that has lost its database. Otherwise all in it would be removed as orphans."""
    if folder.is_dir() and any(our_names.fullmatch(path.name) for path in folder.iterdir()):
        aside = folder.rename(folder.with_name(f"{folder.name}-{time.time_ns()}"))
        log.warning("The storage has files but no database, so they were moved to %s", aside)


def connect_alone(database: Path) -> sqlite3.Connection:
    """Open a database with a lock, which keeps a second server out and ends with this process however that ends."""
    connection = sqlite3.connect(database, timeout=0, check_same_thread=False)
    connection.row_factory = sqlite3.Row
    try:
        connection.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; END")
    except sqlite3.Error:
        connection.close()
        raise
    return connection


def media_file_name(name: str) -> str:
    return name if name.endswith(CLIP_SUFFIX) else f"{name}.npy"


def as_npy(array: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return buffer.getvalue()


class Storage:
    """Opens a storage folder, creating or upgrading it if need be, and keeps other servers out until `close`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.expanduser().absolute()
        self._database = self.folder / "jobs.sqlite3"
        self._files = self.folder / "files"
        self._media = self.folder / "media"
        self._lock = threading.RLock()
        self.problem: str | None = None  # why nothing can be stored, as `keep_in_place` last found
        with contextlib.ExitStack() as on_failure:
            try:
                self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # prompts are private
                self._check_folders()
                self._connection = connect_alone(self._database)
                on_failure.callback(self._connection.close)
                self._open()
                self._opened_files = find_files(self._database)
            except (OSError, sqlite3.Error) as error:
                cause = "another server is using it" if "locked" in str(error) else error
                raise StorageError(f"cannot open {self._database}: {cause}. Pass another --storage") from None
            on_failure.pop_all()

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    def keep_in_place(self) -> None:
        """Make sure that the next server will find the database: write it again if it has gone, or raise."""
        with self._lock:
            try:
                if find_files(self._database) != self._opened_files:
                    self._put_back()
                self._check_folders()
            except (OSError, sqlite3.Error, StorageError) as error:
                cause = error.strerror if isinstance(error, OSError) else error
                problem = f"the server's storage cannot be used: {cause}"
                if problem != self.problem:
                    log.error("No job is accepted, as %s (%s)", problem, self.folder)
                self.problem = problem
                raise StorageError(problem) from None
            self.problem = None

    def _put_back(self) -> None:
        write_again(self._connection, self._database, self._opened_files)
        # If what follows fails, the next try must know the copy for ours, and must not take it for the open database.
        copy = find_files(self._database).main
        self._opened_files = DatabaseFiles(copy or self._opened_files.main, journal=NO_SUCH_FILE)
        connection = connect_alone(self._database)
        files = find_files(self._database)
        if copy is None or files.main != copy or files.journal is None:
            connection.close()
            if copy is None:  # SQLite has made an empty one
                self._database.unlink(missing_ok=True)
            raise StorageError("it is still being deleted")
        self._connection.close()
        self._connection = connection
        self._opened_files = files
        self._make_folders()
        log.warning(
            "%s was deleted or moved, and has been written again. Files that went with it are lost", self._database
        )

    def _check_folders(self) -> None:
        for folder in (self.folder, self._files, self._media):
            if folder.exists() and not os.access(folder, os.W_OK | os.X_OK):  # a missing one is made when it is needed
                raise PermissionError(errno.EACCES, f"this user may not write to {folder.name}/")

    def _make_folders(self) -> None:
        self._files.mkdir(mode=0o700, exist_ok=True)
        self._media.mkdir(mode=0o700, exist_ok=True)
        sync_folder(self.folder)

    def _open(self) -> None:
        """Create the tables, or upgrade them to the current format."""
        (found_format,) = self._connection.execute("PRAGMA user_version").fetchone()
        if found_format > FORMAT:
            raise StorageError(
                f"{self._database} has format {found_format}, and this visualgen reads formats up to {FORMAT}: "
                "upgrade visualgen, or pass another --storage"
            )
        self._connection.execute("PRAGMA journal_mode = WAL")

        if found_format == 0:  # a new database
            move_aside_if_used(self._files, RESULT_FILE_NAME)
            move_aside_if_used(self._media, MEDIA_FOLDER_NAME)
            self._connection.executescript(CREATE_TABLES)
        self._make_folders()
        if found_format == 1:
            self._upgrade()
        self._connection.execute(CREATE_KEYS_TABLE)
        self._remove_orphans()

    def _upgrade(self) -> None:
        self._remove_media_except(set())  # what an upgrade that was killed has left
        try:
            with self.transaction(durable=True) as connection:
                try:
                    upgrade_from_format_1(connection, self.write_media)
                    connection.execute(CREATE_KEYS_TABLE)
                except (StorageError, sqlite3.Error):
                    self._remove_media_except(set())  # nothing is committed, so give a full disk its room back
                    raise
        except StorageError as error:
            raise StorageError(
                f"cannot upgrade {self._database} from format 1, but no job is lost. Start again once this is "
                f"mended: {error}"
            ) from None
        log.info("Upgraded the storage from format 1 to format %d", FORMAT)

    def _remove_orphans(self) -> None:
        """Remove the files that a kill has left without a row."""
        remove_partial_files(self._files)
        known_files = {row["file"] for row in self.select("SELECT file FROM results")}
        for path in self._files.iterdir():
            if RESULT_FILE_NAME.fullmatch(path.name) and path.name not in known_files:
                path.unlink()
        unfinished = {row["id"] for row in self.select("SELECT id FROM jobs WHERE completed_at IS NULL")}
        self._remove_media_except(unfinished)

    def _remove_media_except(self, job_ids: set[str]) -> None:
        for path in self._media.iterdir():
            if MEDIA_FOLDER_NAME.fullmatch(path.name) and path.name not in job_ids:
                self.remove_media(path.name)

    @contextlib.contextmanager
    def transaction(self, *, durable: bool = False) -> Iterator[sqlite3.Connection]:
        """Commit when the block ends, or roll back if it raises.

        Any commit survives kill -9. A durable one also waits for the disk, and so survives a power cut.
        """
        try:
            with self._lock, self._connection:
                self._connection.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
                yield self._connection
        except (OSError, sqlite3.OperationalError) as error:
            raise StorageError(f"the server's storage failed: {error}") from None

    def select(self, query: str, *values: object) -> list[sqlite3.Row]:
        with self.transaction() as connection:
            return connection.execute(query, values).fetchall()

    def select_one(self, query: str, *values: object) -> sqlite3.Row | None:
        rows = self.select(query, *values)
        return rows[0] if rows else None

    def write_media(self, job_id: str, media: JobMedia) -> None:
        """Write all of a job's media or none, and wait for the disk."""
        if not media:
            return
        folder = self._media / job_id
        try:
            for name, content in media.items():
                data = content if isinstance(content, bytes) else as_npy(content)
                write_atomically(folder / media_file_name(name), data)
            sync_folder(folder)
            sync_folder(self._media)
        except OSError as error:
            self.remove_media(job_id)
            raise StorageError(f"the server's storage failed: {error.strerror}") from None

    def has_media(self, job_id: str, media: JobMedia) -> bool:
        return all((self._media / job_id / media_file_name(name)).exists() for name in media)

    def read_media(self, job_id: str, name: str) -> np.ndarray | bytes:
        path = self._media / job_id / media_file_name(name)
        try:
            return path.read_bytes() if name.endswith(CLIP_SUFFIX) else np.load(path, allow_pickle=False)
        except (OSError, ValueError, EOFError):
            raise StorageError(
                f"the job's input, media/{job_id}/{path.name}, is missing from the server's storage or is damaged: "
                "send the request again"
            ) from None

    def chunk_folder(self, owner: str) -> Path:
        """Return where a job or a synchronous request keeps its finished chunks. They go with its media."""
        return self._media / owner / "chunks"

    def remove_chunks(self, owner: str) -> None:
        shutil.rmtree(self.chunk_folder(owner), ignore_errors=True)

    def remove_media(self, job_id: str) -> None:
        """Remove a job's media and chunks. Whatever cannot be removed now is an orphan for the next start."""
        shutil.rmtree(self._media / job_id, ignore_errors=True)

    def write_result_file(self, owner: str, position: int, output: WorkerOutput) -> Path:
        """Write a result's file. `owner` is the id of its job or request, and `position` counts a request's images."""
        try:
            self.keep_in_place()
            return write_atomically(self._files / f"{owner}_{position}.{output.format}", output.data)
        except OSError as error:
            raise StorageError(f"the server's storage failed: {error.strerror}") from None
        finally:
            if not isinstance(output.data, bytes):
                output.data.close()

    def save_result(self, owner: str, position: int, output: WorkerOutput, *, with_file: bool) -> Path | None:
        """Keep a synchronous request's receipt, and its file if that does not leave in the reply."""
        path = None
        if with_file:
            path = self.write_result_file(owner, position, output)
        try:
            with self.transaction() as connection:
                insert_result(connection, owner, position, output.receipt, path)
        except StorageError:
            if path:
                path.unlink(missing_ok=True)
            raise
        return path

    def find_result(self, kind: str, owner: str, position: int = 0) -> StoredResult:
        """Find a result that has a file. `kind` is what a 404 calls it."""
        row = self.select_one(
            "SELECT file, receipt FROM results WHERE owner = ? AND position = ? AND file IS NOT NULL", owner, position
        )
        if row is None:
            raise not_found(kind, owner)
        return StoredResult(self._files / row["file"], json.loads(row["receipt"]))

    def find_receipt(self, receipt_id: str) -> str:
        """Return a receipt as JSON text."""
        row = self.select_one("SELECT receipt FROM results WHERE receipt_id = ?", receipt_id)
        if row is None:
            raise not_found("Receipt", receipt_id)
        return row["receipt"]

    def remove(self, owner: str) -> bool:
        """Remove a job or a synchronous request, with its results, and return whether there was one."""
        with self.transaction(durable=True) as connection:
            return self._remove_rows_and_results(connection, owner)

    def remove_expired(self, before: float) -> bool:
        """Remove some of what finished before a time, and return whether there was any. Unfinished jobs stay."""
        query = """SELECT owner FROM results WHERE created_at < ?
                   UNION ALL SELECT id FROM jobs WHERE completed_at < ? LIMIT ?"""
        with self.transaction() as connection:
            expired = connection.execute(query, (before, before, EXPIRY_BATCH_SIZE)).fetchall()
            for row in expired:
                self._remove_rows_and_results(connection, row["owner"])
        return bool(expired)

    def _remove_rows_and_results(self, connection: sqlite3.Connection, owner: str) -> bool:
        # The results' files go first: on a full disk, that makes room for the commit.
        for row in connection.execute("SELECT file FROM results WHERE owner = ? AND file IS NOT NULL", (owner,)):
            (self._files / row["file"]).unlink(missing_ok=True)
        results = connection.execute("DELETE FROM results WHERE owner = ?", (owner,)).rowcount
        jobs = connection.execute("DELETE FROM jobs WHERE id = ?", (owner,)).rowcount
        connection.execute("DELETE FROM job_keys WHERE job_id = ?", (owner,))
        return results + jobs > 0


def insert_result(
    connection: sqlite3.Connection, owner: str, position: int, receipt: ReceiptJson, path: Path | None
) -> None:
    file_name = path.name if path else None
    connection.execute(
        "INSERT INTO results (receipt_id, owner, position, created_at, file, receipt) VALUES (?, ?, ?, ?, ?, ?)",
        (receipt["id"], owner, position, time.time(), file_name, json.dumps(receipt)),
    )
