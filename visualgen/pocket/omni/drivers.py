"""Ways to drive in pocket-omni's world. They make its training clips, and the episodes that it is scored on."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from visualgen.pocket.omni.world import TOP_HEIGHT, TOP_SPEED, Episode, World
from visualgen.pocket.world import draw_scene

FLAG_COLUMNS = (12, 80)
JUMP_STEPS = 14
REST_STEPS = 6  # between two jumps. The VAE blurs a quicker bounce so much that it never touches the road
BRAKING_DISTANCE = 5  # pixels before the flag
GOAL_DISTANCE = 3  # an episode succeeds if it stays within this many pixels of the flag
GOAL_FRAMES = 8  # for this many of its last frames


class Drive(NamedTuple):
    actions: np.ndarray  # (steps, 2)
    words: tuple[str, ...]  # that ask for it in a prompt


def draw_world(rng: np.random.Generator, *, flag: bool = False) -> World:
    """Draw a scene at random, with its subject on the road and wholly in the picture."""
    scene = draw_scene(rng, allow_held_out=True)
    return World(scene, flag=rng.uniform(*FLAG_COLUMNS) if flag else None)


def leap(steps: int, peak: float = 1.0) -> np.ndarray:
    """Return the jump values of one arc, whose last step is the landing."""
    t = np.arange(1, steps + 1) / steps
    return peak * 4 * t * (1 - t)


def drive_steadily(rng: np.random.Generator, steps: int) -> Drive:
    """Keep one speed, and perhaps jump again and again."""
    direction = rng.choice(["right", "left", "still"], p=(0.41, 0.41, 0.18))
    speed = rng.uniform(0.5, 1)
    actions = np.zeros((steps, 2))
    actions[:, 0] = {"right": speed, "left": -speed, "still": 0}[direction]
    if rng.uniform() > (0.55 if direction == "still" else 0.4):
        return Drive(actions, (str(direction),))
    cycle = np.concatenate([leap(JUMP_STEPS), np.zeros(REST_STEPS)])
    actions[:, 1] = np.resize(np.roll(cycle, rng.integers(len(cycle))), steps)
    return Drive(actions, ("jump",) if direction == "still" else (str(direction), "jump"))


def drive_freely(rng: np.random.Generator, steps: int) -> Drive:
    """Change the throttle and jump at random, as someone does who tries the controls."""
    throttle: list[float] = []
    while len(throttle) < 2 * steps:
        level = rng.uniform(-1, 1) if rng.uniform() < 0.6 else rng.choice([-1, 0, 1], p=(0.4, 0.2, 0.4))
        throttle += [level] * int(rng.integers(4, 17))
    ramp = int(rng.integers(1, 6))  # steps that a change takes
    smooth = np.convolve(throttle, np.ones(ramp) / ramp, mode="same")

    jump: list[float] = []
    while len(jump) < 2 * steps:
        jump += [0.0] * int(rng.integers(1, 16))
        if rng.uniform() < 0.2:  # a button that is held down
            jump += [rng.choice([1, rng.uniform(0.3, 1)])] * int(rng.integers(3, 17))
        else:
            jump += list(leap(int(rng.integers(10, 17)), peak=min(rng.uniform(0.5, 1.3), 1)))
    kept = slice(steps // 2, steps // 2 + steps)  # so that it may begin in the middle of anything
    return Drive(np.stack([smooth[kept], jump[kept]], axis=1), ())


def drive_to_flag(world: World, steps: int) -> Drive:
    """Head for the flag at full speed, and brake to stop at its pole. This is the expert that the policy copies."""
    assert world.flag is not None
    distance = world.flag - world.scene.x
    actions = np.zeros((steps, 2))
    for action in actions:
        action[0] = np.clip(distance / BRAKING_DISTANCE, -1, 1)
        distance -= TOP_SPEED * action[0]
    return Drive(actions, ("flag",))


def join_midway(world: World, actions: np.ndarray) -> Episode:
    """Play actions as if they had been going on: the first one only says how high the subject already is."""
    return replace(world, height=TOP_HEIGHT * float(actions[0, 1])).play(actions[1:])


def stops_at_flag(world: World, actions: np.ndarray) -> bool:
    """Say whether these actions reach the policy's goal."""
    assert world.flag is not None
    last = [world.play(actions[: len(actions) - back]).end for back in range(GOAL_FRAMES)]
    return all(abs(moment.scene.x - world.flag) <= GOAL_DISTANCE and moment.height < 1 for moment in last)
