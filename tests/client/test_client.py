import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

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


class Upstream(BaseHTTPRequestHandler):
    """Answers as trtllm-serve does: no receipt, and a bare 500."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.seen.append((self.headers["authorization"], body))
        blocked = body["prompt"] == "blocked"
        image = {"data": [{"b64_json": base64.b64encode(FIRST_FRAME.read_bytes()).decode()}]}
        self.send_response(500 if blocked else 200)
        self.end_headers()
        self.wfile.write(
            json.dumps({"object": "error", "message": "Image generation failed"} if blocked else image).encode()
        )


def test_against_upstream_the_client_keeps_its_own_receipt():
    with HTTPServer(("127.0.0.1", 0), Upstream) as server:
        server.seen = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        client = vg.Client(f"http://127.0.0.1:{server.server_port}", api_key="key")
        receipt = client.image("a car").receipt
        with pytest.raises(vg.GenerationError, match="guardrail"):
            client.image("blocked")
        server.shutdown()
    key, body = server.seen[0]
    assert key == "Bearer key" and body["extra_params"] == {"output_type": "image"}
    assert receipt["request"]["seed"] == body["seed"] and receipt["kernels"] is None
    with pytest.raises(vg.ServerError, match="cannot reach"):
        client.image("a car")
