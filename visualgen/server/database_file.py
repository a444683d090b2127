"""Notices that an open database's files have been deleted or moved, and writes them again.

SQLite goes on committing to a deleted file without a word, and all that is lost when the process ends.
"""

import contextlib
import sqlite3
from pathlib import Path
from typing import NamedTuple

from visualgen.server.worker import StorageError


class FileId(NamedTuple):
    disk: int
    inode: int


NO_SUCH_FILE = FileId(-1, -1)


class DatabaseFiles(NamedTuple):
    """The files that a database's path leads to. None stands for a missing one."""

    main: FileId | None
    journal: FileId | None


def journal_path(database: Path) -> Path:
    return database.with_name(f"{database.name}-wal")


def file_id(path: Path) -> FileId | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return FileId(status.st_dev, status.st_ino)


def find_files(database: Path) -> DatabaseFiles:
    return DatabaseFiles(file_id(database), file_id(journal_path(database)))


def write_again(connection: sqlite3.Connection, database: Path, opened: DatabaseFiles) -> None:
    """Put a copy of the connection's database at its path, or raise StorageError if that is not safe."""
    assert opened.main
    if file_id(database) not in (None, opened.main):
        raise StorageError("another database has taken the place of its own")
    nearest = next(folder for folder in database.parents if folder.exists())
    if nearest.stat().st_dev != opened.main.disk:  # a copy would land on the disk beneath, and be hidden or lost
        raise StorageError("its disk is no longer mounted")

    database.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    copy = database.with_name(f"{database.name}.partial")
    try:
        copy.unlink(missing_ok=True)
        with contextlib.closing(sqlite3.connect(copy)) as target:
            connection.backup(target)
        journal_path(database).unlink(missing_ok=True)  # it must not be played into the copy
        copy.replace(database)
    finally:
        copy.unlink(missing_ok=True)
