"""How the ladder uses the machine. tests/cli/test_commands.py checks what it reports."""

import json
import logging
import os
import weakref

import pytest
import torch
from typer.testing import CliRunner

import visualgen as vg
from visualgen.bench import ladder
from visualgen.cli import app
from visualgen.cli.bench import ladder_table
from visualgen.execution.devices import Device

FLAGS = ["--only", "ladder", "--model", "pocket-4step", "--num_frames", "5", "--size", "48x32", "--json"]


@pytest.mark.slow
@pytest.mark.parametrize(("free", "held"), [(1, [0, 0, 0]), (10**12, [1, 2, 3])])
def test_models_that_do_not_fit_together_are_held_one_at_a_time(monkeypatch, free, held):
    stock_class = ladder.diffusers.Cosmos3DistilledModularPipeline
    move, make_runner = stock_class.to, ladder.ModelRunner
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
    monkeypatch.setattr(ladder, "ModelRunner", load_ours)
    monkeypatch.setattr(ladder, "free_device_memory", lambda *_, **__: (free, ""))
    report = json.loads(CliRunner().invoke(app, ["bench", *FLAGS, "--repeats", "2"], catch_exceptions=False).stdout)
    assert at_each_load == held
    assert report["ladder_in_turns"] == any(held)
    assert len(report["ladder"]) == 4 and report["ladder"][1]["largest_difference"] <= 1


@pytest.mark.parametrize(("sm", "algo"), [(80, "INT8"), (89, "FP8"), (90, "FP8")])
def test_the_linear_rung_is_fp8_on_a_card_that_has_it(sm, algo):
    configs = ladder.rung_configs(Device("cuda", "a GPU", sm), compile=True)
    assert configs[f"+ {algo} linears"]["quant_config"] == configs["+ compile"]["quant_config"] == {"quant_algo": algo}


def test_the_ladder_is_quiet_about_the_guardrail_and_leaves_logging_alone(caplog, monkeypatch):
    caplog.set_level(logging.INFO, "visualgen.guardrail")
    for name in ("TQDM_DISABLE", "DIFFUSERS_VERBOSITY"):
        monkeypatch.delenv(name, raising=False)
    levels = []
    generate = ladder.ModelRunner.generate

    def note_level(runner, plan, on_step):
        levels.append(logging.getLogger("visualgen.guardrail").level)
        assert runner.pipeline.kept_prompts == {}  # so every round reads the prompt
        return generate(runner, plan, on_step)

    monkeypatch.setattr(ladder.ModelRunner, "generate", note_level)
    result = CliRunner().invoke(app, ["bench", *FLAGS[:-1], "--repeats", "2"], catch_exceptions=False)
    assert levels == [logging.INFO] * 6 and "guardrail" not in caplog.text
    assert not {"TQDM_DISABLE", "DIFFUSERS_VERBOSITY"} & set(os.environ)
    assert "it/s" not in result.stderr  # diffusers' own bar would write over ours, and be timed
    names = [line[:18].strip() for line in result.stdout.splitlines()[4:8]]
    assert names == ["stock diffusers", "visualgen, dense", "+ INT8 attention", "+ INT8 linears"]


def test_another_family_is_refused(family):
    with pytest.raises(vg.CheckpointError, match="the ladder is built for Cosmos3"):
        ladder.prepare(str(family("Qwen-Image")), "a car", vg.VisualGenParams(), "cpu", compile=False)


def test_each_round_has_its_own_speed_up_which_leaves_out_decoding():
    def loader(read_prompt, denoising, decode):
        rounds = ({"read_prompt": read_prompt, "denoise": each, "decode": decode} for each in denoising)
        return lambda: lambda: ladder.TimedRun(torch.zeros(1, dtype=torch.uint8), next(rounds))

    loaders = {ladder.STOCK: loader(0, [8, 12, 6], 100), "ours": loader(1, [3, 2, 3], 1)}
    stock, ours = ladder.time_rungs(ladder.Ladder(loaders, in_turns=True), 3, lambda: None)
    assert (stock.speed_ups, ours.speed_ups, ours.speed_up) == ([1, 1, 1], [2, 4, 1.5], 2)
    *_, row, note = ladder_table([stock, ours], in_turns=True)
    assert "2.00x  1.50-4.00" in row and "3 round(s)" in note and "without decoding" in note
    assert "timed alone" in list(ladder_table([stock, ours], in_turns=False))[-1]
