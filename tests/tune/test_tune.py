import json
import math
from dataclasses import replace
from itertools import takewhile

import pytest
import torch

import visualgen as vg
from tests.helpers import IMAGE, QUICK, ROOT, copy_model, edit_json
from tests.kernels.oracle import draw, exact
from visualgen.attention.sparse import AttentionContext
from visualgen.checkpoint.calibration import calibrate
from visualgen.checkpoint.reader import open_checkpoint
from visualgen.config import SkipSoftmaxAttentionConfig
from visualgen.engine import runner as runner_module
from visualgen.engine.runner import ModelRunner
from visualgen.errors import GenerationError
from visualgen.execution.devices import Device, find_gpu
from visualgen.execution.kernels import SDPA
from visualgen.guardrail.policy import make_policy
from visualgen.kernels import int8, library
from visualgen.media.compare import psnr
from visualgen.request.service import open_service
from visualgen.tune import recipes
from visualgen.tune.fitting import choose_threshold, fit_formula
from visualgen.tune.recipes import LayerErrors, choose_recipe, find_candidates, is_here, plan_candidate
from visualgen.tune.report import FitReport, RecipeRecord, RecipeReport, ThresholdRecord

PROMPT = "a red car by day"
SMALL_STILL = {"width": 48, "height": 32, "extra_params": IMAGE}


def test_for_an_absent_gpu_it_gives_quality_and_no_speed_and_its_config_reproduces_it(tune, student, tmp_path):
    (tmp_path / "base.yaml").write_text("compilation_config: {resolutions: [[64, 96]], num_frames: [1]}")
    result, report = tune("--gpu", "H100", "--min_psnr", "10", "--visual_gen_args", "base.yaml")
    assert "dense may be faster" in result.stdout and "noise floor" in result.stdout
    assert all(row["speed_up"] is None and row["kernel"].startswith("emulated") for row in report["results"])
    (winner,) = (row for row in report["results"] if row["recipe"] == report["winner"])
    assert torch.tensor(winner["layer_errors"]).shape == (4, 5) and min(report["noise_floor"]) > max(winner["psnr"])
    assert vg.VisualGenArgs.from_yaml("out.yaml").compilation_config.num_frames == [1]
    params = vg.VisualGenParams(seed=1, **SMALL_STILL)
    with vg.VisualGen("pocket-4step", "out.yaml", emulate=True) as engine:
        images = [each.generate(PROMPT, params).image for each in (engine, student)]
    assert psnr(*images) == pytest.approx(winner["psnr"][1])
    assert not any("emulated" in warning for warning in report["warnings"])  # the table says so


def test_here_it_times_the_kernel_and_says_when_dense_wins(tune):
    result, report = tune("--min_psnr", "99", "--num_inference_steps", "3", model="pocket")
    assert "Dense wins: no recipe keeps 99 dB" in result.stdout and report["winner"] is None
    assert " 100% " in result.stderr
    assert [(row["kernel"][:8], row["speed_up"] > 0, len(row["layer_errors"])) for row in report["results"]] == [
        ("int8-cpu", True, 3)
    ] * 2
    assert vg.VisualGenArgs.from_yaml("out.yaml").attention_config.quant_attention_config is None


def test_a_broken_kernel_is_reported_and_never_chosen(tune, monkeypatch):
    monkeypatch.setattr(int8, "in_blocks", lambda q, k, v, **options: q)
    result, report = tune("--min_psnr", "0")
    assert "failed its self-test" in result.stdout and report["winner"] is None


def test_a_kernel_that_was_not_built_cannot_win(tune, monkeypatch):
    monkeypatch.setattr(library, "load", lambda: None)
    result, report = tune("--min_psnr", "0")
    assert "was not built" in result.stdout and report["winner"] is None


@pytest.mark.parametrize(("name", "here"), [("H100", True), ("sm_90", True), ("H20", False), ("sm_100", False)])
def test_another_card_of_the_same_architecture_is_not_here(name, here):
    assert is_here(find_gpu(name), Device("cuda", "NVIDIA H100 80GB HBM3", sm=90)) == here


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
    candidates = list(find_candidates(Device("cuda", "a GPU", sm), False, 128, all_recipes=True))
    assert {str(each.emulated_as) for each in candidates if each.eligible} == formats
    assert len({each.label for each in candidates}) == len(candidates)


def test_on_a_gpu_each_candidate_is_planned_as_a_server_with_its_config():
    def as_a_server(config):
        return open_service("pocket-4step", config, "cuda", make_policy("on", None, False)).plan_execution(h100)

    h100 = find_gpu("H100").as_device()
    dense = as_a_server({})
    candidates = list(find_candidates(h100, True, dense.checkpoint.heads.size, all_recipes=False))
    plans = [plan_candidate(dense, candidate) for candidate in candidates]
    assert [plan.attention.implementation for plan in plans] == ["cudnn"] + ["triton"] * (len(plans) - 1)
    for candidate, plan in zip(candidates, plans, strict=True):
        served = as_a_server({"attention_config": candidate.config.model_dump(exclude_none=True)})
        assert plan.compiled and replace(plan, checkpoint=served.checkpoint) == served


@pytest.mark.parametrize("fit", [[], ["--fit", "teacache"], ["--fit", "skip_softmax"]])
def test_it_compiles_where_a_server_would(tune, runs, monkeypatch, fit):
    """The CPU is given a GPU's default, which is to compile. The compiler only notes what it is handed."""
    compiled = []
    monkeypatch.setattr("visualgen.execution.rules.asks_to_compile", lambda args, device_type: True)
    monkeypatch.setattr(runner_module, "compiler_problem", lambda device: "")
    monkeypatch.setattr(torch, "compile", lambda function, **options: compiled.append(function) or function)
    _, report = tune(*fit, "--seeds", "1")
    assert compiled and all(runner.execution.compiled for runner, _ in runs)
    assert report["setting"].endswith(", compiled")


@pytest.mark.parametrize(
    ("flags", "kernels", "variants"), [([], 3, 3), (["--fit", "teacache"], 1, 4), (["--fit", "skip_softmax"], 2, 6)]
)
def test_each_kernel_is_warm_for_each_prompt_before_any_is_timed(tune, runs, flags, kernels, variants):
    requests = ["--prompt", "a blue truck at night", "--seeds", "1", "--num_inference_steps", "3"]
    tune(*flags, *requests, "--min_psnr", "99", model="pocket")

    def what_compiles(runner, plan):
        return runner.execution.attention, runner.execution.sparse_method, plan.prompt

    on_first_load = list(takewhile(lambda run: run[0].pipeline is runs[0][0].pipeline, runs))
    if not flags:  # the weight formats come next, and begin by warming up the baseline for each prompt
        del on_first_load[-2:]
    unobserved = [(runner, plan) for runner, plan in on_first_load if runner.observer is None]
    warm_ups = unobserved[: 2 * kernels]
    timed = unobserved[2 * kernels :]
    needed = {
        what_compiles(runner, plan) for runner, plan in timed if runner.execution.attention.name != "sdpa-reversed"
    }
    assert {what_compiles(*run) for run in warm_ups} == needed
    assert all(plan.num_inference_steps == (3 if runner.execution.sparse_method else 2) for runner, plan in warm_ups)
    in_turns = [runner for runner, _ in timed[: 1 + variants]]
    assert [runner for runner, _ in timed] == in_turns * 2 and len(set(in_turns)) == 1 + variants


def test_a_weight_format_is_warm_and_takes_turns_with_plain_weights(tune, runs):
    tune("--min_psnr", "99", "--num_inference_steps", "3", model="pocket")
    *_, of_baseline = (runner for runner, _ in runs if runner.pipeline is runs[0][0].pipeline)
    last_stage = runs[-8:-2]  # the written config's two runs follow it
    order = [
        (runner is of_baseline, bool(runner.execution.linears), plan.num_inference_steps) for runner, plan in last_stage
    ]
    assert order == [(True, False, 2), (False, True, 2)] + [(True, False, 3), (False, True, 3)] * 2


def test_tuning_leaves_the_runner_as_it_was():
    service = open_service("pocket-4step", {}, "cpu", make_policy("on", None, False))
    runner = ModelRunner(service, warm_up=False)
    plan = service.admit(PROMPT, vg.VisualGenParams(seed=0, **SMALL_STILL))
    before = runner.run(plan)
    recipes.tune_recipes(runner, [plan], 30, lambda done, total: None)
    after = runner.run(plan)
    assert torch.equal(before.outputs.video, after.outputs.video) and after.receipt.kernels == {"attention": "sdpa"}


@pytest.mark.parametrize(
    ("flags", "is_broken", "line"),
    [
        ([], lambda execution: execution.attention.recipe and execution.attention.recipe.smooth_k, "failed: NaN"),
        (
            ["--fit", "teacache"],
            lambda execution: execution.args.cache_config and execution.args.cache_config.teacache_thresh == 0.4,
            "0.4 failed: NaN",
        ),
    ],
)
def test_a_variant_that_fails_in_a_run_is_listed_and_the_others_go_on(tune, monkeypatch, flags, is_broken, line):
    generate = ModelRunner.generate

    def fail_on_the_second_seed(runner, plan, on_step=None):
        if is_broken(runner.execution) and plan.seed == 1:
            raise GenerationError("NaN")
        return generate(runner, plan, on_step)

    monkeypatch.setattr(ModelRunner, "generate", fail_on_the_second_seed)
    result, report = tune(*flags, "--min_psnr", "0")
    assert line in result.stdout and report["winner"] not in ("TRTLLM int8/fp8 (2,16,1) smooth_k", 0.4)
    others = [row for row in report.get("results") or report["settings"] if not row.get("failure")]
    assert others and all(len(row["psnr"]) == 2 for row in others)


def test_sections_that_are_not_measured_are_named_and_kept(tune, tmp_path):
    mine = {"cache_config": {"cache_backend": "teacache", "coefficients": [1]}, "attention_config": {"backend": "FA4"}}
    (tmp_path / "mine.yaml").write_text(json.dumps(mine))
    result, _ = tune("--visual_gen_args", "mine.yaml", "--min_psnr", "99", "--seeds", "1")
    assert "cache_config is left out" in result.stderr and "attention_config is replaced" in result.stderr
    written = vg.VisualGenArgs.from_yaml("out.yaml")
    assert (written.cache_config.coefficients, written.attention_config.backend) == ([1], "VANILLA")


def test_a_written_config_that_this_model_refuses_is_warned_of(tune, tmp_path):
    (tmp_path / "mine.yaml").write_text("parallel_config: {cfg_size: 2}")
    result, _ = tune("--visual_gen_args", "mine.yaml", "--min_psnr", "99", "--seeds", "1")
    assert "a server would refuse" in result.stderr and "no negative pass for a second rank" in result.stderr


def test_what_cannot_be_fitted_says_why(tune, runs, tmp_path):
    (tmp_path / "cudnn.yaml").write_text("attention_config: {backend: CUDNN}")
    with pytest.raises(vg.ConfigError, match="needs the backend TRTLLM or CUTEDSL"):
        tune("--fit", "skip_softmax", "--visual_gen_args", "cudnn.yaml")
    assert runs == []
    with pytest.raises(vg.ConfigError, match="too few steps"):
        tune("--fit", "teacache", "--num_inference_steps", "2", model="pocket")


@pytest.mark.parametrize(("name", "schema"), [("tune.json", RecipeReport), ("tune_fit.json", FitReport)])
def test_the_schema_holds_release_1s_reports_exactly(name, schema):
    old = json.loads((ROOT / "tests/release_1/data/reports" / name).read_text())
    assert schema.model_validate(old).model_dump(exclude_unset=True) == old


def row(name, levels, speed=None, qk="int8", eligible=True):
    config = {"quant_attention_config": {"qk_dtype": qk}} if qk else {}
    return RecipeRecord(recipe=name, kernel="", attention_config=config, eligible=eligible, psnr=levels, speed_up=speed)


def setting(threshold, skipped, levels=(50,), speed=1):
    return ThresholdRecord(threshold=threshold, keys={}, skipped=skipped, psnr=levels, speed_up=speed)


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
    chosen, why = choose_recipe(rows, 30)
    assert chosen == winner and why.startswith(winner or "Dense wins")


@pytest.mark.parametrize(
    ("settings", "winner"),
    [
        ([setting(1, 0.2, speed=1.2), setting(2, 0.4, speed=1.5), setting(3, 0.6, [50, 29], speed=2)], 2),
        ([setting(1, 0, speed=1.2)], None),  # it skipped nothing, so its speed is the clock's noise
        ([setting(1, 0.1, speed=1.04)], None),
    ],
)
def test_the_choice_of_a_threshold(settings, winner):
    chosen, why = choose_threshold(settings, 30)
    assert chosen == winner and why.startswith(f"{winner or 'Dense'} wins")


def test_a_near_miss_is_not_shown_as_the_speed_up_that_it_missed():
    _, why = choose_recipe([row("close", [50], 1.049)], 30)
    assert "runs at 1.04x, under the 1.05x" in why


def test_layer_errors_are_against_dense_attention_and_skip_the_negative_pass(monkeypatch):
    monkeypatch.setattr(recipes, "run_kernel", lambda kernel, *tensors, attn_mask: 1.1 * exact(*tensors)[0])
    q, k, v = draw(1500, 40)
    watcher = LayerErrors({"high": SDPA}, layers=2)
    for step in range(3):
        for _ in range(4):
            watcher.on_attention(AttentionContext(), q, k, v, None)
        watcher.on_step(step)
    torch.testing.assert_close(torch.tensor(watcher.errors["high"]), torch.full((3, 2), 0.1))


def test_fitted_teacache_reproduces_what_was_measured(tune, teacher):
    _, report = tune(
        "--fit", "teacache", "--min_psnr", "5", "--num_inference_steps", "20", "--seeds", "1", model="pocket"
    )
    most = max(report["settings"], key=lambda each: each["skipped"])
    params = vg.VisualGenParams(seed=0, num_inference_steps=20, **SMALL_STILL)
    got = vg.VisualGen("pocket", QUICK | {"cache_config": most["keys"]}).generate(PROMPT, params)
    assert most["skipped"] == got.receipt["skipped"]["blocks"] / got.receipt["skipped"]["of_blocks"] > 0.4
    assert psnr(got.image, teacher.generate(PROMPT, params).image) == pytest.approx(most["psnr"][0])


def test_each_of_two_transformers_gets_its_own_coefficients(tune, family):
    flags = ["--fit", "teacache", "--seeds", "1", "--size", "32x32", "--num_frames", "5", "--num_inference_steps", "8"]
    _, report = tune(*flags, model=str(family("Wan2.2-T2V-A14B")))
    keys = report["settings"][0]["keys"]
    assert keys["coefficients"] != keys["coefficients_2"]


def test_a_stock_family_is_tuned_with_its_masks(tune, family):
    _, report = tune("--seeds", "1", "--size", "32x32", "--num_inference_steps", "2", model=str(family("Qwen-Image")))
    assert min(report["noise_floor"]) > 60
    for result in report["results"]:
        errors = torch.tensor(result["layer_errors"])
        assert len(errors) == 2 and 0 < errors.min() < errors.max() < 0.08


def test_skip_softmax_is_swept_and_dense_can_win(tune):
    result, report = tune("--fit", "skip_softmax", "--seeds", "1", "--size", "96x64", "--min_psnr", "99")
    assert "To use target_sparsity" in result.stdout and fit_formula([]) is None and report["winner"] is None
    assert vg.VisualGenArgs.from_yaml("out.yaml").attention_config.sparse_attention_config is None
    assert tune("--fit", "teacache", "--gpu", "H100")[0].exit_code == 2


def test_a_fitted_formula_is_one_that_a_checkpoint_can_hold(tmp_path):
    folder = copy_model("pocket", tmp_path)
    settings = [setting(40 * math.exp(3 * share), share) for share in (0.1, 0.4, 0.6)]
    edit_json(folder / "transformer/config.json", sparse_attention_config=fit_formula(settings))
    config, _ = calibrate(SkipSoftmaxAttentionConfig(target_sparsity=0.4), open_checkpoint(folder), "transformer")
    assert config.threshold_scale_factor == pytest.approx(settings[1].threshold)
