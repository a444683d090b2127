"""The client, the notebooks and a batch, against a strict stand-in for trtllm-serve."""

import hashlib
import json
import shutil

import nbclient
import nbformat
import pytest
from PIL import Image

import visualgen as vg
from tests.client.stand_in import StandIn
from tests.helpers import FIRST_FRAME, ROOT, file_bytes, run_cli


@pytest.fixture
def server(student):
    with StandIn(student) as server:
        yield server


def test_the_client_keeps_its_own_receipt(server):
    client = vg.Client(server.url, api_key="key")
    receipt = client.image({"subject": "a car"}).receipt
    key, body = server.seen[0]
    assert key == "Bearer key" and receipt["request"]["seed"] == body["seed"] and receipt["kernels"] is None
    clip = client.video("jump", image=FIRST_FRAME, num_frames=5)
    assert clip.receipt["input_image"]["sha256"] == hashlib.sha256(FIRST_FRAME.read_bytes()).hexdigest()
    server.has_ffmpeg = False
    clip = client.video("jump", image=file_bytes(Image.open(FIRST_FRAME), "WEBP"), num_frames=5)
    assert (clip.format, len(clip.frames)) == ("avi", 5) and client.health() and client.models()


def test_its_errors(server, monkeypatch):
    monkeypatch.setattr("visualgen.client.retries.GAP_SECONDS", 0)
    client = vg.Client(server.url)
    with pytest.raises(vg.GenerationError, match="guardrail"):
        client.image("colour bleeding")
    with pytest.raises(vg.RequestError, match="Unknown request field 'flow_shift'"):
        client.video("a car", flow_shift=3)
    server.__exit__()
    with pytest.raises(vg.ServerError, match="cannot reach"):
        client.image("a car")


def test_its_jobs(server):
    client = vg.Client(server.url)
    seen = []
    job = client.submit("a car", num_frames=5, seed=4)
    clip = job.result(on_progress=lambda job: seen.append((job.status, job.progress)))
    assert seen == [("in_progress", None)] * 2 + [("completed", 100)] and clip.receipt["request"]["seed"] == 4
    assert client.job(job.id).result().data == clip.data
    with pytest.raises(vg.GenerationError, match=r"must be 1\.0"):
        client.submit("a car", guidance_scale=6.0).result()
    job.cancel()
    assert [each.status for each in client.jobs()] == ["failed"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["02_text_to_image", "03_image_to_video"])
def test_the_notebooks_run_against_it(server, name, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "assets", tmp_path / "assets")
    (tmp_path / "cookbooks").mkdir()
    monkeypatch.setenv("VISUALGEN_URL", server.url)
    nbclient.execute(nbformat.read(ROOT / f"cookbooks/{name}.ipynb", 4), cwd=str(tmp_path))
    assert len(server.seen) >= 5 and any((tmp_path / "outputs").iterdir())


def test_a_batch_runs_against_it(server, tmp_path):
    (tmp_path / "table.csv").write_text("prompt,num_frames\na car,5\ncolour bleeding,5\n")
    result = run_cli("batch", "table.csv", "--out", "out", "--url", server.url, cwd=tmp_path)
    made, blocked = map(json.loads, (tmp_path / "out/manifest.jsonl").read_text().splitlines())
    assert result.returncode == 1 and made["status"] == "done" and made["flags"] is not None
    assert blocked["status"] == "failed" and "guardrail" in blocked["error"]
