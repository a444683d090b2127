"""`make test-gpu` on the CPU, so that it still works whenever there is a GPU."""

import json
import os
import subprocess
import sys

import pytest

from benchmarks.gpu.parts import SECONDS, time_limit
from benchmarks.gpu.results import Results
from tests.helpers import ROOT


def run(command, out, **variables):
    environment = os.environ | {"OUT": str(out), "CUDA_VISIBLE_DEVICES": "", **variables}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=600)
    return done, json.loads((out / "gpu-tests.json").read_text())


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Triton has wheels for Linux only")
def test_every_part_passes_small_and_says_so(tmp_path):
    done, results = run(["make", "test-gpu", f"PYTHON={sys.executable}"], tmp_path)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-6000:]
    assert (results["passed"], results["machine"]["device"], results["size"]) == (True, "cpu", "small")
    assert results["about"].startswith("NO GPU")
    assert list(results["parts"]) == ["kernels", "pocket", "blocks", "nano", "super_fp8"]
    assert results["parts"]["super_fp8"]["checks"]["memory"]["estimate_bytes"] > 0
    kernels = results["parts"]["kernels"]["checks"]
    shapes = [kernels[name]["speed_up"] for name in ("triton-int8-fp8", "triton-int8-fp8-128x64")]
    assert (kernels["goal"]["speed_up"], kernels["goal"]["goal"], kernels["goal"]["met"]) == (max(shapes), 1.3, None)


@pytest.mark.slow
def test_a_part_that_runs_out_of_time_fails_the_run_and_stops_no_other(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu", "--parts", "blocks", "nano", "--seconds", "0.01"]
    done, results = run(command, tmp_path)
    assert (done.returncode, results["passed"]) == (1, False)
    assert [part["outcome"] for part in results["parts"].values()] == ["timed out", "timed out"]


@pytest.mark.parametrize(
    ("checks", "exit_code", "passed"),
    [
        (["passed", "skipped"], 0, True),
        (["passed", "failed"], 0, False),
        (["passed", "unfinished"], 0, False),
        (["passed"], -11, False),
        (["skipped"], 0, False),
        ([], 0, False),
    ],
)
def test_a_part_passes_only_if_it_checked_something_and_ended_well(tmp_path, checks, exit_code, passed):
    results = Results(tmp_path / "results.json")
    results.start({"device": "cuda", "name": "a card"}, ["nano"])
    for outcome in checks:
        results.save_check("nano", f"a check that is {outcome}", outcome, {"error": float("nan")})
    results.end_part("nano", exit_code, 1)
    assert results.finish() == passed
    json.loads(results.path.read_text(), parse_constant=pytest.fail)


@pytest.mark.parametrize("seconds", [30, 570])
def test_parts_that_all_hang_each_get_a_turn_and_end_in_time(seconds):
    names = list(SECONDS)
    for index in range(len(names)):
        limit = time_limit(names[index:], seconds)
        assert limit > 0
        seconds -= limit
    assert seconds == pytest.approx(0)
