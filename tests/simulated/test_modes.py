"""Each mode at Cosmos3-Nano's size on the simulated device, against `check`'s estimate. With -s, it prints both."""

import json
import os
import shutil

import numpy as np
import pytest

import visualgen as vg
from tests.helpers import file_bytes
from tests.simulated.checkpoints import write_checkpoint, write_sound_decoder
from tests.simulated.recipes import estimate_for, simulate
from visualgen.guardrail.policy import make_policy
from visualgen.media.clips import array_as_clip
from visualgen.request.service import open_service

pytestmark = pytest.mark.slow

HEADS = {"action_gen": True, "action_dim": 64, "sound_gen": True, "sound_dim": 64}
IN_TURNS = {"cpu_offload_config": {"enable": True, "stages": ["reasoner", "generator", "vae"]}}


def video(frames, width=160, height=90):
    """Only actions keep a clip's own size. The other modes scale it to 1280x720."""
    return vg.MediaRef(array_as_clip(np.zeros((frames, height, width, 3), np.uint8)), "bytes")


def image(width, height):
    return vg.MediaRef(file_bytes(np.zeros((height, width, 3), np.uint8)), "bytes")


def request(*, video_reference=None, image_reference=None, num_frames=None, **extra_params):
    references = {"video_reference": video_reference, "image_reference": image_reference}
    return vg.VisualGenParams(
        seed=0, num_inference_steps=2, num_frames=num_frames, extra_params=extra_params, **references
    )


MODES = {
    "continuation": lambda: request(video_reference=video(5)),
    "long clip": lambda: request(
        video_reference=video(5), num_frames=200, chunked=True, num_video_frames_per_chunk=189
    ),
    "one hint": lambda: request(depth=video(93)),
    "three hints": lambda: request(depth=video(93), seg=video(93), wsm=video(93), control_guidance=1.5),
    "forward dynamics": lambda: request(
        image_reference=image(832, 480), action_mode="forward_dynamics", domain_name="av", action=np.zeros((120, 9))
    ),
    "inverse dynamics": lambda: request(
        video_reference=video(61, 832, 480), action_mode="inverse_dynamics", domain_name="av"
    ),
    "policy": lambda: request(image_reference=image(832, 480), action_mode="policy", domain_name="av"),
    "Policy-DROID": lambda: request(image_reference=image(640, 540), action=[0.0] * 8),
    "sound": lambda: request(enable_audio=True),
}


def with_heads(folder, **sizes):
    write_checkpoint(folder, "nano", **HEADS, **sizes)
    write_sound_decoder(folder)
    return folder


@pytest.fixture(scope="module")
def nano(tmp_path_factory):
    return with_heads(tmp_path_factory.mktemp("modes") / "nano")


@pytest.fixture(scope="module")
def droid(nano):
    folder = shutil.copytree(nano, nano.with_name("droid"), copy_function=os.link)
    (folder / "checkpoint.json").write_text(json.dumps({"policy": {"domain_name": "droid_lerobot"}}))
    return folder


@pytest.fixture(scope="module")
def shallow(tmp_path_factory):
    """With two layers, activations make up most of the estimate."""
    return with_heads(tmp_path_factory.mktemp("shallow") / "nano", num_hidden_layers=2, vocab_size=1024)


@pytest.mark.parametrize("mode", MODES)
def test_a_mode_runs_within_the_estimate(nano, droid, mode):
    run = simulate(droid if mode == "Policy-DROID" else nano, {}, params=MODES[mode]())
    print(f"\n| {mode} | {run.demand} | {run.peak / 1e9:.1f} | {run.estimate.total / 1e9:.1f} |")
    assert run.peak <= run.estimate.total <= 1.15 * run.peak, run.peak_line
    waits = {line: count for line, count in run.waits.items() if ".sound:" not in line}  # it uploads each weight
    assert max(waits.values()) <= 100, waits  # one for each latent frame at most, and none for each layer
    assert run.left <= run.estimate.most_weights + run.estimate.prompts + 1e8  # the sound decoder has gone again
    assert (run.outputs.audio is not None) == (mode == "sound")
    assert (run.outputs.action is not None) == bool(run.receipt["request"]["actions"])
    assert bool(run.receipt["seams"]) == (mode in ("long clip", "forward dynamics"))


@pytest.mark.parametrize(
    ("mode", "config"),
    [
        ("three hints", IN_TURNS),
        ("one hint", {"cache_config": {"cache_backend": "cache_dit"}}),
        ("inverse dynamics", IN_TURNS),
        ("sound", IN_TURNS),
    ],
    ids=["hints", "a cache for three branches", "the encoder", "the sound decoder"],
)
def test_a_card_that_just_holds_the_least_estimate_is_enough(shallow, mode, config):
    """The decoder then works in tiles, so what the mode adds sets the peak."""
    params = MODES[mode]()
    params.num_inference_steps = 8 if "cache_config" in config else 2  # enough to fill it
    service = open_service(shallow, config, "cuda", make_policy("off", None, False))
    least = estimate_for(service, service.admit("red", params)).least
    run = simulate(shallow, config, params=params, memory_gb=least / 1e9)
    print(f"\n| {mode} | {run.peak / 1e9:.1f} | {least / 1e9:.1f} |")
    assert run.receipt["kernels"].get("vae") == ("tiled" if run.estimate.total > least else None)
