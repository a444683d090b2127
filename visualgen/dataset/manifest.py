"""A data set's manifest while it is being changed, kept true through any crash."""

import contextlib
import hashlib
import os
import threading
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from visualgen.dataset.entries import (
    ManifestEntry,
    MediaShape,
    ModelIdentity,
    RowStatus,
    read_entries,
    to_json_lines,
    without_infinities,
)
from visualgen.dataset.row import BatchRow
from visualgen.dataset.shards import Shard, check_same_shard
from visualgen.dataset.stored import (
    FILES,
    INPUTS,
    JOURNAL,
    MANIFEST,
    PAGE,
    RETIRED,
    SHEET,
    StoredEntries,
    without_result,
)
from visualgen.errors import RequestError
from visualgen.files import remove_partial_files, write_atomically
from visualgen.request.receipt import ReceiptJson

LOCK = ".lock"


class RowResult(NamedTuple):
    """What a server made for a row, once it is known to be whole."""

    data: bytes
    format: str
    receipt: ReceiptJson
    shape: MediaShape | None
    actions: bytes | None = None  # as a JSON file


def flags_of(entry: ManifestEntry) -> list[str] | None:
    """Return what the output check found. If stillness is meant, it is the clip that moves which gets a flag."""
    found = (entry.receipt or {}).get("flags")
    if found is None or not entry.expect_still or entry.mode == "image":
        return found
    if "frozen" in found:
        return [flag for flag in found if flag != "frozen"]
    return [*found, "moving"]


def entry_for(row: BatchRow, stored: ManifestEntry | None) -> ManifestEntry:
    """Join a row, as the table has it now, with what earlier runs left of it. A row that failed is pending again."""
    if stored is None:
        return ManifestEntry(**row.entry_fields(), status="invalid" if row.problem else "pending", error=row.problem)
    if stored.status not in ("done", "rejected"):
        stored = without_result(stored)
    now = row.entry_fields()
    if stored.history:
        now["seed"] = stored.seed
    entry = stored.model_copy(update=now)
    if entry.expect_still != stored.expect_still and entry.receipt:
        if entry.receipt.get("flags") is None:  # release 1 kept those of trtllm-serve's results in the entry alone
            entry.receipt["flags"] = stored.flags
        entry.flags = flags_of(entry)
    return entry


def outdated_scorers(entry: ManifestEntry, stored: ManifestEntry, *, rows_have_moved: bool) -> list[str]:
    """Name the scorers whose numbers an edit to the table may have made wrong."""
    labels = without_infinities(entry.labels)
    is_relabelled = any(labels.get(name) != value for name, value in stored.labels.items())
    row_has_changed = is_relabelled or entry.expect_still != stored.expect_still
    return [name for name, run in entry.scorers.items() if (rows_have_moved if run.compares_rows else row_has_changed)]


class Manifest:
    """An entry for each of `rows`, or if that is None for each row that the folder lists.

    Nothing is written until `save` or `finish`. A result goes into the journal first and into its file second. So a
    file that exists has its receipt, and a row is done exactly when both are there.
    """

    def __init__(self, folder: Path, rows: list[BatchRow] | None, shard: Shard | None = None) -> None:
        self.folder = folder
        self._lock = threading.Lock()
        stored = StoredEntries(folder)
        self.unscored_by_edits: set[int] = set()  # the numbers of rows that have lost scores
        self.dropped_scorers: set[str] = set()  # whose those were
        if rows is None:
            self.entries = stored.in_table_order()
        else:
            check_same_shard(shard, stored.in_table_order(), folder)
            self.entries = [entry_for(row, stored.by_key.get(row.key or "")) for row in rows]
            for entry in self.entries:
                entry.shard = None if shard is None else (shard.part, shard.parts)
            self._drop_outdated_scores(stored)
        self._places = {entry.row: place for place, entry in enumerate(self.entries)}
        keys = {entry.key for entry in self.entries}
        unlisted = (entry for key, entry in stored.by_key.items() if key not in keys)
        self.retired = [entry for entry in unlisted if entry.status == "done" or entry.history]
        self.newly_retired = sum(entry.status == "done" and entry.key not in keys for entry in stored.listed)

    def _drop_outdated_scores(self, stored: StoredEntries) -> None:
        places = {(entry.row, entry.key) for entry in self.entries}
        moved = any((entry.row, entry.key) not in places for entry in stored.listed if entry.scorers)
        for entry in self.entries:
            if entry.scorers:
                for name in outdated_scorers(entry, stored.by_key[str(entry.key)], rows_have_moved=moved):
                    entry.forget_scorer(name)
                    self.unscored_by_edits.add(entry.row)
                    self.dropped_scorers.add(name)

    def entry(self, row: int) -> ManifestEntry:
        return self.entries[self._places[row]]

    def replace(self, entry: ManifestEntry) -> None:
        self.entries[self._places[entry.row]] = entry

    def with_status(self, *statuses: RowStatus) -> list[ManifestEntry]:
        return [entry for entry in self.entries if entry.status in statuses]

    def mark(self, row: BatchRow, status: RowStatus, error: str) -> None:
        """Record why a row was not made."""
        self.replace(self.entry(row.number).model_copy(update={"status": status, "error": error}))

    def finish(self, row: BatchRow, result: RowResult, model: ModelIdentity) -> None:
        """Store a row's result. Any thread may call this."""
        entry = self.entry(row.number).model_copy(update={"status": "done", "seed": row.fields["seed"]})
        entry.file = f"{FILES}/{row.file_name(result.format)}"
        entry.bytes = len(result.data)
        entry.sha256 = hashlib.sha256(result.data).hexdigest()
        entry.model = model
        entry.receipt = result.receipt
        entry.shape = result.shape
        entry.flags = flags_of(entry)
        with self._lock:
            if result.actions:
                entry.actions_file = f"{entry.file}.actions.json"
                write_atomically(self.folder / entry.actions_file, result.actions)
            with (self.folder / JOURNAL).open("ab") as journal:
                journal.write(b"\n" + to_json_lines([entry]))  # on its own line, even after one that was cut short
                journal.flush()
                os.fsync(journal.fileno())
            write_atomically(self.folder / entry.file, result.data)
            self.replace(entry)

    def save(self) -> None:
        """Fold the journal into the manifest. At every moment, each result is listed in one of the three files."""
        retired_path = self.folder / RETIRED
        with self._lock:
            if self.retired:
                # A result joins this file before the manifest drops it, and leaves only after the manifest has it.
                old_and_new = {entry.key: entry for entry in (*read_entries(retired_path), *self.retired)}
                write_atomically(retired_path, to_json_lines(old_and_new.values()))
            write_atomically(self.folder / MANIFEST, to_json_lines(self.entries))
            if self.retired:
                write_atomically(retired_path, to_json_lines(self.retired))
            else:
                retired_path.unlink(missing_ok=True)
            (self.folder / JOURNAL).unlink(missing_ok=True)

    def summary(self) -> str:
        """Count the rows by status and by flag, as in `5 rows: 4 done, 1 invalid, 1 flagged frozen`."""
        counts: Counter[str] = Counter(entry.status for entry in self.entries)
        for entry in self.entries:
            counts.update(f"flagged {flag}" for flag in entry.flags or [])
            if entry.score_errors:
                counts["not scored"] += 1
            if entry.status == "done" and entry.history:
                counts["made again"] += 1
        text = f"{len(self.entries)} rows: " + ", ".join(f"{count} {name}" for name, count in counts.most_common())
        if retired := sum(entry.status == "done" for entry in self.retired):
            text += f". {retired} earlier result(s) match no row, and are listed in {RETIRED}"
        return text


@contextlib.contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Keep a second run out of a data set's folder. Refuses one in which we would write over someone's files."""
    if not (folder / MANIFEST).exists():
        for name in (PAGE, SHEET):
            if (folder / name).exists():
                raise RequestError(f"{folder} holds a {name} that is not from a batch: pass another --out")
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / LOCK, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise RequestError(f"another batch is writing to {folder}. If these are shards, give each a folder") from None
    try:
        for place in (folder, folder / FILES, folder / INPUTS):
            remove_partial_files(place)
        yield
    finally:
        lock.release()
