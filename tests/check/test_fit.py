"""What `check` tells someone who is about to pay for a GPU."""

import json

import pytest
from typer.testing import CliRunner

from tests.helpers import ROOT
from visualgen.cli import app
from visualgen.execution.devices import find_gpu

SUPER = ROOT / "assets/super-outline"
OFFLOADED_FP8 = ROOT / "configs/cosmos3-super-1gpu.yaml"


def check(*arguments):
    result = CliRunner().invoke(app, ["check", "--json", "--model", str(SUPER), *map(str, arguments)])
    return result.exit_code, result.stderr if result.exit_code == 2 else json.loads(result.stdout)["checked"]


@pytest.mark.parametrize(
    ("name", "sm", "memory_gb"),
    [
        ("NVIDIA A100-SXM4-40GB", 80, 40),
        ("NVIDIA A100 80GB PCIe", 80, 80),
        ("a100_40g", 80, 40),
        ("NVIDIA A100-SXM4-80GB MIG 3g.40gb", 80, 40),
        ("NVIDIA GeForce RTX 3090", 86, 24),
        ("NVIDIA GeForce RTX 3090 Ti", 86, 24),
        ("NVIDIA A10G", 86, 24),
        ("NVIDIA A10", 86, 24),
        ("NVIDIA RTX A6000", 86, 48),
        ("NVIDIA RTX 6000 Ada Generation", 89, 48),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", 89, 16),
        ("NVIDIA H100 80GB HBM3", 90, 80),
        ("NVIDIA H100 NVL", 90, 94),
        ("NVIDIA GH200 480GB", 90, 96),
        ("NVIDIA GH200 144G HBM3e", 90, 144),
        ("NVIDIA GB200", 100, 186),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", 120, 96),
    ],
)
def test_a_card_is_known_by_the_name_that_nvidia_smi_prints(name, sm, memory_gb):
    assert find_gpu(name)[1:3] == (sm, memory_gb)


def test_the_smaller_a100_is_not_taken_for_the_larger():
    _, (_, small) = check(OFFLOADED_FP8, "--gpu", "NVIDIA A100-SXM4-40GB")
    assert "more than one A100 holds (40 GB" in str(small["findings"])
    _, (_, unstated) = check(OFFLOADED_FP8, "--gpu", "A100")
    assert "fits one A100 (80 GB" in str(unstated["notes"]) and "if yours has 40" in str(unstated["notes"])
    assert "visualgen emulates FP8 on sm_80" in str(unstated["notes"])


@pytest.mark.parametrize("card", [["--gpu", "H100"], ["--gpu", "sm_90"], []], ids=str)
def test_gpu_memory_overrules_the_name_or_stands_alone(card):
    assert check(OFFLOADED_FP8, *card, "--gpu_memory", 48)[0] == 0
    assert check(OFFLOADED_FP8, *card, "--gpu_memory", 32)[0] == 1


@pytest.mark.parametrize("memory", ["0", "-8", "nan", "81559"])
def test_gpu_memory_must_be_in_gb(memory):
    code, message = check("--gpu", "H100", "--gpu_memory", memory)
    assert code == 2 and "--gpu_memory is in GB" in message


def test_an_unknown_card_is_told_how_to_be_described():
    code, message = check("--gpu", "Tesla V100")
    assert code == 2 and "--gpu sm_86 --gpu_memory 24" in message


@pytest.mark.parametrize("card", ["H100", "L40S", "RTX 5090", "RTX 3090", "A100-40GB"])
def test_a_config_that_does_not_fit_is_given_one_that_does(tmp_path, card):
    (mine := tmp_path / "mine.yaml").write_text("torch_compile_config: {enable_fullgraph: false}\n")
    code, (_, refused) = check(mine, "--gpu", card)
    (printed := tmp_path / "printed.yaml").write_text(refused["facts"]["config_that_fits"])
    _, (_, fitted) = check(printed, "--gpu", card)
    assert code == 1 and "enable_fullgraph: false" in printed.read_text()
    assert "fits one" in str(fitted["notes"]) and "config_that_fits" not in fitted["facts"]
    assert "visualgen refuses" not in str(fitted["notes"])


def test_it_says_when_nothing_fits():
    _, (model,) = check("--gpu_memory", 4)
    assert "no config fits" in str(model["notes"])


def test_a_warm_up_that_does_not_fit_is_found(tmp_path):
    (config := tmp_path / "fp8.yaml").write_text("quant_config: {quant_algo: FP8}")
    code, (_, section) = check(config, "--gpu_memory", 74, "--size", "1024x1024", "--num_frames", 1)
    assert code == 1 and "would first warm up 1280x720 with 189 frames" in str(section["findings"])
    assert "resolutions: [[1024, 1024]], num_frames: [1]" in section["facts"]["config_that_fits"]


def test_the_planner_counts_the_configs_weight_format():
    _, (_, plain) = check("--ranks", 2, "--gpu", "H100")
    _, (_, fp8, _) = check(ROOT / "configs/cosmos3-super-4gpu.yaml", "--ranks", 2, "--gpu", "H100")
    assert "too much" in plain["facts"]["{ulysses_size: 2}"] and "in bfloat16" in str(plain["notes"])
    assert "too much" not in fp8["facts"]["{ulysses_size: 2}"] and "in FP8" in str(fp8["notes"])


def test_a_request_files_own_size_must_fit(tmp_path):
    (request := tmp_path / "big.json").write_text('{"prompt": "a car", "width": 1920, "height": 1088}')
    code, (model, config, _) = check(OFFLOADED_FP8, request, "--gpu", "L40S")
    assert code == 1 and "1920x1088" in config["facts"]["estimated_memory"]
    assert "config_that_fits" in config["facts"] and "config_that_fits" not in model["facts"]
    _, (_, config, _) = check(OFFLOADED_FP8, request, "--gpu", "L40S", "--size", "1280x720")
    assert config["verdict"] == "clean" and "1280x720" in config["facts"]["estimated_memory"]


def test_a_card_before_ampere_is_promised_nothing():
    code, (model,) = check("--gpu", "sm_70", "--gpu_memory", 512)
    assert code == 3 and "fits" not in str(model["notes"])


def test_offload_is_not_offered_where_the_memory_is_the_hosts():
    _, (model,) = check("--gpu", "NVIDIA GB10")
    assert model["facts"]["config_that_fits"] == "{quant_config: {quant_algo: FP8}}"


def test_a_recipe_that_only_trtllm_serve_has_a_kernel_for_still_gets_an_estimate(tmp_path):
    recipe = "attention_config: {backend: CUDNN, quant_attention_config: {qk_dtype: mxfp8, v_dtype: mxfp8}}"
    (config := tmp_path / "mxfp8.yaml").write_text(recipe)
    code, (_, result) = check(config, "--gpu", "B200", "--gpu_memory", 80)
    assert result["execution"] is None and "has no kernel for sm_100" in result["refusals"][0]
    assert code == 1 and "more than one B200" in str(result["findings"])
    assert "mxfp8" in result["facts"]["config_that_fits"]


def test_the_planner_leaves_out_the_layouts_that_the_config_cannot_run_in(tmp_path):
    sparse = "attention_config: {backend: TRTLLM, sparse_attention_config: {algorithm: sol_attn}}"
    (config := tmp_path / "sparse.yaml").write_text(sparse)
    _, (_, layouts, _) = check(config, "--ranks", 2)
    assert set(layouts["facts"]) == {"{ulysses_size: 2}", "{tp_size: 2}", "{tp_size: 2, tp_layout: token_sharded}"}
