"""Tells by their look whether actions are in the units that they are said to be in.

The best sign is a step's rotation. In physical units its two columns have length 1 and are at right angles, and
scaling spoils that. Most tests take the median over the rows, so that one jolt of an honest robot sets none off.
"""

from collections.abc import Iterator

import numpy as np

from visualgen.request.action_stats import Scaling
from visualgen.request.poses import rotation_columns, rotation_error, step_starts

UNSCALED = ("av", "camera_pose")  # the model takes their metres as they are

EXACT_ROTATION = 2e-4  # a scaled arm that stands still is only a little further from a true rotation than this
ROUNDED_ROTATION = 3e-3  # one that was saved with three decimals stays within this
ROUGH_ROTATION = 0.05  # and a model's own prediction within this
ARM_METRES = 0.2  # further than an arm moves in a frame
VEHICLE_METRES_PER_SECOND = 70
VEHICLE_ACCELERATION = 15  # m/s^2, kept up for a whole clip
SIDEWAYS_METRES_PER_SECOND = 0.5  # more than a standing car's poses drift
LARGEST_TURN = np.cos(np.radians(30))  # in a frame

# In the model's units, 98% of the training data lies within -1..1, or 68% if it was scaled by mean and std.
FAR_BY_RANGE = 2.5
FAR_BY_STD = 6.0
SPIKE = 25.0
OTHER_ORDER = 5.0  # a scale that is this many times from 1 tells the two spaces apart


def model_warnings(domain_name: str | None, rows: np.ndarray, scaling: Scaling | None, fps: float) -> Iterator[str]:
    """Warn of rows that are said to be in the model's units. `scaling` sharpens the tests, if it is known."""
    if domain_name in UNSCALED:
        yield from physical_warnings(domain_name, rows, None, fps)
        return
    starts = step_starts(domain_name, rows.shape[1])
    if looks_physical(rows, starts, scaling):
        yield (
            f"the actions look physical, but were given in the model's units. For {domain_name or 'this domain'} "
            "those are scaled to about -1..1, so the model will see far too little motion. "
            'Scale them, or in the client pass units="physical"'
        )
    elif is_rotation(rows, starts, EXACT_ROTATION) and looks_absolute(
        domain_name, rows, starts, fps, allow_straight=True
    ):
        yield absolute_warning()
    elif far := far_out(rows, starts, FAR_BY_STD):
        yield f"the actions are far outside the model's range of about -1..1 ({far}): are they physical values?"


def physical_warnings(domain_name: str | None, rows: np.ndarray, scaling: Scaling | None, fps: float) -> Iterator[str]:
    """Warn of rows that are said to be physical."""
    starts = step_starts(domain_name, rows.shape[1])
    if starts and not is_rotation(rows, starts, ROUGH_ROTATION):
        advice = 'If they are already scaled, pass units="model"'
        if domain_name in UNSCALED:
            advice = f"{domain_name} takes metres and rotations unscaled"
        yield (
            "the actions do not look physical: after each translation must come two columns of a rotation matrix "
            f"(1 0 0 0 1 0 for no turn). {advice}"
        )
    elif looks_absolute(domain_name, rows, starts, fps, allow_straight=False):
        yield absolute_warning()
    elif scaling and (far := far_out(scaling.to_model(rows), starts, far_limit(scaling))):
        yield (
            f"once scaled, the actions are far outside the model's range of about -1..1 ({far}). "
            'If they were already scaled, pass units="model". Otherwise check their units, and the statistics'
        )
    elif scaling and looks_scaled(rows, scaling):
        yield 'the actions lie within -1..1, but the statistics span far more. If they are scaled, pass units="model"'
    else:
        yield from axis_warnings(domain_name, rows, fps)
    yield from constant_warnings(rows, scaling)


def pose_warnings(domain_name: str | None, rows: np.ndarray, scaling: Scaling | None, fps: float) -> Iterator[str]:
    """Warn of steps that were computed from poses, and so can be neither absolute nor scaled."""
    starts = step_starts(domain_name, rows.shape[1])
    advice = f"Are they in metres and radians, and {fps:g} to a second?"
    if looks_absolute(domain_name, rows, starts, fps, allow_straight=False):
        yield f"the poses move or turn further in one frame than anything real does. {advice}"
    elif scaling and (far := far_out(scaling.to_model(rows), starts, far_limit(scaling))):
        yield f"once scaled, the poses' steps are far outside the model's range of about -1..1 ({far}). {advice}"
    else:
        yield from axis_warnings(domain_name, rows, fps)
    yield from constant_warnings(rows, scaling)


def axis_warnings(domain_name: str | None, rows: np.ndarray, fps: float) -> Iterator[str]:
    """Warn of a vehicle that does not drive along z, as with the axes of ROS or nuScenes."""
    if domain_name != "av":
        return
    speeds = np.abs(rows[:, :3]).mean(axis=0) * fps
    axis = speeds.argmax()
    if speeds[axis] > max(speeds[2], SIDEWAYS_METRES_PER_SECOND):
        yield (
            f"the vehicle moves mostly along {'xy'[axis]}, at {speeds[axis]:.3g} m/s, but av has a camera's axes: "
            "x is right, y is down and z is forward. docs/guides/actions.md shows how to turn them"
        )


def constant_warnings(rows: np.ndarray, scaling: Scaling | None) -> Iterator[str]:
    if scaling:
        departs = scaling.constant & ~np.isclose(rows, scaling.offset, atol=1e-6).all(axis=0)
        if departs.any():
            channels = np.flatnonzero(departs).tolist()
            yield f"channels {channels} never change in the statistics, so the model does not see your values there"


def absolute_warning() -> str:
    return (
        "the actions look like absolute poses, or are not in metres and radians: each must be the step from one frame "
        "to the next. Unless you have done so, name the form of any poses with poses= in the client"
    )


def is_rotation(rows: np.ndarray, starts: tuple[int, ...], tolerance: float) -> bool:
    return all(np.median(rotation_error(rotation_columns(rows, start))) < tolerance for start in starts)


def looks_physical(rows: np.ndarray, starts: tuple[int, ...], scaling: Scaling | None) -> bool:
    """Say whether rows hold true rotations and small steps, or else keep within the statistics' narrow ranges."""
    if starts and is_rotation(rows, starts, EXACT_ROTATION):
        return all(np.abs(rows[:, start : start + 3]).max() < ARM_METRES for start in starts)
    if scaling is None or not is_rotation(rows, starts, ROUGH_ROTATION):
        return False
    scaled = scaling.to_model(rows)
    narrow = ~scaling.constant & (scaling.scale < 1 / OTHER_ORDER)
    matters = np.abs(scaled - rows)[:, narrow].max(initial=0) > 0.1  # zeros may be the same in both spaces
    return bool(matters) and not far_out(scaled, starts, far_limit(scaling))


def looks_scaled(rows: np.ndarray, scaling: Scaling) -> bool:
    """Say whether rows keep to about -1..1, though most channels are far wider, as with pixels or degrees."""
    mostly_wide = np.median(scaling.scale) > OTHER_ORDER
    return bool(mostly_wide and 0 < np.abs(rows).max() < FAR_BY_RANGE)


def looks_absolute(
    domain_name: str | None, rows: np.ndarray, starts: tuple[int, ...], fps: float, *, allow_straight: bool
) -> bool:
    """Say whether the rows, read as steps, would turn, move or speed up as nothing real does.

    With `allow_straight`, rows that never turn pass: that is how people write the model's units by hand.
    """
    if not is_rotation(rows, starts, ROUNDED_ROTATION):
        return False
    for start in starts:
        columns = rotation_columns(rows, start)
        alignment = np.minimum(columns[:, 0, 0], columns[:, 1, 1])
        if np.median(alignment) < LARGEST_TURN:
            return True
        if allow_straight and (alignment == 1).all():
            continue
        moves = rows[:, start : start + 3]
        distance = np.median(np.linalg.norm(moves, axis=1))
        if domain_name not in UNSCALED:
            if distance > ARM_METRES:
                return True
            continue
        acceleration = np.linalg.norm(moves[-1] - moves[0]) / len(moves) * fps**2
        if distance * fps > VEHICLE_METRES_PER_SECOND or (len(moves) >= 8 and acceleration > VEHICLE_ACCELERATION):
            return True
    return False


def far_limit(scaling: Scaling) -> float:
    return FAR_BY_STD if scaling.method == "meanstd" else FAR_BY_RANGE


def far_out(scaled: np.ndarray, starts: tuple[int, ...], limit: float) -> str | None:
    """Name a channel that is mostly beyond `limit`, or that has a spike."""
    sizes = np.abs(scaled)
    for start in starts:
        sizes[:, [start + 3, start + 7]] = 0  # cosines, whose range is so narrow that any brisk turn leaves it
    usual = np.median(sizes, axis=0)
    if usual.max() > limit:
        return f"channel {usual.argmax()} is typically {usual.max():.3g}"
    if sizes.max() > SPIKE:
        row, channel = np.unravel_index(sizes.argmax(), sizes.shape)
        return f"row {row} has {scaled[row, channel]:.3g} in channel {channel}"
    return None
