"""Which requests go to a company's proxy, where the key goes, and what a reverse proxy's replies become."""

import os
import socket
import subprocess

import pytest
import requests

import visualgen as vg
from tests.client.scripted import BAD_GATEWAY, IMAGE, MODELS, NGINX_PAGE, Reply, Scripted
from visualgen.client.addresses import is_this_machine
from visualgen.notebook import start_server
from visualgen.notebook.form_code import as_curl
from visualgen.notebook.form_requests import FormRequest

# Each of these reaches a server that listens on 127.0.0.1.
SPELLINGS = ["0.0.0.0", "0", "127.1", "2130706433", "0x7F.1", "0177.0.0.1", "LocalHost"]


@pytest.fixture
def proxy(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with Scripted(MODELS) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "intranet.invalid")
        yield proxy


@pytest.mark.parametrize("host", SPELLINGS)
def test_the_key_for_this_machine_does_not_go_to_the_proxy(proxy, host):
    with Scripted(MODELS) as server:
        vg.Client(f"http://{host}:{server.server_port}", api_key="key").models()
    assert server.seen[0].headers["authorization"] == "Bearer key" and not proxy.seen


def test_which_hosts_are_this_machine():
    local = ["[::]", "[::1]", "[0:0:0:0:0:0:0:1]", "[::FFFF:127.0.0.2]", "[::ffff:0:0]", "127.255.0.9", "127.0.0.1."]
    local += ["localhost.", "video.LOCALHOST", "a.b.localhost.", "user@localhost", socket.gethostname()]
    remote = ["localhost.example", "notlocalhost", "127.0.0.1.example", "localhost@example.org", "128.0.0.1", "1"]
    remote += ["192.0.2.1", "[2001:db8::1]", "[::ffff:192.0.2.1]", "bücher.example"]
    assert [host for host in local + remote if is_this_machine(f"http://{host}:8000")] == local


def test_another_machine_is_reached_through_the_proxy(proxy):
    assert vg.Client("http://gpu.invalid:8000/video/v1/").models() == ["a model"]
    assert proxy.seen[0].path == "http://gpu.invalid:8000/video/v1/models"


def test_each_redirect_takes_its_own_way_and_the_key_stays_behind(proxy, monkeypatch):
    monkeypatch.setenv("http_proxy", proxy.url.replace("//", "//user:password@"))
    with Scripted(Reply(307, "", {"Location": "http://other.invalid/v1/models"})) as server:
        proxy.script = [Reply(307, "", {"Location": f"http://0.0.0.0:{server.server_port}/"}), Reply(401, "who?")]
        with pytest.raises(vg.RequestError, match=r"redirected to 'http://other\.invalid.*key does not follow"):
            vg.Client("http://gpu.invalid", api_key="key").models()
    assert [request.headers["authorization"] for request in proxy.seen] == ["Bearer key", None]
    assert not {"Authorization", "Proxy-Authorization"} & set(server.seen[0].headers)


def test_a_redirect_within_the_server_keeps_the_key_over_netrc(tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("default login name password secret\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    with Scripted(Reply(308, "", {"Location": "/new"}), IMAGE) as server:
        vg.Client(server.url, api_key="key").image("a car")
    assert [(each.method, each.headers["authorization"]) for each in server.seen] == [("POST", "Bearer key")] * 2


def test_a_post_is_not_turned_into_a_get():
    moved = Reply(301, "", {"Location": "/login"})
    with Scripted(moved, MODELS) as server, pytest.raises(vg.ServerError, match=r"redirected to .*/login"):
        vg.Client(server.url).submit("a car")
    assert len(server.seen) == 1


def test_a_notebooks_own_requests_and_its_curl_go_direct(proxy, tmp_path):
    with Scripted(IMAGE) as local:
        url = f"http://0.0.0.0:{local.server_port}"
        script = as_curl(url, FormRequest("a car", 0, "image"), keyed=True)
        subprocess.run(["bash", "-c", script], cwd=tmp_path, check=True)
        server = start_server("pocket-4step", url=url, api_key="key")
        requests.get(f"{server.url}/health", headers=server.headers)
    start_server("pocket-4step", url="http://gpu.invalid")
    assert len(local.seen) == 2 and not proxy.seen
    assert os.environ["no_proxy"] == "intranet.invalid,0.0.0.0"


@pytest.mark.parametrize("ending", ["/video", "/video/", "/video/v1", "/video/v1/\n"])
def test_a_sub_path_is_kept(ending):
    with Scripted(IMAGE._replace(headers={"X-Receipt-Id": "r"}), Reply(404)) as server:
        vg.Client(server.url + ending).image("a car")
    assert [request.path for request in server.seen] == ["/video/v1/images/generations", "/video/v1/receipts/r"]


def test_a_url_with_a_query_is_refused():
    with pytest.raises(vg.ServerError, match="must look like"):
        vg.Client("http://localhost:8000/?token=1")


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (BAD_GATEWAY, "HTTP 502: 502 Bad Gateway (a web page, so a proxy or another site answered)"),
        (Reply(413, NGINX_PAGE.format("413 Too\n Large &amp; \x1b[2J")), r"HTTP 413: 413 Too Large & \x1b[2J (a web"),
        (Reply(403, "<!doctype html><style>" + "p {}" * 9999), "HTTP 403: Forbidden (a web page"),
        (Reply(200, NGINX_PAGE.format("Sign in")), "answered with no image: Sign in (a web page"),
        (Reply(504, "slow " * 9999), "HTTP 504: slow slow"),
        (Reply(500, {"message": "NaN"}, {"X-Request-Id": "abc"}), "NaN (request id abc)"),
        (Reply(503, {"message": "no room"}, {"X-Request-Id": "abc"}), "HTTP 503: no room (request id abc)"),
    ],
)
def test_a_failure_is_one_short_line(reply, message):
    with Scripted(reply) as server, pytest.raises(vg.VisualGenError) as caught:
        vg.Client(server.url).image("a car")
    text = str(caught.value)
    assert message in text and len(text) < 300 and text.isprintable() and "<" not in text
