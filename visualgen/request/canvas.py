"""How the modes with actions size a picture: shrunk to fit a canvas, never enlarged, and padded right and below."""

from __future__ import annotations

from typing import TYPE_CHECKING

from PIL import Image

if TYPE_CHECKING:  # numpy is slow to import, and `visualgen check` on a prompt needs none
    import numpy as np


def shrunk_size(size: tuple[int, int], canvas: tuple[int, int]) -> tuple[int, int]:
    width, height = size
    canvas_width, canvas_height = canvas
    scale = min(canvas_width / width, canvas_height / height, 1)
    return max(int(scale * width + 0.5), 1), max(int(scale * height + 0.5), 1)


def shrink(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    import numpy as np

    return np.array(Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC))


def pad_to_canvas(frames: np.ndarray, canvas: tuple[int, int]) -> np.ndarray:
    """Fill the canvas with the mirror image of frames (T, H, W, 3), or their edge if they are too small."""
    import numpy as np

    _, height, width, _ = frames.shape
    canvas_width, canvas_height = canvas
    right = canvas_width - width
    below = canvas_height - height
    pads = ((0, 0), (0, below), (0, right), (0, 0))
    if right >= width or below >= height:
        return np.pad(frames, pads, "edge")
    return np.pad(frames, pads, "reflect")
