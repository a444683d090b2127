import functools
import http.client
import shutil
import subprocess
import sys
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import pytest
import requests

import visualgen as vg
from tests.helpers import FIRST_FRAME, run_cli
from tests.server.stub import Process
from visualgen.server.settings import Settings

pytestmark = pytest.mark.slow  # each starts servers of its own

KEY = {"Authorization": "Bearer sesame"}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder with open/car.png and open-not/car.png, and the URL that serves it."""
    folder = tmp_path_factory.mktemp("site")
    for name in ("open", "open-not"):
        (folder / name / "inner").mkdir(parents=True)
        shutil.copy(FIRST_FRAME, folder / name / "car.png")
    (folder / "open/link.png").symlink_to(folder / "open-not/car.png")
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=folder)) as files:
        threading.Thread(target=files.serve_forever, daemon=True).start()
        yield folder, f"http://127.0.0.1:{files.server_port}"
        files.shutdown()


@pytest.fixture(scope="module")
def server(tmp_path_factory, site):
    flags = ("--allow_path", site[0] / "open", "--allow_url", f"{site[1]}/open")
    with Process(tmp_path_factory.mktemp("storage"), *flags) as server:
        yield server


def test_every_route_but_health_needs_the_key(tmp_path):
    with Process(tmp_path, "--api_key", "sesame") as server:
        paths = server.get("/openapi.json", headers=KEY).json()["paths"]
        routes = [(method, path) for path in paths for method in paths[path]] + [("get", "/docs"), ("get", "/nothing")]
        for headers in ({}, {"Authorization": "Bearer sesam\xe9"}, {"Authorization": "sesame"}):
            replies = {path: requests.request(method, server.url + path, headers=headers) for method, path in routes}
            assert [path for path, reply in replies.items() if reply.status_code != 401] == ["/health"]
        assert vg.Client(server.url, api_key="sesame").submit("a car", num_inference_steps=1).result()
        assert server.get("/version", headers=KEY | {"Host": "proxy.example"}).status_code == 200
    assert "sesame" not in server.logs and "Anyone who can reach" not in server.logs


def test_listening_widely_without_a_key_warns(tmp_path):
    with Process(tmp_path, "--host", "0.0.0.0") as server:
        assert "WARNING Anyone who can reach 0.0.0.0" in server.logs


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--api_key", ""], "not empty"),
        (["--allow_url", "host/frames"], "must look like"),
        (["--allow_path", "absent"], "no folder"),
    ],
)
def test_a_bad_setting_stops_the_start(flags, message):
    assert message in run_cli("serve", "pocket", "--port", 0, *flags).stderr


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

    for format, base in (("path", str(site[0])), ("url", site[1])):
        assert status(format, f"{base}/open/car.png") == "read"
        for outside in ("open-not/car.png", "open/../open-not/car.png"):
            assert "this server reads only" in status(format, f"{base}/{outside}")
    assert all("reads only" in status("path", f"{site[0]}/open/{name}") for name in ("link.png", "\0", "inner"))
    assert "reads only" in status("url", f"{site[1]}/open/%2e%2e/open-not/car.png")
    assert "redirects are not followed" in status("url", f"{site[1]}/open/inner")
    assert "answered 404" in status("url", f"{site[1]}/open/absent.png")


def test_path_replies_name_kept_files(server):
    image = server.post("/v1/images/generations", response_format="path").json()["data"][0]["path"]
    clip = server.post("/v1/videos/sync", response_format="path").json()["output_path"]
    assert Path(image).read_bytes()[:4] == b"\x89PNG" and Path(clip).read_bytes()[4:8] == b"ftyp"


def test_a_users_text_stays_out_of_headers_and_log_lines(server):
    text = "a\r\nX-Injected: 1\x1b[2J"
    replies = [server.post("/v1/videos/sync", prompt=text, model=text), server.get("/v1/videos/a%0d%0aX-Injected:%201")]
    replies.append(server.post("/v1/videos/sync", prompt=f"{text} a decapitated man"))
    assert [reply.status_code for reply in replies] == [200, 404, 400]
    assert not any("Injected" in str(reply.headers) for reply in replies)
    assert "\nX-Injected" not in server.logs and "\x1b" not in server.logs


def test_a_1_gb_upload_of_unstated_length_is_refused_without_being_held(server):
    process, sizes = psutil.Process(server.process.pid), []

    def chunks():
        for _ in range(1024):
            sizes.append(process.memory_info().rss)
            yield bytes(1 << 20)

    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    connection.request("POST", "/v1/videos", chunks(), {"content-type": "multipart/form-data; boundary=x"})
    assert connection.getresponse().status == 413 and max(sizes) - sizes[0] < 200 << 20
    connection.close()


def test_schemathesis_finds_no_server_error_and_no_reply_off_the_document(tmp_path):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    with Process(tmp_path / "storage", "--max_queue", 10_000, model="pocket-4step") as server:
        command = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            f"{server.url}/openapi.json",
            "--checks",
            checks,
        ]
        options = [
            "--seed",
            "0",
            "--max-examples",
            "50",
            "--suppress-health-check",
            "all",
            "--generation-database",
            "none",
        ]
        result = subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True, timeout=900)
        replies = server.get("/metrics").json()["replies_total"]
    assert result.returncode == 0, result.stdout[-6000:]
    assert replies["202"] and not [status for status in replies if status >= "500"] and "Traceback" not in server.logs
