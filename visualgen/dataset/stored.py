"""Reads what a data set's folder holds: its entries, their results and their inputs. Nothing here writes."""

import hashlib
import json
from pathlib import Path

import numpy as np

from visualgen.client.results import Clip, LongRollout
from visualgen.dataset.entries import InputFile, ManifestEntry, read_entries
from visualgen.errors import RequestError, excerpt, quote
from visualgen.media.formats import format_of
from visualgen.request.receipt import blank_receipt

FILES = "files"
INPUTS = "inputs"
MANIFEST = "manifest.jsonl"
RETIRED = "retired.jsonl"  # results whose row the table no longer has
JOURNAL = ".journal.jsonl"  # results since the manifest was last written
PAGE = "index.html"
SHEET = "contact_sheet.png"
# The keys of an entry that describe its present result, or why it has none.
RESULT_KEYS = {
    "error",
    "file",
    "bytes",
    "sha256",
    "flags",
    "model",
    "receipt",
    "shape",
    "actions_file",
    "scores",
    "scorers",
    "score_errors",
}


def inside(folder: Path, name: str) -> Path:
    """Return the path of a file that a manifest names. A set may come from anyone, so it cannot name one outside."""
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise RequestError(f"the manifest of {folder} names {quote(name)}, which is not in that folder")
    return folder / name


def has_result(folder: Path, entry: ManifestEntry) -> bool:
    """Say whether an entry is done, and its files are there."""
    if entry.status != "done" or not entry.file:
        return False
    if entry.actions_file and not inside(folder, entry.actions_file).is_file():
        return False
    path = inside(folder, entry.file)
    return path.is_file() and path.stat().st_size == entry.bytes


def without_result(entry: ManifestEntry) -> ManifestEntry:
    """Copy an entry as pending, with its row and its history alone."""
    kept = ManifestEntry.model_fields.keys() - RESULT_KEYS - {"format"}
    return ManifestEntry(**{name: getattr(entry, name) for name in kept} | {"status": "pending"})


class StoredEntries:
    """The entries in a folder's three lists. A crash may leave one row in several, and the furthest along counts."""

    def __init__(self, folder: Path) -> None:
        self.listed = list(read_entries(folder / MANIFEST))
        retired = read_entries(folder / RETIRED)
        journal = read_entries(folder / JOURNAL, may_be_cut=True)
        self.by_key: dict[str, ManifestEntry] = {}
        for entry in (*retired, *self.listed, *journal):  # from the oldest to the newest
            key = entry.key
            if key is None:
                continue
            if entry.status == "done" and not has_result(folder, entry):
                entry = without_result(entry)
            known = self.by_key.get(key)
            if known is None or progress_of(entry) >= progress_of(known):
                self.by_key[key] = entry

    def in_table_order(self) -> list[ManifestEntry]:
        """Return an entry for each row of the last table."""
        entries = []
        for listed in self.listed:
            entry = self.by_key[listed.key] if listed.key else listed
            entry.row = listed.row  # one that comes from another list may have had another place
            entries.append(entry)
        return entries


def progress_of(entry: ManifestEntry) -> tuple[int, bool]:
    return len(entry.history), entry.status == "done"


def require_set(folder: Path) -> None:
    if not (folder / MANIFEST).is_file():
        raise RequestError(f"{excerpt(folder)} is not a data set's folder: it has no {MANIFEST}")


def read_set(folder: Path) -> list[ManifestEntry]:
    """Return an entry for each of a set's rows, in its table's order. A row whose file has gone is pending."""
    require_set(folder)
    return StoredEntries(folder).in_table_order()


def open_result(folder: Path, entry: ManifestEntry) -> Clip:
    """Read a finished row's result, with any actions. A still is a clip of one frame."""
    path = inside(folder, str(entry.file))
    receipt = blank_receipt() | (entry.receipt or {})
    receipt["request"] = receipt["request"] or {"prompt": entry.prompt, "seed": entry.seed}
    if not entry.actions_file:
        return Clip(path.read_bytes(), format_of(path), receipt)
    actions = json.loads(inside(folder, entry.actions_file).read_bytes())["action"]
    return LongRollout(path.read_bytes(), format_of(path), receipt, np.array(actions, np.float32))


def find_input(folder: Path, source: InputFile) -> Path | None:
    """Return the set's copy of an input, or else the original if that is unchanged. Release 1 made no copies."""
    copy = inside(folder, source.copied_to)
    if copy.is_file():
        return copy
    original = Path(source.path)
    return original if has_content(original, source.sha256) else None


def has_content(path: Path, sha256: str) -> bool:
    return path.is_file() and sha256_of(path) == sha256


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
