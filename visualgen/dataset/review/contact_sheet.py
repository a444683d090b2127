"""The contact sheet: one picture that holds three frames each of some of a set's results."""

import contextlib
import hashlib
import io
import json
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, PngImagePlugin

from visualgen.dataset.entries import ManifestEntry
from visualgen.dataset.review.samples import UNREADABLE, choose_samples, open_frames
from visualgen.dataset.stored import SHEET, inside
from visualgen.errors import printable
from visualgen.files import write_atomically
from visualgen.media.compare import sheet

SHEET_ROWS = 24
SHEET_PANELS = 2  # side by side
PANEL_MARGIN = 8
THUMBNAIL_SIZE = (192, 128)
SHOWN_FRAMES = ("first", "middle", "last")
LONGEST_FLAG = 24
DRAWN_FROM = "visualgen drawn from"  # the PNG's text that tells whether it is up to date


def write_contact_sheet(folder: Path, entries: Sequence[ManifestEntry]) -> None:
    """Draw the sheet, unless it shows these results already. With nothing to show, there is no sheet."""
    chosen = choose_samples(entries, SHEET_ROWS)
    signature = sign(folder, chosen)
    if read_signature(folder / SHEET) == signature:
        return
    picture = draw_contact_sheet(folder, chosen)
    if picture is None:
        (folder / SHEET).unlink(missing_ok=True)
        return
    texts = PngImagePlugin.PngInfo()
    texts.add_text(DRAWN_FROM, signature)
    buffer = io.BytesIO()
    picture.save(buffer, "png", pnginfo=texts, compress_level=3)
    write_atomically(folder / SHEET, buffer.getvalue())


def sign(folder: Path, chosen: list[ManifestEntry]) -> str:
    """Hash all that decides how the sheet looks."""
    parts = []
    for entry in chosen:
        with contextlib.suppress(*UNREADABLE):
            stat = inside(folder, str(entry.file)).stat()
            parts.append([label_of(entry), entry.file, stat.st_size, stat.st_mtime_ns])
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def read_signature(path: Path) -> str | None:
    with contextlib.suppress(OSError), Image.open(path) as picture:
        return picture.info.get(DRAWN_FROM)
    return None


def label_of(entry: ManifestEntry) -> str:
    return "\n".join([f"row {entry.row}", *(printable(flag[:LONGEST_FLAG]) for flag in entry.flags or [])])


def draw_contact_sheet(folder: Path, chosen: list[ManifestEntry]) -> Image.Image | None:
    """Draw three frames of each row, in panels side by side. Returns None if there is nothing to draw."""
    strips = {}
    for entry in chosen:
        with contextlib.suppress(*UNREADABLE):
            strips[label_of(entry)] = read_thumbnails(inside(folder, str(entry.file)))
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


def read_thumbnails(path: Path) -> list[np.ndarray]:
    """Read a file's first, middle and last frames at THUMBNAIL_SIZE. Those that a still lacks are left white."""
    reader = open_frames(path)
    numbers = [0, reader.num_frames // 2, reader.num_frames - 1][: reader.num_frames]
    images = [Image.fromarray(frame) for number in numbers for frame in reader.frames(number, number + 1)]
    while len(images) < len(SHOWN_FRAMES):
        images.append(Image.new("RGB", THUMBNAIL_SIZE, "white"))
    return [np.asarray(ImageOps.pad(image, THUMBNAIL_SIZE, Image.Resampling.LANCZOS, "white")) for image in images]
