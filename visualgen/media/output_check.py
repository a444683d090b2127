"""Finds frames and sound that no prompt is likely to have asked for. Thresholds are in levels of 255."""

import math
from collections import Counter
from collections.abc import Iterator

import numpy as np
from PIL import Image

from visualgen.media.frames import Frames, Waveform

BLACK = 12  # the brightest that a black frame gets
FLAT = 2.0  # the most that a flat frame's channels vary, as a standard deviation
NOISE = 0.2  # neighbouring pixels correlate by over 0.8 in pictures, and by 0 in noise
FROZEN = 28  # the most that any block of a frozen clip changes; the pocket model's flicker reaches 22
BLOCK = 8  # pixels on a side: large enough to average out flicker, small enough to see one thing move
SAMPLED_ROWS = 64

# For sound, whose full scale is 1.
SILENT = 0.001  # the highest peak of a silent waveform: -60 dB
FULL_SCALE = 0.999
CLIPPED = 0.01  # the share of samples at full scale from which the distortion is plain to hear
SAMPLES_AT_ONCE = 1 << 15


def find_flaw(frame: np.ndarray) -> str | None:
    """Return "black", "flat" or "noise" if the frame is that."""
    if frame.max() <= BLACK:
        return "black"
    stride = max(len(frame) // SAMPLED_ROWS, 1)
    rows = frame[::stride].astype(np.float32)
    rows -= rows.mean(axis=(0, 1))
    variance = np.square(rows).mean(axis=(0, 1))
    if variance.max() < FLAT**2:
        return "flat"
    neighbour_covariance = (rows[:, 1:] * rows[:, :-1]).mean()
    if neighbour_covariance < NOISE * variance.mean():
        return "noise"
    return None


def block_means(frame: np.ndarray) -> np.ndarray:
    return np.asarray(Image.fromarray(frame).reduce(BLOCK)).astype(np.int16)


def is_frozen(frames: Frames) -> bool:
    count = len(frames)
    if count < 3:
        return False
    start = block_means(frames[1])  # a causal VAE draws frame 0 apart from the rest, and a little differently
    later = reversed(range(2, count))  # the last is the likeliest to have moved
    return all(np.abs(block_means(frames[number]) - start).max() <= FROZEN for number in later)


def check_output(frames: Frames) -> Iterator[tuple[str, str]]:
    """Yield each flag that uint8 frames (T, H, W, 3) earn, with a sentence for the receipt."""
    flaws = [find_flaw(frame) for frame in frames]
    for flaw, count in Counter(flaws).items():
        if flaw is None:
            continue
        if len(frames) == 1:
            yield flaw, f"the picture is {flaw}"
        else:
            yield flaw, f"{count} of {len(frames)} frames are {flaw}, from frame {flaws.index(flaw)}"
    if is_frozen(frames):
        yield "frozen", "the clip is frozen: nothing in it moves"


def check_sound(audio: Waveform) -> Iterator[tuple[str, str]]:
    """Yield each flag that a waveform (channels, samples) earns, with a sentence for the receipt."""
    audible = 0
    clipped = 0
    for start in range(0, audio.shape[-1], SAMPLES_AT_ONCE):
        levels = np.abs(audio[:, start : start + SAMPLES_AT_ONCE])
        audible += int(np.count_nonzero(levels > SILENT))
        clipped += int(np.count_nonzero(levels >= FULL_SCALE))
    share = clipped / max(math.prod(audio.shape), 1)
    if audible == 0:
        yield "silent", "the sound is silent"
    elif share >= CLIPPED:
        yield "clipped", f"the sound is heavily clipped: {share:.0%} of its samples are at full scale"
