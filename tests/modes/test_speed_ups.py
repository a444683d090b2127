"""Each speed-up, and each way to save memory, in each mode."""

import sys
from types import SimpleNamespace

import pytest
import torch
import yaml

import visualgen as vg
from tests.guardrail.test_policy import TextModel
from tests.helpers import INT8, QUICK, levels_apart
from tests.modes.requests import EACH_MODE, PROMPT, request
from visualgen.engine.fast import timing
from visualgen.execution.devices import this_cpu
from visualgen.media.compare import psnr
from visualgen.models import vae

NEEDS_KERNEL = pytest.mark.skipif(this_cpu().instruction_set in (None, "portable"), reason="there is no INT8 kernel")
MODES = {"text to video": ("base", {"num_frames": 13})} | EACH_MODE


def sparse(algorithm, **keys):
    return {"attention_config": {"backend": "TRTLLM", "sparse_attention_config": {"algorithm": algorithm, **keys}}}


@pytest.fixture(scope="module")
def exact(engines):
    return {mode: engines[model].generate(PROMPT, request(**keys)) for mode, (model, keys) in MODES.items()}


@pytest.fixture
def in_each_mode(omni, exact):
    """Yield each mode's name, its output under a config, and its exact output."""

    def run(config, **options):
        for name in ("base", "policy"):
            with vg.VisualGen(omni[name], QUICK | config, device="cpu", **options) as engine:
                for mode, (model, keys) in MODES.items():
                    if model == name:
                        yield mode, engine.generate(PROMPT, request(**keys)), exact[mode]

    return run


def assert_each_rounds_like_text_to_video(results):
    """A format's error follows its bits and the guidance, so each mode's is held to twice that of plain video."""
    levels = {mode: psnr(got.video, wanted.video) for mode, got, wanted in results}
    assert min(levels.values()) > levels["text to video"] - 6 > 20, levels
    for mode, got, wanted in results:
        assert differs(got, wanted), mode
        for ours, theirs in ((got.action, wanted.action), (got.audio, wanted.audio)):
            assert theirs is None or (ours - theirs).norm() < 0.1 * theirs.norm(), mode


def differs(got, wanted):
    if got.receipt["request"]["task"] == "inverse-dynamics":  # whose video is given
        return not torch.equal(got.action, wanted.action)
    return not torch.equal(got.video, wanted.video)


@pytest.mark.parametrize(
    ("config", "kernel"),
    [
        pytest.param(yaml.safe_load(INT8.read_text()), "attention", marks=NEEDS_KERNEL),
        pytest.param({"quant_config": {"quant_algo": "INT8"}}, "linear", marks=NEEDS_KERNEL),
        pytest.param({"quant_config": {"quant_algo": "FP8"}}, "linear", marks=pytest.mark.slow),
        pytest.param({"quant_config": {"quant_algo": "W8A16"}}, "linear", marks=pytest.mark.slow),
    ],
    ids=["INT8 attention", "INT8 weights", "FP8 weights", "W8A16"],
)
def test_quantized(in_each_mode, config, kernel):
    results = list(in_each_mode(config))
    for mode, got, wanted in results:
        assert got.receipt["kernels"][kernel] != wanted.receipt["kernels"].get(kernel), mode
    assert_each_rounds_like_text_to_video(results)


@pytest.mark.slow
def test_bfloat16(in_each_mode):
    results = list(in_each_mode({}, dtype="bfloat16"))
    assert {got.receipt["runtime"]["dtype"] for _, got, _ in results} == {"bfloat16"}
    assert_each_rounds_like_text_to_video(results)


@NEEDS_KERNEL
@pytest.mark.slow
def test_fast(in_each_mode, monkeypatch, tmp_path):
    monkeypatch.setattr(timing, "measure_speed_ups", lambda what, usual, others, device: dict.fromkeys(others, 2.0))
    monkeypatch.setattr(timing, "FEWEST_TOKENS", 8)
    monkeypatch.setitem(timing.MOST_ATTENTION_TOKENS, "cpu", 64)
    monkeypatch.setenv("VISUALGEN_CACHE", str(tmp_path))
    small = {"compilation_config": {"skip_warmup": True, "resolutions": [[64, 96]], "num_frames": [9]}}
    results = list(in_each_mode(small, fast=True))
    for mode, got, _ in results:
        assert "int8" in got.receipt["kernels"]["attention"] and "int8" in got.receipt["kernels"]["linear"], mode
    assert_each_rounds_like_text_to_video(results)


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [
        {"cpu_offload_config": {"enable": True}},
        {"cuda_graph_config": {"enable": True}},
        sparse("skip_softmax", threshold_scale_factor=1e-30),
        sparse("sol_attn", tau=-1000),
    ],
    ids=["offload", "graphs", "skip_softmax", "sol_attn"],
)
def test_what_drops_nothing_changes_nothing(in_each_mode, config):
    for mode, got, wanted in in_each_mode(config):
        assert levels_apart(got.video, wanted.video) <= 1, mode
        torch.testing.assert_close([got.action, got.audio], [wanted.action, wanted.audio], atol=1e-4, rtol=0)
        if "cuda_graph_config" in config:
            assert "cuda_graph_config.enable" in str(got.receipt["runtime"]["config_notes"] + got.receipt["warnings"])


@pytest.mark.parametrize(
    "cache",
    [
        {"cache_backend": "teacache", "coefficients": [0.0]},
        pytest.param(
            {"cache_backend": "cache_dit", "max_warmup_steps": 2, "residual_diff_threshold": 100},
            marks=pytest.mark.slow,
        ),
    ],
    ids=["teacache", "cache_dit"],
)
def test_a_cache_serves_each_branch_and_starts_afresh_in_each_chunk(in_each_mode, cache):
    for mode, got, wanted in in_each_mode({"cache_config": cache}):
        skipped = got.receipt["skipped"]["steps"]
        assert skipped["prompt"] and not {1, 5} & {step for steps in skipped.values() for step in steps}, mode
        assert differs(got, wanted), mode
        if mode == "transfer":
            assert skipped["prompt"] == skipped["no hints"] == skipped["negative"] and max(skipped["prompt"]) > 5


def test_vsa_takes_one_video_and_refuses_the_other_modes_by_name(omni, exact):
    config = {"attention_config": {"backend": "CUTEDSL", "sparse_attention_config": {"algorithm": "vsa"}}}
    with vg.VisualGen(omni["base"], QUICK | config, device="cpu") as engine:
        assert engine.generate(PROMPT, request(**EACH_MODE["continuation"][1])).receipt["kernels"]["sparse"] == "vsa"
        for mode in ("transfer", "policy", "sound"):
            with pytest.raises(vg.RequestError, match=f"vsa needs all tokens on one video's grid, and {mode}"):
                engine.generate(PROMPT, request(**EACH_MODE[mode][1]))


def test_a_decoder_in_tiles_carries_the_same_frames_to_the_next_chunk(engines, exact, monkeypatch):
    cut_into_tiles = vae.cut_into_tiles
    monkeypatch.setattr(vae, "cut_into_tiles", lambda latents, count: cut_into_tiles(latents, 2))
    got = engines["base"].generate(PROMPT, request(**EACH_MODE["long clip"][1]))
    assert got.receipt["kernels"]["vae"] == "tiled" and levels_apart(got.video, exact["long clip"].video) <= 1


class CornerFilter(torch.nn.Identity):
    """Stands in for the face filter, and finds a face in each frame's top left corner."""

    def postprocess(self, frames):
        frames[:, :4, :4] ^= 255
        return frames


def test_faces_are_blurred_in_each_frame_of_each_chunk_and_in_a_source_that_is_shown(omni, exact, monkeypatch):
    networks = SimpleNamespace(Qwen3Guard=TextModel, RetinaFaceFilter=CornerFilter)
    monkeypatch.setitem(sys.modules, "cosmos_guardrail.cosmos_guardrail", networks)
    _, keys = EACH_MODE["transfer"]
    with vg.VisualGen(omni["base"], QUICK, device="cpu", guardrail_networks=True) as engine:
        got = engine.generate("a red car drives right", request(show_input=True, **keys))
    assert [stage["stage"] for stage in got.receipt["guardrail"]] == ["blocklist", "text-model", "face-blur"]
    assert [altered["frame"] for altered in got.receipt["guardrail"][2]["altered"]] == list(range(12))
    assert got.receipt["warnings"].count("face blur altered 12 of 12 frames") == 1
    assert (got.video[0, :, :4, :4].numpy() == keys["video_reference"][:, :4, :4] ^ 255).all()
    assert torch.equal(got.video[..., 96:, :], exact["transfer"].video)  # no chunk went on from blurred frames
