"""Trains the judge's detector on renders with no, one or two subjects. It never sees a generated picture.

Some subjects are drawn wrongly on purpose, so that the judge does not pass a blob or a three-wheeled car.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from visualgen.pocket.judge import CELL, KINDS, ROCK_MAP, SUBJECT_MAP, Detector
from visualgen.pocket.loop import Stage
from visualgen.pocket.muon import make_optimizers
from visualgen.pocket.world import (
    COLOURS,
    FRAMES,
    HEIGHT,
    SUBJECTS,
    TALL_SUBJECTS,
    TIMES,
    WIDTH,
    Scene,
    X,
    Y,
    coverage,
    draw_landscape,
    draw_rock,
    draw_scene,
    draw_subject,
    pick,
    rock_path,
    subject_path,
)

FLAWS = ("doubled", "mixed", "partial", "smeared")
FRAMES_PER_SCENE = 2
# The centre of each cell of the detector's grid, in pixels.
CELL_X = (torch.arange(WIDTH // CELL) + 0.5) * CELL
CELL_Y = (torch.arange(HEIGHT // CELL)[:, None] + 0.5) * CELL
IGNORE = -100  # the label that cross_entropy skips


def draw_frame(scene: Scene) -> np.ndarray:
    canvas = draw_landscape(scene)
    draw_subject(canvas, scene)
    return canvas


def mix(first: np.ndarray, second: np.ndarray, share_of_second: np.ndarray | float) -> np.ndarray:
    return (first + share_of_second * (second - first)).astype(np.float32)


def draw_flawed(scene: Scene, flaw: str, rng: np.random.Generator, *, slight: bool) -> np.ndarray:
    """Draw one frame with one of `FLAWS`. A slight flaw leaves the subject plainly itself; a full one does not."""
    if flaw == "doubled":  # two copies that overlap: too wide, or with parts repeated
        gap = rng.uniform(-5, 5) if slight else rng.uniform(11, 22)
        left = draw_frame(replace(scene, x=scene.x - gap / 2))
        right = draw_frame(replace(scene, x=scene.x + gap / 2))
        return mix(left, right, coverage(scene.x - X, 8))
    if flaw == "mixed":  # another subject shows through
        subject = pick(rng, tuple(name for name in SUBJECTS if name != scene.subject))
        other = replace(scene, subject=subject, size=36 if subject in TALL_SUBJECTS else 24)
        share = rng.uniform(0, 0.2) if slight else rng.uniform(0.4, 0.6)
        return mix(draw_frame(scene), draw_frame(other), share)
    if flaw == "partial":  # the top or the bottom is missing
        share_lost = rng.uniform(-0.1, 0.1) if slight else rng.uniform(0.35, 0.55)
        lost = share_lost * scene.size
        loses_top = rng.integers(2)
        edge = Y - (scene.ground - scene.size + lost) if loses_top else scene.ground - lost - Y
        return mix(draw_frame(scene), draw_landscape(scene), coverage(edge, 5))
    # Smeared: the mean of six copies that stand in a circle.
    reach = 1.5 if slight else rng.uniform(4, 6)
    canvases = []
    for angle in range(6):
        canvas = draw_landscape(scene)
        shifted = replace(scene, x=scene.x + reach * np.cos(angle), ground=scene.ground + reach * np.sin(angle))
        draw_subject(canvas, shifted)
        canvases.append(canvas)
    return np.mean(canvases, axis=0)


class Track(NamedTuple):
    """A subject or a rock: its centre in each frame, and its labels."""

    map: int  # SUBJECT_MAP or ROCK_MAP
    columns: np.ndarray
    rows: np.ndarray
    kind: int = IGNORE
    colour: int = IGNORE


def subject_track(scene: Scene, kind: str) -> Track:
    columns, feet = subject_path(scene, FRAMES)
    return Track(SUBJECT_MAP, columns, feet - scene.size / 2, KINDS.index(kind), COLOURS.index(scene.colour))


def draw_neighbour(scene: Scene, rng: np.random.Generator) -> Scene:
    """Draw a second subject to stand beside the first. Half the time it is a twin, as a generator would draw it."""
    other = scene if rng.integers(2) else draw_scene(rng, allow_held_out=True)
    towards_room = 1 if scene.x < WIDTH / 2 else -1
    x = np.clip(scene.x + rng.uniform(26, 50) * towards_room, 6, 90)
    return replace(other, x=x, time=scene.time, motion="still")


def draw_clip(scene: Scene, rng: np.random.Generator) -> tuple[np.ndarray, list[Track]]:
    """Draw the scene with a flawed subject (45%), none (5%), two (12%) or as it is. Return what is in it too."""
    lot = rng.uniform()
    standing = replace(scene, motion="still")
    if lot < 0.45:
        slight = rng.uniform() < 0.4
        frame = draw_flawed(standing, pick(rng, FLAWS), rng, slight=slight)
        return frame.repeat(FRAMES, axis=1), [subject_track(standing, scene.subject if slight else "malformed")]
    if lot <= 0.5:
        subjects = []
    elif lot < 0.62:
        subjects = [standing, draw_neighbour(scene, rng)]
    else:
        subjects = [scene]
    canvas = draw_landscape(scene).repeat(FRAMES, axis=1)
    tracks = []
    for each in subjects:
        draw_subject(canvas, each)
        tracks.append(subject_track(each, each.subject))
    if scene.motion == "rock" and len(subjects) < 2:
        draw_rock(canvas, scene)
        column, rows, _ = rock_path(scene, FRAMES)
        tracks.append(Track(ROCK_MAP, np.full(FRAMES, column), rows))
    return canvas, tracks


def draw_example(rng: np.random.Generator) -> dict[str, Tensor]:
    """Draw a few frames of one scene, with each head's target. "near" marks the cells close to a subject or a rock."""
    scene = draw_scene(rng, allow_held_out=True)
    chosen = rng.choice(FRAMES, FRAMES_PER_SCENE, replace=False)
    canvas, tracks = draw_clip(scene, rng)
    grid = (FRAMES_PER_SCENE, len(CELL_Y), len(CELL_X))
    found = torch.zeros(2, *grid)
    offset = torch.zeros(2, *grid)
    near = torch.zeros(grid, dtype=torch.bool)
    kinds = torch.full(grid, IGNORE)
    colours = torch.full(grid, IGNORE)
    for track in tracks:
        dx = (torch.tensor(track.columns[chosen]).float()[:, None, None] - CELL_X).expand(grid) / CELL
        dy = (torch.tensor(track.rows[chosen]).float()[:, None, None] - CELL_Y).expand(grid) / CELL
        bump = torch.exp(-(dx**2 + dy**2) / 2)
        close = bump > 0.4
        found[track.map] = torch.maximum(found[track.map], bump)
        offset = torch.where(close, torch.stack([dx, dy]), offset)
        near |= close
        kinds[close] = track.kind
        colours[close] = track.colour
    return {
        "pixels": torch.from_numpy(canvas[:, chosen]).transpose(0, 1) / 127.5 - 1,
        "found": found.transpose(0, 1),
        "offset": offset.transpose(0, 1),
        "near": near,
        "subject": kinds,
        "colour": colours,
        "time": torch.full((FRAMES_PER_SCENE,), TIMES.index(scene.time)),
    }


def degrade(pixels: Tensor) -> Tensor:
    """Add blur, tint and noise, so that a judgement rests on what is drawn and not on its finish."""
    count = len(pixels)
    soft = F.avg_pool2d(pixels, 3, stride=1, padding=1, count_include_pad=False)
    pixels = pixels.lerp(soft, torch.rand(count, 1, 1, 1)) * (1 + 0.08 * torch.randn(count, 1, 1, 1))
    return pixels + 0.03 * torch.randn(count, 3, 1, 1) + 0.05 * torch.rand(count, 1, 1, 1) * torch.randn_like(pixels)


def train_judge(stage: Stage) -> None:
    """Train the detector on frames that are drawn anew for every step."""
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
