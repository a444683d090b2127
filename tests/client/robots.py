"""Honest trajectories, and their steps worked out with plain 4x4 matrices."""

import numpy as np
from scipy.spatial.transform import Rotation

from visualgen.request.action_stats import DROID_STATS

Q01 = np.array(DROID_STATS["q01"])
Q99 = np.array(DROID_STATS["q99"])
STILL = [0, 0, 0, 1, 0, 0, 0, 1, 0]


def arm_poses(count, seed=0, speed=1.0):
    """Return an arm's smooth path as DROID stores it: xyz, Euler angles and the gripper."""
    rng = np.random.default_rng(seed)
    waves = np.sin(np.arange(count)[:, None] * rng.uniform(0.05, 0.2, 6) + rng.uniform(0, 6, 6))
    moves = speed * waves * [0.005, 0.005, 0.005, 0.015, 0.015, 0.015]
    start = np.array([0.5, 0.1, 0.4, 3.1, 0.2, -0.4])
    return np.column_stack([start + moves.cumsum(axis=0), np.linspace(0.57, 1, count)])


def car_poses(count, metres_per_frame=1.2):
    heading = 0.004 * np.arange(count)
    x, z = (metres_per_frame * (part - part[0]) for part in (np.sin(heading).cumsum(), np.cos(heading).cumsum()))
    return np.column_stack([x, 0 * x, z, 0 * x, heading, 0 * x])


def matrices(poses):
    result = np.tile(np.eye(4), (len(poses), 1, 1))
    for matrix, (x, y, z, roll, pitch, yaw) in zip(result, poses[:, :6], strict=True):
        turns = [Rotation.from_rotvec(vector).as_matrix() for vector in np.diag([roll, pitch, yaw])]
        matrix[:3, :3] = turns[2] @ turns[1] @ turns[0]
        matrix[:3, 3] = x, y, z
    return result


def as_rows(transforms):
    return np.hstack([transforms[:, :3, 3], transforms[:, :3, 0], transforms[:, :3, 1]])


def steps(transforms):
    return as_rows(np.linalg.inv(transforms[:-1]) @ transforms[1:])


def droid_steps(poses):
    axes = np.array([[0, -1, 0, 0], [1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
    return np.column_stack([steps(matrices(poses) @ axes), 1 - poses[:-1, 6]])


def scaled(rows):
    return 2 * (rows - Q01) / (Q99 - Q01) - 1
