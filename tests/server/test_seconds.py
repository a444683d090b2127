"""A job's own `seconds` and `fps`, sent back in a request, give as many frames as the job has."""

import json

import openai
import pytest
import requests
import safetensors.numpy
from hypothesis import example, given, settings
from hypothesis import strategies as st

import visualgen as vg
from visualgen.checkpoint.reader import open_checkpoint
from visualgen.server.wire import VideoBody, frames_to_seconds, validate

COMMON_RATES = (0.1, 1, 8, 12, 16, 23.976, 24000 / 1001, 24, 25, 29.97, 30, 50, 59.94, 60, 120)
RATES = st.sampled_from(COMMON_RATES) | st.floats(0.1, 120)
CHEAP = {"num_inference_steps": 1, "format": "safetensors"}


@pytest.fixture(scope="module")
def frames_of():
    checkpoint = open_checkpoint("pocket")
    return lambda **fields: validate(VideoBody, {"prompt": "a car", **fields}).params(checkpoint).num_frames


@pytest.mark.parametrize("rate", COMMON_RATES)
def test_every_frame_count_survives_upstreams_own_rule(rate):
    for frames in range(1, 7201):
        seconds = float(frames_to_seconds(frames, rate))
        assert int(seconds * rate) == frames
        assert abs(seconds - frames / rate) <= 1e-3 * seconds


@settings(max_examples=300)
@given(frames=st.integers(1, 7200), rate=RATES)
@example(frames=7200, rate=0.1)
@example(frames=29, rate=25)  # 1.16 s exactly, but 1.16 * 25 is 28.999...
def test_any_frame_count_and_rate_come_back_as_text_or_as_a_number(frames_of, frames, rate):
    seconds = frames_to_seconds(frames, rate)
    assert frames_of(seconds=seconds, fps=str(rate)) == frames
    assert frames_of(**json.loads(f'{{"seconds": {seconds}, "fps": {rate}}}')) == frames


@given(hundredths=st.integers(100, 6000), rate=st.sampled_from(COMMON_RATES[1:]))
@example(hundredths=400, rate=24)
@example(hundredths=820, rate=25)
def test_a_requests_seconds_are_truncated_as_upstream_does(frames_of, hundredths, rate):
    seconds = hundredths / 100
    assert frames_of(seconds=seconds, fps=rate) == int(seconds * rate)


def test_lengths_that_always_came_back_are_written_as_before():
    lengths = [frames_to_seconds(*clip) for clip in ((17, 12), (5, 5), (189, 24), (17, 24))]
    assert lengths == ["1.417", "1", "7.875", "0.708334"]


def test_seconds_cannot_pass_the_limit_on_frames(frames_of):
    with pytest.raises(vg.RequestError, match="Derived frame count is 7320, and the limit is 7200"):
        frames_of(seconds=61, fps=120)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the SDK marks its own video methods so
@settings(max_examples=6)
@given(frames=st.sampled_from(range(1, 34, 4)), rate=RATES)
@example(frames=17, rate=24)
@example(frames=29, rate=25)
@example(frames=17, rate=0.25)  # over a minute
def test_through_json_a_form_our_client_and_the_openai_sdk(server, frames, rate):
    job = server.post("/v1/videos", num_frames=frames, fps=rate, **CHEAP).json()
    again = {"seconds": job["seconds"], "fps": job["fps"], **CHEAP}
    form = {name: (None, str(value)) for name, value in again.items()}
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as sdk:
        seconds = sdk.videos.retrieve(job["id"]).seconds
        options = {"seconds": seconds, "extra_body": {"fps": job["fps"], **CHEAP}, "poll_interval_ms": 10}
        video = sdk.videos.create_and_poll(prompt="a car", **options)
        from_sdk = sdk.videos.download_content(video.id).read()
    clips = [
        from_sdk,
        server.post("/v1/videos/sync", **again).content,
        requests.post(f"{server.url}/v1/videos/sync", data={"prompt": "a car"}, files=form).content,
        server.client.video("a car", **again | {"seconds": float(job["seconds"])}).data,
    ]
    assert [len(safetensors.numpy.load(clip)["video"]) for clip in clips] == [frames] * 4
    assert video.seconds == job["seconds"]
