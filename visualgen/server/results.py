"""Finished files and their receipts, kept under --storage."""

import json
import logging
import re
import secrets
import sqlite3
import time
from dataclasses import dataclass
from pathlib import Path

from visualgen.errors import RequestError, quote
from visualgen.files import remove_partial_files, write_atomically
from visualgen.request.receipt import ReceiptJson
from visualgen.server.database import Database, StorageError
from visualgen.server.worker import Made

log = logging.getLogger(__name__)

OURS = re.compile(r"(image|video)_[0-9a-f]{32}_\d\.\w+")
EXPIRED_AT_ONCE = 200


def new_id(kind: str) -> str:
    """Ids sort by age, so a list can go on after one that has been deleted."""
    return f"{kind}_{time.time_ns() // 1000:014x}{secrets.token_hex(9)}"


def not_found(kind: str, id: str) -> RequestError:
    return RequestError(f"{kind} {quote(id)} not found: it never existed, was deleted, or has expired", status=404)


@dataclass(frozen=True)
class Kept:
    path: Path
    receipt: ReceiptJson


class Results:
    def __init__(self, database: Database, folder: Path) -> None:
        self._database, self._folder = database, folder
        if database.is_new and folder.is_dir() and any(OURS.fullmatch(path.name) for path in folder.iterdir()):
            aside = folder.rename(folder.with_name(f"{folder.name}-{time.time_ns()}"))
            log.warning("The storage has results but no database, so they were moved to %s", aside)
        folder.mkdir(mode=0o700, exist_ok=True)
        remove_partial_files(folder)
        known = {row["file"] for row in database.select("SELECT file FROM results")}
        for path in folder.iterdir():  # a file is written before its row, and a kill may come between
            if OURS.fullmatch(path.name) and path.name not in known:
                path.unlink()

    def write(self, owner: str, position: int, made: Made) -> Path:
        try:
            return write_atomically(self._folder / f"{owner}_{position}.{made.format}", made.data)
        except OSError as error:
            raise StorageError(f"the server's storage failed: {error.strerror}") from None

    @staticmethod
    def record(connection: sqlite3.Connection, owner: str, position: int, made: Made, path: Path | None) -> None:
        row = (made.receipt["id"], owner, position, time.time(), path and path.name, json.dumps(made.receipt))
        connection.execute("INSERT INTO results VALUES (?, ?, ?, ?, ?, ?)", row)

    def keep(self, owner: str, position: int, made: Made, *, with_file: bool) -> Path | None:
        """The result of a synchronous request."""
        path = self.write(owner, position, made) if with_file else None
        try:
            with self._database.transaction() as connection:
                self.record(connection, owner, position, made, path)
        except StorageError:
            if path:
                path.unlink(missing_ok=True)
            raise
        return path

    def find(self, kind: str, owner: str, position: int = 0) -> Kept:
        query = "SELECT file, receipt FROM results WHERE owner = ? AND position = ? AND file IS NOT NULL"
        if row := self._database.first(query, owner, position):
            return Kept(self._folder / row["file"], json.loads(row["receipt"]))
        raise not_found(kind, owner)

    def receipt(self, id: str) -> str:
        if row := self._database.first("SELECT receipt FROM results WHERE receipt_id = ?", id):
            return row["receipt"]
        raise not_found("ReceiptJson", id)

    def remove(self, owner: str) -> bool:
        """A job, or a synchronous request's results."""
        with self._database.transaction(durable=True) as connection:
            return self._remove(connection, owner)

    def remove_some_older_than(self, moment: float) -> bool:
        """Whether there were any. Unfinished jobs stay, however old."""
        query = """SELECT owner FROM results WHERE created_at < ?
                   UNION ALL SELECT id FROM jobs WHERE completed_at < ? LIMIT ?"""
        with self._database.transaction() as connection:
            expired = connection.execute(query, (moment, moment, EXPIRED_AT_ONCE)).fetchall()
            for (owner,) in expired:
                self._remove(connection, owner)
        return bool(expired)

    def _remove(self, connection: sqlite3.Connection, owner: str) -> bool:
        """Files go first: on a full disk that makes room for the rest."""
        for row in connection.execute("SELECT file FROM results WHERE owner = ? AND file IS NOT NULL", (owner,)):
            (self._folder / row["file"]).unlink(missing_ok=True)
        results = connection.execute("DELETE FROM results WHERE owner = ?", (owner,)).rowcount
        return bool(results + connection.execute("DELETE FROM jobs WHERE id = ?", (owner,)).rowcount)
