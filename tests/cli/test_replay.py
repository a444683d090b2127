import io
import json

import av
import pytest
from PIL import Image

import visualgen as vg
from tests.helpers import FIRST_FRAME, IMAGE, ROOT, file_bytes, run_cli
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
    assert "is another" in run_cli(*replay, "--image", ROOT / "assets/gallery/contact_sheet.png", cwd=tmp_path).stderr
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
