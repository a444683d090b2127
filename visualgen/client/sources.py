"""Opens a caller's clip, and asks for its rate and size."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from visualgen.client.bodies import Body, extras_of
from visualgen.client.results import Clip
from visualgen.client.transport import Transport
from visualgen.errors import RequestError
from visualgen.files import PathLike
from visualgen.media.clips import FALLBACK_RATE, InputClip, array_as_clip, open_clip, read_clip_file
from visualgen.request.like_clip import MOST_PIXELS
from visualgen.request.setups.common import MAX_FRAME_RATE

LARGE_BYTES = 256 << 20  # of a larger file or array, only the ending is read to extend it
SIZE_STEP = 16
ASSUMED_RATE = f"the clip has no frame rate, so {FALLBACK_RATE:g} was assumed: set fps"

ClipLike = Clip | PathLike | bytes | np.ndarray


def open_source(clip: ClipLike, name: str = "clip") -> InputClip:
    """Read and check any kind of clip. `name` starts the errors."""
    try:
        if isinstance(clip, Clip):
            data = clip.data
        elif isinstance(clip, str | os.PathLike):
            data = read_clip_file(clip)
        elif isinstance(clip, bytes):
            data = clip
        else:
            data = array_as_clip(clip)
    except RequestError as error:
        raise RequestError(f"{name}: {error}", status=error.status) from None
    return open_clip(data, name)


def open_ending(clip: ClipLike, frames: int) -> InputClip:
    """Open a clip for its last `frames`. Of a large file or array only the ending is read, so no limit applies."""
    ending = None
    if isinstance(clip, np.ndarray) and clip.ndim == 4 and clip.nbytes > LARGE_BYTES:
        ending = array_as_clip(clip[-frames:])
    elif isinstance(clip, str | os.PathLike):
        path = Path(clip).expanduser()
        if os.access(path, os.R_OK) and path.is_file() and path.stat().st_size > LARGE_BYTES:
            from visualgen.client.ending import copy_ending  # PyAV is slow to import

            ending = copy_ending(path, frames)
    if ending is None:
        return open_source(clip)
    opened = open_clip(ending, "clip")
    return replace(opened, conversions=("cut from the end of a larger clip", *opened.conversions))


def own_frame_rate(clip: InputClip) -> float | None:
    """Return a clip's rate for the output to keep, and refuse one that no server takes."""
    if clip.frame_rate and clip.frame_rate > MAX_FRAME_RATE:
        raise RequestError(
            f"the clip has {clip.frame_rate:g} frames a second, and the limit is {MAX_FRAME_RATE}: set a lower fps"
        )
    return clip.frame_rate


def fits_any_model(size: tuple[int, int]) -> bool:
    """Say whether every published model can make a clip of this width and height."""
    width, height = size
    return width % SIZE_STEP == 0 and height % SIZE_STEP == 0 and width * height <= MOST_PIXELS


def with_own_size(transport: Transport, body: Body, clip: InputClip) -> Body:
    """Ask for the clip's own size, if the caller named none and the model can make it. Else the server chooses."""
    if body.keys() & {"size", "width", "height"} or "resolution" in extras_of(body):
        return body
    if not fits_any_model(clip.size):
        return body
    width, height = clip.size
    size = f"{width}x{height}"
    if transport.facts.is_ours and transport.objections(size) != transport.objections("auto"):
        return body  # a small model knows only its own sizes
    return body | {"size": size}
