"""Proves that a result's file is whole, by decoding all of it."""

import io
import zipfile

from visualgen.client.results import read_tensor_rate
from visualgen.dataset.entries import MediaShape
from visualgen.errors import RequestError
from visualgen.media.clips import make_reader
from visualgen.media.formats import CLIPS, decode

PNG_END = b"IEND\xaeB`\x82"


def measure_whole(data: bytes, format: str) -> MediaShape | None:
    """Decode a file, and return its shape. Raises RequestError if any of it is missing or damaged.

    The pt format takes torch, so only the checksums of its archive are checked, and it has no shape.
    """
    if format == "pt":
        check_archive(data)
        return None
    if format in CLIPS:
        reader = make_reader(data)  # it holds one frame at a time, however long the clip
        reader.check_frames(reader.num_frames)
        width, height = reader.size
        return MediaShape(num_frames=reader.num_frames, width=width, height=height, frame_rate=reader.frame_rate)

    if format == "png" and not data.endswith(PNG_END):  # Pillow stops reading once it has the pixels
        raise RequestError("the png file is truncated: its last chunk is missing")
    num_frames, height, width, _ = decode(data, format).shape
    frame_rate = read_tensor_rate(data) if format == "safetensors" else None
    return MediaShape(num_frames=num_frames, width=width, height=height, frame_rate=frame_rate)


def check_archive(data: bytes) -> None:
    try:
        damaged = zipfile.ZipFile(io.BytesIO(data)).testzip()
    except (zipfile.BadZipFile, EOFError, OSError, ValueError) as error:
        raise RequestError(f"the pt file could not be decoded: {error}") from None
    if damaged:
        raise RequestError(f"the pt file could not be decoded: its part {damaged!r} is damaged")
