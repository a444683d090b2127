import base64
import dataclasses
import re

import numpy as np
import pytest

import visualgen as vg
from tests.helpers import FIRST_FRAME, IMAGE, copy_model, edit_json, file_bytes
from visualgen.checkpoint.reader import open_checkpoint
from visualgen.config import ParallelConfig
from visualgen.request.prompts import default_negative_prompt, read_prompt, system_prompt
from visualgen.request.resolve import resolve

FRAME = vg.MediaRef(str(FIRST_FRAME), "path")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The pocket models, and their JSON files dressed as the published ones."""
    found = {name: open_checkpoint(name) for name in ("pocket", "pocket-4step")}
    for name, source in (("base", "pocket"), ("distilled", "pocket-4step"), ("edge", "pocket")):
        folder = copy_model(source, tmp_path_factory.mktemp(name))
        (folder / "visualgen.json").unlink()
        edit_json(folder / "vae/config.json", scale_factor_spatial=16)
        edit_json(folder / "transformer/config.json", hidden_act="relu2" if name == "edge" else "silu")
        found[name] = open_checkpoint(folder)
    return found


@pytest.fixture
def plan(models):
    return lambda model="base", prompt="A car.", **fields: resolve(prompt, vg.VisualGenParams(**fields), models[model])


@pytest.mark.parametrize(
    ("model", "extras", "wanted"),
    [
        ("base", {}, (1280, 720, 189, 24, 35, 6, (0, 1000), 5)),
        ("base", IMAGE, (1024, 1024, 1, 24, 50, 7, (400, 1000), 3)),
        ("edge", {}, (832, 480, 121, 24, 50, 5, (0, 1000), 3)),
        ("edge", IMAGE, (640, 640, 1, 24, 50, 4, (0, 1000), 3)),
        ("distilled", {}, (1280, 720, 189, 24, 4, 1, (0, 1000), 1)),
        ("distilled", IMAGE, (1024, 1024, 1, 24, 4, 1, (0, 1000), 1)),
    ],
)
def test_upstreams_defaults(plan, model, extras, wanted):
    got = plan(model, extra_params=extras)
    assert dataclasses.astuple(got)[3:6] + dataclasses.astuple(got)[7:12] == wanted
    assert got.max_sequence_length == 4096 and not got.warnings


def test_a_missing_seed_is_drawn_and_zero_is_a_seed(plan):
    assert plan().seed != plan().seed and plan(seed=0).seed == 0


def test_a_one_frame_video_keeps_the_video_defaults(plan):
    got = plan(num_frames=1)
    assert (got.num_inference_steps, got.negative_prompt) == (35, default_negative_prompt())
    assert got.prompt_text == "A car. This video is of 720x1280 resolution."


def test_plain_prompt_text(plan):
    tail = "The video is 7.9 seconds long and is of 24 FPS. This video is of 720x1280 resolution."
    got = plan(prompt="A car...", negative_prompt='{"a": 1}')
    assert (got.prompt_text, got.negative_text) == (f"A car. {tail}", f'{{"a": 1}}. {tail}')
    assert plan(extra_params=IMAGE).prompt_text == "A car. This image is of 1024x1024 resolution."
    assert plan(extra_params=IMAGE).negative_prompt == plan(negative_prompt="").negative_prompt == ""
    assert system_prompt("image") == "You are a helpful assistant who will generate images from a give prompt."


@pytest.mark.parametrize(
    ("model", "fields", "message"),
    [
        ("distilled", {"guidance_scale": 6}, "guidance_scale must be 1.0 or left unset (got 6.0)"),
        ("distilled", {"num_inference_steps": 35}, "num_inference_steps must be 4 or left unset (got 35)"),
        ("base", {"width": 1920, "height": 1080}, "multiples of 16 (got 1920x1080): try 1920x1072 or 1920x1088"),
        ("pocket", {"width": 1280, "height": 720}, "limit of pocket, which is 192x128 with 33 frames"),
        ("pocket", {"num_frames": 189}, "limit of pocket"),
        ("base", {"num_inference_steps": 501}, "500 at most"),
        ("base", {"guidance_scale": 1001}, "guidance_scale can be 1000 at most"),
        ("base", {"frame_rate": 121}, "frame_rate must be from 0.1 to 120"),
        ("base", {"max_sequence_length": 2}, "must be 3 or more"),
        ("base", {"num_images_per_prompt": 2}, "call once for each seed"),
        ("base", {"width": 8, "height": 16}, "(got 8x16): try 16x16"),
        ("base", {"image_reference": vg.MediaRef("a", "bytes")}, "the bytes format cannot hold str"),
        ("base", {"image_reference": vg.MediaRef(b"a", "path")}, "the path format cannot hold bytes"),
        ("base", {"image_reference": vg.MediaRef(b"\0\0\0\x18ftypisom", "bytes")}, "a video, not an image"),
        ("base", {"prompt": "a" * 100_001}, "the limit is 100,000"),
        ("base", {"prompt": "\ud800"}, "not valid Unicode"),
        ("base", {"extra_params": {"use_guardrail": None}}, "did you mean 'use_guardrails'"),
        ("base", {"extra_params": {"use_system_prompt": 1}}, "expected type bool"),
        ("base", {"extra_params": {"flow_shift": True}}, "expected type float"),
        ("base", {"extra_params": {"flow_shift": float("nan")}}, "out of range"),
        ("base", {"extra_params": {"output_type": "gif"}}, "out of range"),
        ("base", {"extra_params": {"enable_audio": True}}, "has no audio tower"),
        ("base", {"extra_params": {"action_mode": "policy"}}, "does not enable action_gen"),
        ("base", {"extra_params": {"depth": {}}}, "depth cannot be computed"),
        ("base", {"video_reference": FRAME}, "video_reference: the file is an image (PNG), not a video"),
        ("base", {"audio_reference": FRAME}, "audio_reference"),
        ("base", {"image_reference": [FRAME, FRAME]}, "one image"),
        ("base", {"image_reference": vg.MediaRef(b"", "bytes", "last_frame")}, "last_frame"),
        ("base", {"image_reference": FRAME, "extra_params": IMAGE}, "cannot edit"),
        ("base", {"image_reference": FRAME, "num_frames": 4}, "num_frames of 5 or more"),
        ("base", {"image_reference": vg.MediaRef("a!", "base64")}, "not valid base64"),
        ("base", {"image_reference": vg.MediaRef("absent.png", "path")}, "there is no file"),
    ],
)
def test_refusals(plan, model, fields, message):
    with pytest.raises(vg.RequestError, match=re.escape(message)):
        plan(model, **fields)


@pytest.mark.parametrize(
    ("model", "fields", "warning"),
    [
        ("base", {"num_frames": 96}, "lowered from 96 to 93"),
        ("base", {"prompt": '{"a": 1,}'}, "read as plain text"),
        ("base", {"num_frames": 9, "extra_params": IMAGE}, "num_frames has no effect"),
        (
            "base",
            {"image_reference": vg.MediaRef(file_bytes(np.zeros((90, 90, 3), np.uint8)), "bytes")},
            "44% of the 90x90",
        ),
        (
            "distilled",
            {"negative_prompt": "blur", "guidance_scale": 1, "num_inference_steps": 4},
            "negative_prompt has no effect",
        ),
        ("base", {"frame_rate": 9, "extra_params": IMAGE}, "frame_rate has no effect on an image"),
        ("base", {"extra_params": IMAGE | {"enable_audio": True}}, "enable_audio has no effect on an image"),
        ("base", {"negative_prompt": "blur", "guidance_scale": 1}, "no effect, as guidance_scale is 1.0"),
        ("distilled", {"extra_params": {"flow_shift": 3}}, "flow_shift has no effect"),
        ("pocket", {"width": 64}, "64x64 with 17 frames may look wrong"),
    ],
)
def test_nothing_is_changed_or_ignored_in_silence(plan, model, fields, warning):
    (got,) = plan(model, **fields).warnings
    assert warning in got


def test_every_problem_of_a_request_is_reported_at_once(plan):
    with pytest.raises(vg.RequestError) as caught:
        plan(width=100, num_inference_steps=501, extra_params={"flow_shift": "3", "output_type": "gif"})
    problems = str(caught.value).split("\n  - ")[1:]
    assert [problem.split()[0] for problem in problems] == [
        "extra_params.flow_shift:",
        "extra_params.output_type:",
        "num_inference_steps",
        "width",
    ]


@pytest.mark.parametrize(
    ("parallel", "message"),
    [
        ({"ulysses_size": 8}, "has 4 tokens, too few to share among 8 ranks"),
        ({"tp_size": 8, "tp_layout": "token_sharded"}, "too few to share among 8 ranks"),
        ({"tp_size": 8, "parallel_vae_size": 8}, "width must be 128 or more"),
    ],
)
def test_a_shape_too_small_for_the_ranks_is_refused(models, parallel, message):
    params = vg.VisualGenParams(width=32, height=32, num_frames=1)
    with pytest.raises(vg.RequestError, match=message):
        resolve("a car", params, models["base"], ParallelConfig(**parallel))


def test_every_way_to_pass_an_image_gives_the_same_plan(plan):
    data = FIRST_FRAME.read_bytes()
    text = base64.encodebytes(data).decode()
    references = [
        FRAME,
        vg.MediaRef(data, "bytes"),
        vg.MediaRef(text, "base64"),
        vg.MediaRef(f"data:image/png;base64,{text}", "base64"),
    ]
    assert len({plan("pocket", image_reference=reference).image.sha256 for reference in references}) == 1


def test_prompt_files(tmp_path):
    path = tmp_path / "prompt.json"
    path.write_text('{\r\n "b": "é", "a": 1\r\n}', encoding="utf-16")
    assert read_prompt(path) == '{"b":"\\u00e9","a":1}'
    path.write_text('{"a": 1,}')
    with pytest.raises(vg.RequestError, match=r"prompt\.json: .*line 1"):
        read_prompt(path)
