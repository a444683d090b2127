import numpy as np
import pytest
from PIL import Image

from visualgen.media.output_check import check_output
from visualgen.pocket import evaluate

SCENES = evaluate.unseen_scenes(40)
MOVING = evaluate.true_frames(next(scene for scene in SCENES if scene.motion == "right"), 17)
NOISE = np.random.default_rng(0).normal(size=MOVING.shape)


def flags(frames):
    return [flag for flag, _ in check_output(np.asarray(frames).clip(0, 255).astype(np.uint8))]


def test_of_true_renders_only_those_in_which_nothing_moves_are_flagged():
    for scene in SCENES:
        expected = ["frozen"] if scene.motion == "still" else []
        assert flags(evaluate.true_frames(scene, 17)) == expected, scene


@pytest.mark.parametrize(
    ("frames", "wanted"),
    [
        (2 + NOISE, ["black", "frozen"]),
        (NOISE[:1] + np.array([30, 140, 200]), ["flat"]),
        (128 + 40 * NOISE[:1], ["noise"]),
        (MOVING[:1] + 3 * NOISE, ["frozen"]),
    ],
)
def test_degenerate_output(frames, wanted):
    assert flags(frames) == wanted


def test_a_clip_that_goes_black_names_the_frame():
    frames = np.concatenate([MOVING[:9], 0 * MOVING[9:]])
    assert dict(check_output(frames)) == {"black": "8 of 17 frames are black, from frame 9"}


def test_a_photograph_in_which_one_small_thing_moves_is_not_flagged(upstream):
    photo = np.asarray(Image.open(upstream / "cosmos-assets/humanoid_robot.jpg").convert("RGB").resize((1280, 720)))
    frames = np.stack([photo] * 5)
    assert flags(frames) == ["frozen"]
    frames[3, 100:112, 100:112] ^= 128
    assert flags(frames) == []
