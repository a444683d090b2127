from pathlib import Path

import numpy as np
import pytest

from tests.scorers.scenes import as_mp4, drawn, judge_planted_set
from visualgen.scorers import judge

PARTS = ("match_subject", "match_colour", "match_time", "match_motion")
ALL_RIGHT = dict.fromkeys(("match", *PARTS), 1)


def test_labels_are_read_by_their_values_whatever_their_columns_are_called():
    row = {"what": "Sedan", "paint": "crimson", "when": "at noon", "does": "drives right", "take": 3, "split": "test"}
    assert judge(drawn(), row) == ALL_RIGHT


@pytest.mark.parametrize("change", [{"subject": "truck"}, {"colour": "blue"}, {"time": "night"}, {"motion": "left"}])
def test_the_one_thing_that_is_wrong_is_named(change):
    (attribute,) = change
    scores = judge(drawn(**change), {"prompt": "a red car drives right by day"})
    assert scores == ALL_RIGHT | {"match": 0, f"match_{attribute}": 0}


def test_a_label_counts_before_the_prompt_which_gives_the_rest():
    scores = judge(drawn(), {"prompt": "a car by day", "time": "at night"})
    assert scores == {"match": 0, "match_subject": 1, "match_time": 0}


def test_the_prompt_settles_labels_that_disagree():
    row = {"prompt": "a red car under a blue sky", "paint": "red", "sky": "blue"}
    assert judge(drawn(), row)["match"] == 1
    assert judge(drawn(colour="blue"), row)["match"] == 0


def test_ids_paths_and_asides_name_nothing():
    row = {"id": "blue-truck", "image": "night.png", "depth": Path("left.mp4"), "prompt": "seen from the left"}
    assert judge(drawn(), row) == {"match": 1}


def test_without_a_row_the_receipts_prompt_is_read_and_a_prompt_may_be_json():
    assert judge(as_mp4(drawn(), {"request": {"prompt": "a blue car"}}))["match_colour"] == 0
    assert judge(drawn(), {"prompt": {"subject": "a red car", "action": "drives right", "light": "noon"}}) == ALL_RIGHT


@pytest.mark.parametrize("row", [{"expect_still": True}, {"does": "stands still"}, {"prompt": "parked"}])
def test_stillness_may_be_meant(row):
    assert judge(drawn(motion="still"), row) == {"match": 1, "match_motion": 1}
    assert judge(drawn(), row) == {"match": 0, "match_motion": 0}


def test_a_rock_beside_a_parked_car_must_fall():
    row = {"prompt": "a rock falls beside the parked car"}
    assert judge(drawn(motion="rock"), row)["match"] == 1
    assert judge(drawn(motion="still"), row)["match"] == 0


@pytest.mark.parametrize("frames", [1, 5])
def test_a_still_or_a_short_clip_is_judged_by_its_looks_alone(frames):
    assert judge(drawn(frames), {"prompt": "a car jumps"}) == {"match": 1, "match_subject": 1}


def test_two_subjects_or_none_are_no_match():
    two = np.concatenate([drawn(1, x=24)[:, :, :48], drawn(1, x=72)[:, :, 48:]], axis=2)
    assert judge(two, {"prompt": "red"}) == {"match": 0, "match_colour": 1}
    assert judge(np.zeros_like(two)) == {"match": 0}


def test_another_size_has_no_score():
    assert judge(drawn(1)[:, :32], {"prompt": "a car"}) == {}


@pytest.mark.slow
def test_it_finds_nine_in_ten_contradicted_labels_and_flags_under_one_in_twenty_others(student):
    rows = judge_planted_set(student, 40, seed=20)
    planted = [row for row in rows if row.planted]
    assert np.mean([row.scores["match"] < 1 and row.scores[f"match_{row.planted}"] == 0 for row in planted]) >= 0.9
    assert np.mean([row.scores["match"] < 1 for row in rows if not row.planted]) < 0.05
