"""The real loader and engine, at the published sizes, on the simulated device. With -s, it prints the peaks."""

import logging

import pytest
import torch
import yaml
from safetensors.torch import save_file
from typer.testing import CliRunner

import visualgen as vg
from tests.helpers import FIRST_FRAME, IMAGE, ROOT
from tests.simulated.checkpoints import write_checkpoint
from tests.simulated.device import simulated_cuda
from tests.simulated.recipes import CLIPS, MEANT_FOR, NANO, PROMPT_TOKENS, RECIPES, simulate
from visualgen.check.fit import find_fitting_config
from visualgen.checkpoint.reader import open_checkpoint
from visualgen.cli import app
from visualgen.engine.runner import ModelRunner
from visualgen.execution.devices import RESERVE, find_gpu
from visualgen.execution.memory import estimate_memory
from visualgen.guardrail.policy import make_policy
from visualgen.media.video import read_note
from visualgen.request.service import open_service
from visualgen.server.worker import load_runner

pytestmark = pytest.mark.slow

SUPER_FP8 = ROOT / "configs/cosmos3-super-fp8-1gpu.yaml"
IN_TURNS = {"cpu_offload_config": {"enable": True, "stages": ["reasoner", "generator", "vae"]}}
SHALLOW = {"num_hidden_layers": 2, "vocab_size": 1024}  # activations then make up most of the estimate


def service_for(folder, config):
    return open_service(folder, config, "cuda", make_policy("off", None, False))


def write_lora(path):
    layer = "layers.0.self_attn.add_q_proj"
    halves = {f"{layer}.lora_A.weight": torch.ones(16, 4096), f"{layer}.lora_B.weight": torch.ones(4096, 16)}
    save_file(halves, path)
    return str(path)


@pytest.fixture(scope="module")
def shallow(tmp_path_factory):
    """Super's width, and two of its layers."""
    return write_checkpoint(tmp_path_factory.mktemp("shallow") / "model", "super", distilled=True, **SHALLOW)


def test_every_config_and_documented_command_is_a_recipe():
    names = [recipe.name for recipe in RECIPES]
    assert {path.name for path in (ROOT / "configs").iterdir()} <= set(names)
    assert set(MEANT_FOR) == {path.name for path in (ROOT / "configs").glob("cosmos3*")}
    assert any("memory.md" in name for name in names) and any(".ipynb" in name for name in names)


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.name)
def test_a_recipe_runs_on_its_card_within_the_estimate(checkpoint_of, tmp_path, recipe):
    config = recipe.config
    if "runtime_lora_config" in config:  # the documented one is for the pocket model
        config["runtime_lora_config"]["path"] = write_lora(tmp_path / "lora.safetensors")
    run = simulate(checkpoint_of(recipe.model, config), config, recipe.card, still=recipe.makes_stills)
    card = find_gpu(recipe.card)
    assert card.holds(run.peak)
    assert not [warning for warning in run.receipt["warnings"] if "self-test" in warning or "emulated" in warning]
    assert run.offloaded <= run.pinned <= 1.05 * run.offloaded
    assert max(run.waits.values()) <= 50, run.waits  # one for each latent frame at most, and none for each layer
    if recipe.makes_stills:  # uploading a tower takes longer than making a still
        assert run.uploaded < 1e9
    if run.estimate:
        pinned = f"{run.pinned / run.offloaded:.3f}" if run.offloaded else ""
        print(f"\n| {recipe.name} | {run.peak / 1e9:.1f} | {run.estimate.total / 1e9:.1f} | {pinned} |")
        assert run.peak <= run.estimate.total <= 1.15 * run.peak, run.peak_line
        assert run.estimate.offloaded == pytest.approx(run.offloaded, rel=0.01)
        assert card.holds(run.estimate.total)


def test_generate_makes_supers_clip_in_78_gb(checkpoint_of, tmp_path):
    folder = checkpoint_of(CLIPS, {"revision": "fp8"})
    flags = ["--model", folder, "--visual_gen_args", SUPER_FP8, "--image", FIRST_FRAME, "-o", tmp_path / "a.mp4"]
    with simulated_cuda(memory_gb=78) as gpu:
        result = CliRunner().invoke(app, ["generate", "red " * PROMPT_TOKENS, *map(str, flags)], catch_exceptions=False)
    receipt = yaml.safe_load(read_note((tmp_path / "a.mp4").read_bytes()))
    print(f"\ngenerate: {gpu.peak / 1e9:.1f} GB")
    assert result.exit_code == 0
    assert [receipt["request"][key] for key in ("width", "height", "num_frames")] == [1280, 720, 189]
    assert receipt["kernels"] == {"attention": "sdpa", "linear": "torch-fp8"} and receipt["runtime"]["compiled"]


def test_a_servers_worker_warms_up_and_makes_it_in_78_gb(checkpoint_of):
    service = service_for(checkpoint_of(CLIPS, {"revision": "fp8"}), SUPER_FP8)
    plan = service.admit("red " * 4090, vg.VisualGenParams(image_reference=vg.MediaRef(FIRST_FRAME, "path")))
    with simulated_cuda(memory_gb=78) as gpu:
        runner = load_runner(service)
        outputs, receipt = runner.generate(plan)
        assert runner.vitals() == (gpu.used, gpu.memory, True, 1)
    print(f"\nserve: {gpu.peak / 1e9:.1f} GB")
    assert outputs.video.shape == (189, 720, 1280, 3)
    assert receipt.kernels == {"attention": "sdpa", "linear": "torch-fp8"}


def sparse(algorithm):
    return {"attention_config": {"backend": "TRTLLM", "sparse_attention_config": {"algorithm": algorithm}}}


@pytest.mark.parametrize(
    ("card", "config"),
    [
        ("H100", {}),
        ("H100", {"quant_config": {"quant_algo": "FP8"}}),
        ("H100", {"quant_config": {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}}),
        ("H100", {"quant_config": {"quant_algo": "FP8_BLOCK_SCALES"}}),
        ("H100", {"quant_config": {"quant_algo": "W8A16"}}),
        ("A100", {"quant_config": {"quant_algo": "INT8"}}),
        ("A100", {"quant_config": {"quant_algo": "FP8"}}),
        ("H100", {"quant_config": {"quant_algo": "NVFP4"}}),
        ("B200", {"quant_config": {"quant_algo": "NVFP4"}}),
        ("B200", {"quant_config": {"quant_algo": "MXFP8"}}),
        ("H100", sparse("sol_attn")),
        ("H100", sparse("vsa")),
        ("H100", {"parallel_config": {"tp_size": 2}}),
        ("H100", {"parallel_config": {"tp_size": 4, "tp_layout": "token_sharded"}}),
        ("H100", {"parallel_config": {"ulysses_size": 4}}),
        ("H100", {"parallel_config": {"ring_size": 2, "parallel_vae_size": 2}}),
        ("H100", {"parallel_config": {"attn2d_size": [1, 8], "parallel_vae_size": 8}}),
        ("H100", {"parallel_config": {"attn2d_size": [2, 2], "ulysses_size": 2, "parallel_vae_size": 8}}),
    ],
    ids=str,
)
def test_where_the_card_just_holds_the_least_estimate_a_clip_is_made(shallow, card, config):
    """Denoising then sets the peak, and the decoder has to fit itself in."""
    checkpoint = open_checkpoint(shallow)
    least = estimate_memory(checkpoint, vg.VisualGenArgs.from_dict(config), checkpoint.profile.video.shape).least
    run = simulate(shallow, config, card, memory_gb=least / 1e9)
    assert ("tiled" in str(run.receipt["kernels"])) == (run.estimate.total > least)


def test_a_decoder_that_is_short_of_memory_tiles_and_says_so(checkpoint_of):
    run = simulate(checkpoint_of(NANO), ROOT / "configs/cosmos3-nano-1gpu.yaml", memory_gb=22)
    assert run.estimate.least < 22e9 < run.estimate.total
    assert run.receipt["kernels"]["vae"] == "tiled" and "ran in 2 tiles" in str(run.receipt["warnings"])


def test_the_config_that_check_prints_does_fit(checkpoint_of):
    checkpoint = open_checkpoint(checkpoint_of(NANO))
    card = find_gpu("RTX5080")
    config = find_fitting_config(checkpoint, vg.VisualGenArgs(), checkpoint.profile.video.shape, card)
    run = simulate(checkpoint_of(NANO), config, card.name, memory_gb=card.memory_gb - RESERVE / 1e9)
    assert "parallel_config" not in config and run.receipt["kernels"]["linear"] == "torch-fp8"


@pytest.mark.parametrize(
    ("machine", "config", "message"),
    [
        ({"memory_gb": 80, "taken_gb": 60}, {}, r"take 31 GB, but the device \(cuda\) has 20 GB free of 80 \(nvidia"),
        ({"host_gb": 24}, IN_TURNS, "needs 30.5 GB more of the host's memory, but 24.0 GB is free"),
    ],
)
def test_a_lack_of_memory_is_refused_before_any_weight_is_read(checkpoint_of, machine, config, message):
    with simulated_cuda(**machine) as gpu, pytest.raises(vg.CheckpointError, match=message):
        ModelRunner(service_for(checkpoint_of(NANO), config))
    assert gpu.peak < 1e6 and not gpu.pinned


def test_a_shape_that_may_not_fit_is_named_before_the_load(shallow, caplog):
    with simulated_cuda(memory_gb=8), caplog.at_level(logging.WARNING):
        ModelRunner(service_for(shallow, {}), warm_up=False)
    assert "1280x720 with 189 frames may need" in caplog.text


@pytest.mark.parametrize("config", [{}, {"torch_compile_config": {"enable": False}}], ids=str)
def test_rounding_is_compiled_whatever_the_blocks_do(shallow, config):
    with simulated_cuda() as gpu:
        runner = ModelRunner(service_for(shallow, config | {"quant_config": {"quant_algo": "FP8"}}), warm_up=False)
    assert "quantized_linear_FP8" in gpu.compiled
    assert runner.execution.compiled == (not config)
    assert ("before_attention" in gpu.compiled) == (not config)


def test_without_a_compiler_it_runs_and_says_so_unless_told_to_compile(shallow):
    config = {"quant_config": {"quant_algo": "FP8"}}
    with simulated_cuda(compiler=False):
        service = service_for(shallow, config)
        runner = ModelRunner(service, warm_up=False)
        receipt = runner.generate(service.admit("red", vg.VisualGenParams(extra_params=IMAGE))).receipt
        with pytest.raises(vg.ConfigError, match=r"torch\.compile does not work here: no C compiler"):
            ModelRunner(service_for(shallow, config | {"torch_compile_config": {"enable": True}}))
    assert not receipt.runtime.compiled and receipt.kernels["linear"] == "torch-fp8"
    assert [("uncompiled" in warning) for warning in receipt.warnings] == [True, True]


def test_another_family_is_offloaded_into_slabs_or_refused_when_the_host_is_full(checkpoint_of):
    folder = checkpoint_of("Wan-AI/Wan2.1-T2V-1.3B-Diffusers")
    config = {"cpu_offload_config": {"enable": True, "stages": ["text_encoder", "transformer", "vae"]}}
    run = simulate(folder, config)
    assert 3e9 < run.offloaded <= run.pinned <= 1.05 * run.offloaded
    with simulated_cuda(host_gb=0.01), pytest.raises(vg.CheckpointError, match="more of the host's memory"):
        ModelRunner(service_for(folder, config))
