"""Finds frames that no prompt is likely to have asked for. Thresholds are in levels of 255."""

from collections.abc import Iterator

import numpy as np
from PIL import Image

BLACK = 12  # the brightest that a black frame gets
FLAT = 2.0  # the most that a flat frame's channels vary, as a standard deviation
NOISE = 0.2  # neighbouring pixels correlate by over 0.8 in pictures, and by 0 in noise
FROZEN = 28  # the most that any block of a frozen clip changes; the pocket model's flicker reaches 22
BLOCK = 8  # pixels on a side: large enough to average out flicker, small enough to see one thing move
SAMPLED_ROWS = 64


def flaw_of(frame: np.ndarray) -> str | None:
    if frame.max() <= BLACK:
        return "black"
    rows = frame[:: max(len(frame) // SAMPLED_ROWS, 1)].astype(np.float32)
    rows -= rows.mean(axis=(0, 1))
    variance = np.square(rows).mean(axis=(0, 1))
    if variance.max() < FLAT**2:
        return "flat"
    return "noise" if (rows[:, 1:] * rows[:, :-1]).mean() < NOISE * variance.mean() else None


def is_frozen(frames: np.ndarray) -> bool:
    def blocks(frame: np.ndarray) -> np.ndarray:
        return np.asarray(Image.fromarray(frame).reduce(BLOCK)).astype(np.int16)

    if len(frames) < 3:
        return False
    start = blocks(frames[1])  # a causal VAE draws frame 0 apart from the rest, and a little differently
    return all(np.abs(blocks(frame) - start).max() <= FROZEN for frame in frames[:1:-1])


def check_output(frames: np.ndarray) -> Iterator[tuple[str, str]]:
    """Each flag that uint8 frames (T, H, W, 3) earn, with a sentence for the receipt."""
    flaws = [flaw_of(frame) for frame in frames]
    for flaw in dict.fromkeys(flaw for flaw in flaws if flaw):
        where = f"{flaws.count(flaw)} of {len(flaws)} frames are {flaw}, from frame {flaws.index(flaw)}"
        yield flaw, f"the picture is {flaw}" if len(frames) == 1 else where
    if is_frozen(frames):
        yield "frozen", "the clip is frozen: nothing in it moves"
