"""Compares frames and clips by an image encoder's vectors: with the first frame, and with the set's other clips."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np
from PIL import Image

from visualgen.errors import RequestError
from visualgen.scorers.inputs import Media, Row, Scores, check_settings, open_footage

MOMENTS = 4  # the frames that stand for a clip among duplicates
THUMBNAIL = (8, 6)  # cells across and down, in which a clip's change is measured
CHANGE_LEVELS = 16.0  # the change, as a root mean square over the cells, that weighs as much as the clip's whole look
BLOCK = 2048  # rows on a side of each block of similarities: 16 MiB


@dataclass(frozen=True)
class Likeness:
    """Measures how alike a clip stays to its first frame: the row's `image`, or else the clip's own first frame.

    `likeness` is the cosine similarity of the least alike sampled frame. `likeness_start` is that of the clip's own
    first frame, and is given only beside an `image`.
    """

    model: str = "facebook/dinov2-small"
    _: KW_ONLY
    frames: int = 8
    device: str = "auto"

    def __post_init__(self) -> None:
        check_settings("Likeness", self.model, self.device, self.frames, least_frames=2)

    def __call__(self, clip: Media, row: Row | None = None) -> Scores:
        footage = open_footage(clip)
        frames = footage.sample(self.frames)
        image = (row or {}).get("image")
        if image is not None:
            frames = open_footage(image, "image").pick_covering([0], footage.size) + frames
        if len(frames) == 1:
            return {}
        vectors = embed_frames(frames, self.model, self.device)
        similarities = (vectors[1:] @ vectors[0]).clip(-1, 1)
        scores = {"likeness": float(similarities.min())}
        if image is not None:
            scores["likeness_start"] = float(similarities[0])
        return scores


@dataclass(frozen=True)
class Duplicates:
    """Finds near-duplicates. It needs the whole set, so each clip is embedded, and then all are compared.

    `duplicate` is a row's greatest similarity to an earlier row, and `duplicate_of` is that row's number. So rejecting
    by a threshold keeps the first of each group.
    """

    model: str = "facebook/dinov2-small"
    _: KW_ONLY
    device: str = "auto"

    def __post_init__(self) -> None:
        check_settings("Duplicates", self.model, self.device, MOMENTS, least_frames=1)

    def embed(self, clip: Media) -> np.ndarray:
        """Return a float32 vector of length one, for how a clip looks and how it changes. Any clip's is of one size."""
        footage = open_footage(clip)
        frames = footage.pick(np.linspace(0, len(footage) - 1, MOMENTS).round().astype(int).tolist())
        look = embed_frames(frames if len(footage) > 1 else frames[:1], self.model, self.device).mean(axis=0)
        # The encoder knows what is in a frame, but hardly where, so alone it cannot tell one motion from another.
        thumbnails = np.stack([thumbnail(frame) for frame in frames])
        change = (thumbnails[1:] - thumbnails[0]).ravel()
        change /= max(CHANGE_LEVELS * np.sqrt(change.size), np.linalg.norm(change))  # it never outweighs the look
        vector = np.concatenate([look / np.linalg.norm(look), change])
        return (vector / np.linalg.norm(vector)).astype(np.float32)

    def compare(self, vectors: np.ndarray, rows: list[int]) -> list[Scores]:
        """Score each of `vectors` (N, D), which are in the table's order. `rows` are their rows' numbers.

        The first has no earlier row, and so no score.
        """
        if len(vectors) != len(rows):
            raise RequestError(f"Duplicates: there are {len(vectors)} vectors for {len(rows)} rows")
        if len(rows) == 0:
            return []
        similarities, places = nearest_earlier(unit_vectors(vectors, rows))
        pairs = zip(similarities[1:].clip(-1, 1).tolist(), places[1:].tolist(), strict=True)
        return [{}, *({"duplicate": similarity, "duplicate_of": int(rows[place])} for similarity, place in pairs)]


def embed_frames(frames: Sequence[np.ndarray], model: str, device: str) -> np.ndarray:
    from visualgen.scorers.networks import get_embedder  # it loads torch

    return get_embedder(model, device).embed(frames)


def thumbnail(frame: np.ndarray) -> np.ndarray:
    """Return the mean colour of each cell of a coarse grid, as float32."""
    return np.asarray(Image.fromarray(frame).resize(THUMBNAIL, Image.Resampling.BOX), np.float32)


def unit_vectors(vectors: np.ndarray, rows: list[int]) -> np.ndarray:
    """Scale each vector to length one, or refuse one that has no direction."""
    try:
        matrix = np.asarray(vectors, np.float32)
    except ValueError:
        raise RequestError("Duplicates: the vectors must be numbers, and all of one size") from None
    if matrix.ndim != 2:
        raise RequestError(f"Duplicates: the vectors must be an array (rows, size) (got {matrix.shape})")
    lengths = np.sqrt(np.einsum("nd,nd->n", matrix, matrix))
    is_usable = np.isfinite(lengths) & (lengths > 0)
    if not is_usable.all():
        raise RequestError(f"Duplicates: the vector of row {rows[int(is_usable.argmin())]} is zero or not finite")
    return matrix / lengths[:, None]


def nearest_earlier(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each unit vector's greatest similarity to an earlier one, and that one's index."""
    best = np.full(len(vectors), -np.inf, np.float32)
    places = np.zeros(len(vectors), int)
    for start in range(0, len(vectors), BLOCK):
        block = slice(start, start + BLOCK)
        for earlier in range(0, start + 1, BLOCK):
            similarities = vectors[block] @ vectors[earlier : earlier + BLOCK].T
            if earlier == start:
                similarities[~np.tri(len(similarities), k=-1, dtype=bool)] = -np.inf
            nearest = similarities.argmax(axis=1)
            greatest = similarities[np.arange(len(nearest)), nearest]
            places[block] = np.where(greatest > best[block], earlier + nearest, places[block])
            best[block] = np.maximum(best[block], greatest)
    return best, places
