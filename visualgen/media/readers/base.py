"""What all readers of clips share: their interface, and the limits on what they take."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Protocol

from visualgen.errors import RequestError

if TYPE_CHECKING:
    import numpy as np

MAX_CLIP_BYTES = 1 << 30
MAX_CLIP_FRAMES = 100_000
MAX_CLIP_PIXELS = 8192 * 4320  # in one frame

# A clip within both of these is decoded whole as it is opened, so that damage anywhere in it is refused at once.
SMALL_CLIP_PIXELS = 16_000_000
SMALL_CLIP_FRAMES = 1000


class Reader(Protocol):
    """A clip whose header and index have been read and checked."""

    size: tuple[int, int]  # width and height, once upright
    num_frames: int
    frame_rate: float | None
    conversions: list[str]

    def frames(self, start: int, stop: int) -> Iterator[np.ndarray]:
        """Yield frames `start` to `stop - 1` as uint8 RGB. There is at least one, and all are in the clip."""

    def check_frames(self, stop: int) -> None:
        """Decode the frames before `stop`, to find damage and anything that must be added to `conversions`."""


def check_bytes(count: int) -> None:
    if count > MAX_CLIP_BYTES:
        limit = f"{MAX_CLIP_BYTES >> 20:,} MiB"
        raise RequestError(f"the video is larger than the limit of {limit}: shorten or compress it", status=413)


def check_frame_count(count: int) -> None:
    if count > MAX_CLIP_FRAMES:
        raise RequestError(f"the video has more than the limit of {MAX_CLIP_FRAMES:,} frames")


def check_frame_size(width: int, height: int) -> None:
    if width * height > MAX_CLIP_PIXELS:
        raise RequestError(
            f"the video's frames are {width}x{height}, which is more than the limit of {MAX_CLIP_PIXELS:,} pixels"
        )


def damaged(frame: int, cause: object) -> RequestError:
    return RequestError(f"the video could not be decoded at frame {frame}: {cause}")
