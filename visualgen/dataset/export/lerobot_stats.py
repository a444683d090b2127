"""The statistics by which LeRobot normalises each feature, for one episode or for all of them."""

from pathlib import Path
from typing import Any

import numpy as np

from visualgen.media.clips import make_reader

Stats = dict[str, list[Any]]  # by the statistic's name
QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
LEVELS = 256
SAMPLED_SIDE = 150  # a large frame is thinned out, but keeps at least this many pixels along its longer side


def number_stats(values: np.ndarray) -> Stats:
    """Describe each channel of a feature, given as (frames,) or (frames, channels)."""
    rows = values.reshape(len(values), -1).astype(np.float64)
    stats = {"min": rows.min(0), "max": rows.max(0), "mean": rows.mean(0), "std": rows.std(0)}
    stats |= dict(zip(QUANTILES, np.quantile(rows, list(QUANTILES.values()), axis=0), strict=True))
    return {name: channels.tolist() for name, channels in stats.items()} | {"count": [len(rows)]}


def count_levels(video: Path, num_frames: int) -> np.ndarray:
    """Count how often each colour has each level in a video's first frames, as (3, 256). Such counts add up."""
    reader = make_reader(video.read_bytes())
    step = max(max(reader.size) // SAMPLED_SIDE, 1)
    offsets = np.arange(3) * LEVELS
    counts = np.zeros(3 * LEVELS, np.int64)
    for frame in reader.frames(0, num_frames):
        counts += np.bincount((frame[::step, ::step] + offsets).ravel(), minlength=3 * LEVELS)
    return counts.reshape(3, LEVELS)


def picture_stats(counts: np.ndarray, num_frames: int) -> Stats:
    """Describe each colour by its counts of levels. LeRobot wants values from 0 to 1, in the shape (3, 1, 1)."""
    levels = np.linspace(0, 1, LEVELS)
    parts = counts / counts.sum(1, keepdims=True)
    mean = parts @ levels
    stats = {
        "min": np.where(counts > 0, levels, 1).min(1),
        "max": np.where(counts > 0, levels, 0).max(1),
        "mean": mean,
        "std": np.sqrt((parts * (levels - mean[:, None]) ** 2).sum(1)),
    }
    stats |= {name: levels[(parts.cumsum(1) >= quantile).argmax(1)] for name, quantile in QUANTILES.items()}
    return {name: colours.reshape(3, 1, 1).tolist() for name, colours in stats.items()} | {"count": [num_frames]}
