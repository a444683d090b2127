"""The poses within actions: where each domain keeps them, and how absolute poses become steps.

A step is 9 values: a translation in metres, then the first two columns of a rotation matrix. It is the next pose
as seen from the previous one, so standing still is 0 0 0, 1 0 0, 0 1 0. An arm adds one value for its gripper.
"""

import numpy as np
from einops import rearrange

from visualgen.errors import RequestError, quote, suggest
from visualgen.request.domains import DOMAINS

STEP_WIDTH = 9
ARM_WIDTH = 10
POSE_WIDTHS = {"matrix": 16, "euler_xyz": 6, "quat_xyzw": 7, "quat_wxyz": 7}  # all but the first start with x, y, z
SHORT_MATRIX_WIDTH = 12  # without its last row, as KITTI stores it
ROUNDING = 0.02  # how far from unit length a stored rotation may be

# The channel at which each step starts, for the domains whose layout is published.
STEP_STARTS = {
    **dict.fromkeys(("av", "camera_pose", "umi", "bridge_orig_lerobot", "droid_lerobot", "fractal"), (0,)),
    **dict.fromkeys(("robomind-franka", "robomind-ur"), (0,)),
    "robomind-franka-dual": (0, 10),
    **dict.fromkeys(("agibotworld", "agibot_gear_gripper", "agibot_gear_gripper_ext"), (0, 9, 19)),  # head, two arms
    "hand_pose": (0, 9, 33),  # the camera, and two wrists with five fingertips each
}
DROID_TO_CAMERA_AXES = np.array([[0, -1, 0], [1, 0, 0], [0, 0, 1]])


def step_starts(domain_name: str | None, width: int) -> tuple[int, ...]:
    """Return the channels at which a domain's steps start. Actions of another width, such as joints, have none."""
    if domain_name not in STEP_STARTS or DOMAINS[domain_name].width != width:
        return ()
    return STEP_STARTS[domain_name]


def rotation_columns(rows: np.ndarray, start: int) -> np.ndarray:
    """Return the rotation of the step at channel `start`, as (rows, 3, 2)."""
    return rearrange(rows[:, start + 3 : start + STEP_WIDTH], "row (column xyz) -> row xyz column", column=2)


def rotation_error(columns: np.ndarray) -> np.ndarray:
    """Say for each row how far its columns are from having unit length and right angles."""
    return np.abs(columns.mT @ columns - np.eye(columns.shape[-1])).max(axis=(1, 2))


def orthonormalize(rows: np.ndarray, starts: tuple[int, ...]) -> np.ndarray:
    """Replace each step's two columns by the nearest ones of a true rotation. A model's are only close to that."""
    rows = rows.copy()
    for start in starts:
        left, _, right = np.linalg.svd(rotation_columns(rows, start), full_matrices=False)
        rows[:, start + 3 : start + STEP_WIDTH] = rearrange(left @ right, "row xyz column -> row (column xyz)")
    return rows


def steps_from_poses(rows: np.ndarray, form: str, domain_name: str | None, width: int) -> np.ndarray:
    """Turn T + 1 absolute poses, one for each frame, into T physical actions.

    A row is a pose in one of the forms of POSE_WIDTHS, then the gripper if the domain has one, and the same again
    for a second arm.
    """
    if form not in POSE_WIDTHS:
        raise RequestError(
            f"poses must be one of {', '.join(POSE_WIDTHS)} (got {quote(form)}){suggest(form, POSE_WIDTHS)}"
        )
    arms = len(step_starts(domain_name, width))
    has_gripper = width == arms * ARM_WIDTH
    if width != STEP_WIDTH * arms and not has_gripper:
        raise RequestError(
            f"poses: the actions of {domain_name} are not just poses and grippers, so give them as they are"
        )
    expected = arms * (POSE_WIDTHS[form] + has_gripper)
    is_short_matrix = form == "matrix" and rows.shape[1] == arms * (SHORT_MATRIX_WIDTH + has_gripper)
    if rows.shape[1] != expected and not is_short_matrix:
        parts = f"{POSE_WIDTHS[form]} for the pose" + (", then the gripper" if has_gripper else "")
        raise RequestError(
            f"actions: {form} poses for {domain_name} have {expected} values in a row "
            f"({parts}{', for each arm' if arms > 1 else ''}), but these have {rows.shape[1]}"
        )
    if len(rows) < 2:
        raise RequestError("actions: a step needs two poses, but there is only one")
    each_arm = np.hsplit(rows, arms)
    if is_short_matrix:
        each_arm = [np.insert(arm, [SHORT_MATRIX_WIDTH] * 4, [0, 0, 0, 1], axis=1) for arm in each_arm]
    return np.hstack([steps_of_one_arm(arm, form, domain_name) for arm in each_arm])


def steps_of_one_arm(rows: np.ndarray, form: str, domain_name: str | None) -> np.ndarray:
    """Compute inverse(pose i) x pose (i + 1), and add the gripper by the conventions of the domain's training data."""
    positions, rotations = split_poses(rows[:, : POSE_WIDTHS[form]], form)
    gripper = rows[:, POSE_WIDTHS[form] :]  # it may have no column
    if domain_name == "droid_lerobot":
        rotations = rotations @ DROID_TO_CAMERA_AXES
        gripper = 1 - gripper
    gripper = gripper[1:] if domain_name == "umi" else gripper[:-1]  # the width that is reached, or else the command

    inverse = rotations[:-1].mT
    moves = np.einsum("rij,rj->ri", inverse, np.diff(positions, axis=0))
    turns = rearrange((inverse @ rotations[1:])[:, :, :2], "row xyz column -> row (column xyz)")
    return np.hstack([moves, turns, gripper])


def split_poses(poses: np.ndarray, form: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions (T, 3) and the rotation matrices (T, 3, 3). Refuses values that are no rotations."""
    from scipy.spatial.transform import Rotation  # slow to import

    if form == "matrix":
        matrices = poses.reshape(-1, 4, 4)
        rotations = matrices[:, :3, :3]
        refuse_rows(
            np.abs(matrices[:, 3] - [0, 0, 0, 1]).max(axis=1) > 1e-6, "does not end in 0 0 0 1: is it transposed?"
        )
        is_mirrored = np.linalg.det(rotations) < 0
        refuse_rows((rotation_error(rotations) > ROUNDING) | is_mirrored, "scales or mirrors, and does not just turn")
        return matrices[:, :3, 3], Rotation.from_matrix(rotations).as_matrix()

    positions = poses[:, :3]
    orientations = poses[:, 3:]
    if form == "euler_xyz":
        refuse_rows(np.abs(orientations).max(axis=1) > 4 * np.pi, "has an angle of over two turns: give radians")
        return positions, Rotation.from_euler("xyz", orientations).as_matrix()
    refuse_rows(np.abs(np.linalg.norm(orientations, axis=1) - 1) > ROUNDING, "has no unit quaternion after x, y and z")
    return positions, Rotation.from_quat(orientations, scalar_first=form == "quat_wxyz").as_matrix()


def refuse_rows(is_wrong: np.ndarray, problem: str) -> None:
    if is_wrong.any():
        raise RequestError(f"actions: the pose in row {is_wrong.argmax()} {problem}")
