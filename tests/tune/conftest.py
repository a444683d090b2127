import json

import pytest
from typer.testing import CliRunner

from visualgen.cli import app
from visualgen.engine.runner import ModelRunner


@pytest.fixture
def tune(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))

    def run(*flags, model="pocket-4step"):
        common = ["--prompt", "a red car by day", "--size", "48x32", "--num_frames", "1", "--seeds", "2"]
        common += ["-o", "out.yaml", "--report", "out.json"]
        result = CliRunner().invoke(app, ["tune", model, *common, *flags], catch_exceptions=False)
        return result, json.loads((tmp_path / "out.json").read_text()) if result.exit_code == 0 else None

    return run


@pytest.fixture
def runs(monkeypatch):
    """Each request that a runner is asked for, as the pair of that runner and the request's plan."""
    seen = []
    generate = ModelRunner.generate

    def record(runner, plan, on_step=None):
        seen.append((runner, plan))
        return generate(runner, plan, on_step)

    monkeypatch.setattr(ModelRunner, "generate", record)
    return seen
