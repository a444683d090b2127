"""The calls for sound, long clips, transfer and actions, against our own server and the engine's results."""

from types import SimpleNamespace

import numpy as np
import pytest

import visualgen as vg
from tests.client.robots import arm_poses, car_poses, droid_steps, matrices, scaled, steps
from tests.helpers import QUICK
from tests.modes.oracles import clip as make_frames
from visualgen.media.clips import array_as_clip
from visualgen.media.formats import decode_extras, encode
from visualgen.server.outputs import check_room

FRAMES = make_frames(11)
FAST = {"seed": 0, "num_inference_steps": 1, "guidance_scale": 1, "negative_prompt": ""}
SMALL = FAST | {"size": "96x64"}
FOURS = {"action_chunk_size": 4}


@pytest.fixture(scope="module")
def client(omni):
    with vg.serve(omni["base"], config=QUICK) as server:
        yield vg.Client(server.url)


@pytest.fixture(scope="module")
def engine(omni):
    with vg.VisualGen(omni["base"], QUICK) as engine:
        yield engine


def generate(engine, prompt, extras, **params):
    return engine.generate(prompt, vg.VisualGenParams(**FAST, width=96, height=64, extra_params=extras, **params))


def test_sound(client, engine):
    clip = client.video("a bell", sound=True, num_frames=5, format="safetensors", **SMALL)
    expected = generate(engine, "a bell", {"enable_audio": True}, num_frames=5)
    np.testing.assert_allclose(clip.audio, expected.audio.reshape(2, -1), atol=1e-4)
    as_mp4 = client.submit("a bell", sound=True, num_frames=5, **SMALL).result()
    assert as_mp4.sample_rate == clip.sample_rate == 48000 and "muted" not in as_mp4._repr_html_()


def test_extend_is_one_job_that_goes_on_from_the_exact_ending(client, engine):
    source = array_as_clip(FRAMES, 10)
    extras = {"num_video_frames_per_chunk": 9}
    seen = []
    options = FAST | {"seconds": 1, "sound": True, "format": "safetensors", "extra_params": extras}
    clip = client.extend(source, "on", on_progress=lambda job: seen.append(job.chunks), **options)
    extras = extras | {"chunked": True, "condition_video_keep": "last", "enable_audio": True}
    expected = generate(engine, "on", extras, num_frames=15, video_reference=vg.MediaRef(source, "bytes"))
    assert (
        clip.frames.shape == (15, 64, 96, 3) and np.abs(clip.frames - expected.video[0].numpy().astype(int)).max() <= 1
    )
    assert clip.audio.shape[1] >= 1.5 * 48000 and seen[-1] == {"done": 3, "total": 3}
    assert len(clip.receipt["seams"]) == 2 and clip.receipt["input_video"]["num_frames"] == 11
    assert clip.receipt["request"]["frame_rate"] == 10

    job = client.extend(source, "on", wait=False, **options)
    assert job.chunks["total"] == 3 and "of 3 chunks" in repr(job) and job.result().data == clip.data


def test_an_interrupt_cancels_the_job_that_nobody_holds(client):
    jobs = []

    def interrupt(job):
        jobs.append(job)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        client.extend(
            FRAMES, "on", seconds=60, on_progress=interrupt, extra_params={"num_video_frames_per_chunk": 9}, **FAST
        )
    assert jobs[0].id not in [job.id for job in client.jobs()]


def test_a_small_model_keeps_its_own_size(student_server):
    clip = vg.Client(student_server.url).extend(make_frames(5, 192, 128), "a red car", seconds=0.5, fps=24)
    assert clip.frames.shape == (17, 64, 96, 3)


def test_transfer(client, engine, monkeypatch):
    monkeypatch.setattr("visualgen.client.bodies.LARGEST_JSON_VIDEO", 100)  # so the source goes in a form
    source = encode(FRAMES, "mp4", 15)
    depth = make_frames(11, seed=1)
    clip = client.transfer(
        source, "rain", control={"depth": depth, "edge": "low"}, control_guidance=2, format="safetensors", **FAST
    )
    extras = {"depth": array_as_clip(depth), "edge": {"preset_edge_threshold": "low"}, "control_guidance": 2}
    expected = generate(engine, "rain", extras, video_reference=vg.MediaRef(source, "bytes"))
    assert np.abs(clip.frames - expected.video[0].numpy().astype(int)).max() <= 1 and len(clip.frames) == 11
    assert clip.receipt["request"]["frame_rate"] == 15
    assert len(client.transfer(None, "rain", control={"seg": depth}, num_frames=5, **FAST).frames) == 5


def test_large_arrays_reach_the_model_exactly(client, monkeypatch):
    hints = {"depth": make_frames(5, seed=1), "seg": make_frames(5, seed=2)}
    options = SMALL | {"fps": 10, "format": "safetensors", "guidance_scale": 2}
    calls = [
        lambda: client.transfer(FRAMES[:5], "rain", control=hints | {"edge": True}, **options),
        lambda: client.infer_actions(FRAMES[:5], domain="av", **SMALL),
    ]
    small = [call() for call in calls]
    monkeypatch.setattr("visualgen.client.uploads.LARGEST_RAW", 100)
    monkeypatch.setattr("visualgen.client.bodies.LARGEST_JSON_VIDEO", 100)
    for call, expected in zip(calls, small, strict=True):
        clip = call()
        assert "upload" in clip.receipt["input_video"] and "lossy" not in str(clip.receipt)
        assert clip.data == expected.data


def test_only_what_does_not_fit_is_lossy_and_the_receipt_says_so(client, monkeypatch):
    noise = np.random.default_rng(0).integers(0, 256, (6, 64, 96, 3), np.uint8)
    tiles = np.kron(noise[:, :4, :6], np.ones((1, 16, 16, 1), np.uint8))
    monkeypatch.setattr("visualgen.client.uploads.FORM_ROOM", noise[:5].nbytes * 0.9)
    clip = client.transfer(noise, "rain", control={"seg": tiles, "edge": True}, num_frames=5, fps=10, **SMALL)
    (warning,) = [warning for warning in clip.receipt["warnings"] if "lossy" in warning]
    assert warning.startswith("the video was sent as lossy H.264")


def test_a_trimmed_array_says_which_rate_it_was_given(student_server):
    client = vg.Client(student_server.url)
    for length in ({"seconds": 0.2}, {"num_frames": 5}):
        receipt = client.transfer(FRAMES, "a red car", **length).receipt
        assert receipt["request"]["frame_rate"] == 24 and any("24 was assumed" in text for text in receipt["warnings"])


def test_a_rollout_too_long_for_tensors_comes_as_an_mp4_with_its_actions(client, monkeypatch, tmp_path):
    options = SMALL | {"domain": "av", "extra_params": FOURS}
    expected = client.infer_actions(FRAMES, **options)

    def refuse(*_):
        plan = SimpleNamespace(chunk_count=2, num_frames=1, height=1, output_width=1, raw_bytes=3 << 30, actions=True)
        check_room(plan, "safetensors", tmp_path)

    monkeypatch.setattr("visualgen.client.rollouts.make_clip", refuse)
    clip = client.infer_actions(FRAMES, **options)
    assert (clip.format, len(clip.frames), clip.units) == ("mp4", 11, "physical")
    assert any("came as an MP4" in warning for warning in clip.receipt["warnings"])
    np.testing.assert_array_equal(clip.actions, expected.actions)
    saved = clip.save(tmp_path / "a.safetensors").read_bytes()
    np.testing.assert_array_equal(decode_extras(saved, "safetensors").action, expected.actions)


def test_too_many_actions_for_one_request(client):
    rows = np.tile([0.0, 0, 0, 1, 0, 0, 0, 1, 0], (30_000, 1))
    with pytest.raises(vg.RequestError, match="30,000 actions, and one request holds 24,800 of 9 values"):
        client.simulate(FRAMES[0], rows, domain="av", units="model")


def test_simulate(client):
    poses = arm_poses(11)
    options = SMALL | {"domain": "droid_lerobot", "extra_params": FOURS}
    clip = client.simulate(FRAMES[0], poses, units="physical", poses="euler_xyz", **options)
    np.testing.assert_allclose(clip.receipt["request"]["actions"]["given"], scaled(droid_steps(poses)), atol=1e-5)
    assert (len(clip.frames), clip.actions.shape, clip.receipt["units"]["units"]) == (11, (10, 10), "physical")
    assert not any("look" in warning for warning in clip.receipt["warnings"])
    with pytest.warns(UserWarning, match="look physical"):
        raw = client.simulate(FRAMES[0], clip.actions[:4], units="model", **options)
    assert sum("look physical" in warning for warning in raw.receipt["warnings"]) == 1


def test_a_vehicles_steps_are_the_same_in_both_units(client):
    rows = steps(matrices(car_poses(5)))
    clips = [
        client.simulate(FRAMES[0], rows, domain="av", units=units, extra_params=FOURS, **SMALL)
        for units in ("physical", "model")
    ]
    assert np.array_equal(clips[0].frames, clips[1].frames) and np.array_equal(clips[0].actions, clips[1].actions)


def test_infer_actions_and_act(client):
    found = client.infer_actions(FRAMES, domain="av", **SMALL)
    rollout = client.act(FRAMES[0], "drive", domain="av", seconds=1, extra_params=FOURS, **SMALL)
    for result in (found, rollout):
        assert (result.actions.shape, len(result.frames), result.units) == ((10, 9), 11, "physical")
        np.testing.assert_allclose(np.linalg.norm(result.actions[:, 3:].reshape(-1, 3), axis=1), 1, atol=1e-5)
    with pytest.raises(vg.RequestError, match="only for a Policy-DROID"):
        client.act(FRAMES[0], "drive", state=[0] * 8)


def test_a_model_without_the_head_says_so(student_server):
    with pytest.raises(vg.RequestError, match="action_gen"):
        vg.Client(student_server.url).act(FRAMES[0], "drive", domain="av")


@pytest.mark.slow
def test_policy_droid(omni):
    state = [0, -0.6, 0, -2.5, 0, 1.9, 0, 1]
    with vg.serve(omni["policy"], config=QUICK) as server:
        client = vg.Client(server.url)
        physical, model = (
            client.act(FRAMES[0], "lift", state=state, units=units, **SMALL) for units in (None, "model")
        )
        with pytest.raises(vg.RequestError, match="must be told the robot's state"):
            client.act(FRAMES[0], "lift")
        assert client.act(FRAMES[0], "lift", extra_params={"use_state": False}, **SMALL).actions.shape == (8, 8)
    assert physical.actions.shape == (8, 8) and np.array_equal(physical.actions, model.actions)
    assert physical.receipt["request"]["actions"]["state"] == state


def test_a_rate_that_is_assumed_or_does_not_divide_is_warned_of(client):
    assert "no frame rate" in str(client.transfer(FRAMES[:5], "a car", **SMALL).receipt["warnings"])
    timed = client.transfer(FRAMES[:5], "a car", control={"depth": array_as_clip(FRAMES[:5], 10)}, **SMALL)
    assert timed.receipt["request"]["frame_rate"] == 10
    assert "taken to have the domain's 10" in str(client.infer_actions(FRAMES[:5], domain="av", **SMALL).receipt)
    with pytest.warns(UserWarning, match="spans 0.08 s.*set the frame rate to 12.5"):
        client.infer_actions(array_as_clip(FRAMES[:9], 25), domain="av", **SMALL)


def test_extend_takes_the_older_name_of_the_indexes(client):
    extras = {"condition_frame_indexes_vision": [0, 1, 2]}
    clip = client.extend(FRAMES, "a car", num_frames=13, extra_params=extras, **SMALL)
    assert "repeated" not in str(clip.receipt["warnings"])
    assert clip.receipt["request"]["continuation"]["latent_indexes"] == [0, 1, 2]


def test_arguments_of_the_wrong_kind_are_named(client):
    with pytest.raises(vg.RequestError, match="takes neither on_progress nor wait"):
        client.act(FRAMES[0], "go", domain="av", on_progress=print)
    with pytest.raises(vg.RequestError, match="no array of numbers"):
        client.transfer(["a.png", "b.png"], "a car")
    with pytest.raises(vg.RequestError, match="pass one of its frames"):
        client.act(client.video("a car", num_frames=5, **SMALL), "go", domain="av")
