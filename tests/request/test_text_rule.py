"""The text that reaches Cosmos3, against worked examples of trtllm-serve's rule."""

import json

import pytest
import requests

import visualgen as vg
from tests.helpers import IMAGE, ROOT, copy_model
from visualgen.checkpoint.reader import open_checkpoint
from visualgen.request.resolve import resolve

OFF = {"use_duration_template": False, "use_resolution_template": False}
SENTENCES = "The video is 7.9 seconds long and is of 24 FPS. This video is of 720x1280 resolution."
SIZED = '{"a":"x","resolution":{"W":1280,"H":720},"aspect_ratio":"16,9"}'


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    """With the published defaults: 1280x720 for 189 frames at 24 fps, or a 1024x1024 image."""
    folder = copy_model("pocket", tmp_path_factory.mktemp("base"))
    (folder / "visualgen.json").unlink()
    checkpoint = open_checkpoint(folder)
    return lambda prompt, **fields: resolve(prompt, vg.VisualGenParams(**fields), checkpoint)


@pytest.mark.parametrize(
    ("prompt", "extras", "wanted"),
    [
        pytest.param("A red car...", {}, f"A red car. {SENTENCES}", id="example 1"),
        pytest.param("A red car", OFF, "A red car", id="example 2"),
        pytest.param('{"a":"x","duration":"5s","fps":30}', OFF, '{"a":"x","duration":"5s","fps":30}', id="example 3"),
        pytest.param(
            '{"a":"café","fps":30}',
            {},
            r'{"a": "caf\u00e9", "fps": 30, "duration": "7s", '
            '"resolution": {"H": 720, "W": 1280}, "aspect_ratio": "16,9"}',
            id="example 4",
        ),
        pytest.param(SIZED, IMAGE, SIZED, id="example 5"),
        pytest.param(
            "A car.\n",
            {"use_duration_template": False},
            "A car.. This video is of 720x1280 resolution.",
            id="example 8",
        ),
        (" A car. \n", OFF, " A car. \n"),
        (" A car .", {}, f"A car. {SENTENCES}"),
        ("A car", IMAGE | {"use_resolution_template": False}, "A car."),
        ('["a"]', {}, f'["a"]. {SENTENCES}'),
        ('{"a": 1,}', {}, f'{{"a": 1,}}. {SENTENCES}'),
        ('{"fps":null}', {"use_resolution_template": False}, '{"fps": null, "duration": "7s"}'),
        ("{}", {"use_resolution_template": False}, '{"duration": "7s", "fps": 24.0}'),
        ('{"fps":8}', IMAGE, '{"fps": 8, "resolution": {"H": 1024, "W": 1024}, "aspect_ratio": "1,1"}'),
    ],
)
def test_the_prompt(plan, prompt, extras, wanted):
    assert plan(prompt, extra_params=extras).prompt_text == wanted


@pytest.mark.parametrize(
    ("negative", "extras", "wanted"),
    [
        pytest.param('{"a":"blurry"}', {}, f'{{"a":"blurry"}}. {SENTENCES}', id="example 6"),
        pytest.param(None, IMAGE, "This image is of 1024x1024 resolution.", id="example 7"),
        ("", {}, SENTENCES),
        ("blurry \n", OFF, "blurry \n"),
    ],
)
def test_the_negative_prompt(plan, negative, extras, wanted):
    assert plan("A car", negative_prompt=negative, extra_params=extras).negative_text == wanted


@pytest.mark.parametrize(("width", "height", "ratio"), [(544, 736, "3,4"), (320, 256, "4,3"), (192, 320, "9,16")])
def test_the_aspect_ratio_is_the_nearest(plan, width, height, ratio):
    assert json.loads(plan("{}", width=width, height=height).prompt_text)["aspect_ratio"] == ratio


@pytest.mark.parametrize(
    ("stated", "extras", "warning"),
    [
        ({"fps": 30}, {}, "fps 30 where the request has 24.0"),
        ({"duration": "5s"}, OFF, "duration '5s' where the request has '7s'"),
        ({"duration": None}, {}, "duration None where"),
        ({"duration": "7s"}, IMAGE, "duration '7s' for one frame"),
        ({"resolution": {"W": 720, "H": 1280}}, {}, "where the request has {'H': 720, 'W': 1280}"),
        ({"aspect_ratio": "16,9"}, IMAGE, "aspect_ratio '16,9' where the request has '1,1'"),
        ({"prompt": "a car", "seed": 1}, {}, "looks like a whole request, with the keys ['prompt', 'seed']"),
    ],
)
def test_a_json_prompt_at_odds_with_its_request_gets_a_warning(plan, stated, extras, warning):
    (got,) = plan(json.dumps(stated), extra_params=extras).warnings
    assert warning in got


@pytest.mark.parametrize("duration", ["7s", "0:08", "7.9 seconds", 8])
def test_one_that_agrees_gets_none(plan, duration):
    stated = {"resolution": {"W": 1280, "H": 720}, "aspect_ratio": "16,9", "duration": duration, "fps": 24}
    assert plan(json.dumps(stated)).warnings == ()


@pytest.mark.parametrize("name", ["blue_robot", "drive", "rockfall"])
def test_our_prompts_state_the_size_of_whichever_model_runs_them(plan, name):
    got = plan((ROOT / f"assets/prompts/{name}.json").read_text())
    assert json.loads(got.prompt_text)["resolution"] == {"H": 720, "W": 1280}
    assert got.warnings == ()


def test_the_engine_gives_that_text_to_its_tokenizer(teacher, monkeypatch):
    tokenizer = teacher._executor.pipeline.tokenizer
    apply = tokenizer.apply_chat_template
    seen = []

    def record(turns, **options):
        seen.append(turns[-1]["content"])
        return apply(turns, **options)

    monkeypatch.setattr(tokenizer, "apply_chat_template", record)
    prompt = '{ "a":"a café, a car" , "fps":30 }\n'
    params = vg.VisualGenParams(negative_prompt=" red\n", num_inference_steps=1, extra_params=IMAGE | OFF)
    teacher.generate(prompt, params)
    assert seen == [prompt, " red\n"]


@pytest.mark.slow
def test_neither_the_client_nor_the_server_touches_a_prompt(student_server):
    prompt = " a café.\n a car. \n"
    assert vg.Client(student_server.url).image(prompt, extra_params=OFF).receipt["request"]["prompt"] == prompt
    form = {"prompt": (None, prompt), "num_frames": (None, "1"), "extra_params": (None, json.dumps(OFF))}
    reply = requests.post(f"{student_server.url}/v1/videos/sync", files=form)
    receipt = requests.get(f"{student_server.url}/v1/receipts/{reply.headers['X-Receipt-Id']}").json()
    assert receipt["request"]["prompt"] == prompt
