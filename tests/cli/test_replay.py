import io
import json

import av
import pytest
from PIL import Image
from typer.testing import CliRunner

import visualgen as vg
from tests.helpers import FIRST_FRAME, IMAGE, ROOT, file_bytes, run_cli
from visualgen.cli import app
from visualgen.models.cosmos3 import text as tokens
from visualgen.request.prompts import chat_turns
from visualgen.request.replay import read_original


@pytest.mark.slow
def test_a_served_clip_is_made_again_here_byte_for_byte(student_server, tmp_path):
    """Neither the server's attention recipe nor the length that was asked for is given again."""
    frame = tmp_path / "frame.bmp"
    frame.write_bytes(file_bytes(Image.open(FIRST_FRAME), "BMP"))
    clip = vg.Client(student_server.url).video("the car jumps \U0001f697", image=FIRST_FRAME, num_frames=7, fps=9)
    clip.save(tmp_path / "a.mp4")
    carried = json.loads(av.open(io.BytesIO(clip.data)).metadata["comment"])
    assert carried == clip.receipt | {"id": None, "created": None, "seconds": {}}
    replay = ["generate", "--replay", "a.mp4", "-o", "b.mp4"]
    assert "pass it as --image" in run_cli(*replay, cwd=tmp_path).stderr
    assert "is another" in run_cli(*replay, "--image", ROOT / "assets/gallery/02.png", cwd=tmp_path).stderr
    result = run_cli(*replay, "--image", FIRST_FRAME, cwd=tmp_path)
    assert (tmp_path / "b.mp4").read_bytes() == clip.data and "may differ" not in result.stderr, result.stderr


@pytest.mark.slow
def test_a_guided_still_is_made_again_and_another_kernel_is_named(
    teacher, teacher_server, student, student_server, tmp_path
):
    params = vg.VisualGenParams(num_inference_steps=3, negative_prompt="red", extra_params=IMAGE | {"flow_shift": 2})
    teacher.generate("a car", params).save(tmp_path / "a.png")
    run_cli("generate", "--replay", "a.png", "-o", "b.png", "--url", teacher_server.url, cwd=tmp_path)
    assert Image.open(tmp_path / "a.png").tobytes() == Image.open(tmp_path / "b.png").tobytes()
    receipt = student.generate("a car", vg.VisualGenParams(extra_params=IMAGE)).receipt
    (tmp_path / "r.json").write_text(json.dumps(receipt), encoding="utf-16")
    result = run_cli("generate", "--replay", "r.json", "-o", "c.png", "--url", student_server.url, cwd=tmp_path)
    assert "the attention kernel was 'sdpa' and is now 'int8-cpu" in result.stderr


def test_the_receipt_can_be_left_out(student, tmp_path):
    out = student.generate("a secret car", vg.VisualGenParams(num_frames=1))
    for name in ("a.png", "a.mp4"):
        assert b"secret" in out.save(tmp_path / name).read_bytes()
        assert b"secret" not in out.save(tmp_path / name, embed_receipt=False).read_bytes()
        with pytest.raises(vg.RequestError, match="holds no receipt"):
            read_original(tmp_path / name)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"visualgen": "9", "format": 2}', "has format 2"),
        (b'{"visualgen": "0", "format": 1, "model": null}', "written by the client"),
        (b'{"visualgen": "0", "format": 1, "model": 3}', "model: "),
        (b"\0\0\0\x18ftypisom", "could not be decoded"),
        (b"text", "not a recognized image"),
    ],
)
def test_what_cannot_be_replayed_says_why(tmp_path, content, message):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(vg.RequestError, match=message):
        read_original(tmp_path / "file")


def release_1_receipt(folder, **request):
    """A receipt as release 1 wrote it, of a 96x64 clip of 17 frames at 12 fps, with another request."""
    receipt = json.loads((ROOT / "tests/release_1/data/receipt.json").read_text())
    receipt["request"] |= request
    receipt["input_image"] = None
    (folder / "old.json").write_text(json.dumps(receipt))
    return receipt


# Each text is what release 1 gave the model.
@pytest.mark.parametrize(
    ("changes", "text"),
    [
        (
            {"prompt": '{"fps":30,"a":"a car"}'},
            '{"fps": 12.0, "a": "a car", "duration": "1s", "resolution": {"H": 64, "W": 96}, "aspect_ratio": "4,3"}',
        ),
        (
            {"prompt": "a car.\n", "use_duration_template": False},
            "a car. This video is of 64x96 resolution.",
        ),
        (
            {
                "prompt": '{"a":"a car","duration":"5s"}',
                "use_duration_template": False,
                "use_resolution_template": False,
            },
            '{"a": "a car"}',
        ),
    ],
)
def test_a_receipt_of_release_1_gives_the_model_the_text_that_it_read_then(tmp_path, monkeypatch, changes, text):
    monkeypatch.chdir(tmp_path)
    release_1_receipt(tmp_path, **changes)
    seen = []
    monkeypatch.setattr(tokens, "chat_turns", lambda text, *rest: seen.append(text) or chat_turns(text, *rest))
    for source in ("old.json", "again.mp4"):  # the replay's own receipt replays too
        result = CliRunner().invoke(app, ["generate", "--replay", source, "-o", "again.mp4"], catch_exceptions=False)
        assert "another rule" not in result.output
    assert seen == [text, text]


def test_so_does_its_negative_prompt(tmp_path):
    off = {"use_duration_template": False, "use_resolution_template": False}
    release_1_receipt(tmp_path, prompt="a car.", negative_prompt="blur", guidance_scale=2, **off)
    assert read_original(tmp_path / "old.json").fields()["negative_prompt"] == "blur."


def test_another_decoder_or_text_rule_is_named(tmp_path):
    receipt = release_1_receipt(tmp_path, prompt='{"fps": 30}')
    original = read_original(tmp_path / "old.json")
    assert list(original.differences(receipt)) == []
    tiled = receipt | {"kernels": receipt["kernels"] | {"vae": "tiled"}}
    assert list(original.differences(tiled)) == ["the VAE kernel was 'plain' and is now 'tiled', so pixels may differ"]
    (warning,) = original.differences(receipt | {"request": receipt["request"] | {"text_rule": 2}})
    assert "by another rule" in warning
