"""The pocket world: what a scene can hold, and how scenes are drawn by lot."""

from dataclasses import dataclass

import numpy as np

WIDTH, HEIGHT, FRAMES = 96, 64, 17

SUBJECTS = ("car", "truck", "robot", "balloon")
COLOURS = ("red", "green", "blue", "yellow", "purple", "white")
TIMES = ("day", "sunset", "night")
MOTIONS = ("right", "left", "jump", "rock", "still")

# No generator stage ever trains on these, so getting them right takes real composition.
HELD_OUT = (("truck", "purple"), ("robot", "yellow"))


@dataclass(frozen=True)
class Scene:
    """Four attributes that a prompt can name, then what only the seed decides. Lengths are pixels."""

    subject: str
    colour: str
    time: str
    motion: str
    x: float  # the subject's centre in the first frame
    ground: float  # the row that it stands on
    size: float  # its height
    pace: float  # 0 to 1: how far it travels or jumps, or how large the rock is
    horizon: float
    hills: float  # phase of the skyline
    sun: float  # column of the sun or moon


def pick(rng: np.random.Generator, options: tuple[str, ...]) -> str:
    return options[rng.integers(len(options))]


def draw_scene(rng: np.random.Generator, *, allow_held_out: bool = False) -> Scene:
    subject, colour = pick(rng, SUBJECTS), pick(rng, COLOURS)
    if (subject, colour) in HELD_OUT and not allow_held_out:
        return draw_scene(rng)
    tall = subject in ("robot", "balloon")
    # The start does not depend on the motion, so any first frame suits any prompt.
    return Scene(
        subject=subject,
        colour=colour,
        time=pick(rng, TIMES),
        motion=pick(rng, MOTIONS),
        x=rng.uniform(28, 68),
        ground=rng.uniform(54, 59),
        size=rng.uniform(33, 39) if tall else rng.uniform(22, 26),
        pace=rng.uniform(),
        horizon=rng.uniform(31, 39),
        hills=rng.uniform(0, 2 * np.pi),
        sun=rng.uniform(10, 86),
    )


def subject_path(scene: Scene, frames: int) -> tuple[np.ndarray, np.ndarray]:
    """The column of the subject's centre and the row of its feet, in each frame."""
    t = np.arange(frames, dtype=np.float32) / (FRAMES - 1)
    travel = {"right": 1, "left": -1}.get(scene.motion, 0) * (13 + 7 * scene.pace)
    leap = (9 + 4 * scene.pace) * (scene.motion == "jump")
    return scene.x + travel * t, scene.ground - leap * 4 * t * (1 - t)


def rock_path(scene: Scene, frames: int) -> tuple[float, np.ndarray, float]:
    """The rock's column, its row in each frame, and its radius. It starts above the picture."""
    t = np.minimum(np.arange(frames, dtype=np.float32) / (FRAMES - 3), 1)
    radius = 7.5 + 1.5 * scene.pace
    start, end = -radius - 2, scene.ground - 0.8 * radius
    column = scene.x + (35 if scene.x < WIDTH / 2 else -35)
    return column, start + (end - start) * t**1.4, radius
