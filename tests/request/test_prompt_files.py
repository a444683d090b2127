"""Files that hold a whole request, as NVIDIA's samples do, through each command that reads a prompt file."""

import json
import re
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

import visualgen as vg
from tests.helpers import FIRST_FRAME
from visualgen.cli import app
from visualgen.cli.common import prompt_from
from visualgen.dataset.rows import read_rows
from visualgen.dataset.table import read_table
from visualgen.upsample.api import read_source

INNER = '{"caption": "the red car jumps \\u2014 high"}'
SAMPLE = {
    "extra": {"prompt": "a blue truck"},
    "model_mode": "image2video",
    "prompt": INNER,
    "vision_path": "frame.png",
    "num_frames": 5,
    "fps": 30,
    "num_steps": 4,
    "guidance": 1.0,
    "seed": 3,
}
REMOTE = SAMPLE | {"vision_path": "https://example.invalid/frame.png"}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Requests lie in inputs/, so that a path which is relative to the working directory would fail."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "inputs").mkdir()
    shutil.copy(FIRST_FRAME, "inputs/frame.png")


def write(body, name="request.json"):
    Path("inputs", name).write_text(json.dumps(body, indent=2))
    return f"inputs/{name}"


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def generate(*arguments, output="out.mp4"):
    result = run("generate", *arguments, "-o", output, "--receipt", "receipt.json")
    assert result.exit_code == 0, result.output
    return json.loads(Path("receipt.json").read_text())["request"], result.stderr


def check(*arguments):
    return json.loads(run("check", *arguments, "--json").stdout)["checked"][-1]


def test_generate_applies_the_settings_and_names_the_other_keys():
    request, said = generate(write(SAMPLE))
    assert request["prompt"] == INNER
    assert (request["task"], request["num_frames"], request["frame_rate"]) == ("image-to-video", 5, 30)
    assert request["seed"] == 3
    assert "no effect here: 'extra'\n" in said


def test_flags_win_and_no_address_is_fetched():
    with pytest.raises(vg.RequestError, match=r"example\.invalid.* is not a file here"):
        generate(write(REMOTE))
    negative = write({"prompt": "unused", "negative_prompt": {"a": "blur"}}, "other.json")
    request, said = generate(write(REMOTE), "--image", FIRST_FRAME, "--seed", 0, "--negative_prompt", negative)
    assert (request["seed"], request["frame_rate"], request["negative_prompt"]) == (0, 30, '{"a":"blur"}')
    assert "other.json is a request, and these keys of it have no effect here: 'prompt'" in said


def test_the_suffix_wins_over_the_mode():
    body = {"model_mode": "text2video", "prompt": "a car", "num_frames": 9}
    request, said = generate(write(body), output="out.png")
    assert request["task"] == "text-to-image"
    assert "the suffix .png decides" in said and "no effect here: 'num_frames'" in said
    assert "must end in .mp4" in re.sub(r"[\s│]+", " ", run("generate", write(SAMPLE), "-o", "out.png").output)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"prompt": None}, "its prompt is empty or missing"),
        ({"negative_prompt": "blur"}, "its prompt is empty or missing"),
        ({"prompt": ["a", "b"]}, "prompt must be text or a JSON object"),
        ({"prompt": "a", "prompt_path": "b.txt"}, "both prompt and prompt_path"),
        ({"prompt_path": "b.txt"}, "there is no file"),
        ({"prompt": "a", "model_mode": "image2image"}, "model_mode 'image2image' is not built"),
        ({"prompt": "a", "model_mode": "video2video"}, "no vision_path: pass --video"),
        ({"prompt": "a", "model_mode": "policy", "action_mode": "inverse_dynamics"}, "conflict"),
        ({"prompt": "a", "depth": {"control_path": "https://example.invalid/a.mp4"}}, "as --control depth=FILE"),
        ({"prompt": "a", "audio_reference": "a.wav"}, "no mode takes sound as an input"),
        ({"prompt": "a", "model_mode": "image2video"}, "no vision_path"),
        ({"prompt": "a", "edge": {"control_path": "a.mp4"}}, "cannot read inputs/a.mp4"),
        ({"prompt": "a", "enable_sound": True}, "has no audio tower"),
        ({"prompt": "a", "seed": -1}, "seed: Input should be greater than or equal to 0 (got -1)"),
        ({"prompt": "a", "fps": 8, "frame_rate": 9}, "frame_rate twice"),
        ({"prompt": "a", "fps": float("nan")}, "frame_rate: Input should be a finite number"),
        ({"prompt": "a", "resolution": "1080"}, "no known size"),
        ({"prompt": "a", "size": "big"}, "size must be WIDTHxHEIGHT"),
        ({"prompt": "a", "resolution": "480", "aspect_ratio": "9,16"}, "480x832 with 17 frames is beyond"),
        ({"prompt": "a", "num_steps": 35}, "must be 4 or left unset"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(body, message):
    with pytest.raises(vg.RequestError, match=re.escape(message)):
        generate(write(body))


def test_a_batch_row_takes_the_settings_that_it_lacks(tmp_path):
    write(SAMPLE | {"width": 192, "height": 128})
    write({"prompt_path": "text.json", "model_mode": "text2image", "shift": 2}, "still.json")
    write({"a": "a car"}, "text.json")
    Path("table.csv").write_text(
        "prompt,seed,size,fps\ninputs/request.json\ninputs/request.json,9,96x64,12\ninputs/still.json"
    )
    first, second, still = read_rows(read_table(Path("table.csv")), tmp_path, "mp4", [])
    shared = {"prompt": INNER, "num_frames": 5, "num_inference_steps": 4, "guidance_scale": 1, "format": "mp4"}
    shared["extra_params"] = {"output_type": "video"}
    assert first.fields == shared | {"seed": 3, "width": 192, "height": 128, "frame_rate": 30}
    assert second.fields == shared | {"seed": 9, "size": "96x64", "fps": 12}
    assert first.paths["image"] == tmp_path / "inputs/frame.png"
    assert (still.fields["prompt"], still.fields["format"]) == ('{"a":"a car"}', "png")
    assert still.fields["extra_params"] == {"output_type": "image", "flow_shift": 2}
    assert "no effect here: 'extra'" in run("batch", "table.csv", "--out", "out", "--check").output


def test_check_reads_the_prompt_and_tries_the_settings():
    section = check(write(SAMPLE), "--model", "pocket-4step")
    assert section["facts"]["understood"] == ["red", "car", "jump"]
    assert section["verdict"] == "clean" and "'extra'" in section["notes"][0]
    assert "must be 4" in str(check(write(SAMPLE | {"num_steps": 35}), "--model", "pocket-4step")["findings"])


@pytest.mark.parametrize("wrap", [str, lambda text: {"a": text}, lambda text: json.dumps({"a": text})])
def test_fix_rewords_a_requests_negative_prompt_and_nothing_else(wrap):
    body = {"name": "color bleeding", "prompt": "color bleeding"}
    path = write(body | {"negative_prompt": wrap('"é" color bleeding')})
    wanted = write(body | {"negative_prompt": wrap('"é" color smearing')}, "wanted.json")
    section = check(path, "--nvidia", "--fix")
    assert Path(path).read_text() == Path(wanted).read_text()
    assert [finding["field"] for finding in section["findings"]] == ["prompt"]


def test_fix_follows_a_request_to_its_prompts_file():
    Path("inputs/text.txt").write_text("color bleeding\n")
    check(write({"prompt_path": "text.txt"}), "--nvidia", "--fix_positive")
    assert Path("inputs/text.txt").read_text() == "color smearing\n"


def test_tune_measures_what_the_file_asks_for():
    body = {"prompt": "a red car", "model_mode": "text2image", "size": "64x32", "seed": 5}
    tune = ["tune", "pocket-4step", "--prompt", write(body), "--seeds", 1, "-o", "tuned.yaml"]
    result = run(*tune)
    assert "at 64x32, 1 frame(s)" in result.stdout and "no effect here: 'seed'" in result.stderr
    assert "the prompt files ask for" in run(*tune, "--prompt", "a truck").output


def test_bench_and_upsample_take_the_prompt_and_name_the_rest(capsys, caplog):
    path = write({"prompt": INNER, "seed": 3, "fps": None})
    assert prompt_from(path) == INNER
    assert capsys.readouterr().err.endswith("no effect here: 'seed'\n")
    assert read_source(path) == json.loads(INNER)
    assert "no effect here: 'seed'" in caplog.text
    with pytest.raises(vg.RequestError, match="a whole request"):
        read_source({"prompt": INNER})
