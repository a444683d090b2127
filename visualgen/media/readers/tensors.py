"""Reads a clip from a safetensors file, such as a server's reply, and checks arrays that are to become one."""

import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from visualgen.errors import RequestError
from visualgen.media.readers.base import check_bytes, check_frame_count, check_frame_size
from visualgen.media.readers.containers import truncated

DTYPES = {"U8": "u1", "I64": "<i8", "F32": "<f4", "F64": "<f8"}
LONGEST_HEADER = 1 << 20  # bytes


class TensorFile:
    """A safetensors file in memory. Its arrays are views, where the library's own `load` would copy the whole clip."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.body = 8 + int.from_bytes(data[:8], "little")
        if self.body > len(data):
            raise truncated(data, self.body)
        try:
            self.header: dict[str, Any] = json.loads(data[8 : min(self.body, LONGEST_HEADER)])
            self.metadata: dict[str, str] = dict(self.header.get("__metadata__") or {})
        except (ValueError, TypeError, RecursionError):
            raise RequestError("the safetensors file is damaged: its header cannot be read") from None

    def array(self, name: str, *dtypes: str, dimensions: int | None = None) -> np.ndarray:
        """Return a read-only view of the tensor `name`, which must have one of safetensors' `dtypes`."""
        if name not in self.header:
            raise RequestError(f"the safetensors file has no {name!r} tensor")
        try:
            entry = self.header[name]
            dtype = str(entry["dtype"])
            start, stop = (self.body + int(offset) for offset in entry["data_offsets"])
            if dtype in dtypes and stop <= len(self.data):
                array = np.frombuffer(memoryview(self.data)[start:stop], DTYPES[dtype]).reshape(entry["shape"])
                if dimensions not in (None, array.ndim):
                    raise ValueError
                return array
        except (ValueError, TypeError, KeyError, OverflowError):
            raise RequestError(f"the safetensors file is damaged: its {name!r} tensor cannot be read") from None
        if dtype not in dtypes:
            raise RequestError(f"the safetensors file's {name!r} must be {' or '.join(dtypes)} (got {dtype[:20]})")
        raise truncated(self.data, stop)


class TensorReader:
    """Reads the `video` and `frame_rate` of a safetensors file."""

    def __init__(self, file: TensorFile) -> None:
        self.video = check_array(file.array("video", "U8"))
        self.num_frames, height, width = self.video.shape[:3]
        self.size = (width, height)
        self.conversions: list[str] = []
        self.frame_rate: float | None = None
        if "frame_rate" in file.header:
            stored = file.array("frame_rate", "F32", "F64", "I64", dimensions=0)
            self.frame_rate = check_rate(float(str(stored)))  # by way of text, float32's 29.97 stays 29.97

    def frames(self, start: int, stop: int) -> Iterator[np.ndarray]:
        for frame in self.video[start:stop]:
            yield frame.copy()

    def check_frames(self, stop: int) -> None:
        """Do nothing, since any bytes are valid pixels."""


def check_rate(frame_rate: float) -> float:
    if not 0 < frame_rate < math.inf:
        raise RequestError(f"the video's frame rate must be a positive number (got {frame_rate})")
    return frame_rate


def check_array(array: np.ndarray) -> np.ndarray:
    """Return uint8 frames (T, H, W, 3) without any batch of one around them, or say how to make them that."""
    if array.ndim == 5 and len(array) == 1:
        array = array[0]
    advice = advise_on(array)
    if advice is not None:
        wanted = "a clip's array must be uint8 (frames, height, width, 3)"
        raise RequestError(f"{wanted} (got {array.dtype} {array.shape}){advice}")
    if array.size == 0:
        raise RequestError(f"the video has no frames (its array is {array.shape})")
    check_frame_count(len(array))
    check_frame_size(array.shape[2], array.shape[1])
    check_bytes(array.nbytes)
    return array


def advise_on(array: np.ndarray) -> str | None:
    """Return None for an array of the right type and layout. For another, return any advice that we have."""
    if array.dtype.kind in "OSU":
        return ": this is no array of numbers. Give a path, bytes or the frames themselves"
    if array.dtype.kind == "f":
        return ": scale it to 0..255, round it, and use astype(np.uint8)"
    if array.dtype != np.uint8:
        return ": bring it within 0..255, and use astype(np.uint8)"
    if array.ndim == 3 and array.shape[-1] == 3:
        return ": that is one picture"
    if array.ndim == 3:
        return ": for grey frames, use np.stack([array] * 3, axis=-1)"
    if array.ndim != 4:
        return ""
    if array.shape[-1] == 3:
        return None
    if array.shape[1] == 3:
        return ": its channels come first, so use transpose(0, 2, 3, 1)"
    if array.shape[0] == 3 and array.shape[-1] > 4:
        return ": its channels come first, so use transpose(1, 2, 3, 0)"
    return ""
