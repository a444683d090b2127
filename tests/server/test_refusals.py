"""Requests that are within every limit, but huge or hostile. Each gets a short, clean refusal that names its cause."""

import base64
import io
import json

import openai
import pytest
import requests
from PIL import Image

from tests.server.stub import frames_for

CAR = {"prompt": "a car"}
MANY = {f"key_{number}": 1 for number in range(20_000)}
HOSTILE = "\x1b[2J\x9b\ud800" + "k" * 200_000
REFERENCE = {"content": "YQ==", "format": "base64"}

BODIES = [
    (MANY, 422, "Unknown request field 'key_0'"),
    ({"extra_params": MANY}, 400, "Unknown extra_params ['key_0'"),
    ({"extra_params": {"edge": MANY}}, 400, "extra_params.edge.key_0 is unknown"),
    ({"extra_params": {"edge": {"control": REFERENCE | MANY}}}, 400, "extra_params.edge.control.key_0"),
    ({"image_reference": REFERENCE | MANY}, 422, "image_reference.0.key_0 is unknown"),
    ({"input_reference": REFERENCE | MANY}, 422, "key_0 is unknown"),
    ({"image_reference": [REFERENCE] * 5000}, 422, "5,000 references"),
    ({HOSTILE: 1}, 422, "Unknown request field"),
    ({"extra_params": {HOSTILE: 1}}, 400, "Unknown extra_params"),
    ({"extra_params": {"edge": {HOSTILE: 1}}}, 400, "is unknown"),
    ({"extra_params": {HOSTILE: {"content": HOSTILE, "format": "path"}}}, 400, "--allow_path"),
    ({"extra_params": {"view_point": HOSTILE}}, 400, "extra_params.view_point"),
    ({"extra_params": {"resolution": "9" * 5000}}, 400, "256, 480, 704 or 720"),
    ({"extra_params": {"flow_shift": [[[[["k" * 80] * 6] * 6] * 6] * 6] * 6}}, 400, "expected type float"),
    ({"image_reference": REFERENCE | {HOSTILE: 1}}, 422, "a reference has content, format and role"),
    ({"image_reference": {"content": "http://127.0.0.1/" + "%41" * 10_000, "format": "url"}}, 400, "16,384 characters"),
    ({"num_inference_steps": 10**4000}, 400, "more than 100 digits"),
    ({"num_inference_steps": "9" * 4000}, 422, "num_inference_steps: the number has more than 100 digits"),
    ({"extra_params[edge][preset_edge_threshold]": "high"}, 422, "send extra_params as one JSON string"),
    ({"stream": HOSTILE}, 422, "images are sent whole"),
    ({"flow_shift": HOSTILE}, 400, "extra_params.flow_shift"),
    ({"x": [{"a": {"a": {"a": {"a": 1}}}}] * 51_000}, 413, "250,000 values at most"),
]


def assert_short_refusal(reply, status, cause):
    message = reply.json()["message"]
    assert reply.status_code == status, message
    assert cause in message
    assert len(message) < 1200  # far below the last defence, so the text was cut where it entered the message
    assert message.replace("\n", "").isprintable()


@pytest.mark.parametrize(("fields", "status", "cause"), BODIES, ids=range(len(BODIES)))
def test_a_huge_body_gets_a_short_refusal(server, fields, status, cause):
    assert_short_refusal(requests.post(f"{server.url}/v1/videos", json=CAR | fields), status, cause)


def test_the_parts_of_a_form_share_one_limit_on_values(server):
    def check(parts):
        form = {name: (None, text) for name, text in (CAR | parts).items()}
        return requests.post(f"{server.url}/v1/check/video", files=form)

    row = json.dumps([0] * 130_000)
    assert_short_refusal(check({"extra_params[a]": row, "extra_params[b]": row}), 413, "250,000 values at most")
    # A part is read as the list that it spells, however long.
    assert_short_refusal(check({"extra_params[action]": json.dumps([[0] * 500, ["a"]])}), 400, "action.1.0")


def test_ids_and_queries_are_not_repeated_whole(server):
    text = "%1B%5B2J" + "k" * 20_000
    for route in (f"/v1/videos/{text}", f"/v1/receipts/{text}", f"/{text}", f"/v1/videos?limit={text}"):
        message = server.get(route).json()["message"]
        assert len(message) < 1200 and message.isprintable()


@pytest.mark.parametrize(
    ("route", "fields", "advice"),
    [
        ("image", {"steps": 4}, "'steps'; did you mean 'num_inference_steps'?"),
        ("image", {"batch_size": 4}, "did you mean 'n'?"),
        ("video", {"duration": 4}, "did you mean 'seconds'?"),
        ("video", {"resolution": "720p"}, "did you mean 'size'?"),
        ("video", {"shift": 3}, "did you mean 'flow_shift', in extra_params?"),
        ("video", {"chunked": True}, "it belongs in extra_params"),
        ("video", {"extra_params": {"seed": 3}}, "'seed' belongs beside extra_params"),
        ("video", {"extra_params": {"cfg": 3}}, "did you mean 'guidance_scale', beside extra_params?"),
    ],
)
def test_another_tools_name_gets_our_field(server, route, fields, advice):
    assert advice in requests.post(f"{server.url}/v1/check/{route}", json=CAR | fields).json()["message"]


@pytest.fixture
def generate(server):
    sdk = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused")

    def generate(**options):
        fields = {"seed": 7, "num_inference_steps": 1}
        reply = sdk.images.generate(prompt="a car", response_format="b64_json", extra_body=fields, **options)
        return base64.b64decode(reply.data[0].b64_json)

    return generate


@pytest.mark.parametrize("format", ["jpeg", "webp"])
def test_output_compression_is_the_encoders_quality(generate, format):
    for asked, quality in ((0, 0), (40, 40), (None, 95)):
        wanted = io.BytesIO()
        Image.fromarray(frames_for(7, 1)[0]).save(wanted, format, quality=quality)
        assert generate(output_format=format, output_compression=asked) == wanted.getvalue()


def test_the_sdks_other_options_work_or_say_why_not(generate):
    assert generate(output_compression=100, quality="max", complexity="low", safety_identifier="a") == generate()
    for options, cause in (
        ({"output_compression": 50}, "png is lossless"),
        ({"output_format": "jpeg", "output_compression": 101}, "less than or equal to 100"),
        ({"background": "transparent"}, "opaque"),
        ({"moderation": "low"}, "use_guardrails"),
        ({"partial_images": 2}, "sent whole"),
    ):
        with pytest.raises(openai.APIStatusError, match=cause):
            generate(**options)
