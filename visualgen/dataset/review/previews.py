"""Copies, as MP4 or PNG, of the results and inputs that a browser cannot show.

The preview of `files/car.avi` is `previews/car.avi.mp4`. It is made once, and kept for as long as that file is there.
"""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from visualgen.dataset.entries import ManifestEntry
from visualgen.dataset.review.samples import UNREADABLE, open_frames
from visualgen.dataset.stored import FILES, INPUTS, inside
from visualgen.files import remove_partial_files, write_atomically
from visualgen.media.clips import FALLBACK_RATE
from visualgen.media.formats import SoundAndActions, decode_extras, encode
from visualgen.media.readers.base import Reader

PREVIEWS = "previews"
NEEDS_PREVIEW = (".avi", ".safetensors", ".mkv", ".tif", ".tiff")  # only an input has one of the last three
VIDEOS = (".mp4", ".m4v", ".mov", ".webm")
BROWSER_CODECS = ("h264", "vp8", "vp9", "av1")
PREVIEW_SUFFIXES = (".mp4", ".png")


class EvenFrames:
    """A reader's frames, for the encoder to take one at a time. Browsers need an even size, so an edge may repeat."""

    def __init__(self, reader: Reader) -> None:
        width, height = reader.size
        self.reader = reader
        self.padding = ((0, height % 2), (0, width % 2), (0, 0))
        self.shape = (reader.num_frames, height + height % 2, width + width % 2, 3)

    def __len__(self) -> int:
        return self.reader.num_frames

    def __iter__(self) -> Iterator[np.ndarray]:
        return (np.pad(frame, self.padding, "edge") for frame in self.reader.frames(0, len(self)))

    def __getitem__(self, index: int) -> np.ndarray:
        number = range(len(self))[index]
        return np.pad(next(self.reader.frames(number, number + 1)), self.padding, "edge")


def update_previews(folder: Path, entries: Sequence[ManifestEntry]) -> None:
    """Make the previews that are missing, and remove those of files that have gone."""
    remove_orphans(folder)
    for file in dict.fromkeys(file for entry in entries for file in files_of(entry)):
        with contextlib.suppress(*UNREADABLE):  # the page then links to the file, and says that it has no preview
            if may_need_preview(file) and not (file.endswith(VIDEOS) and plays_in_browser(inside(folder, file))):
                update_preview(folder, file)


def may_need_preview(file: str) -> bool:
    """Tell by a file's name. Our own MP4s always play, but a user's may hold anything."""
    return file.endswith(NEEDS_PREVIEW) or (file.startswith(f"{INPUTS}/") and file.endswith(VIDEOS))


def plays_in_browser(path: Path) -> bool:
    """Tell by a video's header. A phone's HEVC may not play, and lossless H.264 in RGB gets the wrong colours."""
    import av  # it is slow to import

    with av.open(str(path), options={"protocol_whitelist": "file", "format_whitelist": "mp4,matroska"}) as container:
        codecs = [stream.codec_context for stream in container.streams.video]
        return all(codec.codec.canonical_name in BROWSER_CODECS and codec.pix_fmt == "yuv420p" for codec in codecs)


def files_of(entry: ManifestEntry) -> Iterator[str]:
    if entry.file:
        yield entry.file
    yield from (attempt.file for attempt in entry.history if not attempt.pruned)
    yield from (source.copied_to for source in entry.inputs.values())


def find_preview(folder: Path, file: str) -> str | None:
    """Return the place in `folder` of a file's preview, if it has one."""
    for suffix in PREVIEW_SUFFIXES:
        preview = f"{PREVIEWS}/{PurePosixPath(file).name}{suffix}"
        with contextlib.suppress(OSError):  # the name may be too long with its suffix
            if (folder / preview).is_file():
                return preview
    return None


def update_preview(folder: Path, file: str) -> None:
    source = inside(folder, file)
    if preview := find_preview(folder, file):
        if (folder / preview).stat().st_mtime_ns >= source.stat().st_mtime_ns:
            return
        (folder / preview).unlink()  # the file was deleted, and then made again under its old name

    reader = open_frames(source)
    if reader.num_frames == 1:
        still = next(reader.frames(0, 1))
        write_atomically(folder / PREVIEWS / f"{source.name}.png", encode(still[None], "png", None))
        return
    sound = SoundAndActions()
    if source.suffix in (".avi", ".safetensors"):
        sound = decode_extras(source.read_bytes(), source.suffix.removeprefix("."))
    frame_rate = reader.frame_rate or FALLBACK_RATE
    data = encode(EvenFrames(reader), "mp4", frame_rate, audio=sound.audio, sample_rate=sound.sample_rate)
    write_atomically(folder / PREVIEWS / f"{source.name}.mp4", data)


def remove_orphans(folder: Path) -> None:
    """Remove the previews whose file has gone. A file with any other kind of name is not ours, and stays."""
    remove_partial_files(folder / PREVIEWS)
    for preview in (folder / PREVIEWS).glob("*"):
        is_ours = preview.suffix in PREVIEW_SUFFIXES and preview.stem.endswith(NEEDS_PREVIEW + VIDEOS)
        if is_ours and not any((folder / place / preview.stem).exists() for place in (FILES, INPUTS)):
            preview.unlink()
