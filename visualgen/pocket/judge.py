"""Reads a 96x64 picture or clip back into the world's words. Generation never calls it.

A small detector finds the subjects and the rock in each frame. Motion then follows from their
tracks by fixed rules.
"""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from visualgen.pocket.world import COLOURS, HEIGHT, SUBJECTS, TIMES, WIDTH

WEIGHTS = Path(__file__).with_name("judge.safetensors")
CELL = 8  # pixels on a side of each cell of the detector's grid
KINDS = (*SUBJECTS, "malformed")
HEADS = {"found": 2, "offset": 2, "subject": len(KINDS), "colour": len(COLOURS), "time": len(TIMES)}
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
        """Pixels (N, 3, H, W) in [-1, 1] to one map per head. `found` has a subject map and a rock map."""
        return dict(zip(HEADS, self.proj_out(self.body(pixels)).split(list(HEADS.values()), dim=1), strict=True))


@dataclass(frozen=True)
class Verdict:
    """For a clip, a value must hold in every frame; otherwise it is "unclear"."""

    count: int  # of subjects, in the frame that is furthest from having one
    subject: str
    colour: str
    time: str
    motion: str  # "none" for a still
    x: float  # the subject's column in the first frame

    def matches(self, **wanted: str) -> bool:
        return self.count == 1 and all(getattr(self, name) == value for name, value in wanted.items())


@cache
def load_detector() -> Detector:
    detector = Detector()
    detector.load_state_dict(load_file(WEIGHTS))
    return detector.eval()


def agreed(logits: Tensor, names: tuple[str, ...]) -> str:
    chance, choice = logits.softmax(1).min(0).values.max(0)
    return names[int(choice)] if chance >= SURE else UNCLEAR


def read_motion(x: Tensor, y: Tensor, rock_rows: Tensor) -> str:
    """From the subject's track, and the rock's row in the frames that show one. Bounds lie between the true values."""
    travel, sway, rise = x[-1] - x[0], x.max() - x.min(), y[0] - y.min()
    level = y.max() - y.min() < 4.5
    if len(rock_rows) > 1:
        fell = rock_rows[-1] - rock_rows[0] > 24 and rock_rows.diff().min() > -3
        solid = len(rock_rows) >= 0.7 * len(x)  # a true rock shows in 13 or 14 of 17 frames, and a faint one in fewer
        return "rock" if fell and solid and level and sway < 5 else UNCLEAR
    if level and travel.abs() > 7:
        return "right" if travel > 0 else "left"
    if sway < 5 and rise > 5 and (y[-1] - y[0]).abs() < 4.5:
        return "jump"
    return "still" if sway < 5 and level else UNCLEAR


@torch.no_grad()
def judge(frames: np.ndarray | Tensor, *, detector: Detector | None = None) -> Verdict:
    """Judge uint8 pixels: a picture (H, W, 3), or a clip (T, H, W, 3)."""
    pixels = torch.tensor(np.asarray(frames))
    if pixels.dtype != torch.uint8 or pixels.shape[-3:] != (HEIGHT, WIDTH, 3):
        raise ValueError(f"the judge reads uint8 RGB at {WIDTH}x{HEIGHT} (got {pixels.dtype} {tuple(pixels.shape)})")
    maps = (detector or load_detector())(pixels.reshape(-1, HEIGHT, WIDTH, 3).permute(0, 3, 1, 2) / 127.5 - 1)
    found = maps["found"]
    counts = ((found > 0) & (found == F.max_pool2d(found, 3, stride=1, padding=1))).sum(dim=(2, 3))

    def at_best(kind: int) -> dict[str, Tensor]:
        cells = found[:, kind].flatten(1).argmax(1)
        rows, columns = cells // found.shape[3], cells % found.shape[3]
        values = {name: head[torch.arange(len(cells)), :, rows, columns] for name, head in maps.items()}
        return values | {"place": CELL * (torch.stack([columns, rows], dim=1) + 0.5 + values["offset"])}

    subject, rock = at_best(0), at_best(1)
    x, y = subject["place"].unbind(1)
    return Verdict(
        count=int(counts[(counts[:, 0] - 1).abs().argmax(), 0]),
        subject=agreed(subject["subject"], KINDS),
        colour=agreed(subject["colour"], COLOURS),
        time=agreed(maps["time"].mean(dim=(2, 3)), TIMES),
        motion=read_motion(x, y, rock["place"][counts[:, 1] > 0, 1]) if len(x) > 1 else "none",
        x=round(float(x[0]), 1),
    )
