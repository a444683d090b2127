import asyncio
import dataclasses
import http.client
import io
import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import requests
from fastapi import Request
from pydantic import BaseModel

import visualgen as vg
from tests.helpers import run_cli, wait_until
from tests.server.stub import Process, first_image
from visualgen.server import bodies
from visualgen.server.allow_lists import check_references
from visualgen.server.settings import Settings
from visualgen.server.wire import VideoBody

KEY = {"Authorization": "Bearer sesame"}
# Where a request can hold a reference: the name that a refusal gives, and the fields that put one there.
PLACES = {
    "image_reference": lambda reference: {"image_reference": reference},
    "video_reference": lambda reference: {"video_reference": reference},
    "audio_reference": lambda reference: {"audio_reference": [{"content": "", "format": "base64"}, reference]},
    "input_reference": lambda reference: {"input_reference": reference},
    "extra_params.edge": lambda reference: {"extra_params": {"edge": reference}},
    "extra_params.depth.control": lambda reference: {"extra_params": {"depth": {"control": reference}}},
    "extra_params.wsm.control_path": lambda reference: {
        "extra_params": {"wsm": {"control_path": reference["content"]}}
    },
    "extra_params.blur.control_path": lambda reference: {"extra_params": {"blur": reference["content"]}},
    "extra_params.seg.control": lambda reference: {"extra_args": {"seg": [{"control": [reference]}]}},
}


def test_every_route_but_the_probes_and_the_pages_needs_the_key(tmp_path):
    with Process(tmp_path, "--api_key", "sesame") as server:
        paths = server.get("/openapi.json", headers=KEY).json()["paths"]
        routes = [(method, path) for path in paths for method in paths[path]] + [("get", "/docs"), ("get", "/nothing")]
        for headers in ({}, {"Authorization": "Bearer sesam\xe9"}, {"Authorization": "sesame"}):
            replies = {path: requests.request(method, server.url + path, headers=headers) for method, path in routes}
            let_in = [path for path, reply in replies.items() if reply.status_code != 401]
            assert let_in == ["/health", "/health/live", "/docs"]
        assert vg.Client(server.url, api_key="sesame").submit("a car", num_inference_steps=1).result()
        assert server.get("/version", headers=KEY | {"Host": "proxy.example"}).status_code == 200
    assert "sesame" not in server.logs and "Anyone who can reach" not in server.logs


def test_listening_widely_without_a_key_warns_and_the_server_ends_with_its_input(tmp_path):
    with Process(tmp_path, "--host", "0.0.0.0") as server:
        assert "WARNING Anyone who can reach 0.0.0.0" in server.logs
        worker = server.worker
        server.process.stdin.close()  # as when the process that called vg.serve dies
        assert server.process.wait(60) == 0
        assert not worker.is_running()


def test_an_empty_key_stops_the_start():
    assert "not empty" in run_cli("serve", "pocket", "--port", 0, "--api_key", "").stderr


def test_settings_that_make_no_sense_are_refused(monkeypatch, tmp_path):
    with pytest.raises(vg.ServerError, match="--retention_hours must be above 0"):
        Settings(retention_hours=0)
    with pytest.raises(vg.ServerError, match="--allow_url must look like"):
        Settings(allowed_urls=("host/frames",))
    with pytest.raises(vg.ServerError, match="--allow_path: there is no folder"):
        Settings(allowed_paths=(tmp_path / "absent",))
    monkeypatch.setenv("TRTLLM_DISALLOW_LOCAL_MEDIA_PATH", "1")
    with pytest.raises(vg.ServerError, match="conflicts with --allow_path"):
        Settings(allowed_paths=(tmp_path,))


def test_the_default_storage_is_one_for_each_port(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    assert Settings().storage_folder() == tmp_path / "visualgen/port-8000" and not Settings(port=0).storage_folder()
    monkeypatch.setenv("TRTLLM_MEDIA_STORAGE_PATH", str(tmp_path))
    assert Settings(port=1).storage_folder() == tmp_path / "port-1"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://127.0.0.1:8888"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "image"}, 403),
        ({"Host": "rebound.example"}, 403),
        ({"Host": "["}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 200),
        ({"Host": "localhost:9000", "Origin": "http://localhost:9000"}, 200),
    ],
)
def test_other_sites_are_refused(server, headers, status):
    reply = server.get("/v1/videos", headers=headers)
    assert reply.status_code == status and "access-control-allow-origin" not in reply.headers


def test_references_stay_within_what_is_allowed(server, site):
    def status(format, content):
        reply = server.post("/v1/check/video", image_reference={"format": format, "content": content})
        return reply.json().get("message", "read")

    for format, base in (("path", site.folder), ("url", site.url)):
        assert status(format, f"{base}/open/car.png") == "read"
        for outside in ("open-not/car.png", "open/../open-not/car.png"):
            assert "this server reads only" in status(format, f"{base}/{outside}")
    assert all("reads only" in status("path", f"{site.folder}/open/{name}") for name in ("link.png", "\0", "inner"))
    assert "reads only" in status("url", f"{site.url}/open/%2e%2e/open-not/car.png")
    assert "redirects are not followed" in status("url", f"{site.url}/open/inner")
    assert "answered 404" in status("url", f"{site.url}/open/absent.png")


@pytest.mark.parametrize("format", ["path", "url"])
@pytest.mark.parametrize("name", PLACES)
def test_a_reference_is_checked_wherever_it_stands_before_anything_is_read(server, site, name, format):
    base = site.folder if format == "path" else site.url
    good_image = {"image_reference": {"format": "url", "content": f"{site.url}/open/car.png"}}
    fields = good_image | PLACES[name]({"format": format, "content": f"{base}/open-not/car.png"})
    form = {field: (None, json.dumps(value)) for field, value in fields.items()}
    site.asked.clear()
    replies = [server.post(route, **fields) for route in ("/v1/videos", "/v1/videos/sync", "/v1/check/video")]
    replies.append(requests.post(f"{server.url}/v1/videos", data={"prompt": "a car"}, files=form))
    if name.startswith("extra_params"):
        del fields["image_reference"]
        replies.append(server.post("/v1/images/generations", **fields))
    for reply in replies:
        assert reply.status_code == 400
        assert reply.json()["message"].startswith(f"{name} '")
        assert "this server reads only" in reply.json()["message"]
    assert site.asked == []

    allowed = PLACES[name]({"format": format, "content": f"{base}/open/car.png"})
    assert "this server reads" not in server.post("/v1/check/video", **allowed).text


def test_a_new_media_field_is_checked_without_a_new_line(tmp_path):
    @dataclasses.dataclass
    class Hint:
        control: vg.MediaRef

    class Views(BaseModel):
        by_camera: dict[str, tuple[vg.MediaRef, ...]]

    class LaterBody(VideoBody):
        mask: vg.MediaRef | None = None
        hints: tuple[Hint, ...] = ()
        views: Views | None = None

    reference = {"format": "path", "content": str(tmp_path / "a.png")}
    places = {
        "mask": {"mask": reference},
        "hints.control": {"hints": [{"control": reference}]},
        "views.by_camera.front": {"views": {"by_camera": {"front": [reference]}}},
    }
    for name, fields in places.items():
        body = LaterBody.model_validate({"prompt": "a car", **fields})
        with pytest.raises(vg.RequestError, match=f"^{name} .* reads no local paths"):
            check_references(body, Settings())
        check_references(body, Settings(allowed_paths=(tmp_path,)))


@pytest.mark.parametrize(
    "hint",
    [
        {"format": "path", "content": "\ud800"},
        {"format": "path", "content": ""},
        {"format": "path", "content": None},
        {"format": ["path"], "content": "a.png"},
        {"\x1b" * 10_000: {"format": "url", "content": "a.png"}},
    ],
)
def test_a_malformed_nested_reference_gets_a_short_refusal(server, hint):
    reply = server.post("/v1/check/video", extra_params={"edge": hint})
    assert reply.status_code == 400
    assert len(reply.json()["message"]) < 1000
    assert "\x1b" not in reply.json()["message"]


def test_path_replies_name_kept_files(server):
    image = first_image(server.post("/v1/images/generations", response_format="path"))["path"]
    clip = server.post("/v1/videos/sync", response_format="path").json()["output_path"]
    assert Path(image).read_bytes()[:4] == b"\x89PNG" and Path(clip).read_bytes()[4:8] == b"ftyp"
    job = server.client.job(server.post("/v1/videos", response_format="path").json()["id"])
    wait_until(lambda: job.refresh().status == "completed")
    assert Path(server.get(f"/v1/videos/{job.id}/content").json()["output_path"]).read_bytes()[4:8] == b"ftyp"


def test_a_users_text_stays_out_of_headers_and_log_lines(server):
    text = "a\r\nX-Injected: 1\x1b[2J"
    replies = [server.post("/v1/videos/sync", prompt=text, model=text), server.get("/v1/videos/a%0d%0aX-Injected:%201")]
    replies.append(server.post("/v1/videos/sync", prompt=f"{text} a decapitated man"))
    assert [reply.status_code for reply in replies] == [200, 404, 400]
    assert not any("Injected" in str(reply.headers) for reply in replies)
    assert "\nX-Injected" not in server.logs and "\x1b" not in server.logs


def test_a_1_gb_upload_of_unstated_length_is_refused_without_being_held(server):
    process = psutil.Process(server.process.pid)
    sizes = []

    def chunks():
        for _ in range(1024):
            sizes.append(process.memory_info().rss)
            yield bytes(1 << 20)

    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    connection.request("POST", "/v1/videos", chunks(), {"content-type": "multipart/form-data; boundary=x"})
    assert connection.getresponse().status == 413 and max(sizes) - sizes[0] < 200 << 20
    connection.close()


@pytest.mark.parametrize(("hangs_up", "status", "message"), [(False, 408, "no more of"), (True, 400, "closed before")])
def test_an_upload_that_stalls_or_breaks_off_is_refused(monkeypatch, hangs_up, status, message):
    async def receive():
        if not hangs_up:
            await asyncio.Event().wait()
        return {"type": "http.disconnect"}

    monkeypatch.setattr(bodies, "MAX_SILENCE_SECONDS", 0.01)
    request = Request({"type": "http", "headers": []}, receive)
    with pytest.raises(vg.RequestError, match=message) as caught:
        asyncio.run(bodies.read_body(request, "application/json", io.BytesIO(), hold=print))
    assert caught.value.status == status


@pytest.mark.slow
def test_schemathesis_finds_no_server_error_and_no_reply_off_the_document(tmp_path):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    with Process(tmp_path / "storage", "--max_queue", 10_000, model="pocket-4step") as server:
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
        options = ["--checks", checks, "--seed", "0", "--max-examples", "50"]
        options += ["--suppress-health-check", "all", "--generation-database", "none"]
        result = subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True, timeout=900)
        replies = server.get("/metrics").json()["replies_total"]
    assert result.returncode == 0, result.stdout[-6000:]
    assert replies["202"] and not [status for status in replies if status >= "500"] and "Traceback" not in server.logs
