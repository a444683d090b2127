import json

import pytest
from typer.testing import CliRunner

import visualgen as vg
from visualgen.cli import app
from visualgen.kernels import library


def bench(*flags):
    return CliRunner().invoke(app, ["bench", *flags], catch_exceptions=False)


def test_each_size_gets_a_row_with_its_error_against_float64():
    flags = ["--only", "kernel", "--tokens", "64", "--tokens", "96", "--head_size", "32", "--repeats", "1"]
    rows = json.loads(bench(*flags, "--json").stdout)["attention"]
    assert [(row["tokens"], row["head_size"]) for row in rows] == [(64, 32), (96, 32)]
    for row, line in zip(rows, bench(*flags).stdout.splitlines()[-2:], strict=True):
        assert row["cosine"] > 0.9995 and 0 < row["relative_l1"] < 0.03
        assert row["speed_up"] == pytest.approx(row["sdpa_ms"] / row["int8_ms"])
        assert line.split()[-2:] == [f"{row['cosine']:.5f}", f"{row['relative_l1']:.2%}"]


def test_without_the_kernel_there_is_nothing_to_time(monkeypatch):
    monkeypatch.setattr(library, "load", lambda: None)
    with pytest.raises(vg.VisualGenError, match="nothing to time"):
        bench("--only", "kernel")


@pytest.mark.parametrize("flags", [["--only", "kernel", "--compile"], ["--only", "ladder", "--tokens", "64"]])
def test_a_flag_of_the_part_that_is_left_out_is_refused(flags):
    result = bench(*flags)
    assert result.exit_code == 2 and "leaves out the part" in result.output
