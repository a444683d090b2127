"""The output formats, by name and by suffix."""

from pathlib import Path

import numpy as np

from visualgen.errors import RequestError
from visualgen.files import PathLike
from visualgen.hints import quote
from visualgen.media.images import encode_image

MEDIA_TYPES = {"png": "image/png", "jpeg": "image/jpeg", "webp": "image/webp", "mp4": "video/mp4"}
UNBUILT = ("avi", "safetensors", "pt")


def check_format(name: str) -> str:
    format = {"jpg": "jpeg", "auto": "mp4"}.get(name.lower(), name.lower())
    if format not in MEDIA_TYPES:
        problem = "not built yet" if format in UNBUILT else "unknown"
        raise RequestError(f"format {quote(name)}: {problem}; choose from {', '.join(MEDIA_TYPES)}")
    return format


def format_of(path: PathLike) -> str:
    if not Path(path).suffix:
        raise RequestError(f"{path} needs a suffix that picks the format: .{', .'.join(MEDIA_TYPES)}")
    return check_format(Path(path).suffix[1:])


def encode(frames: np.ndarray, format: str, frame_rate: float, quality: int = 95) -> bytes:
    if format == "mp4":
        from visualgen.media.video import encode_mp4  # PyAV is slow to import

        return encode_mp4(frames, frame_rate)
    if len(frames) > 1:
        raise RequestError(f"a clip of {len(frames)} frames cannot be saved as {format}: use mp4")
    return encode_image(frames[0], format, quality)
