"""The types of a clip's frames and sound on their way out, which need not be in memory."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np


class Frames(Protocol):
    """Uint8 frames (T, H, W, 3): an array, or something that reads them from disk one at a time."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[np.ndarray]: ...

    def __getitem__(self, index: int, /) -> np.ndarray: ...


class Waveform(Protocol):
    """Float samples (channels, samples): an array, or something that reads `[:, start:stop]` from disk."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __getitem__(self, index: tuple[slice, slice], /) -> np.ndarray: ...


def as_array(frames: Frames) -> np.ndarray:
    """Gather the frames into one contiguous array."""
    if isinstance(frames, np.ndarray):
        return np.ascontiguousarray(frames)
    array = np.empty(frames.shape, np.uint8)
    for number, frame in enumerate(frames):
        array[number] = frame
    return array
