"""What `check` says of a checkpoint's modes, of videos, and of requests in each mode."""

import json
import re
import shutil
from pathlib import Path

import pytest
from PIL import Image
from typer.testing import CliRunner

import visualgen as vg
from tests.helpers import QUICK, ROOT
from tests.modes.oracles import clip
from visualgen.cli import app
from visualgen.media.formats import decode_extras, encode

SUPER = ROOT / "assets/super-outline"


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.mp4").write_bytes(encode(clip(9, width=128, height=64), "mp4", 10))
    Image.fromarray(clip(1)[0]).save("in.png")


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def check(*arguments):
    return json.loads(run("check", *arguments, "--json").stdout)["checked"]


def write(**body):
    Path("request.json").write_text(json.dumps({"prompt": "a car"} | body))
    return "request.json"


def test_a_model_says_which_modes_it_has(omni):
    (base,) = check("--model", omni["base"])
    assert {"continuation", "transfer", "inverse-dynamics", "sound"} <= set(base["facts"]["modes"])
    assert "lacks" not in base["facts"]
    (policy,) = check("--model", omni["policy"], "--gpu", "H100")
    assert policy["facts"]["modes"] == ["policy"] and "droid_lerobot" in policy["facts"]["policy"]
    assert policy["verdict"] == "clean" and "actions" in policy["facts"]["estimated_memory"]
    (stills,) = check("--model", shutil.copytree(SUPER, "Cosmos3-Super-Text2Image"))
    assert stills["facts"]["published_for"] == ["text-to-image"]
    assert "action_gen" in stills["facts"]["lacks"] and "sound_gen" in stills["facts"]["lacks"]


def test_a_video_is_described_and_its_crop_shown():
    facts = check("in.mp4", "--model", "pocket")[1]["facts"]
    assert (facts["size"], facts["num_frames"], facts["frame_rate"]) == ("128x64", 9, 10)
    assert facts["crop"] == {"left": 16, "top": 0, "right": 112, "bottom": 64} and facts["scaled_to"] == "96x64"


def test_an_animation_and_a_folder_are_videos_and_a_cut_file_is_a_finding():
    first, *others = map(Image.fromarray, clip(3))
    first.save("moving.gif", save_all=True, append_images=others, duration=100)
    first.save("still.gif")
    Path("frames").mkdir()
    shutil.copy("in.png", "frames/1.png")
    Path("cut.mp4").write_bytes(Path("in.mp4").read_bytes()[:-500])
    results = check("moving.gif", "still.gif", "frames", "cut.mp4")
    assert [result["kind"] for result in results] == ["video", "image", "video", "video"]
    assert [result["verdict"] for result in results] == ["clean", "clean", "clean", "findings"]
    assert "truncated" in results[-1]["findings"][0]["message"]


@pytest.mark.parametrize(
    ("body", "task", "output"),
    [
        ({"vision_path": "in.mp4", "num_frames": 9}, "continuation", "with 9 frames"),
        ({"depth": {"control_path": "in.mp4"}}, "transfer", "128x64 with 9 frames at 10"),
        (
            {"chunked": True, "num_frames": 1000, "enable_sound": True},
            "text-to-video",
            "in 6 chunks of 173, with sound",
        ),
        ({"model_mode": "policy", "vision_path": "in.png", "domain_name": "av"}, "policy", "60 actions of 9 values"),
    ],
)
def test_a_request_of_each_mode_is_resolved(omni, body, task, output):
    result = check(write(**body), "--model", omni["base"])[1]
    assert result["verdict"] == "clean" and result["facts"]["task"] == task and output in result["facts"]["output"]


def test_a_short_clip_gets_shorter_chunks_as_in_generate(omni):
    request = write(model_mode="inverse_dynamics", vision_path="in.mp4", domain_name="av")
    result = check(request, "--model", omni["base"])[1]
    assert result["verdict"] == "clean" and "with 8 actions" in result["facts"]["output"]
    assert "the clip is too short for chunks of 60 actions, so they had 8" in result["notes"]


def test_bench_refuses_a_policy_by_name(omni):
    with pytest.raises(vg.CheckpointError, match="is a robot's policy"):
        run("bench", "--only", "ladder", "--model", omni["policy"])


def test_what_the_model_cannot_do_is_a_finding_and_a_remote_video_cannot_be_told(omni):
    Path("steps.json").write_text(json.dumps([[0.0] * 7] * 4))
    forward = write(model_mode="forward_dynamics", vision_path="in.png", domain_name="av", action_path="steps.json")
    assert "row 0 has 7 values" in str(check(forward, "--model", omni["base"])[1]["findings"])
    assert "action_gen" in str(check(forward, "--model", "pocket")[1]["findings"])
    remote = write(model_mode="video2video", vision_path="https://example.invalid/a.mp4", edge={})
    assert check(remote, "--model", omni["base"])[1]["verdict"] == "could not tell"


def activations(**body):
    estimate = check(write(**body), "--model", SUPER, "--gpu", "H100")[0]["facts"]["estimated_memory"]
    return float(re.search(r"activations ([\d.]+) GB", estimate)[1]), estimate


def test_the_estimate_grows_with_hints_and_not_with_length():
    one_chunk, _ = activations(num_frames=189)
    assert activations(num_frames=50_000, chunked=True, num_video_frames_per_chunk=189)[0] == one_chunk
    hints = dict.fromkeys(("edge", "blur", "depth"), "in.mp4")
    with_hints, estimate = activations(**hints, size="1280x720", num_video_frames_per_chunk=189)
    assert with_hints > 2 * one_chunk and "3 control videos" in estimate


@pytest.mark.parametrize("command", [["tune", "pocket-4step", "-o", "a.yaml"], ["compare", "default", "fast"]], ids=str)
def test_measuring_commands_refuse_the_modes_by_name(command):
    with pytest.raises(vg.RequestError, match="has enable_audio, and tune and compare measure only"):
        run(*command, "--prompt", write(enable_sound=True))
    with pytest.raises(vg.RequestError, match="has a 'video' input"):
        run(*command, "--prompt", write(vision_path="in.mp4"))


@pytest.mark.slow
def test_a_batch_keeps_sound_and_takes_a_request_files_video(omni):
    small = {"size": "96x64", "num_frames": 5, "num_inference_steps": 2}
    rows = [
        {"prompt": "a car", "extra_params": {"enable_audio": True}} | small,
        {"prompt": write(vision_path="in.mp4")} | small | {"num_frames": 9},
    ]
    Path("table.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with vg.serve(omni["base"], config=QUICK) as server:
        run("batch", "table.jsonl", "--out", "out", "--url", server.url)
    with_sound, from_video = map(json.loads, Path("out/manifest.jsonl").read_text().splitlines())
    assert decode_extras(Path("out", with_sound["file"]).read_bytes(), "mp4").audio.any()
    assert from_video["receipt"]["request"]["continuation"]["keep"] == "first"  # as upstream reads such a file
