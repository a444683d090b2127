"""The official SDK, unchanged."""

import base64

import openai
import pytest
import requests

import visualgen as vg
from tests.helpers import FIRST_FRAME

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # it marks its own video methods so


@pytest.fixture
def sdk(student_server):
    return openai.OpenAI(base_url=f"{student_server.url}/v1", api_key="unused")


def test_images(sdk, student_server):
    wanted = vg.Client(student_server.url).image("a red car", seed=1).data
    options = {"prompt": "a red car", "size": "96x64", "extra_body": {"seed": 0}}
    assert requests.get(sdk.images.generate(n=2, **options).data[1].url).content == wanted
    reply = sdk.images.generate(
        output_format="jpeg", response_format="b64_json", quality="high", stream=False, **options
    )
    assert base64.b64decode(reply.data[0].b64_json)[:2] == b"\xff\xd8"
    with pytest.raises(openai.BadRequestError, match="Text guardrail blocked prompt"):
        sdk.images.generate(prompt="a decapitated man")


def test_videos(sdk, student_server):
    extras = {"seed": 0, "fps": 5, "extra_params": {"use_system_prompt": False}}
    request = {"prompt": "the car jumps", "input_reference": FIRST_FRAME, "seconds": "1", "extra_body": extras}
    video = sdk.videos.create_and_poll(poll_interval_ms=20, **request)
    assert (video.status, video.progress, video.seconds, video.size, video.error) == (
        "completed",
        100,
        "1",
        "96x64",
        None,
    )
    wanted = vg.Client(student_server.url).video("the car jumps", image=FIRST_FRAME, seconds=1, **extras)
    assert sdk.videos.download_content(video.id).read() == wanted.data

    ids = [video.id, *(sdk.videos.create(**request).id for _ in range(2))]
    assert [each.id for each in sdk.videos.list(limit=2, order="desc")][:3] == ids[::-1]
    assert all(sdk.videos.delete(each.id).deleted for each in sdk.videos.list(limit=1))  # each page's cursor is gone
    assert sdk.videos.list().data == []
    with pytest.raises(openai.NotFoundError):
        sdk.videos.retrieve(video.id)
