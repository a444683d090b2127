"""Reads the folders of an export, checks that they belong together, and merges their rows."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from visualgen.dataset.entries import ManifestEntry, ModelIdentity
from visualgen.dataset.export.words import counted, some_of
from visualgen.dataset.setups import Setup, check_same_model, setup_of
from visualgen.dataset.stored import progress_of, read_set
from visualgen.errors import CheckpointError, RequestError

Sets = dict[Path, list[ManifestEntry]]  # by folder
HOW_TO_MIX = "To export them together all the same, pass --allow_mixed"


class StoredRow(NamedTuple):
    folder: Path
    entry: ManifestEntry


def read_sets(folders: Sequence[Path]) -> Sets:
    """Read each folder once, in an order that does not depend on how they were given."""
    if not folders:
        raise RequestError("there is nothing to export: name at least one data set's folder")
    resolved = {Path(folder).expanduser().resolve() for folder in folders}
    return {folder: read_set(folder) for folder in sorted(resolved)}


def check_alike(sets: Sets) -> None:
    """Refuse folders that differ in model or set-up. What one folder mixes, its owner has already agreed to."""
    if len(sets) < 2:
        return
    check_models(sets)
    setups = {folder: setups_in(entries) for folder, entries in sets.items()}
    widest = max(setups, key=lambda folder: len(setups[folder]))
    for folder, found in setups.items():
        for setup in found:
            differences = [setup.differences(agreed) for agreed in setups[widest]]
            if all(differences):
                nearest = min(differences, key=len)
                raise RequestError(
                    f"{folder} was made with another set-up than {widest}: {'; '.join(nearest)}. {HOW_TO_MIX}"
                )


def check_models(sets: Sets) -> None:
    seen: list[tuple[Path, ModelIdentity]] = []
    for folder, entries in sets.items():
        models = {str(entry.model): entry.model for entry in entries if entry.status == "done" and entry.model}
        for model in models.values():
            for other_folder, other in seen:
                try:
                    check_same_model(model, f"the set in {folder}", other, f"the set in {other_folder}")
                except CheckpointError as error:
                    raise RequestError(f"{error}. {HOW_TO_MIX}") from None
        seen += [(folder, model) for model in models.values()]


def setups_in(entries: Iterable[ManifestEntry]) -> list[Setup]:
    setups = (setup_of(entry.receipt) for entry in entries if entry.status == "done")
    return list({setup.name: setup for setup in setups if setup}.values())


def merge_rows(sets: Sets, warn: Callable[[str], None]) -> list[StoredRow]:
    """Return each row once, in its table's order. Of a row that is in several folders, the furthest along counts."""
    warn_of_missing_shards(sets, warn)
    warn_of_unlike_tables(sets, warn)
    merged: dict[str, StoredRow] = {}
    made_twice: dict[str, str] = {}  # ids by key
    for folder, entries in sets.items():
        for entry in entries:
            key = entry.key or f"{entry.row} {entry.error}"  # a row that cannot be read has none
            known = merged.get(key)
            if known and known.folder != folder and known.entry.status == entry.status == "done":
                made_twice[key] = entry.id
            if known is None or progress_of(entry) > progress_of(known.entry):
                merged[key] = StoredRow(folder, entry)
    if made_twice:
        names = some_of(list(made_twice.values()))
        warn(f"took one result each of {counted(len(made_twice), 'row')} that several folders hold: {names}")
    return sorted(merged.values(), key=lambda row: (row.entry.row, row.entry.key or ""))


def warn_of_unlike_tables(sets: Sets, warn: Callable[[str], None]) -> None:
    """Notice shards that disagree on a row, as when the table was edited and only some were run again."""
    keys: dict[tuple[int, int], set[str | None]] = defaultdict(set)  # by the count of shards and the row's number
    for entries in sets.values():
        for entry in entries:
            if entry.shard:
                _, count = entry.shard
                keys[count, entry.row].add(entry.key)
    if disputed := sum(len(found) > 1 for found in keys.values()):
        warn(f"the shards differ on {counted(disputed, 'row')} of their table. If it has changed, run them all again")


def warn_of_missing_shards(sets: Sets, warn: Callable[[str], None]) -> None:
    found: dict[int, set[int]] = defaultdict(set)  # by how many shards the table was cut into
    for entries in sets.values():
        for entry in entries:
            if entry.shard:
                index, count = entry.shard
                found[count].add(index)
    empty = sum(not entries for entries in sets.values())  # a shard that got no rows cannot say which it is
    for count, indexes in found.items():
        missing = count - len(indexes) - empty
        if missing > 0:
            present = ", ".join(f"{index}/{count}" for index in sorted(indexes))
            warn(f"the export lacks {missing:,} of the table's {count:,} shards: it has only {present}")
