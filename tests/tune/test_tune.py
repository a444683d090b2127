import json
import math

import pytest
import torch
from typer.testing import CliRunner

import visualgen as vg
from tests.helpers import IMAGE, QUICK, copy_model, edit_json
from tests.kernels.oracle import draw, exact, l1
from visualgen.checkpoint.calibration import calibrate
from visualgen.checkpoint.reader import open_checkpoint
from visualgen.cli import app
from visualgen.config import SkipSoftmaxAttentionConfig
from visualgen.execution.devices import find_gpu
from visualgen.kernels import int8, library
from visualgen.media.compare import psnr
from visualgen.tune.candidates import find_candidates
from visualgen.tune.fitting import Setting, fit_formula
from visualgen.tune.probe import Probe
from visualgen.tune.report import Result, Trials, choose
from visualgen.tune.trials import is_here

PROMPT = "a red car by day"


@pytest.fixture
def tune(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))

    def run(*flags, model="pocket-4step"):
        common = ["--prompt", PROMPT, "--num_frames", "1", "--seeds", "2", "-o", "out.yaml", "--report", "out.json"]
        result = CliRunner().invoke(app, ["tune", model, *common, *flags], catch_exceptions=False)
        return result, json.loads((tmp_path / "out.json").read_text()) if result.exit_code == 0 else None

    return run


@pytest.mark.slow
def test_for_an_absent_gpu_it_gives_quality_and_no_speed_and_its_config_reproduces_it(tune, student, tmp_path):
    (tmp_path / "base.yaml").write_text("compilation_config: {resolutions: [[64, 96]], num_frames: [1]}")
    result, report = tune("--gpu", "H100", "--min_psnr", "10", "--visual_gen_args", "base.yaml")
    assert "dense may be faster" in result.stdout and "noise floor" in result.stdout
    assert all(row["speed_up"] is None and row["kernel"].startswith("emulated") for row in report["results"])
    (winner,) = (row for row in report["results"] if row["recipe"] == report["winner"])
    assert torch.tensor(winner["layer_errors"]).shape == (4, 5) and min(report["noise_floor"]) > max(winner["psnr"])
    assert vg.VisualGenArgs.from_yaml("out.yaml").compilation_config.num_frames == [1]
    params = vg.VisualGenParams(seed=1, extra_params=IMAGE)
    with vg.VisualGen("pocket-4step", "out.yaml", emulate=True) as engine:
        images = [each.generate(PROMPT, params).image for each in (engine, student)]
    assert psnr(*images) == pytest.approx(winner["psnr"][1])


def test_here_it_times_the_kernel_and_says_when_dense_wins(tune):
    result, report = tune("--min_psnr", "99", "--num_inference_steps", "3", model="pocket")
    assert "Dense wins: no recipe keeps 99 dB" in result.stdout and report["winner"] is None
    assert " 100% " in result.stderr
    assert [(row["kernel"][:8], row["speed_up"] > 0, len(row["layer_errors"])) for row in report["results"]] == [
        ("int8-cpu", True, 3)
    ] * 2
    assert vg.VisualGenArgs.from_yaml("out.yaml").attention_config.quant_attention_config is None


def test_a_broken_kernel_is_reported_and_never_chosen(tune, monkeypatch):
    monkeypatch.setattr(int8, "int8_attention", lambda q, k, v, **options: q)
    result, report = tune("--min_psnr", "0")
    assert "failed its self-test" in result.stdout and report["winner"] is None


def test_a_kernel_that_was_not_built_cannot_win(tune, monkeypatch):
    monkeypatch.setattr(library, "load", lambda: None)
    result, report = tune("--min_psnr", "0")
    assert "was not built" in result.stdout and report["winner"] is None


@pytest.mark.parametrize(("name", "here"), [("H100", True), ("sm_90", True), ("H20", False), ("sm_100", False)])
def test_another_card_of_the_same_architecture_is_not_here(monkeypatch, name, here):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "NVIDIA H100 80GB HBM3")
    assert is_here(find_gpu(name), "cuda") == here


@pytest.mark.parametrize(
    "flags", [["--visual_gen_args", "out.yaml"], ["--report", "~/out.yaml"], ["--prompt", "out.json"], ["--gpu", "H10"]]
)
def test_wrong_use_overwrites_nothing(tune, tmp_path, flags):
    (tmp_path / "out.yaml").write_text("# mine")
    assert tune(*flags)[0].exit_code == 2 and (tmp_path / "out.yaml").read_text() == "# mine"


@pytest.mark.parametrize(
    ("sm", "formats"),
    [
        (75, set()),
        (80, {"int8-fp16"}),
        (90, {"int8-fp8", "fp8-fp8", "bf16-fp8"}),
        (120, {"int8-fp8", "fp8-fp8", "bf16-fp8", "mxfp8-fp8", "nvfp4-fp8"}),
    ],
)
def test_only_recipes_with_a_kernel_can_win(sm, formats):
    candidates = list(find_candidates("cpu", sm, 128, all_recipes=True))
    assert {str(each.kernel.how) for each in candidates if each.eligible} == formats
    assert len({each.label for each in candidates}) == len(candidates)


def row(name, levels, speed=None, qk="int8", eligible=True):
    return Result(
        name, "", {"quant_attention_config": {"qk_dtype": qk}} if qk else {}, eligible, levels, [[0.1]], speed
    )


@pytest.mark.parametrize(
    ("rows", "winner"),
    [
        ([row("slow", [50], 1.2), row("fast", [31], 1.5)], "fast"),
        ([row("safe", [31, 31, 31], 1.2), row("one bad clip", [50, 50, 29], 2)], "safe"),
        ([row("cudnn", [60], 1.3, qk=None), row("lossy", [50], 1.31)], "cudnn"),
        ([row("within the noise", [50], 1.04)], None),
        ([row("no kernel", [50], eligible=False)], None),
        ([row("wide", [50]), row("narrow", [31], qk="nvfp4"), row("better", [33], qk="nvfp4")], "better"),
    ],
)
def test_the_choice(rows, winner):
    chosen, why = choose(Trials("cpu", rows, [100], [1], []), 30)
    assert (chosen and chosen.recipe) == winner and why.startswith(winner or "Dense wins")


def test_the_probe_answers_densely_and_skips_the_negative_pass():
    q, k, v = draw(1500, 40)
    probe = Probe({"high": lambda *tensors: 1.1 * exact(*tensors)[0]}, layers=2)
    for step in range(3):
        assert all(l1(probe(q, k, v), exact(q, k, v)[0]) < 1e-5 for _ in range(4))
        probe.end_step(step)
    torch.testing.assert_close(torch.tensor(probe.errors["high"]), torch.full((3, 2), 0.1))


def test_fitted_teacache_reproduces_what_was_measured(tune, teacher):
    _, report = tune(
        "--fit", "teacache", "--min_psnr", "5", "--num_inference_steps", "20", "--seeds", "1", model="pocket"
    )
    setting = max(report["settings"], key=lambda each: each["skipped"])
    params = vg.VisualGenParams(seed=0, num_inference_steps=20, extra_params=IMAGE)
    got = vg.VisualGen("pocket", QUICK | {"cache_config": setting["keys"]}).generate(PROMPT, params)
    assert setting["skipped"] == got.receipt["skipped"]["blocks"] / got.receipt["skipped"]["of_blocks"] > 0.4
    assert psnr(got.image, teacher.generate(PROMPT, params).image) == pytest.approx(setting["psnr"][0])


def test_skip_softmax_is_swept_and_dense_can_win(tune):
    result, report = tune("--fit", "skip_softmax", "--seeds", "1", "--min_psnr", "99")
    assert "To use target_sparsity" in result.stdout and fit_formula([]) is None and report["winner"] is None
    assert vg.VisualGenArgs.from_yaml("out.yaml").attention_config.sparse_attention_config is None
    assert tune("--fit", "teacache", "--gpu", "H100")[0].exit_code == 2


def test_a_fitted_formula_is_one_that_a_checkpoint_can_hold(tmp_path):
    folder = copy_model("pocket", tmp_path)
    settings = [Setting(40 * math.exp(3 * share), {}, share, [], 1) for share in (0.1, 0.4, 0.6)]
    edit_json(folder / "transformer/config.json", sparse_attention_config=fit_formula(settings))
    config, _ = calibrate(SkipSoftmaxAttentionConfig(target_sparsity=0.4), open_checkpoint(folder), "transformer")
    assert config.threshold_scale_factor == pytest.approx(settings[1].threshold)
