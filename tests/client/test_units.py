import json

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from tests.client.robots import Q01, Q99, STILL, arm_poses, as_rows, car_poses, droid_steps, matrices, scaled, steps
from visualgen import RequestError
from visualgen.request.action_rows import read_actions
from visualgen.request.units import action_space, wire_warnings

DROID = "droid_lerobot"
QUANTILES = {"q01": Q01.tolist(), "q99": Q99.tolist()}
PIXELS = {"min": [12, 25], "max": [511, 511], "mean": [228, 294], "std": [101, 96], "count": [25650]}


def warnings_for(rows, domain, units, **options):
    return " ".join(action_space(domain, units=units, **options).to_model(read_actions(rows)).warnings)


def test_droid_is_scaled_both_ways_by_its_published_quantiles():
    rows = droid_steps(arm_poses(33))
    space = action_space(DROID, units="physical")
    given = space.to_model(rows)
    np.testing.assert_allclose(given.rows, scaled(rows), atol=1e-6)
    np.testing.assert_allclose(space.from_model(given.rows), rows, atol=1e-6)
    record = json.loads(json.dumps(space.record()))
    assert (record["units"], record["scaling"]["method"]) == ("physical", "quantile")


@pytest.mark.parametrize("speed", [0, 0.02, 0.3, 1, 3])
@pytest.mark.parametrize("decimals", [3, 6, 15])
def test_the_wrong_space_is_caught_both_ways_and_the_right_one_is_not(speed, decimals):
    for seed in range(8):
        exact = droid_steps(arm_poses(17, seed, speed))
        physical = exact.round(decimals)
        model = scaled(exact).round(decimals)
        assert warnings_for(physical, DROID, "physical") == warnings_for(model, DROID, "model") == ""
        assert "look physical" in warnings_for(physical, DROID, "model")
        assert "look physical" in " ".join(wire_warnings(DROID, physical.astype(np.float32)))
        assert 'units="model"' in warnings_for(model, DROID, "physical")


def test_without_statistics_the_rotations_tell():
    physical = droid_steps(arm_poses(17))
    assert "look physical" in warnings_for(physical, "fractal", "model")
    assert "look physical" in warnings_for(np.hstack([physical, physical]), "robomind-franka-dual", "model")
    assert warnings_for(scaled(physical), "fractal", "model") == ""
    assert warnings_for([[0.5, *STILL[1:], 1]] * 16, DROID, "model") == ""  # written by hand
    assert "do not look physical" in warnings_for(np.zeros((8, 9)), "av", "model")


def test_a_domain_without_poses_is_judged_by_its_ranges():
    pixels = np.linspace([100, 300], [250, 200], 16)
    model = action_space("pusht", units="physical", stats=PIXELS, scaling="minmax").to_model(pixels)
    assert model.warnings == [] and warnings_for(model.rows, "pusht", "model") == ""
    assert "far outside" in warnings_for(pixels, "pusht", "model")
    assert 'units="model"' in warnings_for(model.rows, "pusht", "physical", stats=PIXELS, scaling="minmax")


@pytest.mark.parametrize("units", ["physical", "model"])
def test_absolute_poses_are_caught(units):
    arm = arm_poses(17)
    assert "absolute" in warnings_for(np.column_stack([as_rows(matrices(arm)), arm[:, 6]]), DROID, units)
    for speed in (0.2, 1.2, 4):
        car = matrices(car_poses(61, speed))
        assert "absolute" in warnings_for(as_rows(car), "av", units) and warnings_for(steps(car), "av", units) == ""
    pulling_away = [[0, 0, 0.04 * frame, *STILL[3:]] for frame in range(60)]
    assert warnings_for(pulling_away, "av", units) == ""


def test_a_jump_between_episodes_is_caught():
    joined = np.vstack([arm_poses(17), arm_poses(17) + np.eye(7)[0] * 0.6])
    assert "row 16" in warnings_for(joined, DROID, "physical", poses="euler_xyz")


def test_every_form_of_pose_gives_the_same_steps():
    poses = arm_poses(20)
    quaternions = Rotation.from_matrix(matrices(poses)[:, :3, :3]).as_quat()
    forms = {
        "euler_xyz": poses[:, :6],
        "matrix": matrices(poses).reshape(-1, 16),
        "quat_xyzw": np.hstack([poses[:, :3], quaternions]),
        "quat_wxyz": np.hstack([poses[:, :3], -np.roll(quaternions, 1, axis=1)]),
    }
    for form, rows in forms.items():
        arm = action_space(DROID, units="physical", poses=form).to_model(np.column_stack([rows, poses[:, 6]]))
        camera = action_space("camera_pose", units="physical", poses=form).to_model(rows)
        np.testing.assert_allclose(arm.rows, scaled(droid_steps(poses)), atol=1e-5)
        np.testing.assert_allclose(camera.rows, steps(matrices(poses)), atol=1e-6)
        assert arm.warnings == camera.warnings == []


def test_only_droid_has_its_axes_turned_and_its_gripper_flipped():
    poses = arm_poses(5)
    unit = {"mean": [0] * 20, "std": [1] * 20}
    space = action_space("robomind-franka-dual", units="physical", stats=unit, poses="euler_xyz")
    one_arm = np.column_stack([steps(matrices(poses)), poses[:-1, 6]])
    np.testing.assert_allclose(space.to_model(np.hstack([poses, poses])).rows, np.tile(one_arm, 2), atol=1e-6)
    umi = action_space("umi", units="physical", stats=unit, poses="euler_xyz")  # its published file has two arms
    np.testing.assert_allclose(umi.to_model(poses).rows[:, 9], poses[1:, 6], atol=1e-6)


def test_predicted_rotations_are_made_orthonormal():
    true = steps(matrices(car_poses(9)))
    noisy = true + np.random.default_rng(0).normal(0, 0.02, true.shape)
    rows = action_space("av", units=None).from_model(noisy)
    columns = rows[:, 3:].reshape(-1, 2, 3)
    np.testing.assert_allclose(columns @ columns.mT, np.tile(np.eye(2), (8, 1, 1)), atol=1e-6)
    np.testing.assert_allclose(rows[:, :3], noisy[:, :3], atol=1e-6)
    assert np.abs(rows - true)[:, 3:].mean() < np.abs(noisy - true)[:, 3:].mean()
    np.testing.assert_array_equal(action_space("av", units="model").from_model(noisy), noisy.astype(np.float32))


def test_each_layout_of_statistics(tmp_path):
    other = {"q01": [-1] * 10, "q99": [1] * 10}
    image = {"mean": [[[0.5]]] * 3, "std": [[[0.1]]] * 3}
    (tmp_path / "meta").mkdir()
    lerobot = {"observation.images.top": image, "observation.state": other, "action": QUANTILES}
    (tmp_path / "meta/stats.json").write_text(json.dumps(lerobot), encoding="utf-16")
    rows = droid_steps(arm_poses(5))
    layouts = [
        tmp_path,
        str(tmp_path / "meta/stats.json"),
        {"q01": Q01, "q99": Q99},
        {"metadata": {"action_dim": 10}, "global": other, "global_raw": QUANTILES},
        {"action.gripper": {"min": [0], "max": [1]}, "action.delta": QUANTILES},
        {"min": Q01, "max": Q99},
        {"mean": (Q01 + Q99) / 2, "std": (Q99 - Q01) / 2},
    ]
    for stats in layouts:
        given = action_space("fractal", units="physical", stats=stats).to_model(rows)
        np.testing.assert_allclose(given.rows, scaled(rows), atol=1e-6)


def test_a_constant_channel_is_zero_to_the_model():
    space = action_space("pusht", units="physical", stats={"q01": [0, 0.5], "q99": [2, 0.5]})
    assert space.to_model(np.array([[2, 0.5]])).rows.tolist() == [[1, 0]]
    assert space.from_model(np.array([[1, 0.3]])).tolist() == [[2, 0.5]]
    assert "channels [1] never change" in space.to_model(np.array([[2, 0.7]])).warnings[0]


def test_predictions_fall_back_on_the_models_units_with_a_warning():
    assert action_space(DROID, units=None).units == action_space(DROID, units=None, width=8).units == "physical"
    space = action_space("umi", units=None)
    assert space.units == "model" and "not physical" in space.warnings[0]


@pytest.mark.parametrize(
    ("domain", "options", "message"),
    [
        ("umi", {}, "no statistics were given"),
        ("robomind-franka", {}, "no statistics were given"),  # it shares DROID's id, but not its statistics
        ("droid", {}, "domain 'droid' is unknown"),
        ("libero", {}, "set raw_action_dim"),
        ("av", {"units": "metres"}, 'must be "physical" or "model"'),
        ("av", {"stats": QUANTILES}, "unscaled"),
        ("av", {"units": "model", "poses": "matrix"}, 'need units="physical"'),
        (DROID, {"scaling": "minmax"}, "needs stats"),
        (DROID, {"stats": PIXELS, "scaling": "minmax"}, "min has 2 values, but an action has 10"),
        (DROID, {"stats": {"action": PIXELS, "observation.state": QUANTILES}}, "'action' has 2"),
        (DROID, {"stats": {"action.a": QUANTILES, "action.b": QUANTILES}}, "pass the dict of the one"),
        (DROID, {"stats": {"q01": Q99, "q99": Q01}}, "negative range"),
        (DROID, {"stats": {"q01": Q01 * np.nan, "q99": Q99}}, "not a finite number"),
        (DROID, {"stats": QUANTILES, "scaling": "meanstd"}, "needs mean and std"),
        (DROID, {"stats": "absent.json"}, "there is no file"),
        (DROID, {"stats": [1, 2]}, "give a path or a dict"),
        ("pusht", {"stats": PIXELS}, "it has no quantiles"),
    ],
)
def test_options_that_cannot_be_right_are_refused(domain, options, message):
    with pytest.raises(RequestError, match=message):
        action_space(domain, **({"units": "physical"} | options))


@pytest.mark.parametrize(
    ("rows", "poses", "message"),
    [
        (np.zeros((4, 7)), None, "takes 9 values in a row, but these have 7. If they are absolute poses"),
        (np.zeros((9, 60)), None, "swapped"),
        (np.zeros((4, 7)), "euler_xyz", "have 6 values"),
        (np.zeros((4, 6)), "euler", "did you mean 'euler_xyz'"),
        (np.zeros((1, 6)), "euler_xyz", "needs two poses"),
        (np.full((4, 6), 90), "euler_xyz", "radians"),
        (np.zeros((4, 7)), "quat_xyzw", "no unit quaternion"),
        (matrices(car_poses(4)).mT, "matrix", "row 1 does not end in 0 0 0 1"),
        (matrices(car_poses(4)) @ np.diag([1, 1, -1, 1]), "matrix", "mirrors"),
    ],
)
def test_rows_that_cannot_be_right_are_refused(rows, poses, message):
    with pytest.raises(RequestError, match=message):
        action_space("av", units="physical", poses=poses).to_model(read_actions(rows))
