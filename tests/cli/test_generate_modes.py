"""`visualgen generate` in each mode, in this process and on a server, and the replay of each."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image
from typer.testing import CliRunner

import visualgen as vg
from tests.client.stand_in import StandIn
from tests.helpers import QUICK
from tests.modes.oracles import clip
from visualgen.cli import app
from visualgen.engine.long_clip import LongClip
from visualgen.media.formats import decode, decode_extras, encode
from visualgen.request.action_rows import read_actions
from visualgen.request.action_stats import DROID_STATS

SMALL = ["--size", "96x64", "--num_inference_steps", 2]
LOW = np.array(DROID_STATS["q01"])
HIGH = np.array(DROID_STATS["q99"])
STEPS = LOW + (HIGH - LOW) * np.random.default_rng(0).uniform(0.2, 0.8, (20, 10))  # physical, and over one chunk
DROID = ["--domain", "droid_lerobot"]
# For each mode: the flags that name its inputs, the others, and the frames that it makes.
MODES = {
    "continuation": (["--video", "in.mp4"], ["a car", "--seconds", 0.4], 11),
    "long clip": (["--video", "in.mp4"], ["long.json", "--seconds", 0.8, "--sound"], 17),
    "from text": ([], ["long.json", "--seconds", 1, "--fps", 14], 14),
    "transfer": (["--video", "in.mp4", "--control", "depth=hint"], ["long.json", "--control", "edge=low"], 21),
    "part of a transfer": (["--control", "seg=in.mp4"], ["a car", "--num_frames", 5], 5),
    "forward": (["--image", "in.bmp"], ["--actions", "steps.csv", *DROID, "--units", "physical"], 21),
    "inverse": (["--video", "in.mp4"], ["--action_mode", "inverse_dynamics", *DROID], 21),
    "policy": (["--video", "in.mp4"], ["lift it", "--action_mode", "policy", *DROID, "--seconds", 1.2], 19),
}


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.mp4").write_bytes(encode(clip(21), "mp4", 15))
    Path("other.mp4").write_bytes(encode(clip(21, seed=5), "mp4", 15))
    Image.fromarray(clip(1)[0]).save("in.bmp")
    Path("hint").mkdir()
    for number, frame in enumerate(clip(21, seed=1)):
        Image.fromarray(frame).save(f"hint/{number}.png")
    np.savetxt("steps.csv", STEPS, delimiter=",")
    Path("long.json").write_text(json.dumps({"prompt": "a car", "num_video_frames_per_chunk": 13}))


@pytest.fixture
def here(omni):
    return ["--model", omni["base"]]


@pytest.fixture(scope="module")
def on_server(omni):
    with vg.serve(omni["base"], config=QUICK) as server:
        yield ["--url", server.url]


def run(*arguments):
    return CliRunner().invoke(app, ["generate", *map(str, arguments)], catch_exceptions=False)


def generate(*arguments):
    result = run(*arguments)
    assert result.exit_code == 0, result.output
    return result


def assert_same(first, second):
    first, second = map(safetensors.numpy.load_file, (first, second))
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_allclose(first[name], second[name], atol=1e-6, rtol=0, err_msg=name)


@pytest.mark.parametrize("mode", MODES)
def test_a_mode_is_made_and_replayed(here, mode):
    files, flags, frames = MODES[mode]
    generate(*here, *files, *flags, *SMALL, "-o", "a.safetensors", "--receipt", "a.json")
    made = safetensors.numpy.load_file("a.safetensors")
    assert made["video"].shape == (frames, 64, 96, 3)
    assert ("audio" in made) == ("--sound" in flags) and ("action" in made) == ("--domain" in flags)
    assert "may differ" not in generate("--replay", "a.json", *files, "-o", "b.safetensors").output
    assert_same("a.safetensors", "b.safetensors")
    assert not list(Path().glob("*.chunks"))


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_a_server_makes_the_same_and_each_of_its_receipts_replays(here, on_server, mode):
    files, flags, _frames = MODES[mode]
    asked = [*files, *flags, *SMALL, "--seed", 1]
    generate(*here, *asked, "-o", "here.safetensors")
    generate(*on_server, *asked, "-o", "served.mp4", "--receipt", "served.json")
    for receipt, where in (("served.mp4", here), ("served.json", here), ("served.json", on_server)):
        assert "may differ" not in generate("--replay", receipt, *where, *files, "-o", "again.safetensors").output
        assert_same("here.safetensors", "again.safetensors")


@pytest.mark.slow
def test_without_a_length_or_a_size_a_server_continues_a_clip_alike(here, on_server):
    asked = ["a car", "--video", "in.mp4", "--num_inference_steps", 1, "--seed", 1]
    generate(*here, *asked, "-o", "here.safetensors")
    generate(*on_server, *asked, "-o", "served.safetensors")
    assert_same("here.safetensors", "served.safetensors")
    assert safetensors.numpy.load_file("here.safetensors")["video"].shape == (189, 64, 96, 3)


@pytest.mark.parametrize("mode", [mode for mode in MODES if mode != "from text"])
def test_a_stand_in_for_trtllm_serve_takes_each_mode(mode):
    files, flags, frames = MODES[mode]
    with StandIn() as server:
        generate("--url", server.url, *files, *flags, "-o", "a.mp4")
    assert len(decode(Path("a.mp4").read_bytes(), "mp4")) == frames
    assert Path("a.mp4.actions.json").exists() == (mode in ("inverse", "policy"))


def test_a_continuation_starts_from_the_end_as_the_api_does(omni, here):
    generate(*here, "a car", "--video", "in.mp4", "--num_frames", 9, *SMALL, "--seed", 1, "-o", "a.safetensors")
    ending = encode(decode(Path("in.mp4").read_bytes(), "mp4")[-5:], "safetensors", 15)
    params = vg.VisualGenParams(width=96, height=64, num_frames=9, frame_rate=15, num_inference_steps=2, seed=1)
    params.video_reference = vg.MediaRef(ending, "bytes")
    with vg.VisualGen(omni["base"], QUICK) as engine:
        wanted = engine.generate("a car", params).video[0].numpy()
    assert np.array_equal(safetensors.numpy.load_file("a.safetensors")["video"], wanted)


def test_physical_actions_reach_the_model_scaled(here):
    files, flags, _frames = MODES["forward"]
    generate(*here, *files, *flags, *SMALL, "-o", "a.safetensors")
    receipt = json.loads(Path("a.safetensors.receipt.json").read_text())
    np.testing.assert_allclose(receipt["request"]["actions"]["given"], 2 * (STEPS - LOW) / (HIGH - LOW) - 1, atol=1e-5)
    assert receipt["units"]["units"] == "physical"
    with pytest.raises(vg.RequestError, match=r"replay the \.receipt\.json beside it"):
        run("--replay", "a.safetensors", "-o", "b.mp4")


@pytest.mark.parametrize(("output", "saved"), [("a.mp4", "a.mp4.actions.json"), ("a.safetensors", "a.safetensors")])
def test_saved_actions_are_played_only_as_what_they_are(here, output, saved):
    start = [*here, "--image", "in.bmp", *SMALL]
    generate(*start, "lift it", "--action_mode", "policy", *DROID, "-o", output)
    play = [*start, "--actions", saved, "-o", "b.safetensors"]
    with pytest.raises(vg.RequestError, match='saved with the units "physical"'):
        run(*play, *DROID, "--units", "model")
    with pytest.raises(vg.RequestError, match="saved for the domain droid_lerobot, not umi"):
        run(*play, "--domain", "umi", "--units", "model")
    generate(*play, *DROID, "--units", "physical")
    assert np.array_equal(read_actions("b.safetensors"), read_actions(saved))


def test_a_servers_saved_actions_state_their_units_too():
    with StandIn() as server:
        client = vg.Client(server.url)
        client.act("in.bmp", "lift it", domain="droid_lerobot").save("a.safetensors")
        with pytest.raises(vg.RequestError, match='saved with the units "physical"'):
            client.simulate("in.bmp", "a.safetensors", domain="droid_lerobot", units="model")
        start = ["--url", server.url, "--image", "in.bmp", *DROID]
        generate(*start, "--actions", "a.safetensors", "--units", "physical", "-o", "b.safetensors")
        with pytest.raises(vg.RequestError, match='saved with the units "physical"'):
            run(*start, "--actions", "b.safetensors", "--units", "model", "-o", "c.mp4")


@pytest.mark.parametrize(("brightest", "is_dark"), [(7, True), (255, False)])
def test_a_nearly_black_hint_is_warned_of(here, brightest, is_dark):
    frames = np.zeros((5, 64, 96, 3), np.uint8)
    frames[:, 30] = brightest
    Path("seg.safetensors").write_bytes(encode(frames, "safetensors", 15))
    generate(*here, "a car", "--control", "seg=seg.safetensors", *SMALL, "-o", "a.mp4", "--receipt", "a.json")
    assert ("seg hint is nearly black" in Path("a.json").read_text()) == is_dark


def test_predicted_actions_are_written_beside_a_video(omni):
    policy = ["--model", omni["policy"], "lift it", "--image", "in.bmp", "--state", "0,-0.5,0,-2,0,1.5,0,1"]
    result = generate(*policy, "-o", "a.mp4")
    assert "a.mp4.actions.json, in physical units" in result.stdout
    assert "canvas" not in generate("--replay", "a.mp4", "--image", "in.bmp", "-o", "b.safetensors").stderr
    actions = decode_extras(Path("b.safetensors").read_bytes(), "safetensors").action
    assert actions.shape[1] == 8 and np.array_equal(read_actions("a.mp4.actions.json"), actions)


def test_the_same_command_goes_on_after_an_interrupt(here, monkeypatch):
    command = [*here, "long.json", "--seconds", 1, *SMALL, "-o", "a.safetensors", "--receipt", "a.json"]
    add = LongClip.add
    added = []

    def add_and_stop_once(long_clip, chunk, *rest):
        add(long_clip, chunk, *rest)
        added.append(chunk.index)
        if added == [0, 1]:
            raise KeyboardInterrupt

    monkeypatch.setattr(LongClip, "add", add_and_stop_once)
    assert "run the same command to go on" in run(*command).stderr
    assert "Going on" in generate(*command).stderr
    assert added == [0, 1, 2] and not Path("a.safetensors.chunks").exists()
    generate("--replay", "a.json", "-o", "b.safetensors")
    assert_same("a.safetensors", "b.safetensors")


def test_a_replay_takes_only_the_originals_clips(here):
    files = ["--video", "in.mp4", "--control", "depth=hint"]
    generate(*here, "a car", *files, "--control", "blur", "--num_frames", 5, *SMALL, "-o", "a.mp4")
    wrong = {
        "pass it as --video": files[2:],
        "pass it as --control depth=FILE": files[:2],
        "the video with .* other.mp4 is another": ["--video", "other.mp4", *files[2:]],
        "the depth hint with .* other.mp4 is another": [*files[:2], "--control", "depth=other.mp4"],
        "drop --control seg=FILE": [*files, "--control", "seg=hint"],
    }
    for message, flags in wrong.items():
        with pytest.raises(vg.RequestError, match=message):
            run("--replay", "a.mp4", *flags, "-o", "b.mp4")
    assert run("--replay", "a.mp4", *files, "--sound", "-o", "b.mp4").exit_code == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--image in.bmp --actions steps.csv --domain av", "with --units"),
        ("--image in.bmp --action_mode forward_dynamics --domain av", "needs --actions"),
        ("--actions steps.csv --domain av --units model", "needs --image"),
        ("--image in.bmp --action_mode inverse_dynamics --domain av", "needs --video"),
        ("--image in.bmp --action_mode policy --actions steps.csv", "drop --actions"),
        ("--image in.bmp --actions steps.csv --units model --seconds 2", "drop that flag"),
        ("--units model", "need --actions, --state or an --action_mode"),
        ("--video in.mp4 --control depth", "pass --control depth=FILE"),
        ("--video in.mp4 --control egde", "'egde' is no hint"),
        ("--video in.mp4 --control edge=lo", "neither a file nor"),
        ("--image in.bmp --control edge", "cannot be combined"),
        ("--image in.bmp --video in.mp4", "not both"),
        ("--seconds 2 --num_frames 9", "not both"),
    ],
)
def test_flags_that_conflict_or_would_be_ignored_are_refused(flags, message):
    result = run("a car", *flags.split(), "-o", "a.mp4")
    assert result.exit_code == 2 and message in " ".join(result.output.replace("│", " ").split())


@pytest.mark.parametrize(
    ("body", "flags", "task"),
    [
        ({"model_mode": "video2video", "vision_path": "../in.mp4", "num_frames": 9}, [], "continuation"),
        ({"model_mode": "text2video", "enable_sound": True, "num_frames": 5}, [], "text-to-video"),
        ({"vision_path": "../in.mp4", "blur": {}, "seg": {"control_path": "../hint"}, "num_frames": 5}, [], "transfer"),
        (
            {"model_mode": "forward_dynamics", "vision_path": "../in.mp4", "action_path": "../steps.csv"},
            [*DROID, "--units", "physical"],
            "forward-dynamics",
        ),
        (
            {"model_mode": "inverse_dynamics", "vision_path": "https://example.invalid/a.mp4", "domain_name": "av"},
            ["--video", "in.mp4"],
            "inverse-dynamics",
        ),
    ],
)
def test_a_request_file_asks_for_a_mode(here, body, flags, task):
    Path("requests").mkdir()
    Path("requests/a.json").write_text(json.dumps({"prompt": "a car"} | body))
    result = generate(*here, "requests/a.json", *flags, *SMALL, "-o", "a.mp4", "--receipt", "a.json")
    request = json.loads(Path("a.json").read_text())["request"]
    assert request["task"] == task and request["sound"] == ("enable_sound" in body)
    assert "no effect here" not in result.stderr
    if task == "continuation":  # as upstream reads such a file
        assert request["continuation"]["keep"] == "first"
