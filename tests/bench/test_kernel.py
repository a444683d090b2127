import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import visualgen as vg
from tests.kernels.oracle import draw, exact, l1
from visualgen.bench import kernel
from visualgen.bench.openvino_peer import openvino_calls
from visualgen.cli import app
from visualgen.kernels import library


def bench(*flags):
    return CliRunner().invoke(app, ["bench", *flags], catch_exceptions=False)


def test_each_size_gets_a_row_with_its_error_against_float64(monkeypatch):
    monkeypatch.setattr(kernel, "MOST_CALLS_IN_A_TURN", 2)
    flags = ["--only", "kernel", "--tokens", "64", "--tokens", "96", "--head_size", "32", "--repeats", "1"]
    report = json.loads(bench(*flags, "--json").stdout)
    assert len(report["linear"]) == 3
    for layer in report["linear"]:
        operations = 2 * layer["tokens"] * layer["inputs"] * layer["outputs"]
        assert layer["share_of_peak"] == pytest.approx(operations / layer["int8_ms"] * 1000 / report["peak"]["int8"])
        assert 0 < layer["relative_l1"] < 0.02
    rows = report["attention"]
    assert [(row["tokens"], row["head_size"]) for row in rows] == [(64, 32), (96, 32)]
    for row, line in zip(rows, bench(*flags).stdout.splitlines()[-2:], strict=True):
        assert row["cosine"] > 0.9995 and 0 < row["relative_l1"] < 0.03
        assert row["speed_up"] == pytest.approx(min(row["peers_ms"].values()) / row["int8_ms"])
        assert row["sdpa_ms"] == row["peers_ms"]["SDPA float32"] and "SDPA bfloat16" in row["peers_ms"]
        assert line.split()[-2:] == [f"{row['cosine']:.5f}", f"{row['relative_l1']:.2%}"]


@pytest.mark.slow
def test_openvino_computes_the_same_attention():
    q, k, v = draw()
    assert l1(openvino_calls(q, k, v, ["float32"])["OpenVINO float32"](), exact(q, k, v)[0]) < 1e-5


@pytest.mark.slow
def test_openvino_is_imported_without_its_telemetry():
    code = "import sys; from visualgen.bench.openvino_peer import *; import_openvino().Core(); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "openvino" in modules and not any("telemetry" in name for name in modules if "openvino" in name)


def test_without_the_kernel_there_is_nothing_to_time(monkeypatch):
    monkeypatch.setattr(library, "load", lambda: None)
    with pytest.raises(vg.VisualGenError, match="nothing to time"):
        bench("--only", "kernel")


@pytest.mark.parametrize("flags", [["--only", "kernel", "--compile"], ["--only", "ladder", "--tokens", "64"]])
def test_a_flag_of_the_part_that_is_left_out_is_refused(flags):
    result = bench(*flags)
    assert result.exit_code == 2 and "leaves out the part" in result.output
