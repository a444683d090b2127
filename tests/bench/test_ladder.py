"""How the ladder uses the machine. tests/cli/test_commands.py checks what it reports."""

import json
import logging
import weakref
from dataclasses import asdict

import pytest
import torch
from typer.testing import CliRunner

from visualgen.bench import ladder
from visualgen.cli import app
from visualgen.cli.bench import ladder_table

FLAGS = ["--only", "ladder", "--model", "pocket-4step", "--num_frames", "5", "--size", "48x32", "--json"]


@pytest.mark.slow
@pytest.mark.parametrize(("free", "held"), [(1, [0, 0, 0]), (10**12, [1, 2, 3])])
def test_models_that_do_not_fit_together_are_held_one_at_a_time(monkeypatch, free, held):
    stock_class = ladder.diffusers.Cosmos3DistilledModularPipeline
    move, make_runner = stock_class.to, ladder.Runner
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
    monkeypatch.setattr(ladder, "Runner", load_ours)
    monkeypatch.setattr(ladder, "free_device_memory", lambda *_, **__: (free, ""), raising=False)
    report = json.loads(CliRunner().invoke(app, ["bench", *FLAGS, "--repeats", "2"], catch_exceptions=False).stdout)
    assert at_each_load == held
    assert report["ladder_in_turns"] == any(held)
    assert len(report["ladder"]) == 4 and report["ladder"][1]["largest_difference"] <= 1


@pytest.mark.parametrize(("capability", "algo"), [((8, 0), "INT8"), ((8, 9), "FP8"), ((9, 0), "FP8")])
def test_the_linear_rung_is_fp8_on_a_card_that_has_it(monkeypatch, capability, algo):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    configs = ladder.rung_configs("cuda", compile=True)
    assert configs[f"+ {algo} linears"]["quant_config"] == configs["+ compile"]["quant_config"] == {"quant_algo": algo}


def test_the_guardrails_log_level_is_put_back(caplog, tmp_path):
    caplog.set_level(logging.INFO, "visualgen.guardrail")
    assert CliRunner().invoke(app, ["bench", "--only", "ladder", "--model", str(tmp_path)]).exit_code != 0
    assert logging.getLogger("visualgen.guardrail").level == logging.INFO


def test_each_round_has_its_own_speed_up_which_leaves_out_decoding():
    def loader(read_prompt, denoising, decode):
        rounds = ({"read_prompt": read_prompt, "denoise": each, "decode": decode} for each in denoising)
        return lambda: lambda: (torch.zeros(1, dtype=torch.uint8), next(rounds))

    loaders = {ladder.STOCK: loader(0, [8, 12, 6], 100), "ours": loader(1, [3, 2, 3], 1)}
    stock, ours = ladder.climb(ladder.Ladder(loaders, in_turns=True), 3, lambda: None)
    assert (stock.speed_ups, ours.speed_ups, ours.speed_up) == ([1, 1, 1], [2, 4, 1.5], 2)
    *_, row, note = ladder_table([asdict(stock), asdict(ours)])
    assert "2.00x  1.50-4.00" in row and "3 round(s)" in note and "without decoding" in note
