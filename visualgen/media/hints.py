"""Computes transfer's edge and blur hints from a source frame, with OpenCV, and checks those that are supplied."""

from __future__ import annotations

from collections.abc import Iterator
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple

from visualgen.errors import RequestError, quote
from visualgen.media.clips import DARK

if TYPE_CHECKING:
    import numpy as np


class Blur(NamedTuple):
    """The factors by which a frame is shrunk for each of the blur's two stages."""

    before_filter: int
    after_filter: int


PRESETS = ("none", "very_low", "low", "medium", "high", "very_high")
CANNY_THRESHOLDS = {
    "none": (20, 50),
    "very_low": (20, 50),
    "low": (50, 100),
    "medium": (100, 200),
    "high": (200, 300),
    "very_high": (300, 400),
}
BLURS = {
    "very_low": Blur(1, 4),
    "low": Blur(4, 4),
    "medium": Blur(2, 10),
    "high": Blur(1, 16),
    "very_high": Blur(4, 16),
}

# The bilateral filter for a frame whose longer side is 720 pixels. It scales with that side.
FILTER_SIDE = 720
FILTER_DIAMETER = 30
COLOUR_SIGMA = 150
SPACE_SIGMA = 100


def require_opencv(hint_name: str) -> None:
    """Refuse to compute a hint if OpenCV is not installed. This does not import it."""
    if find_spec("cv2") is None:
        raise RequestError(
            f"computing the {hint_name} hint needs OpenCV: run `pip install 'visualgen[transfer]'`, "
            "or supply the hint as a clip"
        )


def compute_hint(kind: str, frame: np.ndarray, preset: str) -> np.ndarray:
    """Return the "edge" or "blur" hint of a uint8 RGB frame (H, W, 3), in the same shape."""
    if preset not in PRESETS:
        raise RequestError(f"the {kind} preset {quote(preset)} is unknown: choose from {', '.join(PRESETS)}")
    require_opencv(kind)
    if kind == "edge":
        return find_edges(frame, preset)
    if kind == "blur":
        return blur(frame, preset)
    raise RequestError(f"the {kind} hint cannot be computed, as edge and blur can: supply it as a clip")


def darkness_warnings(kind: str, frames: np.ndarray) -> Iterator[str]:
    """Warn of a chunk's hint that is dark even at its brightest, which a sparse edge map is not."""
    if frames.max() < DARK:
        yield (
            f"the {kind} hint is nearly black to the model, as it stays under level {DARK} of 255 for a whole chunk: "
            "scale depth to the full range, and give each class a colour"
        )


def find_edges(frame: np.ndarray, preset: str) -> np.ndarray:
    import cv2

    low, high = CANNY_THRESHOLDS[preset]
    return cv2.cvtColor(cv2.Canny(frame, low, high), cv2.COLOR_GRAY2RGB)


def blur(frame: np.ndarray, preset: str) -> np.ndarray:
    """Smooth away texture with a bilateral filter, then detail by shrinking and enlarging."""
    import cv2

    if preset == "none":
        return frame
    factors = BLURS[preset]
    height, width = frame.shape[:2]

    def shrunk_by(factor: int) -> tuple[int, int]:
        return max(width // factor, 1), max(height // factor, 1)

    small = cv2.resize(frame, shrunk_by(factors.before_filter), interpolation=cv2.INTER_AREA)
    scale = max(small.shape[:2]) / FILTER_SIDE
    diameter = round(FILTER_DIAMETER * scale) | 1  # raised to odd
    small = cv2.bilateralFilter(small, diameter, max(COLOUR_SIGMA * scale, 1), max(SPACE_SIGMA * scale, 1))
    smooth = cv2.resize(small, (width, height), interpolation=cv2.INTER_LINEAR)
    coarse = cv2.resize(smooth, shrunk_by(factors.after_filter), interpolation=cv2.INTER_CUBIC)
    return cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)
