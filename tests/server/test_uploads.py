"""Videos that are damaged or too large, and the limits on what the server holds."""

import base64
import contextlib
import io
import json
import os
import urllib.error
import urllib.request

import numpy as np
import psutil
import pytest
import requests

import visualgen as vg
from tests.server.stub import frames_for
from visualgen.guardrail.policy import make_policy
from visualgen.media.video import encode_mp4
from visualgen.request.service import open_service
from visualgen.server import bodies, outputs
from visualgen.server.serving import MAX_HELD_BYTES, Serving
from visualgen.server.settings import Settings
from visualgen.server.storage import Storage
from visualgen.server.supervisor import Supervisor

ROUTES = ("/v1/videos/sync", "/v1/videos")
MP4 = encode_mp4(frames_for(0, 13), 12)
DAMAGED = {
    "truncated": MP4[: len(MP4) * 2 // 3],
    "not a recognized video": b"not a video at all",
    "is empty": b"",
}


@pytest.fixture(scope="module")
def service():
    return open_service("pocket", None, None, make_policy("off", None, False))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("cause", DAMAGED)
def test_a_damaged_video_is_named_and_the_next_request_works(server, route, cause):
    form = {"prompt": "a car", "num_inference_steps": 1}
    hint = json.dumps({"depth": {"control": "data:," + base64.b64encode(DAMAGED[cause]).decode()}})
    for name, files in {
        "video_reference": {"video_reference": DAMAGED[cause]},
        "extra_params.depth": {"extra_params": (None, hint)},
    }.items():
        reply = requests.post(server.url + route, data=form, files=files)
        assert reply.status_code == 400
        assert reply.json()["message"].startswith(f"{name}: ")
        assert cause in reply.json()["message"]
    assert requests.post(server.url + route, data=form, files={"video_reference": MP4}).ok


def test_damage_that_only_the_worker_finds_is_a_400_or_a_failed_job(server):
    reply = server.post("/v1/videos/sync", prompt="damaged video")
    assert (reply.status_code, reply.json()["message"]) == (400, "frame 70 could not be decoded")
    job = server.client.submit("damaged video", num_inference_steps=1)
    with pytest.raises(vg.VisualGenError, match="frame 70 could not be decoded"):
        job.result()
    assert server.get(f"/v1/videos/{job.id}").json()["error"]["code"] == "invalid_input"
    assert server.counts("workers_started_total") == 0


@pytest.mark.parametrize("route", ROUTES)
def test_a_client_that_closes_its_connections_gets_the_413(server, route):
    count = (bodies.MAX_TEXT_BYTES >> 20) + 1
    headers = {"content-type": "application/json", "content-length": str(count << 20)}
    request = urllib.request.Request(server.url + route, [bytes(1 << 20)] * count, headers)
    with pytest.raises(urllib.error.HTTPError) as caught:
        urllib.request.urlopen(request)
    with caught.value as reply:
        assert reply.status == 413
        assert "the limit of 128 MiB: send a large video as a file" in json.load(reply)["message"]
    assert server.post(route).ok


def test_a_large_hint_passes_through_the_disk_and_is_not_echoed(server):
    junk = base64.b64encode(os.urandom(bodies.MAX_BYTES_IN_MEMORY)).decode()
    for hint, cause in (({"control": junk}, "not a recognized video"), ([junk], "a hint is true")):
        reply = server.post("/v1/videos", extra_params={"depth": hint})
        assert cause in reply.json()["message"]
        assert len(reply.content) < 2000
    assert len(server.new_logs) < 2000
    assert {path.name for path in server.storage.iterdir()} == {"files", "media", "jobs.sqlite3", "jobs.sqlite3-wal"}


def test_refused_uploads_do_not_pile_up_in_memory(server):
    process = psutil.Process(server.process.pid)
    before = process.memory_info().rss
    for _ in range(8):
        reply = requests.post(
            f"{server.url}/v1/videos", data={"prompt": "a"}, files={"video_reference": bytes(40 << 20)}
        )
        assert reply.status_code == 400
        assert process.memory_info().rss - before < 150 << 20


def test_too_many_actions_are_refused_by_name(server):
    rows = np.zeros((30_000, 9)).tolist()
    replies = [
        server.post("/v1/videos", extra_params={"action": rows}),
        requests.post(f"{server.url}/v1/videos", files={"extra_params[action]": (None, json.dumps(rows))}),
    ]
    for reply in replies:
        assert reply.status_code == 413
        assert "extra_params.action" in reply.json()["message"]


def test_a_long_text_part_is_refused(monkeypatch):
    monkeypatch.setattr(bodies, "MAX_TEXT_BYTES", 10)
    form = requests.Request("POST", "http://localhost", files={"extra_params": (None, "{}" * 10)}).prepare()
    body = io.BytesIO()
    body.write(form.body)
    with pytest.raises(vg.RequestError, match=r"'extra_params' is larger than .* control_reference"):
        bodies.split_multipart(body, form.headers["content-type"].partition("=")[2].encode()).parse()


def test_open_requests_share_the_room_for_uploads(tmp_path, service):
    with contextlib.closing(Storage(tmp_path)) as storage:
        serving = Serving(service, Settings(), Supervisor(service, None, None), storage)
        with serving.reserve_place() as first, serving.reserve_place() as second:
            first(MAX_HELD_BYTES - 1)
            with pytest.raises(vg.RequestError, match="the queue is full, with 2 GiB of uploads") as caught:
                second(2)
            assert caught.value.status == 429
            with pytest.raises(vg.RequestError, match="inputs together") as caught:
                first(2)
            assert caught.value.status == 413
        with serving.reserve_place() as third:
            third(MAX_HELD_BYTES)


def test_chunks_that_would_not_fit_on_the_disk_are_refused_at_once(tmp_path, service, monkeypatch):
    plan = service.admit("a car", vg.VisualGenParams(num_frames=1000, extra_params={"chunked": True}))
    usage = outputs.shutil.disk_usage(tmp_path)
    monkeypatch.setattr(outputs.shutil, "disk_usage", lambda folder: usage._replace(free=1000 * 96 * 64 * 3 - 1))
    with pytest.raises(vg.ServerError, match=r"1,000 frames of 96x64 take .* a larger --storage"):
        outputs.check_room(plan, "mp4", tmp_path)
