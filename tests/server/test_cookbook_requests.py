"""The requests that NVIDIA's two trtllm-serve notebooks send, with their own prompts and image."""

import base64
import io
import json

import av
import numpy as np
import pytest
import requests
from PIL import Image

import visualgen as vg
from tests.server.stub import first_image
from visualgen.media.video import encode_mp4

FOUR = {"use_resolution_template": False, "use_duration_template": False, "use_guardrails": True, "enable_audio": False}
HEADERS = {"Authorization": "Bearer tensorrt_llm", "Accept": "video/mp4, video/x-msvideo, application/octet-stream"}
SYNC = "/v1/videos/sync"
ALIAS = "/v1/videos/generations"
IMAGES = "/v1/images/generations"

pytestmark = pytest.mark.slow


def compact(document):
    return json.dumps(document, separators=(",", ":"))


@pytest.fixture(scope="module")
def send(upstream, student_server, teacher_server):
    assets = upstream / "cosmos-assets"
    draping, driving, negative = (
        compact(json.loads((assets / f"{name}.json").read_text()))
        for name in ("robot_draping", "car_driving", "neg_prompt")
    )
    jpeg = ("frame.jpg", (assets / "humanoid_robot.jpg").read_bytes(), "image/jpeg")
    mp4 = ("clip.mp4", encode_mp4(np.zeros((5, 64, 96, 3), np.uint8), 24), "video/mp4")

    def send(name, full_size=False):
        frames = 189 if full_size else 17
        shared = {"size": "1280x720" if full_size else "96x64", "seed": 0, "max_sequence_length": 4096}
        clip = {"prompt": driving, "negative_prompt": negative, "num_frames": frames, "fps": 24, "seconds": frames / 24}
        base = {"num_inference_steps": 35, "guidance_scale": 6.0}
        extras = FOUR | {"use_system_prompt": False}
        video = clip | base | {"format": "mp4", "response_format": "file"}
        still = {
            "prompt": draping,
            "size": "1024x1024" if full_size else "96x64",
            "num_frames": 1,
            "fps": 8,
            "seconds": 1,
        }
        v2v = {"use_system_prompt": True, "condition_video_latent_indexes": [0, 1], "condition_video_keep": "first"}
        server, route, fields, extras, files = {
            "distilled t2i": (student_server, ALIAS, still, FOUR, None),
            "distilled i2v": (student_server, ALIAS, clip, FOUR, {"input_reference": jpeg}),
            "t2i": (
                teacher_server,
                IMAGES,
                base | {"prompt": draping, "format": "png", "response_format": "b64_json"},
                extras | {"output_type": "image"},
                None,
            ),
            "t2v": (teacher_server, SYNC, video, extras, None),
            "i2v": (teacher_server, SYNC, video, extras, {"image_reference": jpeg}),
            "sound": (teacher_server, SYNC, video, extras | {"enable_audio": True}, None),
            "v2v": (teacher_server, SYNC, video, extras | v2v, {"video_reference": mp4}),
        }[name]
        body = shared | fields | {"extra_params": compact(extras) if files else extras}
        return requests.post(
            server.url + route, headers=HEADERS, **({"data": body, "files": files} if files else {"json": body})
        )

    return send


@pytest.mark.parametrize(
    ("name", "frames", "fps"),
    [("distilled t2i", 1, 8), ("distilled i2v", 17, 24), ("t2v", 17, 24), ("i2v", 17, 24), ("v2v", 17, 24)],
)
def test_video_replies(send, name, frames, fps):
    reply = send(name)
    assert reply.status_code == 200, reply.text
    assert reply.headers["content-type"] == "video/mp4" and reply.content[4:8] == b"ftyp"
    with av.open(io.BytesIO(reply.content)) as container:
        stream = container.streams.video[0]
        assert (stream.codec_context.name, stream.width, stream.height, stream.frames, stream.average_rate) == (
            "h264",
            96,
            64,
            frames,
            fps,
        )


def test_the_image_reply(send):
    image = Image.open(io.BytesIO(base64.b64decode(first_image(send("t2i"))["b64_json"], validate=True)))
    assert (image.format, image.size) == ("PNG", (96, 64))


def test_sound_from_a_model_without_it_is_a_named_400(send):
    reply = send("sound")
    assert reply.status_code == 400 and "enable_audio: pocket has no audio tower" in reply.json()["message"]


@pytest.mark.parametrize("name", ["distilled t2i", "distilled i2v", "t2i", "t2v", "i2v", "sound", "v2v"])
def test_at_full_size_the_pocket_model_names_its_limit(send, name):
    reply = send(name, full_size=True)
    assert reply.status_code == 400 and "which is 192x128 with 33 frames" in reply.json()["message"]


def test_upstreams_text_to_image_config_starts_with_a_warning(upstream):
    with vg.serve("pocket-4step", config=upstream / "trtllm-configs/cosmos3-t2i-1gpu.yaml") as server:
        assert vg.Client(server.url).image("a car").pixels.shape == (64, 96, 3)
    assert "WARNING Skipping the warm-up shape [1024, 1024]" in server.logs
    assert "Distilled Cosmos3 checkpoint: fixed 4-step schedule [1.0, 0.9375, " in server.logs
