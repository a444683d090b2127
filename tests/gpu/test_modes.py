"""Each mode on the device, against its float32 results from the CPU. The model is small, and its weights random."""

from contextlib import ExitStack

import numpy as np
import pytest
import torch

import visualgen as vg
from tests.gpu.stand_ins import compiler_on
from tests.helpers import QUICK, file_bytes
from tests.modes.oracles import clip
from visualgen.media.clips import array_as_clip
from visualgen.media.compare import psnr

EAGER = QUICK | {"torch_compile_config": {"enable": False}}
IN_TURNS = {"cpu_offload_config": {"enable": True, "stages": ["reasoner", "generator", "vae"]}}
PROMPT = "a red car drives right by day"
CLOSE = 25  # dB of PSNR
MOST_ERROR = 0.1  # of sound and actions, as a share of their norm

VIDEO = {"video_reference": vg.MediaRef(array_as_clip(clip(9)), "bytes")}
IMAGE = {"image_reference": vg.MediaRef(file_bytes(clip(1)[0]), "bytes")}
HINTS = [array_as_clip(clip(9, seed=seed)) for seed in (1, 2)]
STEPS = {"domain_name": "av", "action_chunk_size": 8}
MODES = {
    "continuation": (VIDEO, {"condition_video_keep": "last"}),
    "long clip": (VIDEO | {"num_frames": 13}, {"chunked": True, "num_video_frames_per_chunk": 9}),
    "one hint": ({}, {"depth": HINTS[0]}),
    "two hints": ({}, {"depth": HINTS[0], "seg": HINTS[1], "control_guidance": 1.5}),
    "forward dynamics": (IMAGE, STEPS | {"action_mode": "forward_dynamics", "action": np.eye(16, 9)}),
    "inverse dynamics": (VIDEO, STEPS | {"action_mode": "inverse_dynamics"}),
    "policy": (IMAGE, STEPS | {"action_mode": "policy"}),
    "Policy-DROID": (IMAGE, {"action": [0.5] * 8, "action_chunk_size": 8}),
    "sound": ({}, {"enable_audio": True}),
}


@pytest.fixture(scope="module")
def generate(omni):
    """Run a mode on a device under a config. Each such engine is loaded once."""
    engines = {}

    def run(mode, device, config=EAGER):
        fields, extra_params = MODES[mode]
        usual = {"seed": 0, "width": 96, "height": 64, "num_frames": 9, "num_inference_steps": 2, "guidance_scale": 2}
        model = omni["policy" if mode == "Policy-DROID" else "base"]
        key = (model, device, str(config))
        if key not in engines:
            engines[key] = stack.enter_context(vg.VisualGen(model, config, device=device))
        return engines[key].generate(PROMPT, vg.VisualGenParams(**usual | fields, extra_params=extra_params))

    with ExitStack() as stack:
        yield run


def assert_close(got, wanted):
    assert psnr(got.video, wanted.video) > CLOSE
    for ours, theirs in ((got.audio, wanted.audio), (got.action, wanted.action)):
        assert (ours is None) == (theirs is None)
        if ours is not None:
            assert (ours - theirs).norm() <= MOST_ERROR * theirs.norm()


@pytest.mark.parametrize("mode", MODES)
def test_a_mode_agrees_with_the_cpu_and_offload_changes_nothing(device, generate, mode, record_property):
    got = generate(mode, device)
    wanted = generate(mode, "cpu")
    record_property("psnr", psnr(got.video, wanted.video))
    assert_close(got, wanted)
    assert torch.equal(generate(mode, device, EAGER | IN_TURNS).video, got.video)


@pytest.mark.parametrize("mode", ["two hints", "forward dynamics", "sound"])
def test_compiled_blocks_take_several_segments(device, generate, mode):
    with compiler_on(device):
        got = generate(mode, device, QUICK | {"torch_compile_config": {"enable": True}})
    assert got.receipt["runtime"]["compiled"]
    assert_close(got, generate(mode, "cpu"))
