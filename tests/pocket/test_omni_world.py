"""The world that pocket-omni is scored against, and the measures: they must pass the truth and fail what is wrong."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.helpers import ROOT
from visualgen.notebook import read_frames
from visualgen.pocket.omni import evaluate, find_thuds, leap, make_world, stops_at_flag, track
from visualgen.pocket.omni.drivers import drive_freely, drive_to_flag
from visualgen.pocket.omni.pictures import sample_clips
from visualgen.pocket.omni.sound import SAMPLE_RATE, true_sound
from visualgen.pocket.omni.tracking import find_landings
from visualgen.pocket.omni.trials import Outcome, Trial
from visualgen.pocket.omni.world import CLASSES
from visualgen.pocket.world import true_frames

WORLD = make_world("a blue truck at dusk", seed=1)
HOPS = [[0.5, height] for height in [0, *leap(12), 0, 0, *leap(14), 0]]


def test_a_prompt_sets_the_world_up():
    scene = WORLD.scene
    assert (scene.subject, scene.colour, scene.time, WORLD.flag) == ("truck", "blue", "sunset", None)
    flagged = make_world("a green robot, a car and a red flag", seed=1)
    assert (flagged.scene.subject, flagged.scene.colour) == ("robot", "green") and flagged.flag
    assert make_world("", seed=2) == make_world("nothing that it knows", seed=2) != make_world("", seed=3)


def test_it_is_the_teachers_world():
    world = make_world("a robot")
    assert np.abs(world.picture.astype(int) - true_frames(world.scene, 1)[0]).max() <= 1


def test_actions_move_the_subject_within_limits():
    episode = WORLD.play([[1, 1], [-0.4, 1], [30, 1], [0, 9], [0, -1]])
    np.testing.assert_allclose(np.diff(episode.columns), [1.25, -0.5, 1.25, 0, 0], atol=1e-4)
    np.testing.assert_allclose(episode.heights, [0, 2.7, 5.4, 8, 8, 5.3], atol=1e-4)


@pytest.mark.parametrize("actions", [[1, 0], [[1, 0, 0]], [[np.nan, 0]]])
def test_other_actions_are_refused(actions):
    with pytest.raises(ValueError, match="rows of two finite numbers"):
        WORLD.play(actions)


def test_one_picture_holds_all_that_the_next_depends_on():
    actions = drive_freely(np.random.default_rng(0), 24).actions
    later = WORLD.play(actions[:9]).end.play(actions[9:])
    assert np.abs(later.frames.astype(int) - WORLD.play(actions).frames[9:]).max() <= 1


def test_the_tracker_follows_a_subject_round_the_ring():
    episode = WORLD.play([[1, height] for height in np.resize(leap(16), 96)])
    seen = track(episode.frames[::3])
    assert (seen.subject, seen.colour, seen.time) == ("truck", "blue", "sunset")
    assert np.abs(seen.columns - episode.columns[::3]).max() < 1
    assert np.abs(evaluate.heights_in(seen, episode) - episode.heights[::3]).max() < 1
    with pytest.raises(ValueError, match="96x64"):
        track(episode.frames[0])


def test_depth_and_segmentation_lie_on_the_picture():
    episode = make_world("a green car by day, with a flag", seed=0).play([[1, 0.3]] * 4)
    red, green, _ = np.moveaxis(episode.frames.astype(int), 3, 0)
    is_paint = (green > 170) & (red < 60)
    is_subject = (episode.segmentation == CLASSES["subject"]).all(axis=3)
    assert is_paint.sum() > 1000 and is_subject[is_paint].all() and is_subject.sum() < 3 * is_paint.sum()
    assert len(np.unique(episode.segmentation.reshape(-1, 3), axis=0)) == len(CLASSES)
    assert len(np.unique(episode.depth[is_subject])) == 1
    assert 0 == episode.depth[0, 0, 0, 0] < episode.depth[is_subject].min() < episode.depth[0, -1, 0, 0]


def test_each_landing_thuds_and_the_hum_rises_with_speed():
    episode = WORLD.play(HOPS)
    assert find_thuds(true_sound(episode), SAMPLE_RATE) == find_landings(episode.heights) == [13, 29]
    for throttle, hertz in ((0, 96), (-0.5, 144), (1, 192)):
        second = true_sound(WORLD.play([[throttle, 0]] * 11))[0]
        assert np.abs(np.fft.rfft(second)).argmax() == hertz and not find_thuds(second[None], SAMPLE_RATE)


def test_only_stopping_at_the_flag_reaches_the_goal():
    world = make_world("a flag", seed=4)
    expert = drive_to_flag(world, 64).actions
    assert stops_at_flag(world, expert)
    assert not stops_at_flag(world, 0.8 * expert) and not stops_at_flag(world, expert + np.array([0, 1]))
    passing = np.tile(expert[:1], (round(abs(world.flag - world.scene.x) / 1.25), 1))
    assert not stops_at_flag(world, passing)


def test_the_sample_clips_are_the_renderers():
    for name, frames in sample_clips().items():
        assert np.abs(read_frames(ROOT / "assets/clips" / name).astype(int) - frames).max() <= 2


def scripted(method, change):
    """Trials in which the model's answer is `change` of the true outcome."""

    def silent(prompt, params):
        empty = torch.zeros(1, 16, 2)
        return SimpleNamespace(video=torch.zeros(1, 1), action=empty, audio=empty)

    def answer(trial, *arguments):
        truth = getattr(Trial, method)(trial, *arguments).truth
        return change(Outcome(truth, truth.frames, truth.actions, true_sound(truth)))

    kind = type("Scripted", (Trial,), {method: answer, "without_actions": answer})
    return [kind(silent, number) for number in range(3)]


def test_continuation_passes_the_truth_and_fails_a_clip_that_stops_or_jumps():
    true = evaluate.score_continuation(scripted("continuation", lambda outcome: outcome))
    assert true["keeps_speed"] == true["keeps_speed_for_10_seconds"] == true["subject_and_colour_hold"] == 1
    assert true["seam_ratio"] == pytest.approx(1, abs=0.15)
    slow_with_cuts = [frame // 2 + 4 * (max(frame - 5, 0) // 12) for frame in range(125)]
    wrong = evaluate.score_continuation(
        scripted("continuation", lambda outcome: outcome._replace(frames=outcome.frames[slow_with_cuts]))[:1]
    )
    assert wrong["keeps_speed"] == 0 and wrong["seam_ratio"] > 3


def test_transfer_and_forward_dynamics_measure_pixels():
    def shifted(outcome):
        return outcome._replace(frames=replace(outcome.truth, columns=outcome.truth.columns + 3).frames)

    assert evaluate.score_transfer(scripted("transfer", lambda outcome: outcome), "depth")["both"] == 1
    wrong = evaluate.score_transfer(scripted("transfer", shifted), "depth")
    assert (wrong["takes_look"], wrong["both"]) == (1, 0) and wrong["pixels"] == pytest.approx(3, abs=0.3)
    assert evaluate.score_forward(scripted("forward", lambda outcome: outcome))["pixels"] < 0.5
    assert evaluate.score_forward(scripted("forward", shifted))["pixels"] == pytest.approx(3, abs=0.4)


def test_inverse_dynamics_and_sound_pass_the_truth_and_fail_what_is_late():
    assert min(evaluate.score_inverse(scripted("inverse", lambda outcome: outcome)).values()) > 0.95
    late = scripted("inverse", lambda outcome: outcome._replace(actions=np.roll(outcome.actions, 3, axis=0)))
    assert max(evaluate.score_inverse(late).values()) < 0.8
    assert evaluate.score_sound(scripted("sound", lambda outcome: outcome))["in_step"] == 1
    late = scripted("sound", lambda outcome: outcome._replace(audio=np.roll(outcome.audio, 2000, axis=1)))
    assert evaluate.score_sound(late)["in_step"] == 0
