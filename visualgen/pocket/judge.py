"""The judge: it says which of the pocket world's things a 96x64 picture or clip shows. Generation never calls it.

A small detector finds the subjects and the rock in each frame. Motion then follows from their tracks by fixed rules.
"""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from safetensors.torch import load_file
from torch import Tensor, nn

from visualgen.pocket.world import COLOURS, HEIGHT, SUBJECTS, TIMES, WIDTH

WEIGHTS = Path(__file__).with_name("judge.safetensors")
CELL = 8  # pixels on a side of each cell of the detector's grid
KINDS = (*SUBJECTS, "malformed")
HEADS = {"found": 2, "offset": 2, "subject": len(KINDS), "colour": len(COLOURS), "time": len(TIMES)}
SUBJECT_MAP = 0  # the two channels of the "found" head
ROCK_MAP = 1
SURE = 0.8  # below this probability an attribute is "unclear", and counts as wrong
UNCLEAR = "unclear"


class Detector(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for before, after, stride in ((3, 16, 2), (16, 32, 2), (32, 48, 2), (48, 48, 1), (48, 48, 1), (48, 48, 1)):
            layers += [nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after), nn.SiLU()]
        self.body = nn.Sequential(*layers)
        self.proj_out = nn.Conv2d(48, sum(HEADS.values()), 1)

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        """Turn pixels (N, 3, H, W) in [-1, 1] into one map (N, channels, rows, columns) for each of `HEADS`."""
        maps = self.proj_out(self.body(pixels)).split(list(HEADS.values()), dim=1)
        return dict(zip(HEADS, maps, strict=True))


@dataclass(frozen=True)
class Judgement:
    """What the judge saw. For a clip, a value must hold in every frame; otherwise it is "unclear"."""

    count: int  # of subjects, in the frame that is furthest from having one
    subject: str
    colour: str
    time: str
    motion: str  # "none" for a still
    x: float  # the subject's column in the first frame

    def matches(self, **wanted: str) -> bool:
        """Say whether there is exactly one subject, and each named attribute is as wanted."""
        return self.count == 1 and all(getattr(self, name) == value for name, value in wanted.items())


@cache
def load_detector() -> Detector:
    detector = Detector()
    detector.load_state_dict(load_file(WEIGHTS))
    return detector.eval()


def agreed(logits: Tensor, names: tuple[str, ...]) -> str:
    """Return the name that is sure in every frame, or "unclear". `logits` are (frames, names)."""
    least_chances = logits.softmax(1).amin(0)
    chance, choice = least_chances.max(0)
    return names[int(choice)] if chance >= SURE else UNCLEAR


def read_motion(x: Tensor, y: Tensor, rock_rows: Tensor) -> str:
    """Name the motion, from the subject's track and from the rock's row in the frames that show one.

    Each threshold, in pixels, lies between the values that true renders have.
    """
    travel = x[-1] - x[0]
    rise = y[0] - y.min()
    keeps_column = x.max() - x.min() < 5
    keeps_row = y.max() - y.min() < 4.5
    if len(rock_rows) > 1:
        fell = rock_rows[-1] - rock_rows[0] > 24 and rock_rows.diff().min() > -3
        solid = len(rock_rows) >= 0.7 * len(x)  # a true rock shows in 13 or 14 of 17 frames, and a faint one in fewer
        return "rock" if fell and solid and keeps_row and keeps_column else UNCLEAR
    if keeps_row and travel.abs() > 7:
        return "right" if travel > 0 else "left"
    if keeps_column and rise > 5 and (y[-1] - y[0]).abs() < 4.5:
        return "jump"
    return "still" if keeps_column and keeps_row else UNCLEAR


def read_best_cell(maps: dict[str, Tensor], which: int) -> dict[str, Tensor]:
    """Read every head in each frame's likeliest cell for a subject, or for a rock. "place" is its (x, y) in pixels."""
    found = maps["found"][:, which]
    cells = found.flatten(1).argmax(1)
    rows = cells // found.shape[2]
    columns = cells % found.shape[2]
    values = {name: head[torch.arange(len(cells)), :, rows, columns] for name, head in maps.items()}
    values["place"] = CELL * (torch.stack([columns, rows], dim=1) + 0.5 + values["offset"])
    return values


@torch.no_grad()
def judge(frames: np.ndarray | Tensor, *, detector: Detector | None = None) -> Judgement:
    """Judge uint8 pixels: a picture (H, W, 3), or a clip (T, H, W, 3)."""
    pixels = torch.tensor(np.asarray(frames))
    if pixels.dtype != torch.uint8 or pixels.shape[-3:] != (HEIGHT, WIDTH, 3):
        raise ValueError(f"the judge reads uint8 RGB at {WIDTH}x{HEIGHT} (got {pixels.dtype} {tuple(pixels.shape)})")
    if detector is None:
        detector = load_detector()
    clip = pixels.reshape(-1, HEIGHT, WIDTH, 3)
    maps = detector(rearrange(clip, "t h w c -> t c h w") / 127.5 - 1)

    found = maps["found"]
    peaks = (found > 0) & (found == F.max_pool2d(found, 3, stride=1, padding=1))
    subject_counts, rock_counts = peaks.sum(dim=(2, 3)).unbind(1)
    worst_frame = (subject_counts - 1).abs().argmax()

    subject = read_best_cell(maps, SUBJECT_MAP)
    x, y = subject["place"].unbind(1)
    _, rock_rows = read_best_cell(maps, ROCK_MAP)["place"].unbind(1)
    return Judgement(
        count=int(subject_counts[worst_frame]),
        subject=agreed(subject["subject"], KINDS),
        colour=agreed(subject["colour"], COLOURS),
        time=agreed(maps["time"].mean(dim=(2, 3)), TIMES),
        motion=read_motion(x, y, rock_rows[rock_counts > 0]) if len(x) > 1 else "none",
        x=round(float(x[0]), 1),
    )
