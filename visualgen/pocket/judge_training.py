"""Trains the judge's detector on renders with no, one, two or malformed subjects.

It never sees a generated picture.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from visualgen.pocket.flaws import FLAWS, draw_flawed
from visualgen.pocket.judge import CELL, KINDS, Detector
from visualgen.pocket.loop import Stage
from visualgen.pocket.muon import make_optimizers
from visualgen.pocket.render import draw_landscape, draw_rock, draw_subject
from visualgen.pocket.world import (
    COLOURS,
    FRAMES,
    HEIGHT,
    TIMES,
    WIDTH,
    Scene,
    draw_scene,
    pick,
    rock_path,
    subject_path,
)

FRAMES_PER_SCENE = 2
CELL_X = (torch.arange(WIDTH // CELL) + 0.5) * CELL
CELL_Y = (torch.arange(HEIGHT // CELL)[:, None] + 0.5) * CELL
IGNORE = -100  # cross_entropy's default


class Thing(NamedTuple):
    """A subject or a rock, and its centre in each frame."""

    map: int
    columns: np.ndarray
    rows: np.ndarray
    kind: int = IGNORE
    colour: int = IGNORE


def as_thing(scene: Scene, kind: str) -> Thing:
    columns, rows = subject_path(scene, FRAMES)
    return Thing(0, columns, rows - scene.size / 2, KINDS.index(kind), COLOURS.index(scene.colour))


def draw_clip(scene: Scene, rng: np.random.Generator) -> tuple[np.ndarray, list[Thing]]:
    lot, standing = rng.uniform(), replace(scene, motion="still")
    if lot < 0.45:
        slight = rng.uniform() < 0.4
        frame = draw_flawed(standing, pick(rng, FLAWS), rng, slight=slight)
        return frame.repeat(FRAMES, axis=1), [as_thing(standing, scene.subject if slight else "malformed")]
    subjects = [scene] if lot > 0.5 else []
    if 0.5 < lot < 0.62:  # a second subject, half the time a twin, as a generator would draw it
        other = scene if rng.integers(2) else draw_scene(rng, allow_held_out=True)
        x = np.clip(scene.x + rng.uniform(26, 50) * (1 if scene.x < WIDTH / 2 else -1), 6, 90)
        subjects = [standing, replace(other, x=x, time=scene.time, motion="still")]
    canvas, things = draw_landscape(scene).repeat(FRAMES, axis=1), [as_thing(each, each.subject) for each in subjects]
    for subject in subjects:
        draw_subject(canvas, subject)
    if scene.motion == "rock" and len(subjects) < 2:
        draw_rock(canvas, scene)
        column, rows, _ = rock_path(scene, FRAMES)
        things.append(Thing(1, np.full(FRAMES, column), rows))
    return canvas, things


def draw_example(rng: np.random.Generator) -> dict[str, Tensor]:
    """A few frames of one scene, with each head's target."""
    scene, chosen = draw_scene(rng, allow_held_out=True), rng.choice(FRAMES, FRAMES_PER_SCENE, replace=False)
    canvas, things = draw_clip(scene, rng)
    grid = (FRAMES_PER_SCENE, len(CELL_Y), len(CELL_X))
    found, offset = torch.zeros(2, *grid), torch.zeros(2, *grid)
    labels, near = torch.full((2, *grid), IGNORE), torch.zeros(grid, dtype=torch.bool)
    for index, columns, rows, *names in things:
        dx = (torch.tensor(columns[chosen]).float()[:, None, None] - CELL_X).expand(grid) / CELL
        dy = (torch.tensor(rows[chosen]).float()[:, None, None] - CELL_Y).expand(grid) / CELL
        bump = torch.exp(-(dx**2 + dy**2) / 2)
        close = bump > 0.4
        found[index], near = torch.maximum(found[index], bump), near | close
        offset = torch.where(close, torch.stack([dx, dy]), offset)
        labels = torch.where(close, torch.tensor(names).view(2, 1, 1, 1), labels)
    return {
        "pixels": torch.from_numpy(canvas[:, chosen]).transpose(0, 1) / 127.5 - 1,
        "found": found.transpose(0, 1),
        "offset": offset.transpose(0, 1),
        "near": near,
        "subject": labels[0],
        "colour": labels[1],
        "time": torch.full((FRAMES_PER_SCENE,), TIMES.index(scene.time)),
    }


def degrade(pixels: Tensor) -> Tensor:
    """Softness, tint and noise, so that a verdict rests on what is drawn and not on its finish."""
    count = len(pixels)
    soft = F.avg_pool2d(pixels, 3, stride=1, padding=1, count_include_pad=False)
    pixels = pixels.lerp(soft, torch.rand(count, 1, 1, 1)) * (1 + 0.08 * torch.randn(count, 1, 1, 1))
    return pixels + 0.03 * torch.randn(count, 3, 1, 1) + 0.05 * torch.rand(count, 1, 1, 1) * torch.randn_like(pixels)


def train_judge(stage: Stage) -> None:
    stage.stream(0)
    detector = Detector()
    optimizers = make_optimizers(detector, lr=4e-3, weight_decay=0.02)
    for step, rng in stage.run(detector, *optimizers):
        examples = [draw_example(rng) for _ in range(12)]
        wanted = {name: torch.cat([example[name] for example in examples]) for name in examples[0]}
        got = detector(degrade(wanted["pixels"]))
        loss = (
            20 * F.binary_cross_entropy_with_logits(got["found"], wanted["found"])
            + 2 * (got["offset"] - wanted["offset"]).abs().mean(1)[wanted["near"]].mean()
            + F.cross_entropy(got["subject"], wanted["subject"])
            + F.cross_entropy(got["colour"], wanted["colour"])
            + F.cross_entropy(got["time"].mean(dim=(2, 3)), wanted["time"])
        )
        stage.descend(loss, optimizers, stage.rate(step, cooldown=0.7))
