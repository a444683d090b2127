"""Raw frames and sound in a file, read a piece at a time. Each keeps its file open, and so outlives the file's name."""

import math
import weakref
from collections.abc import Iterator
from pathlib import Path

import numpy as np


class RawFile:
    def __init__(self, path: Path, shape: tuple[int, ...], dtype: type) -> None:
        self.file = path.open("rb")
        weakref.finalize(self, self.file.close)
        self.shape = shape
        self.dtype: np.dtype = np.dtype(dtype)

    def read(self, start: int, count: int) -> np.ndarray:
        self.file.seek(start * self.dtype.itemsize)
        return np.fromfile(self.file, self.dtype, count)


class FramesOnDisk(RawFile):
    def __init__(self, path: Path, shape: tuple[int, ...]) -> None:
        super().__init__(path, shape, np.uint8)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: int) -> np.ndarray:
        size = math.prod(self.shape[1:])
        return self.read(range(len(self))[index] * size, size).reshape(self.shape[1:])

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self[index] for index in range(len(self)))

    def last(self, count: int) -> np.ndarray:
        return np.stack([self[index] for index in range(len(self))[-count:]])


class SoundOnDisk(RawFile):
    """Its shape is (channels, samples), while the file holds each sample's channels together."""

    def __init__(self, path: Path, shape: tuple[int, ...]) -> None:
        super().__init__(path, shape, np.float32)

    def __getitem__(self, index: tuple[slice, slice]) -> np.ndarray:
        channels, samples = self.shape
        wanted_channels, wanted_samples = index
        span = range(samples)[wanted_samples]
        return self.read(span.start * channels, len(span) * channels).reshape(-1, channels).T[wanted_channels]
