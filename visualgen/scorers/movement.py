"""Measures movement and flicker, with no model.

Small patches are followed from one frame to the next, as a video codec follows them: first in a much reduced picture,
then in sharper and sharper ones. How far they go is movement. The change that following leaves is flicker.
"""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from visualgen.scorers.inputs import Media, Row, Scores, open_footage, spread

PAIRS = 8  # of neighbouring frames
PATCH = 8  # pixels on a side
PATCHES_ALONG = 12  # the frame's longer side
SMALLEST_SIDE = 32  # frames are halved until their longer side is within this
COARSE_SIDE = 64  # within this, patches overlap, so their shifts serve only as guesses for the next size
STEPS = np.array([(down, across) for down in (-1, 0, 1) for across in (-1, 0, 1)])
STAY = 4  # the index of (0, 0) in STEPS
GRAIN = 4.0  # levels of contrast below which a patch counts as flat
EXPLAINED = 0.6  # the share of a patch's change that a shift must account for, if the patch is to count as moving
LEAST_CHANGE = 0.002  # of the patch's own variance; less than this is rounding


@dataclass(frozen=True)
class Tracks:
    """Where each patch of each pair of frames went, at one size of the frames."""

    shifts: np.ndarray  # (pairs, patches, 2): whole pixels, down and across
    before: np.ndarray  # (pairs, patches, PATCH, PATCH): the patch in the earlier frame
    after: np.ndarray  # where it went, in the later frame
    in_place: np.ndarray  # where it was, in the later frame


def motion(clip: Media, row: Row | None = None) -> Scores:
    """Measure how much a clip moves and how much it flickers. A still has neither.

    `movement` is the picture's mean speed, in percent of its longer side per frame. `flicker` is the change from one
    frame to the next that movement does not explain, in levels of 255.
    """
    footage = open_footage(clip)
    if len(footage) < 2:
        return {}
    starts = spread(len(footage) - 1, PAIRS)
    frames = footage.pick([*starts, *(start + 1 for start in starts)])
    places = patch_places(*footage.size)

    shifts = np.zeros((len(starts), len(places), 2), int)
    speeds = np.zeros((len(starts), len(places)))
    for greys in pyramid(frames):
        earlier, later = np.split(greys, 2)
        corners = (places * greys.shape[1:] - PATCH / 2).round().astype(int)
        before = cut(earlier, corners, PATCH)
        shifts = follow(before, later, corners, guesses=2 * shifts)
        side = max(greys.shape[1:])
        if side <= COARSE_SIDE and side < max(footage.size):
            continue
        tracks = Tracks(shifts, before, cut(later, corners + shifts, PATCH), cut(later, corners, PATCH))
        # Small frames hide slow movement, and in large ones a patch may be flat: the sharpest that sees any counts.
        distances = distances_moved(tracks)
        speeds = np.where(distances > 0, 100 * distances / side, speeds)
    return {"movement": float(speeds.mean()), "flicker": unexplained_change(tracks)}


def pyramid(frames: list[np.ndarray]) -> list[np.ndarray]:
    """Return the frames in grey (T, H, W), at each size from the smallest to their own. Each is twice the last."""
    images = [Image.fromarray(frame).convert("L") for frame in frames]
    sizes = [np.stack([np.asarray(image) for image in images])]
    while max(images[0].size) > SMALLEST_SIDE:
        images = [image.reduce(2) for image in images]
        sizes.insert(0, np.stack([np.asarray(image) for image in images]))
    return sizes


def patch_places(width: int, height: int) -> np.ndarray:
    """Return the centres (patches, 2) of an even grid of patches, as shares of the height and the width."""
    counts = [max(round(PATCHES_ALONG * side / max(width, height)), 1) for side in (height, width)]
    return (np.indices(counts).reshape(2, -1).T + 0.5) / counts


def cut(greys: np.ndarray, corners: np.ndarray, side: int) -> np.ndarray:
    """Cut squares (T, patches, side, side) out of frames. Beyond a frame's edge, that edge is repeated."""
    count, height, width = greys.shape
    rows = (corners[..., 0, None] + np.arange(side)).clip(0, height - 1)
    columns = (corners[..., 1, None] + np.arange(side)).clip(0, width - 1)
    row_starts = (np.arange(count)[:, None, None] * height + rows) * width
    return greys.take(row_starts[..., None] + columns[..., None, :]).astype(np.float32)


def follow(before: np.ndarray, later: np.ndarray, corners: np.ndarray, guesses: np.ndarray) -> np.ndarray:
    """Find each patch in the later frame, within one pixel of the guess at its shift, and return its shift."""
    around = cut(later, corners + guesses - 1, PATCH + 2)
    windows = sliding_window_view(around, (PATCH, PATCH), axis=(2, 3))
    candidates = windows.reshape(*before.shape[:2], len(STEPS), PATCH * PATCH)

    # This is correlation, which a change of brightness or of contrast leaves as it is.
    pattern = standardise(before).reshape(*before.shape[:2], -1)
    means = np.einsum("tpsi->tps", candidates) / PATCH**2
    variances = np.einsum("tpsi,tpsi->tps", candidates, candidates) / PATCH**2 - means**2
    fits = np.einsum("tpsi,tpi->tps", candidates, pattern) / PATCH**2 / np.sqrt(variances + GRAIN**2)
    fits[..., STAY] += 0.01  # along a straight edge all steps fit alike, and none should be taken
    return guesses + STEPS[fits.argmax(axis=-1)]


def mean_product(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Multiply two sets of patches, and return each patch's mean."""
    return np.einsum("tpij,tpij->tp", first, second) / PATCH**2


def standardise(patches: np.ndarray) -> np.ndarray:
    """Take each patch's brightness and contrast away. A flat one stays near zero."""
    centred = patches - np.einsum("tpij->tp", patches)[..., None, None] / PATCH**2
    return centred / np.sqrt(mean_product(centred, centred) + GRAIN**2)[..., None, None]


def slide(before: np.ndarray, after: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit a further shift of less than a pixel, by Lucas and Kanade's method. Return it, and the squared error left."""
    down, across = np.gradient((before + after) / 2, axis=(2, 3))
    change = before - after
    # Solve two equations for each patch. The damping keeps a straight edge from sliding along itself.
    dd = mean_product(down, down)
    aa = mean_product(across, across)
    da = mean_product(down, across)
    damping = 0.01 * (dd + aa) + 1e-6
    dd += damping
    aa += damping
    dc = mean_product(down, change)
    ac = mean_product(across, change)
    shifts = np.stack([aa * dc - da * ac, dd * ac - da * dc], axis=-1) / (dd * aa - da * da)[..., None]
    shifts = shifts.clip(-1, 1)
    left = change - down * shifts[..., 0, None, None] - across * shifts[..., 1, None, None]
    return shifts, mean_product(left, left)


def distances_moved(tracks: Tracks) -> np.ndarray:
    """Return how many pixels each patch moved. One whose change no shift explains, as with noise, has not moved."""
    before = standardise(tracks.before)
    fractions, error = slide(before, standardise(tracks.after))
    change = before - standardise(tracks.in_place)
    has_moved = error + LEAST_CHANGE < (1 - EXPLAINED) * mean_product(change, change)
    return np.linalg.norm(tracks.shifts + fractions, axis=-1) * has_moved


def unexplained_change(tracks: Tracks) -> float:
    """Return the change, in levels, that following leaves in the median patch.

    The median passes over the places where something comes into view, which no shift can explain.
    """
    _, error = slide(tracks.before, tracks.after)
    change = tracks.before - tracks.in_place
    least = np.minimum(error, mean_product(change, change))
    return float(np.median(np.sqrt(least), axis=1).mean())
