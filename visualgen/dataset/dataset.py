"""A data set's folder: the manifest of its rows, kept true through any crash, and the page and sheet that show it.

docs/guides/data-sets.md describes the files.
"""

import contextlib
import html
import io
import json
import math
import os
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, Self
from urllib.parse import quote as quote_url

import numpy as np
from filelock import FileLock, Timeout
from PIL import Image, ImageOps
from pydantic import BaseModel, ConfigDict, ValidationError

from visualgen.client.results import MediaResult
from visualgen.dataset.rows import BatchRow
from visualgen.errors import RequestError, quote
from visualgen.files import remove_partial_files, write_atomically
from visualgen.media.compare import sheet
from visualgen.media.formats import CLIPS, STILLS, decode, format_of

MANIFEST = "manifest.jsonl"
RETIRED = "retired.jsonl"  # results whose row the table no longer has
JOURNAL = ".journal.jsonl"  # results since the manifest was last written
LOCK = ".lock"
PAGE = "index.html"
SHEET = "contact_sheet.png"

SHEET_ROWS = 24
SHEET_PANELS = 2  # side by side
PANEL_MARGIN = 8
THUMBNAIL_SIZE = (192, 128)
SHOWN_FRAMES = ("first", "middle", "last")

LONGEST_PROMPT = 300
LONGEST_ERROR = 4000  # a guardrail's refusal ends with what to do about it
PRELOADED_CLIPS = 100  # browsers allow a page only some hundreds of loaded clips
PAGE_HEAD = """<!doctype html><meta charset="utf-8"><title>Data set</title>
<meta http-equiv="Content-Security-Policy" content="script-src 'none'">
<style>
body { font: 14px system-ui; display: flex; flex-wrap: wrap; gap: 16px; margin: 16px }
figure { width: 288px; margin: 0; overflow-wrap: anywhere } img, video { width: 100% } mark { padding: 0 4px }
</style>
"""

RowStatus = Literal["done", "pending", "invalid", "blocked", "failed"]


class ModelIdentity(BaseModel):
    name: str
    fingerprint: str | None  # trtllm-serve tells none

    def __str__(self) -> str:
        return f"{self.name} (fingerprint {self.fingerprint or 'unknown'})"


class ManifestEntry(BaseModel):
    """One line of the manifest, the journal or the retired list, in format 1. Keys are written in this order.

    Users keep these files, so a field is never renamed or removed, and a new one needs a default.
    """

    model_config = ConfigDict(extra="allow")  # what a user has added to a finished row stays

    format: Literal[1] = 1
    row: int
    line: int
    key: str | None
    prompt: str | None
    seed: Any  # an invalid row keeps whatever its cell held
    image: str | None
    labels: dict[str, Any]
    status: RowStatus
    error: str | None = None
    # The rest belong to a row that is done.
    file: str | None = None
    bytes: int | None = None
    flags: list[str] | None = None
    model: ModelIdentity | None = None
    receipt: dict[str, Any] | None = None

    @classmethod
    def for_row(cls, row: BatchRow, status: RowStatus, error: str | None = None) -> Self:
        return cls(
            row=row.number,
            line=row.line,
            key=row.key,
            prompt=row.fields.get("prompt"),
            seed=row.fields.get("seed"),
            image=str(row.image) if row.image else None,
            labels=row.labels,
            status=status,
            error=error,
        )

    def moved_to(self, row: BatchRow) -> Self:
        """Copy a finished entry, with its row's place, paths and labels as the table has them now."""
        now = self.for_row(row, self.status)
        return self.model_copy(update=now.model_dump(include={"row", "line", "prompt", "seed", "image", "labels"}))


def read_finished(path: Path) -> Iterator[ManifestEntry]:
    """Yield a file's entries that are done. The table decides the others afresh in each run."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            if not line.strip():
                continue
            foreign = f"line {number} of {path} is not from visualgen batch: mend it, or pass another --out"
            try:
                stored = json.loads(line)
            except ValueError:
                if path.name == JOURNAL:  # a kill may cut its line short
                    continue
                raise RequestError(foreign) from None
            if not isinstance(stored, dict) or not {"format", "key", "status", "file", "bytes"} <= stored.keys():
                raise RequestError(foreign)
            if stored["format"] != 1:
                raise RequestError(f"{path} has format {quote(stored['format'])}, and this visualgen reads 1")
            if stored["status"] != "done":
                continue
            try:
                yield ManifestEntry.model_validate(stored)
            except ValidationError as error:
                problem = error.errors()[0]
                key = ".".join(map(str, problem["loc"]))
                raise RequestError(f"{foreign} ({key}: {problem['msg']})") from None


def to_json_lines(entries: Iterable[ManifestEntry]) -> bytes:
    return "".join(json.dumps(entry.model_dump()) + "\n" for entry in entries).encode()


class Manifest:
    """An entry for each row, with what earlier runs left in `folder`. Nothing is written until `save` or `finish`.

    A result goes into the journal first and into its file second. So a file that exists has its receipt, and a row
    is done exactly when both are there.
    """

    def __init__(self, folder: Path, rows: list[BatchRow]) -> None:
        self.folder = folder
        self._lock = threading.Lock()
        finished = {}
        for name in (RETIRED, MANIFEST, JOURNAL):  # from the oldest to the newest
            for entry in read_finished(folder / name):
                if self._has_file(entry):
                    finished[entry.key] = entry
        self.entries: list[ManifestEntry] = []
        for row in rows:
            if row.key in finished:
                entry = finished.pop(row.key).moved_to(row)
            elif row.problem:
                entry = ManifestEntry.for_row(row, "invalid", row.problem)
            else:
                entry = ManifestEntry.for_row(row, "pending")
            self.entries.append(entry)
        self.retired = list(finished.values())

    def _has_file(self, entry: ManifestEntry) -> bool:
        path = self.folder / str(entry.file)
        return path.is_file() and path.stat().st_size == entry.bytes

    def with_status(self, *statuses: RowStatus) -> list[ManifestEntry]:
        return [entry for entry in self.entries if entry.status in statuses]

    def mark(self, row: BatchRow, status: RowStatus, error: str) -> None:
        """Record why a row was not made."""
        self.entries[row.number - 1] = ManifestEntry.for_row(row, status, error)

    def finish(self, row: BatchRow, result: MediaResult, flags: list[str] | None, model: ModelIdentity) -> None:
        """Store a row's result. Any thread may call this."""
        entry = ManifestEntry.for_row(row, "done")
        entry.file = f"files/{row.file_name(result.format)}"
        entry.bytes = len(result.data)
        entry.flags = flags
        entry.model = model
        entry.receipt = result.receipt
        with self._lock:
            with (self.folder / JOURNAL).open("ab") as journal:
                journal.write(b"\n" + to_json_lines([entry]))  # on its own line, even after one that was cut short
                journal.flush()
                os.fsync(journal.fileno())
            write_atomically(self.folder / entry.file, result.data)
            self.entries[row.number - 1] = entry

    def save(self) -> None:
        """Fold the journal into the manifest. At every moment, each result is listed in one of the three files."""
        retired_path = self.folder / RETIRED
        with self._lock:
            if self.retired:
                # A result joins this file before the manifest drops it, and leaves only after the manifest has it.
                old_and_new = {entry.key: entry for entry in (*read_finished(retired_path), *self.retired)}
                write_atomically(retired_path, to_json_lines(old_and_new.values()))
            write_atomically(self.folder / MANIFEST, to_json_lines(self.entries))
            if self.retired:
                write_atomically(retired_path, to_json_lines(self.retired))
            else:
                retired_path.unlink(missing_ok=True)
            (self.folder / JOURNAL).unlink(missing_ok=True)
            remove_partial_files(self.folder)
            remove_partial_files(self.folder / "files")


@contextlib.contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Keep a second run out of a data set's folder. Refuses one in which we would write over someone's files."""
    if not (folder / MANIFEST).exists():
        for name in (PAGE, SHEET):
            if (folder / name).exists():
                raise RequestError(f"{folder} holds a {name} that is not from a batch: pass another --out")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(folder / LOCK, timeout=0):
            yield
    except Timeout:
        raise RequestError(f"another batch is writing to {folder}") from None


def write_overview(manifest: Manifest) -> None:
    """Write a page of all the rows, and a contact sheet of some."""
    page = PAGE_HEAD + "".join(figure_html(entry) for entry in manifest.entries)
    write_atomically(manifest.folder / PAGE, page.encode(errors="replace"))
    picture = draw_contact_sheet(manifest.folder, manifest.with_status("done"))
    if picture is None:
        (manifest.folder / SHEET).unlink(missing_ok=True)
        return
    buffer = io.BytesIO()
    picture.save(buffer, "png")
    write_atomically(manifest.folder / SHEET, buffer.getvalue())


def figure_html(entry: ManifestEntry) -> str:
    notes = list(entry.flags or [])
    if entry.status != "done":
        notes.append(entry.status)
    caption = f"<b>Row {entry.row}</b> " + " ".join(f"<mark>{html.escape(note)}</mark>" for note in notes)
    if entry.prompt:
        caption += f"<br>{html.escape(entry.prompt[:LONGEST_PROMPT])}"
    if entry.error:
        caption += f"<br>{html.escape(entry.error[:LONGEST_ERROR])}"
    return f"<figure>{media_html(entry)}<figcaption>{caption}</figcaption></figure>\n"


def media_html(entry: ManifestEntry) -> str:
    if not entry.file:
        return ""
    source = quote_url(entry.file)
    format = Path(entry.file).suffix.removeprefix(".")
    if format in STILLS:
        return f'<img src="{source}" loading="lazy" alt="">'
    if format in CLIPS:
        preload = "metadata" if entry.row <= PRELOADED_CLIPS else "none"
        return f'<video src="{source}" preload="{preload}" controls loop muted></video>'
    return f'<a href="{source}">{html.escape(format)}</a>'


def draw_contact_sheet(folder: Path, finished: list[ManifestEntry]) -> Image.Image | None:
    """Draw three frames each of some rows, in panels side by side. Returns None if there is nothing to draw."""
    strips = {}
    for entry in choose_for_sheet(finished):
        label = "\n".join([f"row {entry.row}", *(entry.flags or [])])
        with contextlib.suppress(RequestError):  # reading the pt format takes torch
            strips[label] = read_thumbnails(folder / str(entry.file))
    if not strips:
        return None
    labelled = list(strips.items())
    per_panel = math.ceil(len(labelled) / SHEET_PANELS)
    panels = []
    for start in range(0, len(labelled), per_panel):
        panels.append(sheet(dict(labelled[start : start + per_panel]), SHOWN_FRAMES))
    width = sum(panel.width + 2 * PANEL_MARGIN for panel in panels)
    page = Image.new("RGB", (width, panels[0].height), "white")
    left = PANEL_MARGIN
    for panel in panels:
        page.paste(panel, (left, 0))
        left += panel.width + 2 * PANEL_MARGIN
    return page


def choose_for_sheet(finished: list[ManifestEntry]) -> list[ManifestEntry]:
    """Give flagged rows half of the places, or more if the others leave some, and spread both over the table."""
    flagged = [entry for entry in finished if entry.flags]
    clean = [entry for entry in finished if not entry.flags]
    chosen = pick_evenly(flagged, max(SHEET_ROWS // 2, SHEET_ROWS - len(clean)))
    chosen += pick_evenly(clean, SHEET_ROWS - len(chosen))
    return sorted(chosen, key=lambda entry: entry.row)


def pick_evenly(entries: list[ManifestEntry], count: int) -> list[ManifestEntry]:
    places = np.linspace(0, len(entries) - 1, min(count, len(entries)))
    return [entries[round(place)] for place in places]


def read_thumbnails(path: Path) -> list[np.ndarray]:
    """Read a file's first, middle and last frames at THUMBNAIL_SIZE. Those that a still lacks are left white."""
    frames = decode(path.read_bytes(), format_of(path))
    indices = [0, len(frames) // 2, -1]
    images = [Image.fromarray(frames[index]) for index in indices[: len(frames)]]
    while len(images) < len(SHOWN_FRAMES):
        images.append(Image.new("RGB", THUMBNAIL_SIZE, "white"))
    return [np.asarray(ImageOps.pad(image, THUMBNAIL_SIZE, Image.Resampling.LANCZOS, "white")) for image in images]
