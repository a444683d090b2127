"""The output formats: their names and media types, and encoding to and decoding from any of them."""

from pathlib import Path

import numpy as np
import safetensors.numpy

from visualgen.errors import RequestError, quote
from visualgen.files import PathLike
from visualgen.media.images import encode_image, open_image

STILLS = {"png": "image/png", "jpeg": "image/jpeg", "webp": "image/webp"}
CLIPS = {"mp4": "video/mp4", "avi": "video/x-msvideo"}
TENSORS = dict.fromkeys(("safetensors", "pt"), "application/octet-stream")
MEDIA_TYPES = STILLS | CLIPS | TENSORS
OTHER_NAMES = {"jpg": "jpeg", "auto": "mp4"}


def check_format(name: str) -> str:
    """Return a format's usual name, or refuse an unknown one."""
    format = OTHER_NAMES.get(name.lower(), name.lower())
    if format not in MEDIA_TYPES:
        raise RequestError(f"format {quote(name)} is unknown: choose from {', '.join(MEDIA_TYPES)}")
    return format


def format_of(path: PathLike) -> str:
    """Return the format that a file's suffix names."""
    suffix = Path(path).suffix
    if not suffix:
        raise RequestError(f"{path} needs a suffix that picks the format: .{', .'.join(MEDIA_TYPES)}")
    return check_format(suffix.removeprefix("."))


def encode(
    frames: np.ndarray, format: str, frame_rate: float | None, quality: int = 95, note: str | None = None
) -> bytes:
    """Encode uint8 frames (T, H, W, 3). A still has no `frame_rate`. `note` is text for a PNG or an MP4 to carry."""
    if format in CLIPS:
        from visualgen.media.video import encode_avi, encode_mp4  # PyAV is slow to import

        if format == "mp4":
            return encode_mp4(frames, frame_rate or 1, note)
        return encode_avi(frames, frame_rate or 1)
    if format == "pt":
        raise RequestError("only the model's own process writes the pt format: ask for it there, or use safetensors")
    if format == "safetensors":
        frames = np.ascontiguousarray(frames)  # safetensors would write a view's memory in its own order
        if frame_rate is None:
            return safetensors.numpy.save({"image": frames[0]})
        tensors = {"video": frames, "frame_rate": np.array(frame_rate, np.float32)}
        return safetensors.numpy.save(tensors, {"frame_rate": str(frame_rate)})
    if len(frames) > 1:
        raise RequestError(f"a clip of {len(frames)} frames cannot be saved as {format}: use mp4")
    return encode_image(frames[0], format, quality, note)


def decode(data: bytes, format: str) -> np.ndarray:
    """Decode a file to uint8 frames (T, H, W, 3), of which a still has one."""
    if format in STILLS:
        return np.array(open_image(data).convert("RGB"))[None]
    if format == "pt":
        raise RequestError("reading the pt format takes torch: use torch.load on the saved file")
    try:
        if format in CLIPS:
            from visualgen.media.video import decode_video

            return decode_video(data)
        tensors = safetensors.numpy.load(data)
        if "video" in tensors:
            return tensors["video"]
        return tensors["image"][None]
    except Exception as error:  # decoders raise many kinds on broken files
        raise RequestError(f"the {format} file could not be decoded: {error}") from None
