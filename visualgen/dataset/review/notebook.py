"""What a set shows in Jupyter: its counts and a few of its results, in HTML that needs no script and no file."""

import base64
import io
import math
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from visualgen.dataset.entries import ManifestEntry
from visualgen.dataset.review.samples import UNREADABLE, choose_samples, open_frames
from visualgen.dataset.review.wording import TEMPLATES, as_text, count_flagged, count_statuses
from visualgen.dataset.stored import PAGE, inside
from visualgen.media.clips import FALLBACK_RATE
from visualgen.media.readers.base import Reader

SHOWN_RESULTS = 6
SHOWN_ERRORS = 3
SHOWN_SCORES = 8

# A clip is shown as an animated WebP of its start, so that neither the work nor the size grows with its length.
LARGEST_SIDE = 240
MOST_DECODED_FRAMES = 48
MOST_SHOWN_FRAMES = 24
MOST_BYTES = 100_000
FINE_QUALITY = 95  # a tiny clip is shown enlarged, and so are its flaws
PLAIN_QUALITY = 70


class Thumbnail(NamedTuple):
    source: str  # a data URI
    note: str | None  # how much of the clip it shows, if not all


class Sample(NamedTuple):
    entry: ManifestEntry
    thumbnail: Thumbnail | None


def notebook_html(folder: Path, entries: Sequence[ManifestEntry]) -> str:
    """Show the counts by status, some results from all over the table, the first errors, and the page's path."""
    page = TEMPLATES.get_template("notebook.html.jinja").render(
        total=len(entries),
        counts=count_statuses(entries),
        flagged=count_flagged(entries),
        samples=[Sample(entry, make_thumbnail(folder, entry)) for entry in choose_samples(entries, SHOWN_RESULTS)],
        with_errors=list(islice((entry for entry in entries if entry.error), SHOWN_ERRORS)),
        shown_scores=SHOWN_SCORES,
        path=str(folder / PAGE),
        as_text=as_text,
        format_score=format_score,
    )
    return page.encode(errors="replace").decode()  # a notebook's file cannot hold a lone surrogate


def format_score(value: float | None) -> str:
    if value is None:
        return "none"
    return f"{value:.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.3g}"


def make_thumbnail(folder: Path, entry: ManifestEntry) -> Thumbnail | None:
    """Make a small copy of a result, or return None if it cannot be read."""
    try:
        return animate_start(open_frames(inside(folder, str(entry.file))))
    except UNREADABLE:
        return None


def animate_start(reader: Reader) -> Thumbnail:
    count = min(reader.num_frames, MOST_DECODED_FRAMES)
    step = math.ceil(count / MOST_SHOWN_FRAMES)
    images = [shrink(frame) for frame in islice(reader.frames(0, count), 0, None, step)]
    frame_rate = reader.frame_rate or FALLBACK_RATE
    seconds = count / frame_rate
    data = animate(images, seconds, FINE_QUALITY)
    while len(data) > MOST_BYTES and images:
        data = animate(images, seconds, PLAIN_QUALITY)
        images = images[1::2]  # if it is still too large, the next try has half of the frames
    note = None
    if count < reader.num_frames:
        note = f"the first {seconds:.3g} s of {reader.num_frames / frame_rate:.4g}"
    return Thumbnail(f"data:image/webp;base64,{base64.b64encode(data).decode()}", note)


def shrink(frame: np.ndarray) -> Image.Image:
    image = Image.fromarray(frame)
    image.thumbnail((LARGEST_SIDE, LARGEST_SIDE))
    return image


def animate(images: list[Image.Image], seconds: float, quality: int) -> bytes:
    buffer = io.BytesIO()
    milliseconds = round(1000 * seconds / len(images))
    images[0].save(buffer, "webp", save_all=True, append_images=images[1:], duration=milliseconds, quality=quality)
    return buffer.getvalue()
