"""The shipped weights and their targets. Clips are sampled here; `python -m visualgen.pocket evaluate` scores 200."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from typer.testing import CliRunner

import visualgen as vg
from tests.helpers import ROOT
from visualgen.models.cosmos3.text import load_tokenizer
from visualgen.pocket import evaluate
from visualgen.pocket.__main__ import app
from visualgen.pocket.judge import judge
from visualgen.pocket.judge_training import FLAWS, draw_flawed
from visualgen.pocket.words import SYNONYMS, token_ids
from visualgen.pocket.world import MOTIONS, Scene, draw_landscape, draw_subject, to_frames
from visualgen.request.prompts import default_negative_prompt, read_prompt, system_prompt

UNGUIDED = {"num_inference_steps": 4, "guidance_scale": 1.0}


@pytest.fixture(scope="module")
def tokenizer():
    return load_tokenizer(vg.checkpoint_path("pocket") / "text_tokenizer")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("A CRIMSON sedan at dusk, under a blue sky", "red car sunset"),
        ("a car, a car and a car", "car"),
        ("scarred cartoon daybreak", ""),
        ("the robot on the left walks from left to right", "robot right"),
        ('{"top_left": "a\\nwhite van"}', "white truck"),
        (read_prompt(ROOT / "assets/prompts/rockfall.json"), "red still sunset rock car"),
        (default_negative_prompt() + system_prompt("video") + " The video is 1.4 seconds long.", ""),
    ],
    ids=range(7),
)
def test_the_tokenizer_keeps_the_words_that_matter(tokenizer, text, words):
    assert tokenizer.tokenize(text) == words.split()


def test_each_synonym_leads_to_its_word(tokenizer):
    for word, others in SYNONYMS.items():
        assert all(tokenizer.tokenize(other.replace("?", "")) == [word] for other in others.split("|")), word


def test_training_saw_the_ids_that_serving_makes(tokenizer):
    turns = [{"role": "system", "content": system_prompt("image")}, {"role": "user", "content": "a red car"}]
    assert (
        tokenizer.apply_chat_template(turns, add_generation_prompt=True).input_ids
        == token_ids(["red", "car"], system=True)[:-2]
    )


def test_both_models_fit_in_25_mb():
    files = [path for name in ("pocket", "pocket-4step") for path in vg.checkpoint_path(name).rglob("*.*")]
    assert sum(path.stat().st_size for path in files) < 25e6


def test_the_judge_counts_subjects_and_rejects_noise():
    scenes = [Scene("robot", "red", "day", "still", x, 56, 35, 0.5, 35, 0, 50) for x in (28, 68)]
    canvas = draw_landscape(scenes[0])
    counts = []
    for scene in scenes:
        counts.append(judge(to_frames(canvas)).count)
        draw_subject(canvas, scene)
    assert [*counts, judge(to_frames(canvas)).count] == [0, 1, 2]
    assert not judge(np.random.default_rng(0).integers(256, size=(64, 96, 3), dtype=np.uint8)).matches()


@pytest.mark.parametrize("flaw", FLAWS)
def test_the_judge_refuses_malformed_subjects_and_forgives_slight_flaws(flaw):
    rng = np.random.default_rng(0)
    scenes = evaluate.unseen_scenes(40)
    for slight in (True, False):
        verdicts = [judge(to_frames(draw_flawed(scene, flaw, rng, slight=slight))) for scene in scenes]
        passed = [verdict.matches(subject=scene.subject) for scene, verdict in zip(scenes, verdicts, strict=True)]
        assert passed.count(slight) >= 36


def test_the_judge_does_not_take_a_faint_shape_for_a_rock():
    for scene in evaluate.unseen_scenes(10):
        solid, absent = (evaluate.true_frames(replace(scene, motion=motion), 17) for motion in ("rock", "still"))
        assert judge(solid).motion == "rock" != judge((0.4 * solid + 0.6 * absent).astype(np.uint8)).motion


def test_the_judge_refuses_other_sizes_and_dtypes():
    for pixels in (np.zeros((64, 64, 3), np.uint8), np.zeros((64, 96, 3), np.float32)):
        with pytest.raises(ValueError, match="uint8 RGB at 96x64"):
            judge(pixels)


def test_true_renders_score_full_marks_and_wrong_ones_do_not():
    scenes = evaluate.unseen_scenes(10)

    def renderer(**changes):
        def generate(prompt, params):
            scene = replace(scenes[params.seed - evaluate.SEED], **changes)
            return SimpleNamespace(video=evaluate.true_frames(scene, 17)[None])

        return generate

    assert {scene.motion for scene in scenes} == set(MOTIONS)
    assert evaluate.score_judge(scenes) == {"right": 1, "flagged": 1}
    scores = evaluate.score_clips(renderer(), scenes)
    assert scores["all_right"] == scores["motion_right"] == 1
    scores = evaluate.score_clips(renderer(colour="red", motion="jump"), scenes)
    assert scores["all_right"] == sum(scene.colour == "red" for scene in scenes) / 10
    assert scores["motion_right"] == sum(scene.motion == "jump" for scene in scenes) / 10


def test_the_evaluate_command_reports_every_measure():
    result = CliRunner().invoke(app, ["evaluate", "--count", "2"], catch_exceptions=False)
    report = json.loads(result.stdout)
    assert len(report) == 7
    assert report["vae"]["psnr"] > 30
    assert report["student: image-to-video"]["motion_right"] == 1
    assert report["student: text-to-image"]["spread"] > 0


@pytest.mark.slow
def test_the_teachers_negative_prompt_steers(teacher):
    def colours(negative):
        params = {"negative_prompt": negative, "num_inference_steps": 10, "extra_params": {"output_type": "image"}}
        return [
            judge(teacher.generate("a car by day", vg.VisualGenParams(seed=n, **params)).image[0]).colour
            for n in range(16)
        ]

    plain = colours("")
    commonest = max(set(plain) - {"unclear"}, key=plain.count)
    assert colours(commonest).count(commonest) < plain.count(commonest)


@pytest.mark.slow
def test_the_vae_and_the_judge_meet_their_targets():
    scenes = evaluate.unseen_scenes(200)
    vae = evaluate.score_vae(scenes)
    assert vae["psnr"] >= 32 and vae["last_frame"] >= vae["first_frame"] - 2
    assert min(evaluate.score_judge(scenes).values()) >= 0.99


@pytest.mark.slow
def test_stills_meet_their_targets(student, teacher):
    scenes = evaluate.unseen_scenes(200)
    ours = evaluate.score_stills(student.generate, scenes)
    undistilled = evaluate.score_stills(teacher.generate, scenes, **UNGUIDED)
    assert ours["all_right"] >= max(0.9, undistilled["all_right"] + 0.1) and ours["spread"] >= 0.5


@pytest.mark.slow
def test_clips_meet_their_targets(student, teacher):
    scenes = evaluate.unseen_scenes(80)
    ours = evaluate.score_clips(student.generate, scenes)
    assert min(ours["all_right"], ours["motion_right"]) >= 0.9
    undistilled = evaluate.score_clips(teacher.generate, scenes, **UNGUIDED)
    assert all(ours[measure] >= undistilled[measure] for measure in ("all_right", "motion_right"))
