"""Turns the times at which a file shows its frames into a constant frame rate."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from visualgen.errors import RequestError
from visualgen.media.readers.base import MAX_CLIP_FRAMES, check_frame_count

HIGHEST_CHOSEN_RATE = 120.0  # a screen recorder's bursts of frames would otherwise set the rate
# How many frames early or late one may be shown. At exactly a half, jitter would drop and repeat frames by turns.
SLACK = 0.65
NEARLY_WHOLE = 0.02  # a measured rate is rounded to a whole number if that changes it by less than this share


@dataclass(frozen=True)
class Timeline:
    """Which of the file's frames to show at each tick of a constant rate."""

    frame_rate: float | None
    sources: Sequence[int]  # never decreasing. A file's frame may be repeated, or left out
    conversions: tuple[str, ...] = ()


def make_timeline(
    starts: Sequence[int], tick: float, *, declared_rate: float | None = None, end: int | None = None
) -> Timeline:
    """Find the constant rate of frames that appear at the sorted times `starts`, counted in ticks of `tick` seconds.

    A file whose frames are evenly spaced, give or take rounding or jitter, keeps every frame once. `end` is when the
    last frame goes, if the file can be trusted on that.
    """
    count = len(starts)
    edges = np.array([*starts] if end is None else [*starts, end], np.float64)
    edges = (edges - edges[0]) * tick
    if edges[-1] == 0:  # one frame, or a writer that set no times
        return Timeline(declared_rate, range(count))

    mean_rate = (len(edges) - 1) / float(edges[-1])
    whole_rate = float(max(round(mean_rate), 1))
    ntsc_rate = whole_rate * 1000 / 1001
    gaps = np.diff(edges) * mean_rate  # in frames
    if gaps.min() > 0.5 and gaps.max() < 1.5:
        for rate in (declared_rate, whole_rate, ntsc_rate, mean_rate):
            if rate and distance_from_grid(edges, rate) < min(tick + 1e-9, 0.5 / rate):
                return Timeline(rate, range(count))
        for rate in (round_rate(mean_rate), ntsc_rate, mean_rate):
            if distance_from_grid(edges, rate) < 0.5 / rate and abs(rate - mean_rate) <= NEARLY_WHOLE * mean_rate:
                phrase = f"slightly uneven frame times read as {rate:g} fps, with every frame kept"
                return Timeline(rate, range(count), (phrase,))
    return resample(edges, count, tick)


def distance_from_grid(edges: np.ndarray, rate: float) -> float:
    """Return the most, in seconds, by which a frame misses the time that a constant rate would give it."""
    return float(np.abs(edges - np.arange(len(edges)) / rate).max())


def usual_rate(edges: np.ndarray, tick: float) -> float:
    """Return the rate at which most of the frames follow each other."""
    gaps = np.diff(edges)
    gaps = gaps[gaps > tick / 2]
    median = np.quantile(gaps, 0.5, method="lower")
    usual_gaps = gaps[np.abs(gaps - median) < 0.4 * median]  # their mean undoes the rounding to ticks
    return round_rate(min(1 / float(usual_gaps.mean()), HIGHEST_CHOSEN_RATE))


def round_rate(rate: float) -> float:
    if abs(round(rate) - rate) < NEARLY_WHOLE * rate:
        return float(round(rate))
    return float(f"{rate:.4g}")


def resample(edges: np.ndarray, count: int, tick: float) -> Timeline:
    """Repeat and drop frames, so that each is shown within about half a frame of its time."""
    rate = usual_rate(edges, tick)
    seconds = float(edges[count]) if len(edges) > count else float(edges[-1]) + 1 / rate
    length = max(round(seconds * rate), 1)
    if length > MAX_CLIP_FRAMES:
        raise RequestError(
            f"the video lasts {seconds:,.0f} s, which at its usual {rate:g} fps is more than the limit of "
            f"{MAX_CLIP_FRAMES:,} frames"
        )
    sources: list[int] = []
    for frame, due in enumerate((edges[:count] * rate).tolist()):
        if due - len(sources) > SLACK:
            sources += [frame - 1] * round(due - len(sources))
        if len(sources) - due <= SLACK:
            sources.append(frame)
    sources += [count - 1] * (length - len(sources))
    check_frame_count(len(sources))
    kept = len(set(sources))
    repeated = len(sources) - kept
    phrase = f"variable frame rate made a constant {rate:g} fps ({repeated} repeated, {count - kept} dropped)"
    return Timeline(rate, sources, (phrase,))
