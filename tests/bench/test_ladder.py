"""How the ladder uses the machine. tests/cli/test_commands.py checks what it reports."""

import json
import logging
import os
import weakref

import pytest
import torch
from typer.testing import CliRunner

import visualgen as vg
from tests.helpers import levels_apart
from visualgen.bench import ladder, rungs
from visualgen.cli import app
from visualgen.cli.bench import ladder_table
from visualgen.execution.devices import Device

FLAGS = ["--only", "ladder", "--model", "pocket-4step", "--num_frames", "5", "--size", "48x32", "--json"]


@pytest.mark.slow
@pytest.mark.parametrize(("free", "held"), [(1, [0, 0, 0, 0]), (10**12, [1, 2, 3, 4])])
def test_models_that_do_not_fit_together_are_held_one_at_a_time(monkeypatch, free, held):
    stock_class = rungs.diffusers.Cosmos3DistilledModularPipeline
    move, make_runner = stock_class.to, rungs.ModelRunner
    weights = []
    at_each_load = []

    def move_stock(stock, device):
        weights.append(weakref.ref(stock.transformer.proj_in.weight))
        return move(stock, device)

    def load_ours(*arguments, **options):
        at_each_load.append(sum(weight() is not None for weight in weights))
        runner = make_runner(*arguments, **options)
        weights.append(weakref.ref(runner.pipeline.transformer.proj_in.weight))
        return runner

    monkeypatch.setattr(stock_class, "to", move_stock)
    monkeypatch.setattr(rungs, "ModelRunner", load_ours)
    monkeypatch.setattr(ladder, "free_device_memory", lambda *_, **__: (free, ""))
    report = json.loads(CliRunner().invoke(app, ["bench", *FLAGS, "--repeats", "2"], catch_exceptions=False).stdout)
    assert at_each_load == held
    assert report["ladder_in_turns"] == any(held)
    assert len(report["ladder"]) == 5 and report["ladder"][1]["largest_difference"] <= 1


@pytest.mark.parametrize(("sm", "algo"), [(80, "INT8"), (89, "FP8"), (90, "FP8")])
def test_the_linear_rung_is_fp8_on_a_card_that_has_it(sm, algo):
    configs = ladder.rung_configs(Device("cuda", "a GPU", sm), compile=True)
    assert configs[f"+ {algo} linears"]["quant_config"] == configs["+ compile"]["quant_config"] == {"quant_algo": algo}


@pytest.mark.slow
def test_the_ladder_is_quiet_about_the_guardrail_and_leaves_logging_alone(caplog, monkeypatch):
    caplog.set_level(logging.INFO, "visualgen.guardrail")
    for name in ("TQDM_DISABLE", "DIFFUSERS_VERBOSITY"):
        monkeypatch.delenv(name, raising=False)
    levels = []
    generate = rungs.ModelRunner.generate

    def note_level(runner, plan, on_step):
        levels.append(logging.getLogger("visualgen.guardrail").level)
        assert runner.pipeline.kept_prompts == {}  # so every round reads the prompt
        return generate(runner, plan, on_step)

    monkeypatch.setattr(rungs.ModelRunner, "generate", note_level)
    result = CliRunner().invoke(app, ["bench", *FLAGS[:-1], "--repeats", "2"], catch_exceptions=False)
    assert levels == [logging.INFO] * 8 and "guardrail" not in caplog.text
    assert not {"TQDM_DISABLE", "DIFFUSERS_VERBOSITY"} & set(os.environ)
    assert "it/s" not in result.stderr  # diffusers' own bar would write over ours, and be timed
    names = [line[:18].strip() for line in result.stdout.splitlines()[4:9]]
    assert names == ["stock diffusers", "visualgen, dense", "+ INT8 attention", "+ INT8 linears", "--fast"]


def test_another_family_is_refused(family):
    with pytest.raises(vg.CheckpointError, match="the ladder is built for Cosmos3"):
        ladder.prepare(str(family("Qwen-Image")), "a car", vg.VisualGenParams(), "cpu", compile=False)


def test_each_stage_is_compared_with_the_stock_dtype_that_is_fastest_at_it():
    def timings(read_prompt, denoising, decode, level):
        rounds = [
            {"read_prompt": read_prompt, "denoise": each, "decode": decode, "decode_still": 1} for each in denoising
        ]
        frames = torch.full((1, 2, 2, 3), level, dtype=torch.uint8)
        return ladder.RungTimings({}, [], rounds, {"decode": frames, "decode_still": frames})

    stock = [timings(0, [20, 20, 20], 10, level=5), timings(0, [8, 12, 6], 100, level=9)]
    ours = ladder.compare_with_stock("ours", timings(1, [3, 2, 3], 2, level=6), stock)
    assert (ours.speed_ups, ours.speed_up, ours.largest_difference) == ([2, 4, 1.5], 2, 1)
    assert ours.speed_up_of == {"denoise": 2, "decode": 5, "decode_still": 1, "clip": 5}
    *_, row, _, note = ladder_table([ours], in_turns=True)
    assert "2.00x  1.50-4.00" in row and "3 round(s)" in note
    assert "timed alone" in list(ladder_table([ours], in_turns=False))[-1]


@pytest.mark.parametrize(("dtype", "stock"), [(None, ["float32", "bfloat16"]), ("float32", ["float32"])])
def test_stock_runs_in_bfloat16_too_where_that_is_native(monkeypatch, dtype, stock):
    monkeypatch.setenv("VISUALGEN_CPU_BF16", "1")
    params = vg.VisualGenParams(width=48, height=32, num_frames=5, seed=0)
    prepared = ladder.prepare("pocket-4step", "a red car", params, "cpu", compile=False, dtype=dtype)
    prepared = prepared._replace(loaders={name: prepared.loaders[name] for name in prepared.stock})
    results = ladder.time_rungs(prepared, 1, lambda: None)
    assert [result.setup["dtype"] for result in results] == stock
    assert max(result.speed_up for result in results) == 1


def test_a_corner_is_the_same_part_of_the_latents_on_each_side():
    params = vg.VisualGenParams(width=48, height=32, num_frames=9, seed=0)
    prepared = ladder.prepare("pocket-4step", "a red car", params, "cpu", compile=False)
    prepared = prepared._replace(clip=ladder.Corner(2, 2, 3))
    stock, ours = ladder.take_turns(prepared, [ladder.STOCK, "visualgen, dense"], 1, lambda: None).values()
    assert ours.frames["decode"].shape == (5, 16, 24, 3) and ours.frames["decode_still"].shape == (1, 32, 48, 3)
    assert levels_apart(ours.frames["decode"], stock.frames["decode"]) <= 1


def test_a_config_takes_the_place_of_the_middle_rungs(tmp_path):
    config = tmp_path / "mine.yaml"
    config.write_text("quant_config: {quant_algo: INT8}")
    flags = ["bench", *FLAGS, "--repeats", "1", "--visual_gen_args", str(config)]
    results = json.loads(CliRunner().invoke(app, flags, catch_exceptions=False).stdout)["ladder"]
    assert [rung["name"] for rung in results] == ["stock diffusers", "visualgen, dense", str(config), "--fast"]
    assert "int8" in results[2]["setup"]["linear"]
    assert CliRunner().invoke(app, [*flags, "--compile"]).exit_code == 2
    config.write_text("parallel_config: {ulysses_size: 2}")
    with pytest.raises(vg.ConfigError, match="runs on one rank"):
        CliRunner().invoke(app, flags, catch_exceptions=False)
