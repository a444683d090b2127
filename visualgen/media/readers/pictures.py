"""Reads the clips that Pillow decodes: animated GIF and WebP, and a folder of frames."""

import re
from collections.abc import Iterator
from decimal import Decimal
from itertools import accumulate, islice, pairwise
from pathlib import Path

import numpy as np
import safetensors.numpy
from PIL import Image, UnidentifiedImageError

from visualgen.errors import RequestError, quote
from visualgen.media.images import open_image, read_header, to_rgb
from visualgen.media.readers import base
from visualgen.media.readers.base import check_bytes, check_frame_count, check_frame_size, damaged
from visualgen.media.readers.containers import gif_delays, webp_delays
from visualgen.media.readers.tensors import TensorFile
from visualgen.media.readers.timing import make_timeline

# Browsers show a frame for 100 ms if it asks for 10 ms or less, and files count on that.
SHORTEST_DELAY = 11
DEFAULT_DELAY = 100

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif")
NUMBER = re.compile(r"([0-9]+)")
FOLDER_KEY = "visualgen_folder"  # in a packed folder's metadata, with the version of that layout
FOLDER_VERSION = "1"
GAPS_KEY = "gaps"  # a tensor that marks missing frames: a second key in the metadata would come in a random order


class AnimationReader:
    """Reads a GIF or a WebP. Each frame is drawn over the one before, so reading always begins at the first."""

    def __init__(self, data: bytes, container: str) -> None:
        self.data = data
        stated = gif_delays(data) if container == "gif" else webp_delays(data)
        delays = [
            delay if delay >= SHORTEST_DELAY else DEFAULT_DELAY for delay in islice(stated, base.MAX_CLIP_FRAMES + 1)
        ]
        check_frame_count(len(delays))
        if not delays:
            raise RequestError("the video has no frames")
        self.size = self.open().size
        check_frame_size(*self.size)
        *starts, end = accumulate(delays, initial=0)
        timeline = make_timeline(starts, 0.001, end=end)
        self.sources = timeline.sources
        self.num_frames = len(timeline.sources)
        self.frame_rate = timeline.frame_rate
        self.conversions = list(timeline.conversions)

    def open(self) -> Image.Image:
        try:
            return read_header(self.data)
        except Exception as error:  # decoders raise many kinds on broken files
            raise damaged(0, str(error) or "its header is broken") from None

    def read(self, image: Image.Image, number: int) -> tuple[np.ndarray, list[str]]:
        try:
            image.seek(self.sources[number])
            rgb, steps = to_rgb(image.convert("RGBA"))
        except Exception as error:
            raise damaged(number, error) from None
        if rgb.size != self.size:
            raise damaged(number, f"its size changes to {rgb.width}x{rgb.height}")
        return np.array(rgb), steps

    def frames(self, start: int, stop: int) -> Iterator[np.ndarray]:
        image = self.open()
        for number in range(start, stop):
            pixels, _steps = self.read(image, number)
            yield pixels

    def check_frames(self, stop: int) -> None:
        image = self.open()
        for number in range(stop):
            _pixels, steps = self.read(image, number)
            self.conversions += steps


class FolderReader:
    """Reads what `pack_folder` made."""

    def __init__(self, file: TensorFile) -> None:
        if file.metadata[FOLDER_KEY] != FOLDER_VERSION:
            raise RequestError("this folder of frames was packed by a newer visualgen")
        self.files = file.array("files", "U8", dimensions=1)
        self.ends = file.array("ends", "I64", dimensions=1)
        self.num_frames = len(self.ends)
        check_frame_count(self.num_frames)
        if not self.num_frames:
            raise RequestError("the video has no frames")
        self.frame_rate: float | None = None
        first, self.conversions = self.decode(0)
        if GAPS_KEY in file.header:
            self.conversions.append("gaps in the frames' numbers were closed")
        self.size = first.size
        check_frame_size(*self.size)

    def decode(self, number: int) -> tuple[Image.Image, list[str]]:
        start = self.ends[number - 1] if number else 0
        try:
            return to_rgb(open_image(self.files[start : self.ends[number]].tobytes()))
        except RequestError as error:
            raise damaged(number, error) from None

    def read(self, number: int) -> tuple[np.ndarray, list[str]]:
        image, steps = self.decode(number)
        if image.size != self.size:
            raise damaged(number, f"its size changes to {image.width}x{image.height}")
        return np.array(image), steps

    def frames(self, start: int, stop: int) -> Iterator[np.ndarray]:
        for number in range(start, stop):
            pixels, _steps = self.read(number)
            yield pixels

    def check_frames(self, stop: int) -> None:
        for number in range(1, stop):
            _pixels, steps = self.read(number)
            self.conversions += steps


def natural_order(path: Path) -> list[str | Decimal]:
    """Return a key that sorts frame2 before frame10, and a time such as 0.25.png before 0.5.png."""
    if re.fullmatch(r"[0-9]+\.[0-9]+", path.stem):
        return ["", Decimal(path.stem)]
    parts = NUMBER.split(path.stem.lower())
    return [Decimal(part) if index % 2 else part for index, part in enumerate(parts)]


def refuse_two_sequences(paths: list[Path]) -> None:
    """Refuse the likes of rgb_1, rgb_2, depth_1 and depth_2, which would play as one clip after the other."""
    first_with: dict[tuple[int, ...], Path] = {}
    for path in paths:
        numbers = tuple(int(number) for number in NUMBER.findall(path.stem))
        if numbers and numbers in first_with:
            raise RequestError(
                f"the frames {quote(first_with[numbers].name)} and {quote(path.name)} have the same number: "
                "keep one sequence in the folder"
            )
        first_with[numbers] = path


def has_gaps(paths: list[Path]) -> bool:
    """Say whether frames are missing from a numbered run. An even stride has no gap, and nor have jittery times."""
    keys = [[part for part in natural_order(path) if isinstance(part, Decimal)] for path in paths]
    if not all(keys):
        return False
    changing = [numbers for numbers in zip(*keys, strict=False) if len(set(numbers)) > 1]
    if len(changing) != 1:
        return False
    strides = sorted(later - earlier for earlier, later in pairwise(changing[0]))
    return strides[-1] > strides[(len(strides) - 1) // 2] * Decimal("1.5")


def list_frames(folder: Path) -> list[Path]:
    """List a folder's images in order, without hidden files."""
    visible = [path for path in sorted(folder.iterdir()) if not path.name.startswith(".")]
    images = [path for path in visible if path.suffix.lower() in IMAGE_SUFFIXES and not path.is_dir()]
    if not images:
        raise RequestError(f"the folder holds no frames: they must be {', '.join(IMAGE_SUFFIXES)} files")
    refuse_two_sequences(images)
    return sorted(images, key=natural_order)


def pack_folder(folder: Path) -> bytes:
    """Join a folder's image files, as they are, into one safetensors file."""
    paths = list_frames(folder)
    check_frame_count(len(paths))
    check_bytes(sum(path.stat().st_size for path in paths))
    files = bytearray()
    ends = []
    first_size = None
    for path in paths:
        data = path.read_bytes()
        try:
            size = read_header(data).size
        except (UnidentifiedImageError, OSError, ValueError):
            raise RequestError(f"the frame {quote(path.name)} is not a readable image") from None
        first_size = first_size or size
        if size != first_size:
            raise RequestError(
                f"the frames differ in size: {quote(paths[0].name)} is {first_size[0]}x{first_size[1]}, "
                f"and {quote(path.name)} is {size[0]}x{size[1]}"
            )
        files += data
        ends.append(len(files))
    tensors: dict[str, np.ndarray] = {"files": np.frombuffer(files, np.uint8), "ends": np.array(ends, np.int64)}
    if has_gaps(paths):
        tensors[GAPS_KEY] = np.ones(1, np.uint8)
    return safetensors.numpy.save(tensors, {FOLDER_KEY: FOLDER_VERSION})
