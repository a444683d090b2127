import json
import re
import socket

import pytest
from PIL import Image
from typer.testing import CliRunner

from tests.helpers import FIRST_FRAME, INT8, ROOT, run_cli
from visualgen.cli import app
from visualgen.media.video import decode_video


def fails_without_torch(*arguments, cwd):
    """Torch is what takes seconds, so a mistake that is found without it is found at once."""
    result = run_cli(*arguments, cwd=cwd, flags=["-X", "importtime"])
    assert result.returncode and "Traceback" not in result.stderr
    assert not re.search(r"\| +torch$", result.stderr, re.MULTILINE)
    return " ".join(line for line in result.stderr.splitlines() if not line.startswith("import time:"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["serve", "pocket", "--visual_gen_args", "absent.yaml"], "there is no file"),
        (
            ["serve", "pocket", "--visual-gen-args", "bad.yaml"],
            "attention_config.backnd: unknown key; did you mean 'backend'?",
        ),
        (["serve", "poket"], "did you mean 'pocket'?"),
        (["generate", "absent.json", "-o", "a.png"], "there is no file"),
        (["generate", "a car", "-o", "a.gif"], "choose from png"),
        (["generate", "a car", "-o", "bad.yaml/a.png"], "cannot write"),
        (["generate", "a car", "-o", "a.png", "--guidance-scale", "6"], "must be 1.0 or left unset"),
        (["generate", "a car", "-o", "a.mp4", "--image", "bad.yaml"], "not a recognized image"),
        (["generate", "a car", "-o", "a.png", "--image", FIRST_FRAME], "make a clip"),
    ],
)
def test_mistakes_are_reported_before_torch_loads(tmp_path, arguments, message):
    (tmp_path / "bad.yaml").write_text("attention_config:\n  backnd: TRTLLM\n")
    assert message in fails_without_torch(*arguments, cwd=tmp_path)


def test_a_busy_port_is_reported_before_torch_loads(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        assert f"port {port} on 127.0.0.1 is already in use" in fails_without_torch(
            "serve", "pocket", "--port", port, cwd=tmp_path
        )


@pytest.mark.slow
def test_generate_here_equals_generate_on_a_server(student_server, tmp_path):
    request = ["generate", ROOT / "assets/prompts/rockfall.json", "--image", FIRST_FRAME, "--seed", 0]
    here = run_cli(*request, "-o", "here.mp4", "--visual_gen_args", INT8, "--receipt", "r.json", cwd=tmp_path)
    there = run_cli(*request, "-o", "there.mp4", "--url", student_server.url, cwd=tmp_path)
    assert (here.stdout, there.returncode) == ("Wrote here.mp4 (seed 0)\n", 0), here.stderr + there.stderr
    assert re.search("Denoising.*100%", here.stderr)
    assert (tmp_path / "here.mp4").read_bytes() == (tmp_path / "there.mp4").read_bytes()
    assert decode_video((tmp_path / "here.mp4").read_bytes()).shape == (17, 64, 96, 3)
    assert json.loads((tmp_path / "r.json").read_text())["kernels"]["attention"].startswith("int8")


def test_the_suffix_picks_an_image_and_warnings_are_printed(student_server, tmp_path):
    result = run_cli("generate", "a teapot", "-o", "a.JPG", "--url", student_server.url, cwd=tmp_path)
    assert Image.open(tmp_path / "a.JPG").format == "JPEG" and "warning: the model understood no word" in result.stderr


@pytest.mark.slow
def test_bench_reports_its_machine_and_accuracy():
    report = json.loads(
        run_cli(
            "bench", "--only", "kernel", "--tokens", 256, "--head-size", 64, "--threads", 1, "--repeats", 1, "--json"
        ).stdout
    )
    assert report["machine"]["threads"] == 1 and report["attention"][0]["cosine"] >= 0.9995


@pytest.mark.parametrize("model", ["pocket-4step", pytest.param("pocket", marks=pytest.mark.slow)])
def test_the_ladder_starts_from_stocks_own_pixels(model):
    flags = ["--only", "ladder", "--model", model, "--num_frames", "5", "--size", "48x32", "--repeats", "1", "--json"]
    stock, dense, *others = json.loads(CliRunner().invoke(app, ["bench", *flags], catch_exceptions=False).stdout)[
        "ladder"
    ]
    assert stock["speed_up"] == 1 and dense["largest_difference"] <= 1
    assert dense["still_largest_difference"] <= 1 and all(rung["seconds"]["denoise"] for rung in others)
    *rounding, fast = others
    assert len(rounding) == 2 and all(rung["psnr"] > 20 for rung in rounding)
    assert fast["name"] == "--fast" and (fast["psnr"] is None or fast["psnr"] > 20)  # it may choose to round nothing
