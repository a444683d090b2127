import numpy as np
import pytest
from PIL import Image

import visualgen as vg
from tests.helpers import FIRST_FRAME, file_bytes


@pytest.fixture
def client(student_server):
    return vg.Client(f"{student_server.url}/v1/")


def test_results_save_and_show_themselves(client, tmp_path):
    image = client.image('a red car "><script>', seed=np.int64(1))
    clip = client.video({"action": "it moves right"}, image=image, seed=0)
    assert image.save(tmp_path / "new/a.png").read_bytes() == image.data
    assert Image.open(image.save(tmp_path / "a.jpg")).format == "JPEG"
    assert clip.frames.shape == (17, 64, 96, 3) and clip.receipt["prompt"]["understood"] == ["right"]
    assert "<script>" not in image._repr_html_() and clip._repr_html_().startswith('<video src="data:video/mp4')
    assert "understood no word" in client.image("a teapot")._repr_html_()
    assert client.health() and client.models() == ["pocket-4step"]


def test_every_kind_of_image_gives_the_same_clip(client):
    picture = Image.open(FIRST_FRAME)
    kinds = [FIRST_FRAME, str(FIRST_FRAME), picture, np.asarray(picture), file_bytes(picture, "BMP")]
    assert len({client.video("jump", image=kind, seed=0, num_frames=5).data for kind in kinds}) == 1


def test_mistakes(client):
    with pytest.raises(vg.RequestError, match="did you mean 'guidance_scale'") as caught:
        client.image("a car", guidance=2)
    assert caught.value.status == 422
    for image, message in (
        ("absent.png", "there is no file"),
        (np.zeros((4, 4, 3)), "must be uint8"),
        (b"", "not a recognized"),
    ):
        with pytest.raises(vg.RequestError, match=message):
            client.video("a car", image=image)
    with pytest.raises(vg.ServerError, match="must look like"):
        vg.Client("localhost:8000")


def test_a_job_gives_the_clip_that_a_request_gives(client):
    request = {"prompt": "the car jumps", "image": FIRST_FRAME, "seed": 3, "num_frames": 5}
    job = client.submit(**request)
    seen = []
    clip = job.result(on_progress=lambda job: seen.append(job.progress))
    assert clip.data == client.video(**request).data == client.job(job.id).result().data
    assert seen == sorted(seen) and seen[-1] == 100 and clip.receipt["request"]["seed"] == 3
    assert job.id in [each.id for each in client.jobs()]
    job.cancel()
    job.cancel()
    with pytest.raises(vg.RequestError, match="not found"):
        job.result()


def test_safetensors_gives_the_frames_without_loss(client):
    first, second = (client.video("a car", seed=0, num_frames=5, format=name) for name in ("safetensors", "mp4"))
    assert first.format == "safetensors" and 0 < np.abs(first.frames.astype(int) - second.frames).mean() < 3
    with pytest.raises(vg.RequestError, match="one image at a time"):
        client.image("a car", n=2)
