"""The world of pocket-omni. It plays any actions, so it can show what a prediction should have been.

The road is a ring: what leaves the picture on the right comes back on the left. An action leads from one frame to the
next, and is two numbers:

    throttle   -1 to 1   the speed, as a share of the top speed. Negative is to the left
    jump        0 to 1   the height to be at, as a share of the top height

One picture holds all that the next depends on, so a model can go on from any frame.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from visualgen.pocket.world import (
    FRAMES,
    HEIGHT,
    LIGHT,
    PAINT,
    ROAD_BEHIND,
    WIDTH,
    Scene,
    X,
    Y,
    blend,
    box,
    coverage,
    draw_landscape,
    paint_subject,
    skyline,
    to_frames,
)

FRAME_RATE = 12
STEPS = FRAMES - 1  # actions in a chunk
OPENING = 5  # frames that a continuation is given
# The VAE, which pocket-omni shares, blurs whatever moves faster than this.
TOP_SPEED = 1.25  # pixels a frame
TOP_HEIGHT = 8.0  # pixels
TOP_CLIMB = 2.7  # pixels a frame, up or down
FLAG_TOP = 3  # the row
CLOTH = PAINT["red"]
POLE = (190, 140, 70)
CLASSES = {  # each one's colour in a segmentation
    "sky": (70, 130, 180),
    "hills": (107, 142, 35),
    "field": (152, 251, 152),
    "road": (128, 64, 128),
    "flag": (250, 170, 30),
    "subject": (220, 20, 60),
}


def around_ring(distance: np.ndarray) -> np.ndarray:
    """Turn differences of columns into the shortest way round the ring. Positive is to the right."""
    return (distance + WIDTH / 2) % WIDTH - WIDTH / 2


@dataclass(frozen=True)
class World:
    """One moment. Of the scene, `x` is where the subject is now, and `motion` and `pace` are not used."""

    scene: Scene
    flag: float | None = None  # its column
    height: float = 0.0  # of the subject above the road, in pixels

    @property
    def picture(self) -> np.ndarray:
        """What the camera sees, as uint8 (H, W, 3)."""
        return self.play(np.zeros((0, 2))).frames[0]

    def play(self, actions: ArrayLike) -> "Episode":
        """Play rows of (throttle, jump). Values beyond their range count as its end."""
        rows = np.asarray(actions, np.float32)
        if rows.ndim != 2 or rows.shape[1] != 2 or not np.isfinite(rows).all():
            raise ValueError(f"actions must be rows of two finite numbers, throttle and jump (got {rows.shape})")
        columns = [self.scene.x]
        heights = [self.height]
        for throttle, jump in rows.clip((-1, 0), (1, 1)):
            columns.append(columns[-1] + TOP_SPEED * throttle)
            heights.append(np.clip(TOP_HEIGHT * jump, heights[-1] - TOP_CLIMB, heights[-1] + TOP_CLIMB))
        return Episode(self, np.array(columns, np.float32), np.array(heights, np.float32))


@dataclass(frozen=True)
class Episode:
    """What really happens. Its clips are uint8 (T, H, W, 3), and have one frame more than there were actions."""

    start: World
    columns: np.ndarray  # of the subject's centre in each frame. They count on past the picture's edges
    heights: np.ndarray

    @property
    def end(self) -> World:
        scene = replace(self.start.scene, x=float(self.columns[-1]) % WIDTH)
        return replace(self.start, scene=scene, height=float(self.heights[-1]))

    @property
    def actions(self) -> np.ndarray:
        """The actions as they took effect, which differ from those played only where these asked for too much."""
        return np.stack([np.diff(self.columns) / TOP_SPEED, self.heights[1:] / TOP_HEIGHT], axis=1)

    @property
    def landings(self) -> np.ndarray:
        """The frames in which the subject is back on the road."""
        in_air = self.heights > 0
        return np.flatnonzero(in_air[:-1] & ~in_air[1:]) + 1

    @cached_property
    def drawing(self) -> tuple[np.ndarray, np.ndarray]:
        """The canvas (3, T, H, W), and the share of each pixel (T, H, W) that the subject covers."""
        scene = self.start.scene
        background = draw_landscape(scene)
        for distance, colour in flag_shapes(self.start):
            blend(background, coverage(distance), np.multiply(colour, LIGHT[scene.time]))
        canvas = background.repeat(len(self.columns), axis=1)
        across = around_ring(X - self.columns[:, None, None])
        return canvas, paint_subject(canvas, scene, across, scene.ground - self.heights)

    @property
    def frames(self) -> np.ndarray:
        canvas, _ = self.drawing
        return to_frames(canvas)

    @property
    def masks(self) -> dict[str, np.ndarray]:
        """Where each class lies, from back to front, as boolean (T, H, W). A later one hides an earlier one."""
        scene = self.start.scene
        _, covered = self.drawing
        masks = {
            "sky": np.True_,
            "hills": skyline(scene) < Y,
            "field": scene.horizon < Y,
            "road": scene.ground - ROAD_BEHIND < Y,
            "flag": np.any([distance < 0 for distance, _ in flag_shapes(self.start)], axis=0),
            "subject": covered > 0.5,
        }
        return {name: np.broadcast_to(mask, covered.shape) for name, mask in masks.items()}

    @property
    def segmentation(self) -> np.ndarray:
        """A clip in which each class has its colour of `CLASSES`."""
        clip = np.zeros((len(self.columns), HEIGHT, WIDTH, 3), np.uint8)
        for name, mask in self.masks.items():
            clip[mask] = CLASSES[name]
        return clip

    @property
    def depth(self) -> np.ndarray:
        """A grey clip in which near is bright. What stands on the ground is as near as the row that it stands on."""
        scene = self.start.scene
        vanishing_row = scene.horizon - 6
        rows: dict[str, float | np.ndarray] = {
            "sky": vanishing_row,
            "hills": scene.horizon,
            "field": Y,
            "road": Y,
            "flag": scene.ground - ROAD_BEHIND,
            "subject": scene.ground,
        }
        row = np.zeros((len(self.columns), HEIGHT, WIDTH))
        for name, mask in self.masks.items():
            row = np.where(mask, rows[name], row)
        nearness = (row - vanishing_row) / (HEIGHT - vanishing_row)
        return to_frames(255 * np.stack([nearness] * 3))


def flag_shapes(world: World) -> list[tuple[np.ndarray, tuple[int, int, int]]]:
    """List the flag's shapes and colours. It stands behind the road, and is tall enough to show above the subject."""
    if world.flag is None:
        return []
    x = X - world.flag
    pole = box(x, Y, -2, 2, FLAG_TOP, world.scene.ground - ROAD_BEHIND)
    cloth = box(x, Y, 0, 15, FLAG_TOP, FLAG_TOP + 10, corner=1)
    return [(pole, POLE), (cloth, CLOTH)]
