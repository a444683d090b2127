"""Sound, extend, transfer and actions against the strict stand-in, whose toy model makes every join visible."""

import base64
import hashlib
import json
import subprocess
import sys

import av
import numpy as np
import pytest
import requests

import visualgen as vg
from tests.client.robots import Q01, Q99, STILL, arm_poses, droid_steps, scaled
from tests.client.stand_in import Handler, StandIn
from tests.client.stand_in_modes import Refusal, bars, positions_of, read_video
from tests.helpers import ROOT
from visualgen.media.clips import array_as_clip
from visualgen.media.formats import decode_extras, encode

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
FIRST = bars([10])[0]
SHORT_CHUNKS = {"num_video_frames_per_chunk": 17}


@pytest.fixture
def server():
    with StandIn() as server:
        yield server


@pytest.fixture
def client(server):
    return vg.Client(server.url)


def sent(server):
    return [body for _, body in server.seen]


def mp4(positions, rate=12, size=(96, 64)):
    return encode(bars(positions, size), "mp4", rate)


def test_sound_plays_and_survives_saving(client, tmp_path):
    clip = client.video("a bell", sound=True, num_frames=9, seed=0)
    tensors = client.submit("a bell", sound=True, num_frames=9, seed=0, format="safetensors").result()
    assert (clip.audio.dtype, clip.sample_rate, tensors.audio.shape, clip.actions) == (
        "float32",
        48000,
        (2, 19200),
        None,
    )
    assert np.abs(clip.audio[:, :18000] - tensors.audio[:, :18000]).mean() < 0.01
    for page in (clip._repr_html_(), tensors._repr_html_()):
        assert page.startswith('<video src="data:video/mp4') and page.endswith('" controls playsinline></video>')
    for result, format in ((clip, "avi"), (clip, "safetensors"), (tensors, "mp4")):
        saved = decode_extras(result.save(tmp_path / f"a.{format}").read_bytes(), format)
        assert np.abs(saved.audio[:, :18000] - tensors.audio[:, :18000]).mean() < 0.01
    with pytest.warns(UserWarning, match="png holds no sound"):
        client.video("a bell", sound=True, num_frames=1).save(tmp_path / "a.png")


def test_sound_that_the_server_drops_is_reported(server, client):
    server.has_ffmpeg = False
    with pytest.warns(UserWarning, match="has no sound") as caught:
        clip = client.video("a bell", sound=True, num_frames=5)
    assert clip.audio is None and clip.receipt["warnings"] and caught[0].filename == __file__
    assert "data:video/mp4" in clip._repr_html_() and "autoplay loop muted" in clip._repr_html_()


def test_extend_carries_the_motion_through_every_seam(server, client, tmp_path):
    source = tmp_path / "source.mp4"
    source.write_bytes(mp4([0] * 20 + list(range(10))))
    seen = []
    clip = client.extend(source, "on", seconds=3.5, seed=3, extra_params=SHORT_CHUNKS, on_progress=seen.append)
    assert positions_of(clip.frames) == list(range(5, 52)) and clip.frames.shape[1:] == (64, 96, 3)
    assert (clip.format, clip._frame_rate(), server.version_calls) == ("mp4", 12, 1)
    assert [(body["num_frames"], body["seed"]) for body in sent(server)] == [(17, 3), (17, 4), (17, 5), (13, 6)]
    assert all(len(read_video(body["video_reference"])[0]) == 5 for body in sent(server))
    assert [job.chunks["done"] for job in seen] == [0, 1, 2, 3, 4] and seen[-1].status == "completed"
    receipt = clip.receipt
    assert [seam["frame"] for seam in receipt["seams"]] == [17, 29, 41] and receipt["warnings"] == []
    assert all(seam["change"] == seam["usual"] > 0 for seam in receipt["seams"])
    assert receipt["input_video"]["sha256"] == hashlib.sha256(source.read_bytes()).hexdigest()
    assert receipt["request"]["chunks"] == {"frames": 17, "overlap": 5, "count": 4} and len(json.dumps(receipt)) < 2000


@pytest.mark.parametrize("frames", [6, 9, 121, 122, 300])
def test_extend_makes_any_length(server, client, frames):
    clip = client.extend(bars(range(8)), "on", num_frames=frames, fps=10, format="safetensors")
    assert positions_of(clip.frames) == [position % 96 for position in range(3, 3 + frames)]
    assert sum(body["num_frames"] - 5 for body in sent(server)) < frames  # little is made to be thrown away


def test_extend_joins_the_sound_in_time_with_the_picture(client):
    options = {"seconds": 2.5, "sound": True, "seed": 0, "format": "safetensors"}
    clip = client.extend(mp4(range(5)), "on", extra_params=SHORT_CHUNKS, **options)
    assert clip.audio.shape == (2, 35 * 4000)
    for index, start in enumerate((0, 12, 24)):  # each chunk's own tone, from the end of its overlap to the next one's
        samples = np.arange(5 * 4000 + 1920, 11 * 4000)
        tone = 0.3 * np.sin(samples * (0.05 + index / 100))
        np.testing.assert_allclose(clip.audio[0, start * 4000 + samples], tone, atol=2e-3)
    assert np.abs(np.diff(clip.audio[0])).max() < 0.04  # no click


PEAKS = """
import sys, tracemalloc, numpy as np, visualgen as vg
client = vg.Client(sys.argv[1])
for frames in (29, 29, 293):  # the first loads the libraries
    tracemalloc.start()
    source = np.zeros((5, 96, 160, 3), np.uint8)
    client.extend(source, "on", num_frames=frames, extra_params={"num_video_frames_per_chunk": 17})
    print(tracemalloc.get_traced_memory()[1])
    tracemalloc.stop()
"""


def test_extend_keeps_only_one_chunk_in_memory(server):
    """In a process of its own, since the stand-in's threads hold chunks too."""
    output = subprocess.check_output([sys.executable, "-c", PEAKS, server.url], cwd=ROOT)
    _, short, ten_times = map(int, output.split())
    assert ten_times < 1.2 * short


def fail_the_second_request(monkeypatch, status):
    make = Handler.make

    def fail_once(handler, kind, fields):
        if len(handler.server.seen) == 2:
            raise Refusal(status, "Video generation failed")
        return make(handler, kind, fields)

    monkeypatch.setattr(Handler, "make", fail_once)


def test_a_chunk_that_fails_does_not_cost_the_earlier_ones(client, monkeypatch, tmp_path):
    fail_the_second_request(monkeypatch, 500)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(vg.GenerationError, match="Chunk 2 of 2 failed") as caught:
        client.extend(mp4(range(5)), "on", seconds=2, sound=True, extra_params=SHORT_CHUNKS)
    (saved,) = tmp_path.iterdir()
    assert caught.value.__notes__[0].endswith(str(saved))
    assert positions_of(client.extend(saved, "on", seconds=1).frames) == list(range(12, 29))


def test_extend_outlasts_an_outage(client, monkeypatch):
    fail_the_second_request(monkeypatch, 503)
    monkeypatch.setattr("visualgen.client.chunks.MAX_POLL_SECONDS", 0)
    clip = client.extend(mp4(range(5)), "on", seconds=2, extra_params=SHORT_CHUNKS)
    assert positions_of(clip.frames) == list(range(29))


@pytest.mark.parametrize(
    ("suffix", "codec"), [("mp4", "libx264"), ("mov", "libx264"), ("mkv", "libx264"), ("avi", "mpeg4")]
)
def test_of_a_large_file_only_the_ending_is_read(client, tmp_path, monkeypatch, suffix, codec):
    path = tmp_path / f"long.{suffix}"
    with av.open(str(path), "w", options={"movflags": "+faststart"} if suffix == "mp4" else {}) as file:
        stream = file.add_stream(codec, 12, {"g": "24"}, width=96, height=64)
        for frame in bars(range(240)):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        file.mux(stream.encode())
    monkeypatch.setattr("visualgen.client.sources.LARGE_BYTES", 1000)
    clip = client.extend(path, "on", seconds=1)
    assert positions_of(clip.frames) == list(range(235 - 192, 252 - 192)) and clip._frame_rate() == 12
    assert clip.receipt["input_video"]["num_frames"] < 60
    if suffix != "avi":
        path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
        with pytest.raises(vg.RequestError, match="cannot be read"):
            client.extend(path, "on", seconds=1)


def test_a_large_file_that_was_trimmed_ends_where_it_is_shown_to(client, tmp_path, monkeypatch):
    data = bytearray(mp4(range(120), rate=30))
    length_at = data.index(b"elst") + 12
    data[length_at : length_at + 4] = (int.from_bytes(data[length_at : length_at + 4]) * 3 // 4).to_bytes(4)
    (tmp_path / "trimmed.mp4").write_bytes(data)
    monkeypatch.setattr("visualgen.client.sources.LARGE_BYTES", 1000)
    assert positions_of(client.extend(tmp_path / "trimmed.mp4", "on", num_frames=7).frames) == list(range(85, 92))


def test_a_size_that_the_model_cannot_make_is_left_to_the_server(server, client):
    clip = client.extend(bars(range(5), (99, 51)), "on", seconds=1, extra_params=SHORT_CHUNKS)
    assert clip.frames.shape == (29, 80, 128, 3) and "24 was assumed" in clip.receipt["warnings"][0]
    assert "of the 99x51 clip was cropped away" in clip.receipt["warnings"][1]


def test_transfer_covers_the_whole_clip_at_its_rate(server, client):
    source = mp4(range(200), rate=15)
    clip = client.transfer(source, "at night", control_guidance=2)
    assert positions_of(clip.frames) == [position % 96 for position in range(200)] and clip._frame_rate() == 15
    assert sent(server)[0]["extra_params"] == {"control_guidance": 2, "edge": True}
    assert (
        len(client.transfer(source, "at night", seconds=1, control=["blur", "edge"], wait=False).result().frames) == 15
    )
    assert len(read_video(sent(server)[1]["video_reference"])[0]) == 15


def test_supplied_hints_travel_as_mp4_and_stay_out_of_the_receipt(server, client, tmp_path):
    (tmp_path / "depth.avi").write_bytes(encode(bars(range(9)), "avi", 10))
    control = {"depth": str(tmp_path / "depth.avi"), "seg": bars(range(5))}
    clip = client.transfer(None, "rain", control=control)
    assert len(clip.frames) == 9 and clip._frame_rate() == 10 and "seg hint has 5 of 9" in clip.receipt["warnings"][0]
    hint = base64.b64decode(sent(server)[0]["extra_params"]["depth"]["control"])
    assert clip.receipt["request"]["extra_params"]["depth"] == {"control": {"sha256": hashlib.sha256(hint).hexdigest()}}
    client.transfer(clip, "rain", control={"edge": "low", "wsm": clip})
    assert sent(server)[1]["extra_params"]["edge"] == {"preset_edge_threshold": "low"}


def test_a_long_transfer_lifts_max_frames_and_a_large_one_goes_in_a_form(server, client, monkeypatch):
    monkeypatch.setattr("visualgen.client.bodies.LARGEST_JSON_VIDEO", 100)
    long = array_as_clip(np.zeros((7201, 16, 16, 3), np.uint8), 30)
    with pytest.raises(vg.RequestError, match="makes 7,200 at most"):
        client.transfer(long, "rain")
    assert len(client.transfer(long, "rain", num_frames=5003, format="safetensors").frames) == 5003
    assert isinstance(sent(server)[0]["video_reference"], bytes)


@pytest.mark.parametrize("count", [3, 60, 130])
def test_simulate_plays_every_action_once(server, client, count):
    actions = np.array([[step % 3, 0, 2, *STILL[3:]] for step in range(count)])
    clip = client.simulate(FIRST, actions, domain="av", units="physical")
    assert positions_of(clip.frames) == ((10 + np.cumsum([0, *actions[:, 0]])) % 96).tolist()
    assert np.array_equal(clip.actions, actions) and (clip.units, clip._frame_rate()) == ("physical", 10)
    assert {len(body["extra_params"]["action"]) for body in sent(server)} == {60}
    assert any("was repeated" in warning for warning in clip.receipt["warnings"]) == bool(count % 60)


def test_simulate_sends_the_models_units_and_returns_the_callers(server, client, tmp_path):
    poses = arm_poses(17)
    clip = client.simulate(FIRST, poses, domain="droid_lerobot", units="physical", poses="euler_xyz")
    np.testing.assert_allclose(sent(server)[0]["extra_params"]["action"], scaled(droid_steps(poses)), atol=1e-5)
    saved = decode_extras(clip.save(tmp_path / "a.safetensors").read_bytes(), "safetensors")
    np.testing.assert_allclose(saved.action, droid_steps(poses), atol=1e-6)
    assert clip.receipt["units"]["poses"] == "euler_xyz" and clip.receipt["warnings"] == []
    assert "16 actions, in physical units" in clip._repr_html_() and "data:video/mp4" in clip._repr_html_()


def test_the_wrong_units_warn_at_the_callers_line_and_in_the_receipt(client):
    physical = droid_steps(arm_poses(17))
    for rows, units in ((physical, "model"), (scaled(physical), "physical")):
        with pytest.warns(UserWarning, match="units=") as caught:
            clip = client.simulate(FIRST, rows, domain="droid_lerobot", units=units)
        assert caught[0].filename == __file__ and clip.receipt["warnings"] == [str(caught[0].message)]


@pytest.mark.parametrize(("frames", "rate"), [(61, 10), (150, 10), (200, 30), (19, 10)])
def test_infer_actions_covers_the_whole_clip(client, frames, rate):
    positions = np.cumsum(np.random.default_rng(0).integers(0, 2, frames))
    result = client.infer_actions(mp4(positions, rate, (128, 32)), domain="av")
    read = positions[:: rate // 10]
    assert result.actions[:, 0].tolist() == np.diff(read).tolist() and positions_of(result.frames) == read.tolist()
    np.testing.assert_allclose(result.actions[:, 3:], [STILL[3:]] * (len(read) - 1), atol=1e-6)
    assert result.units == result.receipt["units"]["units"] == "physical"
    assert any("too short" in warning for warning in result.receipt["warnings"]) == (frames == 19)


def test_act_says_which_units_it_returns(client):
    physical, model = (client.act(FIRST, "go", domain="droid_lerobot", units=units) for units in (None, "model"))
    assert (physical.units, model.units, len(physical.frames)) == ("physical", "model", 17)
    np.testing.assert_allclose(physical.actions[:, 0], Q99[0])
    np.testing.assert_allclose(physical.actions[:, 1], (Q01[1] + Q99[1]) / 2, rtol=1e-5)
    assert model.actions[0].tolist() == pytest.approx([1, 0, 0, 0.9, 0, 0, 0, 0.9, 0, 0])
    with pytest.warns(UserWarning, match="in the model's units, not physical"):
        assert client.act(FIRST, "go", domain="umi").units == "model"


def test_act_rolls_out(client):
    result = client.act(FIRST, "go", domain="droid_lerobot", seconds=2.5)
    assert positions_of(result.frames) == list(range(10, 49)) and result.actions.shape == (38, 10)


def test_domains_that_upstream_has_no_name_or_width_for(server, client):
    assert client.act(FIRST, "go", domain="robotwin", units="model").actions.shape == (16, 14)
    assert client.simulate(FIRST, np.zeros((4, 7)), domain="libero", units="model").actions.shape == (4, 7)
    assert client.act(FIRST, "go", domain=30, units="model", extra_params={"raw_action_dim": 5}).actions.shape == (
        16,
        5,
    )


def test_policy_droid_takes_its_state_unscaled(server, client):
    server.is_policy_droid = True
    state = [0, -0.6, 0, -2.5, 0, 1.9, 0, 1]
    result = client.act(FIRST, "go", state=np.array(state))
    assert sent(server)[0]["extra_params"]["action"] == [state] and result.receipt["units"]["scaling"] is None
    assert result.actions.shape == (32, 8) and result.actions[0, 3] == np.float32(0.9)
    with pytest.warns(UserWarning, match="radians"):
        client.act(FIRST, "go", state=np.degrees(state))


CLIP = bars(range(9))
AV = {"domain": "av", "units": "model"}


@pytest.mark.parametrize(
    ("call", "arguments", "options", "message"),
    [
        ("video", ["a"], {"sound": "a bell"}, "True or False"),
        ("video", ["a"], {"sound": True, "extra_params": {"enable_audio": False}}, "set by this call"),
        ("extend", [CLIP, "a"], {}, "set seconds"),
        ("extend", [CLIP, "a"], {"seconds": float("nan")}, "positive number"),
        ("extend", [CLIP, "a"], {"seconds": 0.01}, "no new frame"),
        ("extend", [CLIP, "a"], {"seconds": 1e6}, "limit is 100,000"),
        ("extend", [CLIP, "a"], {"seconds": 1, "num_frames": 9}, "not both"),
        ("extend", [CLIP, "a"], {"seconds": 1, "wait": False}, "needs a visualgen server"),
        ("extend", [CLIP, "a"], {"seconds": 1, "format": "pt"}, "format must be"),
        ("extend", [CLIP, "a"], {"seconds": 1, "extra_params": {"condition_video_keep": "first"}}, "set by this call"),
        ("extend", [CLIP, "a"], {"seconds": 1, "extra_params": {"num_conditional_frames": 4}}, r"4k\+1"),
        ("extend", [CLIP, "a"], {"seconds": 1, "extra_params": {"num_video_frames_per_chunk": 5}}, "must be above"),
        ("extend", ["absent.mp4", "a"], {"seconds": 1}, "clip: .*absent.mp4"),
        ("extend", [FIRST, "a"], {"seconds": 1}, "one picture"),
        ("transfer", [CLIP, "a"], {"control": "depth"}, "supply a clip"),
        ("transfer", [CLIP, "a"], {"control": "edges"}, "did you mean 'edge'"),
        ("transfer", [CLIP, "a"], {"control": {"edge": "hihg"}}, "did you mean 'high'"),
        ("transfer", [CLIP, "a"], {"control": {"edge": False}}, "leave out"),
        ("transfer", [CLIP, "a"], {"control": CLIP}, "control must be"),
        ("transfer", [CLIP, "a"], {"sound": True}, "does not take sound"),
        ("transfer", [None, "a"], {}, "which is None"),
        ("simulate", [FIRST, [STILL]], {"domain": "av"}, "must be told the actions' units"),
        ("simulate", [FIRST, [STILL[:7]]], AV, "takes 9 values"),
        ("simulate", [FIRST, [STILL]], AV | {"num_frames": 9}, "does not take num_frames"),
        ("simulate", [FIRST, [STILL]], AV | {"format": "mp4"}, "only safetensors"),
        ("simulate", [FIRST, [STILL]], AV | {"extra_params": {"action_chunk_size": 6}}, "multiple of 4"),
        ("infer_actions", [CLIP[:3]], AV, "too short"),
        ("act", [FIRST, "a"], {}, "name the robot"),
        ("act", [FIRST, "a"], {"domain": 8}, "'droid_lerobot' or 'robomind-franka'"),
        ("act", [FIRST, "a"], {"domain": "umi", "units": "physical"}, "no statistics"),
        ("act", [FIRST, "a"], {"state": [0] * 7}, "7 joint positions and the gripper"),
        ("act", [FIRST, "a"], {"state": [0] * 8, "seconds": 9}, "does not take seconds"),
        ("act", [FIRST, "a"], AV | {"state": [0] * 8}, "only for a Policy-DROID"),
    ],
)
def test_mistakes_are_refused_before_anything_is_sent(server, client, call, arguments, options, message):
    with pytest.raises(vg.RequestError, match=message):
        getattr(client, call)(*arguments, **options)
    assert server.seen == []


def test_a_missing_head_is_named(server, client):
    server.heads = set()
    with pytest.raises(vg.RequestError, match="no audio tower"):
        client.extend(CLIP, "a", seconds=1, sound=True)
    with pytest.raises(vg.RequestError, match="action_gen"):
        client.act(FIRST, "a", **AV)


@pytest.mark.parametrize(
    "extras",
    [
        {"chunked": True},
        {"num_video_frames_per_chunk": 17},
        {"edge": False},
        {"edge": {"control_path": "a.mp4"}},
        {"edge": {"preset_edge_threshold": "huge"}},
        {"depth": True},
        {"edge": True, "enable_audio": True},
        {"condition_video_latent_indexes": []},
        {"action_mode": "policy"},
        {"action_mode": "policy", "domain_name": "robotwin"},
        {"action_mode": "policy", "domain_name": "av", "domain_id": 2},
        {"action_mode": "policy", "domain_name": "av", "enable_audio": True},
        {"action_mode": "forward_dynamics", "domain_name": "av", "action": [[0] * 10]},
    ],
)
def test_the_stand_in_is_strict(server, extras):
    video = {"content": base64.b64encode(mp4(range(5))).decode(), "format": "base64"}
    body = {"prompt": "a", "seed": 0, "video_reference": video, "extra_params": extras}
    assert requests.post(f"{server.url}/v1/videos/sync", json=body).status_code == 400
