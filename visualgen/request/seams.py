"""Where the chunks of a long clip meet: how much the picture jumps there, and how their sounds are joined."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from visualgen.request.receipt import SeamRecord

NEIGHBOURS = 8  # frames on each side of a seam that show what change is usual there
NOTABLE_RATIO = 3.0
NOTABLE_CHANGE = 2.0  # levels; in a clip that stands still, any flicker is many times the usual


def frame_change(before: np.ndarray, after: np.ndarray) -> float:
    return float(np.abs(after.astype(np.int16) - before).mean())


def measure_seam(before: np.ndarray, after: np.ndarray, frame: int) -> SeamRecord:
    """Measure the seam between two runs of uint8 frames (T, H, W, 3). `frame` is the number of `after`'s first."""
    sides = (before[-NEIGHBOURS:], after[:NEIGHBOURS])
    nearby = [frame_change(*pair) for side in sides for pair in pairwise(side)]
    usual = float(np.median(nearby)) if nearby else 0.0
    return SeamRecord(frame=frame, change=round(frame_change(before[-1], after[0]), 2), usual=round(usual, 2))


def seam_warnings(seams: Sequence[SeamRecord]) -> Iterator[str]:
    """Warn once if any seams are likely to show."""
    jumps = [seam for seam in seams if seam.change > max(NOTABLE_RATIO * seam.usual, NOTABLE_CHANGE)]
    if jumps:
        worst = max(jumps, key=lambda seam: seam.change)
        yield (
            f"the picture jumps at {len(jumps)} of {len(seams)} seams between chunks: at frame {worst.frame} it "
            f"changes by {worst.change:.1f} levels, where {worst.usual:.1f} is usual"
        )


def crossfade(tail: np.ndarray, head: np.ndarray) -> np.ndarray:
    """Return the sound `head`, (channels, samples), with its start faded in over `tail`, which covers the same time.

    The two are made apart, so their powers add: sine and cosine keep the loudness even.
    """
    length = min(tail.shape[1], head.shape[1])
    angles = np.linspace(0, np.pi / 2, length, dtype=np.float32)
    mixed = tail[:, :length] * np.cos(angles) + head[:, :length] * np.sin(angles)
    return np.concatenate([mixed.clip(-1, 1), head[:, length:]], axis=1)
