"""Holds what a file says of its actions, in its labels and its columns' names, against what the caller says."""

from collections.abc import Iterator

import numpy as np

from visualgen.errors import RequestError, quote
from visualgen.request.action_columns import OTHER_UNITS, axis_of, bare, is_orientation, words_of
from visualgen.request.action_rows import ActionTable

POSE_AXES = {"euler_xyz": "xyzxyz", "quat_xyzw": "xyzxyzw", "quat_wxyz": "xyzwxyz"}
TICKS_PER_SECOND = (1, 1e3, 1e6, 1e9)
RATE_TOLERANCE = 0.1
GAP = 1.75  # of the usual time between rows


def refuse_other_labels(table: ActionTable, domain_name: str | None, units: str | None) -> None:
    """Refuse actions that were saved for another domain or in other units. `units` is None if both are the same."""
    if table.domain and table.domain != domain_name:
        raise RequestError(f"actions: they were saved for the domain {table.domain}, not {domain_name or 'this one'}")
    if table.units and units and table.units != units:
        raise RequestError(f'actions: they were saved with the units "{table.units}", so give those, not "{units}"')


def refuse_other_form(names: tuple[str, ...], form: str, arms: int) -> None:
    """Refuse poses whose columns are named for another order than `form`, or for other units."""
    for name in names:
        if set(words_of(name)) & set(OTHER_UNITS) and "grip" not in name.lower():
            raise RequestError(f"actions: poses are in metres and radians, but a column is named {quote(name)}")
    if not names or form not in POSE_AXES:
        return
    expected = POSE_AXES[form]
    for start in range(0, len(names), len(names) // arms):
        arm = names[start : start + len(names) // arms]
        if is_orientation(arm[0]):
            raise RequestError(f"actions: a pose starts with x, y and z, not the column {quote(arm[0])}: reorder them")
        axes = [axis_of(name) for name in arm]
        if not all(axes[3 : len(expected)]):
            continue
        named = "".join(axis or usual for axis, usual in zip(axes, expected, strict=False))
        is_quaternion = form == "euler_xyz" and axes[len(expected) :] == ["w"]  # its w would pass for the gripper
        if named != expected or is_quaternion:
            fitting = next((other for other, order in POSE_AXES.items() if order == named and other != form), None)
            advice = f"name the form {fitting}" if fitting else "name their own form, or reorder them"
            raise RequestError(f"actions: the columns {quote(', '.join(arm))} are not {form} poses: {advice}")


def time_warnings(table: ActionTable, frame_rate: float) -> Iterator[str]:
    """Warn of a column of times that does not advance by one frame in each row, in seconds or in ms, µs or ns."""
    for name, times in table.times.items():
        if len(times) < 2 or not np.isfinite(times).all():
            continue
        intervals = np.diff(times)
        usual = np.median(intervals)
        is_odd = (intervals <= 0) | (intervals > GAP * usual)
        is_count = bare(name) == "t" and usual == 1
        is_at_rate = any(abs(usual / ticks * frame_rate - 1) < RATE_TOLERANCE for ticks in TICKS_PER_SECOND)
        if not is_count and not is_at_rate:
            yield (
                f"the actions' {quote(name)} advances by {usual:.3g} in a row, but each row is played as one frame "
                f"of {1 / frame_rate:.3g} s: resample them to {frame_rate:g} a second"
            )
        elif is_odd.any():
            row = is_odd.argmax()
            yield f"the actions' {quote(name)} jumps by {intervals[row]:.3g} after row {row}, but rows play evenly"
