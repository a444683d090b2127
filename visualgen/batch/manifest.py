"""What a data set holds, kept true through any crash. docs/guides/data-sets.md describes the format.

A result goes into the journal first and into its file second. So a file that exists has its
receipt, and a row is done exactly when both are there.
"""

import contextlib
import json
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from visualgen.batch.rows import Row
from visualgen.client.results import Result
from visualgen.errors import RequestError, quote
from visualgen.files import remove_partial_files, write_atomically

FORMAT = 1
MANIFEST, RETIRED, JOURNAL = "manifest.jsonl", "retired.jsonl", ".journal.jsonl"
Entry = dict[str, Any]


def read_entries(path: Path) -> Iterator[Entry]:
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            entry = None
            with contextlib.suppress(ValueError):
                entry = json.loads(line)
            if not line.strip() or (entry is None and path.name == JOURNAL):  # a kill may cut a journal's line short
                continue
            if not isinstance(entry, dict) or not {"format", "key", "status", "file", "bytes"} <= entry.keys():
                raise RequestError(
                    f"line {number} of {path} is not from visualgen batch: mend it, or pass another --out"
                )
            if entry["format"] != FORMAT:
                raise RequestError(f"{path} has format {quote(entry['format'])}, and this visualgen reads {FORMAT}")
            yield entry


def as_lines(entries: list[Entry]) -> bytes:
    return "".join(json.dumps(entry) + "\n" for entry in entries).encode()


def describe(row: Row) -> Entry:
    """The part of an entry that the table decides."""
    return {
        "format": FORMAT,
        "row": row.number,
        "line": row.line,
        "key": row.key,
        "prompt": row.fields.get("prompt"),
        "seed": row.fields.get("seed"),
        "image": row.image and str(row.image),
        "labels": row.labels,
    }


def unmade(row: Row, status: str, error: str | None) -> Entry:
    return (
        describe(row)
        | {"status": status, "error": error}
        | dict.fromkeys(("file", "bytes", "flags", "model", "receipt"))
    )


class Manifest:
    """Reads what earlier runs left in `folder`. Nothing is written until `save` or `finish`."""

    def __init__(self, folder: Path, rows: list[Row]) -> None:
        self.folder, self._lock = folder, threading.Lock()
        earlier = (entry for name in (RETIRED, MANIFEST, JOURNAL) for entry in read_entries(folder / name))
        made = {entry["key"]: entry for entry in earlier if entry["status"] == "done" and self._holds(entry)}
        self.entries = [
            made.pop(row.key) | describe(row)
            if row.key in made
            else unmade(row, "invalid" if row.problem else "pending", row.problem)
            for row in rows
        ]
        self.retired = list(made.values())  # made for rows that the table no longer has

    def _holds(self, entry: Entry) -> bool:
        path = self.folder / str(entry["file"])
        return path.is_file() and path.stat().st_size == entry["bytes"]

    def having(self, *statuses: str) -> list[Entry]:
        return [entry for entry in self.entries if entry["status"] in statuses]

    def mark(self, row: Row, status: str, error: str | None) -> None:
        self.entries[row.number - 1] = unmade(row, status, error)

    def finish(self, row: Row, result: Result, flags: list[str] | None, model: dict[str, Any]) -> None:
        name = f"files/{row.file_name(result.format)}"
        made = {"file": name, "bytes": len(result.data), "flags": flags, "model": model, "receipt": result.receipt}
        entry = unmade(row, "done", None) | made
        with self._lock:
            with (self.folder / JOURNAL).open("ab") as journal:
                journal.write(b"\n" + as_lines([entry]))  # on a line of its own, even after one that was cut short
                journal.flush()
                os.fsync(journal.fileno())
            write_atomically(self.folder / name, result.data)
            self.entries[row.number - 1] = entry

    def save(self) -> None:
        """Folds the journal in. Whatever is made stands in one of the three files at every moment."""
        with self._lock:
            retired = self.folder / RETIRED
            if (
                self.retired
            ):  # those that have come back into the table leave this file only after the manifest has them
                both = {entry["key"]: entry for entry in (*read_entries(retired), *self.retired)}
                write_atomically(retired, as_lines(list(both.values())))
            write_atomically(self.folder / MANIFEST, as_lines(self.entries))
            if self.retired:
                write_atomically(retired, as_lines(self.retired))
            else:
                retired.unlink(missing_ok=True)
            (self.folder / JOURNAL).unlink(missing_ok=True)
            for folder in (self.folder, self.folder / "files"):
                remove_partial_files(folder)
