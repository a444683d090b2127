"""Takes a user's clip in: a video file, an animation, a folder of frames or an array.

A clip stays compressed, and is decoded a frame at a time, so that a long one takes no more memory than its file.
The readers import numpy and PyAV, which are slow to load, so each is imported where it is needed.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from PIL import UnidentifiedImageError

from visualgen.errors import RequestError, excerpt
from visualgen.files import PathLike
from visualgen.media.images import read_header
from visualgen.media.readers.base import MAX_CLIP_BYTES as MAX_CLIP_BYTES
from visualgen.media.readers.base import MAX_CLIP_FRAMES as MAX_CLIP_FRAMES
from visualgen.media.readers.base import SMALL_CLIP_FRAMES, SMALL_CLIP_PIXELS, Reader, check_bytes
from visualgen.media.readers.containers import find_container, is_animated

if TYPE_CHECKING:
    import numpy as np

READABLE = "MP4, MOV, AVI, WebM, MKV, GIF, animated WebP or safetensors"
DARK = 64
FALLBACK_RATE = 24.0  # an MP4 must state a rate, and an array or a folder has none


@dataclass(frozen=True)
class InputClip:
    """A user's clip, checked but still compressed, and what is done to its frames as they are read."""

    data: bytes = field(repr=False, hash=False)
    sha256: str  # of `data`
    size: tuple[int, int]  # width and height once upright
    num_frames: int  # once the rate is constant
    frame_rate: float | None  # an array or a folder has none
    conversions: tuple[str, ...]


# Making a reader goes through the whole file, so each clip keeps its own for as long as it lives.
READERS: WeakKeyDictionary[InputClip, Reader] = WeakKeyDictionary()


def is_clip(data: bytes) -> bool:
    """Tell a clip from a still image, or from anything else, by how its file starts."""
    container = find_container(data)
    if container in ("gif", "webp"):
        return is_animated(data, container)
    return container is not None


def open_clip(data: bytes, name: str) -> InputClip:
    """Check a clip's limits and structure, and describe it. Errors start with `name`, the field that it came in."""
    try:
        check_bytes(len(data))
        reader = make_reader(data)
        width, height = reader.size
        is_small = reader.num_frames <= SMALL_CLIP_FRAMES and reader.num_frames * width * height <= SMALL_CLIP_PIXELS
        reader.check_frames(reader.num_frames if is_small else 1)
        conversions = tuple(dict.fromkeys([*reader.conversions, *describe_darkness(reader)]))
    except RequestError as error:
        raise RequestError(f"{name}: {error}", status=error.status) from None
    clip = InputClip(
        data, hashlib.sha256(data).hexdigest(), reader.size, reader.num_frames, reader.frame_rate, conversions
    )
    READERS[clip] = reader
    return clip


def describe_darkness(reader: Reader) -> Iterator[str]:
    """Point out 16-bit frames that come out nearly black, as a depth camera's millimetres do."""
    if "scaled from 16 bits to 8" in reader.conversions:
        brightest = next(reader.frames(0, 1)).max()
        if brightest < DARK:
            yield f"its 16-bit values use little of their range: the first frame reaches only level {brightest} of 255"


def make_reader(data: bytes) -> Reader:
    """Choose the reader by how the file starts, whatever it was called."""
    container = find_container(data)
    if container is None or not is_clip(data):
        raise RequestError(why_not_a_clip(data))
    if container in ("gif", "webp"):
        from visualgen.media.readers.pictures import AnimationReader

        return AnimationReader(data, container)
    if container == "safetensors":
        from visualgen.media.readers.pictures import FOLDER_KEY, FolderReader
        from visualgen.media.readers.tensors import TensorFile, TensorReader

        file = TensorFile(data)
        return FolderReader(file) if FOLDER_KEY in file.metadata else TensorReader(file)
    from visualgen.media.readers.videos import VideoReader

    return VideoReader(data, container)


def why_not_a_clip(data: bytes) -> str:
    if not data:
        return "the video file is empty"
    if data.startswith(b"version https://git-lfs"):
        return "the file is a Git LFS pointer, not the video: run `git lfs pull`"
    try:
        return f"the file is an image ({read_header(data).format}), not a video: send {READABLE}"
    except (UnidentifiedImageError, OSError, ValueError):
        return f"the file could not be decoded, as it is not a recognized video: send {READABLE}"


def reader_of(clip: InputClip) -> Reader:
    if clip not in READERS:  # it came from another process, or from a stored job
        READERS[clip] = make_reader(clip.data)
    return READERS[clip]


def iter_frames(clip: InputClip, start: int = 0, stop: int | None = None) -> Iterator[np.ndarray]:
    """Yield the frames `[start:stop]` as upright uint8 RGB (H, W, 3). A damaged frame raises a RequestError."""
    numbers = range(clip.num_frames)[start:stop]
    if numbers:
        yield from reader_of(clip).frames(numbers.start, numbers.stop)


def read_clip_file(path: PathLike) -> bytes:
    """Read a clip's file, or pack a folder of frames into one."""
    path = Path(path).expanduser()
    try:
        if path.is_dir():
            from visualgen.media.readers.pictures import pack_folder

            return pack_folder(path)
        check_bytes(path.stat().st_size)
        if not path.is_file():
            raise RequestError("it is neither a file nor a folder")
        return path.read_bytes()
    except OSError as error:
        raise RequestError(f"cannot read {excerpt(error.filename or path)}: {error.strerror}") from None
    except RequestError as error:
        raise RequestError(f"{excerpt(path)}: {error}", status=error.status) from None
    except ValueError as error:  # a name that no file can have, as with a null character
        raise RequestError(f"cannot read {excerpt(path)}: {error}") from None


def array_as_clip(array: Any, frame_rate: float | None = None) -> bytes:
    """Wrap uint8 frames (T, H, W, 3) as a clip's file, uncompressed. A CPU tensor or a list of frames will do."""
    import numpy as np
    import safetensors.numpy

    from visualgen.media.readers.tensors import check_array, check_rate

    try:
        frames = np.asarray(array)
    except (ValueError, TypeError, RuntimeError) as error:
        raise RequestError(f"a clip's frames must be of one size, and on the CPU: {error}") from None
    tensors = {"video": np.ascontiguousarray(check_array(frames))}
    if frame_rate is not None:
        tensors["frame_rate"] = np.array(check_rate(frame_rate), np.float64)
    return safetensors.numpy.save(tensors)


def portable_clip(
    clip: InputClip,
    *,
    start: int = 0,
    stop: int | None = None,
    frame_rate: float | None = None,
    lossless: bool,
    max_bytes: float = math.inf,
) -> bytes:
    """Return the frames `[start:stop]` as a plain MP4, for a server that converts nothing.

    `frame_rate` relabels the frames, and drops none. An H.264 MP4 that needs no change goes as it is. A copy that
    passes `max_bytes` raises a RequestError of status 413.

    A lossless file is H.264 in RGB, which visualgen reads exactly. Do not send one to trtllm-serve: it decodes on the
    GPU, and most GPUs read H.264 only as yuv420p. The other kind is that, at a quality near to lossless, and it
    repeats the last row or column of an odd size.
    """
    from visualgen.media.readers.pixels import UNTAGGED
    from visualgen.media.readers.videos import VideoReader
    from visualgen.media.video import encode_for_upload

    count = len(range(clip.num_frames)[start:stop])
    if count == 0:
        raise RequestError(f"the clip has {clip.num_frames} frames, and none of them is in [{start}:{stop}]")
    reader = reader_of(clip)
    is_h264_mp4 = isinstance(reader, VideoReader) and reader.is_plain_mp4()
    is_unchanged = count == clip.num_frames and frame_rate in (None, clip.frame_rate)
    if is_h264_mp4 and is_unchanged and set(clip.conversions) <= {UNTAGGED}:
        return clip.data
    rate = frame_rate or clip.frame_rate or FALLBACK_RATE
    return encode_for_upload(iter_frames(clip, start, stop), clip.size, rate, lossless=lossless, max_bytes=max_bytes)
