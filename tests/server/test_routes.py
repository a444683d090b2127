import base64
import http.client
import io
import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import requests
import safetensors.torch
import torch
from PIL import Image

import visualgen as vg
from tests.helpers import FIRST_FRAME, IMAGE, INT8
from tests.server.stub import first_image
from visualgen.media.video import decode_video, encode_mp4

SYNC = "/v1/videos/sync"
IMAGES = "/v1/images/generations"
PNG = FIRST_FRAME.read_bytes()
BASE64 = base64.b64encode(PNG).decode()
CAR = {"prompt": "a red car", "seed": 0}


@pytest.fixture
def post(student_server):
    return lambda route, **options: requests.post(student_server.url + route, **options)


def receipt_of(reply):
    return requests.get(re.sub("/v1/.*", f"/v1/receipts/{reply.headers['x-receipt-id']}", reply.url)).json()


def test_health_and_models(student_server):
    health = requests.get(f"{student_server.url}/health")
    assert (health.status_code, health.content) == (200, b"")
    (model,) = requests.get(f"{student_server.url}/v1/models").json()["data"]
    assert (model["id"], model["object"]) == ("pocket-4step", "model")


def test_the_default_image_reply_is_a_url_to_the_engines_own_pixels(post):
    reply = post(IMAGES, json=CAR | {"negative_prompt": None, "size": "auto"})
    (item,) = reply.json()["data"]
    assert item | {"url": ""} == {"b64_json": None, "url": "", "path": None, "revised_prompt": "a red car"}
    assert reply.json()["size"] == "96x64" and re.search(r"/v1/images/image_[0-9a-f]{32}/content\?i=0$", item["url"])
    assert re.fullmatch(r"generation;dur=[\d.]+, denoise;dur=[\d.]+, total;dur=[\d.]+", reply.headers["server-timing"])
    with vg.VisualGen("pocket-4step", INT8) as engine:
        wanted = engine.generate("a red car", vg.VisualGenParams(seed=0, extra_params=IMAGE)).image[0]
    assert np.array_equal(Image.open(io.BytesIO(requests.get(item["url"]).content)), wanted)
    assert receipt_of(reply)["kernels"]["attention"].startswith("int8-cpu")


@pytest.mark.parametrize("format", ["webp", "jpeg"])
def test_image_formats(post, format):
    content = requests.get(first_image(post(IMAGES, json=CAR | {"format": format}))["url"])
    assert content.headers["content-type"] == f"image/{format}"
    assert Image.open(io.BytesIO(content.content)).format == format.upper()


def test_every_spelling_of_an_image_reference_gives_the_same_clip(post):
    typed = {"content": BASE64, "format": "base64", "role": "first_frame"}
    replies = [
        post(SYNC, json=CAR | {"image_reference": typed}),
        post(SYNC, json=CAR | {"image_reference": [typed]}),
        post(SYNC, json=CAR | {"input_reference": f"data:image/png;base64,{BASE64}"}),
        post(SYNC, data=CAR | {"size": "", "extra_params": "{}"}, files={"image_reference": PNG}),
        post(SYNC, data=CAR, files={"image_reference": (None, json.dumps(typed))}),
        post(
            "/v1/videos/generations",
            data=CAR | {"seed": [5, 0]},
            files={"input_reference": ("a.mp4", PNG, "video/mp4")},
        ),
    ]
    assert {reply.status_code for reply in replies} == {200} and len({reply.content for reply in replies}) == 1
    assert re.fullmatch(r'attachment; filename="video_[0-9a-f]{32}_0\.mp4"', replies[0].headers["content-disposition"])
    assert receipt_of(replies[0])["request"]["task"] == "image-to-video"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_parts_are_read_as_files_are(post, encoding):
    parts = {"prompt": '{"a": "é car"}', "extra_params": '{"use_system_prompt": false}', "num_frames": "1"}
    reply = post(SYNC, files={name: (None, text.encode(encoding)) for name, text in parts.items()})
    request = receipt_of(reply)["request"]
    assert (request["prompt"], request["use_system_prompt"]) == (parts["prompt"], False)


def test_seconds_sizes_and_idle_fields(post):
    reply = post(
        SYNC, json=CAR | {"seconds": 1.5, "fps": 8, "size": "96x64", "width": 64, "height": 32, "model": "other"}
    )
    assert decode_video(reply.content).shape == (9, 32, 64, 3)
    warnings = " ".join(receipt_of(reply)["warnings"])
    assert all(text in warnings for text in ("from 12 to 9", "size has no effect", "'other' was asked for"))


def upload(data, name="image_reference"):
    return {"data": CAR, "files": {name: data}}


def raw(data, kind="application/json"):
    return {"data": data, "headers": {"content-type": kind}}


BAD = [
    (SYNC, {"json": CAR | {"guidance_scale": 6.0}}, 400, "guidance_scale must be 1.0 or left unset (got 6.0)"),
    (SYNC, {"json": CAR | {"guidance_scale": 0}}, 422, "guidance_scale: "),
    (SYNC, {"json": CAR | {"use_guardrails": None}}, 422, "'use_guardrails'; it belongs in extra_params"),
    (SYNC, {"json": CAR | {"chunked": True}}, 422, "'chunked'; it belongs in extra_params"),
    (SYNC, {"json": CAR | {"flow_shift": 2, "extra_args": {"flow_shift": 3}}}, 422, "two spellings"),
    (SYNC, {"json": CAR | {"generate_sound": True}}, 400, "no audio tower"),
    (SYNC, {"json": CAR | {"image_reference": {"image_url": "http://127.0.0.1:1/a.png"}}}, 400, "no URLs"),
    (SYNC, raw("[" + "0," * 300_000 + "0]"), 413, "values at most"),
    (SYNC, {"files": [("prompt", (None, "a"))] * 200}, 413, "100 parts"),
    ("/v1/videos", {"json": CAR | {"guidance_scale": 6.0}}, 400, "distilled Cosmos3 checkpoint"),
    ("/v1/check/image", {"json": CAR | {"size": "100x64"}}, 400, "multiples of 8"),
    (SYNC, {"json": CAR | {"n": 1}}, 422, "Unknown request field 'n'"),
    (SYNC, {"json": CAR | {"width": 96}}, 422, "width and height must be sent together"),
    (SYNC, {"json": CAR | {"size": "96*64"}}, 422, "size: "),
    (SYNC, {"json": CAR | {"size": "100x64"}}, 400, "try 96x64 or 104x64"),
    (SYNC, {"json": CAR | {"seed": 2**64}}, 422, "seed: "),
    (SYNC, {"json": CAR | {"seed": True}}, 422, "seed: "),
    (SYNC, {"json": CAR | {"seconds": 0.01}}, 400, "Derived frame count"),
    (SYNC, {"json": CAR | {"fps": 8, "frame_rate": 9}}, 422, "one field"),
    (SYNC, {"json": CAR | {"fps": 1e-9}}, 400, "frame_rate must be from"),
    (SYNC, {"json": CAR | {"response_format": "url"}}, 422, "response_format"),
    (SYNC, {"json": CAR | {"response_format": "path"}}, 400, "--allow_path"),
    (SYNC, {"json": CAR | {"extra_params": IMAGE}}, 400, "/v1/images/generations"),
    (SYNC, {"json": CAR | {"image_reference": BASE64}}, 422, "bare string"),
    (SYNC, {"json": CAR | {"image_reference": {"content": str(FIRST_FRAME), "format": "path"}}}, 400, "no local paths"),
    (SYNC, {"json": CAR | {"input_reference": {"content": str(FIRST_FRAME), "format": "path"}}}, 400, "no local paths"),
    (SYNC, {"json": CAR | {"input_reference": "é"}}, 400, "not valid base64"),
    (SYNC, {"json": {"prompt": {"subjects": []}}}, 422, "prompt: "),
    (SYNC, {"json": {"prompt": "\ud800"}}, 400, "not valid Unicode"),
    (SYNC, {"json": {}}, 422, "prompt: Field required"),
    (SYNC, {"json": []}, 400, "must be a JSON object"),
    (SYNC, raw('{"prompt": '), 400, "must be a JSON object"),
    (SYNC, raw('{"prompt": "a", "fps": NaN}'), 422, "fps: "),
    (SYNC, raw("[" * 100_000), 400, "levels deep"),
    (SYNC, raw("junk", "multipart/form-data"), 400, "multipart body"),
    (SYNC, raw("junk", "multipart/form-data; boundary=x"), 400, "multipart body"),
    (
        SYNC,
        raw('--x\r\nContent-Disposition: form-data; name="prompt"\r\n\r\na', "multipart/form-data; boundary=x"),
        400,
        "cut short",
    ),
    (SYNC, raw("--x\r\n\r\na\r\n--x--", "multipart/form-data; boundary=x"), 400, "multipart body"),
    (SYNC, upload((None, b"driver\x92s"), "negative_prompt"), 400, "not valid UTF-8"),
    (SYNC, {"data": CAR}, 400, "Unsupported content-type"),
    (SYNC, upload(b""), 400, "not a recognized image"),
    (SYNC, upload(PNG[:300]), 400, "could not be decoded"),
    (SYNC, upload(encode_mp4(np.zeros((1, 16, 16, 3), np.uint8), 8)), 400, "send it as video_reference"),
    (SYNC, upload((None, "[1]"), "extra_params"), 400, "'extra_params' must be a JSON object string"),
    (SYNC, upload(b"blur", "negative_prompt"), 422, "must be a text part"),
    (IMAGES, {"json": CAR | {"n": 11}}, 422, "n: "),
    (IMAGES, {"json": CAR | {"background": "transparent"}}, 422, "'background'"),
    (IMAGES, upload(PNG), 400, "Unsupported content-type"),
    ("/v1/images/edits", {}, 501, "Image editing is not supported"),
    ("/v1/nothing", {}, 404, "/v1/nothing"),
]


@pytest.mark.parametrize(("route", "options", "status", "message"), BAD, ids=[case[3] for case in BAD])
def test_a_bad_request_names_its_cause_and_the_next_one_works(post, route, options, status, message):
    reply = post(route, **options)
    body = reply.json()
    assert (reply.status_code, body["code"], body["object"]) == (status, status, "error"), body
    assert message in body["message"] and body["error"]["message"] == body["message"]
    assert post(IMAGES, json=CAR).status_code == 200


def test_an_oversized_body_is_refused_before_it_is_sent(student_server):
    connection = http.client.HTTPConnection(student_server.url.removeprefix("http://"), timeout=30)
    connection.request("POST", SYNC, headers={"content-type": "application/json", "content-length": str(1 << 30)})
    assert connection.getresponse().status == 413
    connection.close()


def test_concurrent_requests_equal_serial_ones(student_server):
    def make(seed):
        return vg.Client(student_server.url).image("a robot", seed=seed).data

    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(make, range(6)))
    assert together == [make(seed) for seed in range(6)] and len(set(together)) == 6


def test_n_images_are_those_of_the_next_seeds_each_with_its_receipt(post):
    reply = post(IMAGES, json=CAR | {"n": 3, "seed": 2**64 - 1})
    alone = [first_image(post(IMAGES, json=CAR | {"seed": seed})) for seed in (2**64 - 1, 0, 1)]
    files = [[requests.get(item["url"]).content for item in items] for items in (reply.json()["data"], alone)]
    assert files[0] == files[1] and len(set(files[0])) == 3
    assert len(set(reply.headers["x-receipt-id"].split(", "))) == 3


def test_every_format_holds_the_same_clip(post):
    request = CAR | {"num_frames": 5, "fps": 8}
    replies = {format: post(SYNC, json=request | {"format": format}) for format in ("safetensors", "pt", "avi")}
    exact = safetensors.torch.load(replies["safetensors"].content)
    pickled = torch.load(io.BytesIO(replies["pt"].content))
    assert exact["video"].shape == (5, 64, 96, 3) and exact["video"].equal(pickled["video"])
    assert exact["frame_rate"] == pickled["frame_rate"] == 8
    assert replies["avi"].headers["content-type"] == "video/x-msvideo"
    error = decode_video(replies["avi"].content).astype(float) - exact["video"].numpy()
    assert np.abs(error).mean() < 3 and np.abs(error.mean(axis=(0, 1, 2))).max() < 1
    png, tensor = (first_image(post(IMAGES, json=CAR | {"format": name}))["url"] for name in ("png", "safetensors"))
    assert np.array_equal(
        Image.open(io.BytesIO(requests.get(png).content)), safetensors.torch.load(requests.get(tensor).content)["image"]
    )


def test_other_servers_spellings_mean_the_same(post):
    ours = post(
        SYNC, json=CAR | {"num_frames": 5, "input_reference": BASE64, "extra_params": {"use_guardrails": False}}
    )
    form = CAR | {
        "num_frames": 5,
        "flow_shift": "10.0",
        "generate_sound": "False",
        "extra_params": '{"guardrails": false}',
    }
    reference = json.dumps({"image_url": f"data:image/png;base64,{BASE64}"})
    theirs = post(SYNC, data=form, files={"image_reference": (None, reference)})
    assert np.array_equal(decode_video(ours.content), decode_video(theirs.content))
    assert receipt_of(theirs)["guardrail"] == [] and "flow_shift has no effect" in receipt_of(theirs)["warnings"][0]
    image = post(IMAGES, json=CAR | {"extra_args": {"use_system_prompt": False}, "output_format": "webp"})
    assert base64.b64decode(first_image(image)["b64_json"])[8:12] == b"WEBP"
    assert receipt_of(image)["request"]["use_system_prompt"] is False


def test_unknown_ids_are_not_found(student_server):
    for route in ("receipts/receipt_0", "images/image_0/content", "videos/video_0", "videos/video_0/content"):
        assert requests.get(f"{student_server.url}/v1/{route}").json()["type"] == "NotFoundError"
