"""Measures how well a transfer keeps the edges that it was given."""

import math
from importlib.util import find_spec

import numpy as np

from visualgen.errors import RequestError
from visualgen.media.hints import find_edges
from visualgen.request.chunk import mirror
from visualgen.scorers.inputs import Media, Row, Scores, open_footage, request_of, spread

FRAMES = 8
TOLERANCE = 0.0075  # of the frame's diagonal, as in the Berkeley benchmark of boundaries, and at least one pixel
FAINTEST_LINE = 16  # the level below which a hint's pixel is never an edge


def edges(clip: Media, row: Row | None = None) -> Scores:
    """Compare a transfer's edges with the row's `edge` hint, or else with those of its `video`. Others get no score.

    `edge_recall` is the share of the source's edges that the clip has, `edge_precision` is the share of the clip's
    edges that the source has, and `edge_match` is their F-score.
    """
    row = row or {}
    role = "edge" if row.get("edge") is not None else "video"
    if row.get(role) is None or row.get("mode", "transfer") != "transfer":
        return {}
    if find_spec("cv2") is None:
        raise RequestError("the scorer edges needs OpenCV: run `pip install 'visualgen[transfer]'`")
    made = open_footage(clip)
    source = open_footage(row[role], role)
    numbers = spread(len(made), FRAMES)
    under = mirror(range(len(source)), len(made))  # the model plays a short source backwards from its end
    given = source.pick_covering([under[number] for number in numbers], made.size)

    preset = edge_preset(clip)
    found = np.stack([canny(frame, preset) for frame in made.pick(numbers)])
    wanted = np.stack([lines_of(frame) if role == "edge" else canny(frame, preset) for frame in given])
    if not wanted.any():
        return {}
    reach = max(round(TOLERANCE * math.hypot(*made.size)), 1)
    recall = share_near(wanted, found, reach)
    precision = share_near(found, wanted, reach)
    f_score = 2 * precision * recall / (precision + recall) if recall else 0.0
    return {"edge_match": f_score, "edge_precision": precision, "edge_recall": recall}


def edge_preset(clip: Media) -> str:
    """Return the preset with which the transfer's own edge hint was computed, or else the usual one."""
    transfer = request_of(clip).get("transfer") or {}
    for hint in transfer.get("hints", []):
        if hint["kind"] == "edge" and hint["preset"]:
            return hint["preset"]
    return "medium"


def canny(frame: np.ndarray, preset: str) -> np.ndarray:
    return find_edges(np.ascontiguousarray(frame), preset)[..., 0] > 0


def lines_of(hint: np.ndarray) -> np.ndarray:
    """Mark the light lines of a supplied hint. Shrinking dims thin lines, so the brightest sets the threshold."""
    levels = hint.max(axis=-1)
    return levels > max(levels.max() / 3, FAINTEST_LINE)


def share_near(marks: np.ndarray, others: np.ndarray, reach: int) -> float:
    """Return the share of `marks` (T, H, W) that have one of `others` within `reach` pixels, in the same frame."""
    import cv2

    if not marks.any():
        return 0.0
    down, across = np.ogrid[-reach : reach + 1, -reach : reach + 1]
    disc = (down**2 + across**2 <= reach**2).astype(np.uint8)
    near = np.stack([cv2.dilate(frame.astype(np.uint8), disc) for frame in others])
    return float(near[marks].mean())
