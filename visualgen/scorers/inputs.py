"""What scorers take in: any kind of clip or still, of which they read a few frames, and their own settings."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from visualgen.client.results import Clip, Picture
from visualgen.client.sources import ClipLike
from visualgen.errors import RequestError, quote
from visualgen.media.clips import InputClip, is_clip, iter_frames, open_clip, read_clip_file
from visualgen.media.formats import decode
from visualgen.media.images import cover, load_whole_image, to_rgb
from visualgen.media.readers.containers import find_container
from visualgen.media.readers.tensors import TensorFile, check_array

Media = ClipLike | Picture | Image.Image
Row = Mapping[str, Any]
Scores = dict[str, float]

DEVICES = ("auto", "cpu", "cuda")
SEEK_FROM = 32  # frames; over a shorter gap, decoding on is cheaper than starting again at a keyframe


@dataclass(frozen=True)
class Footage:
    """A clip or a still. A clip's file stays compressed, and only the frames that are asked for are kept."""

    source: np.ndarray | InputClip

    def __len__(self) -> int:
        return self.source.num_frames if isinstance(self.source, InputClip) else len(self.source)

    @property
    def size(self) -> tuple[int, int]:
        """The width and the height."""
        if isinstance(self.source, InputClip):
            return self.source.size
        return self.source.shape[2], self.source.shape[1]

    def pick(self, numbers: Sequence[int]) -> list[np.ndarray]:
        """Return the frames of these numbers as uint8 (H, W, 3). The numbers may repeat, and come in any order."""
        if not isinstance(self.source, InputClip):
            return [self.source[number] for number in numbers]
        wanted = sorted(set(numbers))
        found = {}
        for run in np.split(wanted, np.flatnonzero(np.diff(wanted) > SEEK_FROM) + 1):
            start = int(run[0])
            for number, frame in enumerate(iter_frames(self.source, start, int(run[-1]) + 1), start):
                if number in wanted:
                    found[number] = frame
        return [found[number] for number in numbers]

    def pick_covering(self, numbers: Sequence[int], size: tuple[int, int]) -> list[np.ndarray]:
        """Return frames as a model is given them: scaled to cover an output of this size, and cropped to it."""
        return [cover(frame, *size) for frame in self.pick(numbers)]

    def sample(self, most: int) -> list[np.ndarray]:
        """Return at most that many frames, evenly spaced from the first to the last."""
        return self.pick(spread(len(self), most))


def spread(count: int, most: int) -> list[int]:
    """Choose at most `most` of the numbers below `count`, evenly spaced from the first to the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()


def open_footage(media: Media, name: str = "clip") -> Footage:
    """Open any kind of clip or still. `name` starts the errors."""
    if isinstance(media, Clip):
        return Footage(without_panels(media))
    if isinstance(media, Picture):
        return Footage(media.pixels[None])
    try:
        if isinstance(media, str | os.PathLike):
            media = read_clip_file(media)
        if not isinstance(media, bytes):
            return Footage(as_frames(media))
        if find_container(media) == "safetensors" and "image" in TensorFile(media).header:
            return Footage(as_frames(decode(media, "safetensors")))
        if not is_clip(media):
            return Footage(load_whole_image(media).pixels[None])
    except RequestError as error:
        raise RequestError(f"{name}: {error}", status=error.status) from None
    return Footage(open_clip(media, name))


def as_frames(pixels: Any) -> np.ndarray:
    """Return an array, a CPU tensor, a list of frames or a PIL image as uint8 (T, H, W, 3)."""
    if isinstance(pixels, Image.Image):
        pixels, _steps = to_rgb(pixels)
    try:
        array = np.asarray(pixels)
    except (ValueError, TypeError, RuntimeError) as error:
        raise RequestError(f"the frames must be of one size, and on the CPU: {error}") from None
    is_still = array.ndim == 3 and array.shape[-1] == 3
    return check_array(array[None] if is_still else array)


def request_of(media: Media) -> dict[str, Any]:
    """Return the request that a result's receipt records. It is empty for a clip without a receipt."""
    if isinstance(media, Clip | Picture) and media.receipt:
        return media.receipt.get("request") or {}
    return {}


def without_panels(clip: Clip) -> np.ndarray:
    """Return a result's frames, less the hints and the source that a transfer may show on their left."""
    request = request_of(clip)
    transfer = request.get("transfer") or {}
    if transfer.get("show_hints") or transfer.get("show_input"):
        return clip.frames[:, :, -request["width"] :]
    return clip.frames


def check_settings(scorer: str, model: object, device: object, frames: object, *, least_frames: int) -> None:
    """Refuse a mistake in the settings that scorers with a model share, before any clip has been made for them."""
    if not isinstance(model, str) or not model:
        raise RequestError(f"{scorer}: model must be a Hub id or a folder, as text (got {quote(model)})")
    if device not in DEVICES:
        raise RequestError(f"{scorer}: device must be one of {', '.join(DEVICES)} (got {quote(device)})")
    if isinstance(frames, bool) or not isinstance(frames, int) or frames < least_frames:
        raise RequestError(f"{scorer}: frames must be a whole number from {least_frames} (got {quote(frames)})")
