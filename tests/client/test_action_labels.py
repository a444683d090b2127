"""What a source says of its actions is held against what the caller says."""

import numpy as np
import pytest

from tests.client.robots import car_poses, matrices, steps
from visualgen import RequestError
from visualgen.request.action_rows import read_action_table
from visualgen.request.units import action_space, wire_warnings

DRIVE = matrices(car_poses(12))
FROM_ROS = np.array([[0, 0, 1, 0], [-1, 0, 0, 0], [0, -1, 0, 0], [0, 0, 0, 1]])  # as in docs/guides/actions.md


def convert(source, poses=None, domain="av", units="physical", frame_rate=None):
    return action_space(domain, units=units, poses=poses).table_to_model(read_action_table(source), frame_rate)


def columns(header, *row):
    return {name: [value] * 3 for name, value in zip(header.split(","), row, strict=True)}


def test_labels_that_change_nothing_or_are_not_ours_pass():
    rows = steps(DRIVE)
    assert not convert({"action": rows, "units": "physical", "domain": "av"}, units="model").warnings
    assert not convert({"action": rows, "units": ["m"], "domain": "highway"}).warnings


@pytest.mark.parametrize(
    ("source", "poses", "message"),
    [
        (columns("x,y,z,qw,qx,qy,qz", 0, 0, 0, 1, 0, 0, 0), "quat_xyzw", "name the form quat_wxyz"),
        (columns("a,b,c,rot.x,rot.y,rot.z,rot.w", 0, 0, 0, 0, 0, 0, 1), "quat_wxyz", "name the form quat_xyzw"),
        (columns("qx,qy,qz,qw,x,y,z", 0, 0, 0, 1, 0, 0, 0), "quat_xyzw", "reorder them"),
        (columns("x,y,z,yaw,pitch,roll", 0, 0, 0, 0, 0, 0), "euler_xyz", "reorder them"),
        (columns("x,y,z,roll (deg),pitch,yaw", 0, 0, 0, 0, 0, 0), "euler_xyz", "metres and radians"),
    ],
)
def test_a_form_that_the_names_contradict_is_refused(source, poses, message):
    with pytest.raises(RequestError, match=message):
        convert(source, poses)


def test_a_quaternions_w_does_not_pass_for_a_gripper():
    with pytest.raises(RequestError, match="not euler_xyz poses"):
        convert(columns("x,y,z,qx,qy,qz,qw", 0, 0, 0, 0, 0, 0, 1), "euler_xyz", "droid_lerobot")
    convert(columns("x,y,z,roll,pitch,yaw,gripper", 0, 0, 0, 0, 0, 0, 1), "euler_xyz", "droid_lerobot")


def test_kittis_matrices(tmp_path):
    np.savetxt(tmp_path / "00.txt", DRIVE[:, :3].reshape(-1, 12))
    for source in (tmp_path / "00.txt", DRIVE[:, :3]):
        np.testing.assert_allclose(convert(source, "matrix").rows, steps(DRIVE), atol=1e-6)


@pytest.mark.parametrize(
    ("times", "frame_rate", "message"),
    [
        (1.3e9 + np.arange(5) / 10, None, None),
        (np.arange(5) * 1e8, None, None),
        (np.arange(5) / 100, 100, None),
        (np.arange(5) / 100, None, "advances by 0.01"),
        (np.array([0, 0.1, 0.2, 0.7, 0.8]), None, "jumps by 0.5 after row 2"),
    ],
)
def test_tums_times_are_held_against_the_rate(tmp_path, times, frame_rate, message):
    rows = [[time, 0, 0, number / 10, 0, 0, 0, 1] for number, time in enumerate(times)]
    np.savetxt(tmp_path / "a.txt", rows, header="ground truth\ntimestamp tx ty tz qx qy qz qw")
    given = convert(tmp_path / "a.txt", "quat_xyzw", frame_rate=frame_rate)
    np.testing.assert_allclose(given.rows, [[0, 0, 0.1, 1, 0, 0, 0, 1, 0]] * 4, atol=1e-6)
    assert [message in warning for warning in given.warnings] == ([True] if message else [])


def test_a_header_that_could_be_a_row_is_warned_of(tmp_path):
    (tmp_path / "a.csv").write_text("0,1\n0.5,0.5\n")
    assert "taken for a header" in convert(tmp_path / "a.csv", domain="pusht", units="model").warnings[0]


def test_a_car_with_x_forward_is_warned_of_until_its_axes_are_turned():
    poses = np.tile(np.eye(4), (9, 1, 1))
    poses[:, :3, 3] = np.arange(9)[:, None] * [1, 0.2, 0.1]  # forward, left and up
    assert "mostly along x, at 10 m/s" in convert(poses, "matrix").warnings[0]
    assert "mostly along x" in next(wire_warnings("av", steps(poses)))
    turned = convert(poses @ FROM_ROS, "matrix")
    np.testing.assert_allclose(turned.rows[0], [-0.2, -0.1, 1, 1, 0, 0, 0, 1, 0], atol=1e-6)
    assert not turned.warnings


def test_poses_in_millimetres_are_asked_for_their_units():
    poses = DRIVE.copy()
    poses[:, :3, 3] *= 1000
    (warning,) = convert(poses, "matrix").warnings
    assert "in metres and radians" in warning and "poses=" not in warning


def test_speed_is_judged_at_the_requests_rate():
    rows = np.array([[0, 0, 8, 1, 0, 0, 0, 1, 0]] * 8)
    assert convert(rows).warnings and list(wire_warnings("av", rows))
    assert not convert(rows, frame_rate=2).warnings and not list(wire_warnings("av", rows, 2))
