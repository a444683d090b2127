import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from tests.scorers.scenes import as_mp4, drawn, noisy, pan, pulsing, to_levels
from visualgen.scorers import motion


@pytest.fixture(scope="module")
def texture():
    field = gaussian_filter(np.random.default_rng(1).standard_normal((400, 600)), 4)
    return to_levels(128 + 40 * field / field.std())[..., None].repeat(3, axis=-1)


@pytest.mark.parametrize("size", [(96, 64), (640, 360)])
@pytest.mark.parametrize("percent", [0.5, 1, 2.5, 5])
def test_a_steady_pan_is_movement_at_its_true_speed_and_is_not_flicker(texture, size, percent):
    scores = motion(pan(texture, percent, size, frames=4))
    assert scores["movement"] == pytest.approx(percent, rel=0.2)
    assert scores["flicker"] < 3


def test_an_upright_clip_scores_as_it_does_on_its_side(texture):
    clip = pan(texture, 2)
    assert motion(clip.transpose(0, 2, 1, 3)) == pytest.approx(motion(clip), rel=0.02)


@pytest.mark.parametrize("size", [(96, 64), (640, 360)])
@pytest.mark.parametrize("spoil", [pulsing, noisy])
def test_pulsing_and_noise_are_flicker_of_their_true_size_and_are_not_movement(texture, size, spoil):
    clip = spoil(pan(texture, 0, size, frames=4))
    greys = clip @ [0.299, 0.587, 0.114]
    scores = motion(clip)
    assert scores["flicker"] == pytest.approx(np.sqrt(np.mean(np.diff(greys, axis=0) ** 2)), rel=0.2)
    assert scores["movement"] < 0.02


def test_a_pan_that_pulses_is_both(texture):
    scores = motion(pulsing(pan(texture, 2)))
    assert scores["movement"] == pytest.approx(2, rel=0.2)
    assert scores["flicker"] > 15


@pytest.mark.parametrize("moving", ["right", "left", "jump", "rock"])
def test_one_thing_that_moves_is_told_from_stillness_in_an_mp4(moving):
    assert motion(as_mp4(drawn(motion=moving)))["movement"] > 0.025 > motion(as_mp4(drawn(motion="still")))["movement"]


@pytest.mark.parametrize("shape", [(2, 1, 1, 3), (3, 5, 300, 3), (40, 65, 33, 3)])
def test_a_flat_clip_of_any_shape_scores_zero(shape):
    assert motion(np.full(shape, 200, np.uint8)) == {"movement": 0, "flicker": 0}


def test_a_still_has_no_score():
    assert motion(drawn(1)) == {}
