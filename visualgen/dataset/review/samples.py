"""Chooses a few of a set's results to stand for it, and reads only the frames that are shown."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from visualgen.dataset.entries import ManifestEntry
from visualgen.errors import RequestError
from visualgen.media.clips import is_clip, make_reader
from visualgen.media.formats import decode
from visualgen.media.images import open_image
from visualgen.media.readers.base import Reader
from visualgen.media.readers.containers import find_container
from visualgen.media.readers.tensors import TensorFile, check_array

# What a missing, damaged or pt file raises, and what encoders do for a size or a frame rate that they cannot take.
UNREADABLE = (OSError, ValueError, OverflowError)


class StillReader:
    """Reads a picture as a clip of one frame."""

    def __init__(self, frames: np.ndarray) -> None:
        self.pixels = check_array(frames)[0]
        self.size = (self.pixels.shape[1], self.pixels.shape[0])
        self.num_frames = 1
        self.frame_rate: float | None = None
        self.conversions: list[str] = []

    def frames(self, start: int, stop: int) -> Iterator[np.ndarray]:
        yield self.pixels

    def check_frames(self, stop: int) -> None:
        """Do nothing, since the picture is decoded already."""


def open_frames(path: Path) -> Reader:
    """Open a clip or a still. A clip is decoded only as its frames are asked for."""
    if path.suffix == ".pt":
        raise RequestError("reading the pt format takes torch")
    data = path.read_bytes()
    if find_container(data) == "safetensors" and "image" in TensorFile(data).header:
        return StillReader(decode(data, "safetensors"))
    if is_clip(data):
        return make_reader(data)
    return StillReader(np.array(open_image(data).convert("RGB"))[None])


def choose_samples(entries: Sequence[ManifestEntry], count: int) -> list[ManifestEntry]:
    """Choose finished rows from all over the table. Flagged ones get half of the places, and any that are left."""
    finished = [entry for entry in entries if entry.status == "done" and entry.file]
    flagged = [entry for entry in finished if entry.flags]
    clean = [entry for entry in finished if not entry.flags]
    chosen = pick_evenly(flagged, max(count // 2, count - len(clean)))
    chosen += pick_evenly(clean, count - len(chosen))
    return sorted(chosen, key=lambda entry: entry.row)


def pick_evenly(entries: list[ManifestEntry], count: int) -> list[ManifestEntry]:
    places = np.linspace(0, len(entries) - 1, min(count, len(entries)))
    return [entries[round(place)] for place in places]
