"""Reads a clip of pocket-omni's world: where its subject goes, what it looks like, and when a thud is heard.

It uses the judge's detector, which was trained before pocket-omni and never on its output. Generation never calls it.
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from numpy.typing import ArrayLike

from visualgen.pocket.judge import CELL, KINDS, SUBJECT_MAP, agreed, load_detector, read_best_cell
from visualgen.pocket.omni.world import FRAME_RATE
from visualgen.pocket.world import COLOURS, HEIGHT, TIMES, WIDTH

MARGIN = 4  # cells that are copied round the ring to each side, so that a subject on the edge is seen whole
THUD_LEVEL = 0.3  # a true hum stays under 0.17, and a true thud passes 0.45
IN_AIR = 3.0  # pixels
ON_ROAD = 1.7  # a jump's last frame in the air is 2.1 high, and the VAE blurs the landing itself up to 1.3


@dataclass(frozen=True)
class SubjectTrack:
    """The subject's centre in each frame, in pixels. A name must be sure in every frame, or it is "unclear"."""

    columns: np.ndarray  # they count on past the picture's edges
    rows: np.ndarray
    subject: str
    colour: str
    time: str

    @property
    def speed(self) -> float:
        """The slope of the straight line that fits the columns best, in pixels a frame. Positive is to the right."""
        return float(np.polyfit(np.arange(len(self.columns)), self.columns, 1)[0])


@torch.no_grad()
def track(frames: ArrayLike) -> SubjectTrack:
    """Follow the subject through uint8 frames (T, H, W, 3)."""
    clip = torch.tensor(np.asarray(frames))
    if clip.dtype != torch.uint8 or clip.shape[1:] != (HEIGHT, WIDTH, 3):
        raise ValueError(
            f"the tracker reads uint8 RGB clips at {WIDTH}x{HEIGHT} (got {clip.dtype} {tuple(clip.shape)})"
        )
    pixels = rearrange(clip, "t h w c -> t c h w") / 127.5 - 1
    wider = load_detector()(F.pad(pixels, (MARGIN * CELL, MARGIN * CELL, 0, 0), "circular"))
    maps = {name: head[..., MARGIN:-MARGIN] for name, head in wider.items()}
    best = read_best_cell(maps, SUBJECT_MAP)
    columns, rows = best["place"].T.numpy()
    return SubjectTrack(
        columns=np.unwrap(columns, period=WIDTH),
        rows=rows,
        subject=agreed(best["subject"], KINDS),
        colour=agreed(best["colour"], COLOURS),
        time=agreed(maps["time"].mean(dim=(2, 3)), TIMES),
    )


def find_landings(heights: np.ndarray) -> list[int]:
    """List the frames in which a subject that has been well in the air is back on the road."""
    landings = []
    has_jumped = False
    for frame, height in enumerate(heights):
        if has_jumped and height < ON_ROAD:
            landings.append(frame)
        has_jumped = height > IN_AIR or (has_jumped and height >= ON_ROAD)
    return landings


def find_thuds(audio: ArrayLike, sample_rate: int) -> list[int]:
    """List the frames in which a sound (channels, samples) becomes as loud as a thud."""
    levels = np.abs(np.asarray(audio)).max(axis=0)
    loud_frames = set(np.flatnonzero(levels > THUD_LEVEL) * FRAME_RATE // sample_rate)
    return sorted(int(frame) for frame in loud_frames if frame - 1 not in loud_frames)
