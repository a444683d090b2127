"""The shipped pocket-omni. Its targets are sampled here; the command `evaluate-omni` scores 100 scenes."""

import json
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from diffusers import CosmosActionCondition
from typer.testing import CliRunner

import visualgen as vg
from tests.modes.oracles import assert_agree, load_stock, pictures, run_classic, run_modular, run_ours
from visualgen.models.cosmos3.sound import SoundDecoder
from visualgen.pocket.__main__ import app
from visualgen.pocket.omni import evaluate, find_thuds, leap, make_world
from visualgen.pocket.omni.sound import SAMPLE_RATE, sound_latents, true_sound
from visualgen.pocket.omni.trials import as_image, as_video

FOLDER = vg.checkpoint_path("pocket-omni")
PROMPT = "a blue car jumps right at night, to the flag"
ACTIONS = np.array([[0.8, height] for height in [*leap(14), 0, 0]], np.float32)
EPISODE = make_world("a red car by day, with a flag", seed=0).play(ACTIONS)
IMAGE = as_image(EPISODE.frames[0])
SHARED = {"num_inference_steps": 3, "guidance_scale": 2.0, "negative_prompt": "green"}
SIZE = {"width": 96, "height": 64, "fps": 12.0}
PLAY = {"action_mode": "forward_dynamics", "domain_name": "pusht"}


def test_it_is_under_15_mb_and_has_the_teachers_vae():
    assert sum(path.stat().st_size for path in FOLDER.rglob("*.*")) < 15e6
    for path in (vg.checkpoint_path("pocket") / "vae").iterdir():
        assert (FOLDER / "vae" / path.name).read_bytes() == path.read_bytes()


@pytest.fixture(scope="module")
def stock():
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # of diffusers' own weight_norm
        return load_stock(FOLDER)


@pytest.fixture
def ours(pocket_omni):
    def generate(extras, **fields):
        return run_ours(pocket_omni, PROMPT, vg.VisualGenParams(seed=5, extra_params=extras, **SHARED, **fields))

    return generate


@pytest.mark.parametrize("opening", ["text", "image", "video"])
def test_stock_agrees_on_a_clip_with_sound(ours, stock, opening):
    given = {"image": {"image_reference": IMAGE}, "video": {"video_reference": EPISODE.frames}}.get(opening, {})
    frames = pictures(EPISODE.frames)
    theirs = {"image": {"image": frames[0]}, "video": {"video": frames}}.get(opening, {})
    wanted = run_classic(stock, 5, prompt=PROMPT, num_frames=17, enable_sound=True, **theirs, **SHARED, **SIZE)
    assert_agree(ours({"enable_audio": True}, **given), wanted)


def test_stock_agrees_on_a_transfer(ours, stock):
    theirs = {"control_videos": {"seg": pictures(EPISODE.segmentation)}, "control_guidance": 2.0}
    wanted = run_modular(stock, 5, prompt=PROMPT, use_system_prompt=False, **theirs, **SHARED, **SIZE)
    assert_agree(ours({"seg": {"control": as_video(EPISODE.segmentation)}}), wanted)


@pytest.mark.parametrize("mode", ["forward_dynamics", "inverse_dynamics", "policy"])
def test_stock_agrees_on_actions(ours, stock, mode):
    """Stock always pads the picture to a tier's canvas, so we are asked to as well."""
    extras = {"action_mode": mode, "domain_name": "pusht", "action_resolution": 256}
    frames = pictures(EPISODE.frames)
    given, theirs = {"image_reference": IMAGE}, {"image": frames[0]}
    if mode == "inverse_dynamics":
        given, theirs = {"video_reference": EPISODE.frames}, {"video": frames}
    if mode == "forward_dynamics":
        extras["action"] = ACTIONS.tolist()
        theirs["raw_actions"] = torch.tensor(ACTIONS)
    condition = CosmosActionCondition(mode, 16, "pusht", resolution_tier=256, **theirs)
    assert_agree(ours(extras, **given), run_classic(stock, 5, prompt=PROMPT, action=condition, fps=12.0, **SHARED))


@torch.no_grad()
def test_the_sound_decoder_makes_the_worlds_sound(pocket_omni):
    decoder = SoundDecoder(pocket_omni._service.checkpoint, "cpu")
    made = decoder.decode(sound_latents(EPISODE)[None, :, :, None, None]).numpy()
    wanted = true_sound(EPISODE)
    assert find_thuds(made, SAMPLE_RATE) == [14]
    assert np.square(made - wanted).mean() < 0.05 * np.square(wanted).mean()


WITHOUT_THE_WORLD = """
import sys
sys.modules["visualgen.pocket"] = None  # any import of the renderer or the judge now fails
import visualgen as vg

with vg.VisualGen("pocket-omni", {"compilation_config": {"skip_warmup": True}}) as engine:
    def make(extras, **fields):
        return engine.generate("a red car", vg.VisualGenParams(num_inference_steps=1, extra_params=extras, **fields))

    clip = make({"enable_audio": True}).video[0]
    pusht = {"domain_name": "pusht"}
    modes = [{}, {"edge": True}, pusht | {"action_mode": "inverse_dynamics"}, pusht | {"action_mode": "policy"}]
    for extras in [*modes, pusht | {"action_mode": "forward_dynamics", "action": [[1, 0]] * 16}]:
        print(make(extras, video_reference=clip).receipt["request"]["task"])
"""


@pytest.mark.slow
def test_every_mode_runs_without_the_renderer(tmp_path):
    result = subprocess.run([sys.executable, "-c", WITHOUT_THE_WORLD], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout.split() == ["continuation", "transfer", "inverse-dynamics", "policy", "forward-dynamics"], (
        result.stderr
    )


@pytest.mark.parametrize(
    ("fields", "extras", "words"),
    [
        ({"frame_rate": 24}, {}, "trained at 12 frames a second, so at 24"),
        ({"image_reference": IMAGE}, PLAY | {"action": [[1, 0]] * 16, "action_fps": 10}, "so at 10"),
        ({"image_reference": IMAGE}, PLAY | {"action": [[1, 0]] * 15 + [[-3, 0]]}, "these reach 3"),
        ({"video_reference": EPISODE.frames}, {"edge": True, "blur": True}, "may not follow edge with blur"),
        ({}, {"wsm": {"control": as_video(EPISODE.depth)}, "chunked": True}, "may not follow wsm"),
    ],
)
def test_what_it_was_not_trained_on_gets_one_warning(pocket_omni, fields, extras, words):
    (warning,) = pocket_omni._service.admit("a car", vg.VisualGenParams(extra_params=extras, **fields)).warnings
    assert words in warning


def test_actions_need_no_prompt_and_another_domain_is_refused(pocket_omni):
    params = vg.VisualGenParams(image_reference=IMAGE, num_inference_steps=1, extra_params=PLAY | {"action": ACTIONS})
    assert pocket_omni.generate("", params).receipt["warnings"] == []
    policy = params.model_copy(update={"extra_params": {"action_mode": "policy", "domain_name": "pusht"}})
    assert "understood no word" in pocket_omni.generate("win", policy).receipt["warnings"][0]
    for domain, words in {"av": "takes 2 at most", "umi": "has no weights for umi"}.items():
        other = params.model_copy(update={"extra_params": {"action_mode": "policy", "domain_name": domain}})
        with pytest.raises(vg.RequestError, match=f"{words}: it can take pusht"):
            pocket_omni.generate("", other)


def test_the_evaluate_command_takes_measures_by_name():
    result = CliRunner().invoke(app, ["evaluate-omni", "inverse", "--count", "2"], catch_exceptions=False)
    assert json.loads(result.stdout)["inverse"]["throttle_r2"] > 0.5
    assert "no measure" in CliRunner().invoke(app, ["evaluate-omni", "depht"]).output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("measure", "count", "is_met"),
    [
        ("continuation", 2, lambda got: got["keeps_speed"] == got["subject_and_colour_hold"] == 1),
        ("forward", 8, lambda got: got["pixels"] <= 2 and got["times_closer"] >= 5),
        ("inverse", 12, lambda got: min(got.values()) >= 0.9),
        ("policy", 3, lambda got: got["reaches_goal"] == 1),
        ("sound", 7, lambda got: got["in_step"] >= 0.85),
        *((hint, 2, lambda got: got["both"] == 1) for hint in ("edge", "depth", "seg")),
    ],
)
def test_the_first_trials_meet_their_target(pocket_omni, measure, count, is_met):
    figures = evaluate.score(pocket_omni.generate, measure, count)
    assert is_met(figures), figures
