"""What a reverse proxy's path and headers do to a request. test_behind_nginx.py has a real proxy."""

import asyncio
import json

import pytest
import requests
from fastapi import FastAPI, Request

import visualgen as vg
from tests.server.stub import first_image
from visualgen.server.access import AccessMiddleware
from visualgen.server.proxies import BehindProxy, public_url
from visualgen.server.settings import Settings

ROUTES = ("/", "/docs", "/health", "/health/live", "/v1/models", "/v1/videos", "/v1/videos/{id}")
PUBLIC = {"X-Forwarded-Host": "example.com", "X-Forwarded-Proto": "https"}


def build(root_path="", api_key=None):
    """The two middlewares, around routes that say which of them was reached, and at what address."""
    app = FastAPI(docs_url=None)

    async def echo(request: Request):
        return {"route": request.scope["route"].path, "url": public_url(request), "client": request.client.host}

    for route in ROUTES:
        app.get(route)(echo)
    return BehindProxy(AccessMiddleware(app, api_key, loopback=True), root_path, ROUTES)


def ask(app, path, headers=None, peer="127.0.0.1"):
    """Call the app as uvicorn would, with no socket, and return its JSON with the status."""
    headers = {"Host": "127.0.0.1:8000"} | (headers or {})
    scope = {"type": "http", "method": "GET", "scheme": "http", "path": path, "root_path": "", "query_string": b""}
    scope["headers"] = [(name.lower().encode(), value.encode("latin-1")) for name, value in headers.items()]
    scope["client"] = (peer, 1234)
    sent = []

    async def send(message):
        sent.append(message)

    asyncio.run(app(scope, None, send))
    return json.loads(sent[1]["body"] or "{}") | {"status": sent[0]["status"]}


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ("", ""),
        ("/", ""),
        ("video", "/video"),
        ("/a/b/", "/a/b"),
        ("/user/a%40b.c/8000", "/user/a@b.c/8000"),
        ("/vidéo", "/vidéo"),
    ],
)
def test_a_root_path_has_one_spelling(given, kept):
    assert Settings(root_path=given).root_path == kept


@pytest.mark.parametrize(
    "given",
    ["https://example.com/video", "//example.com", "/a//b", "/a/../b", "/a?b", "/a\nb", "/a%2525", "/<"],
)
def test_a_root_path_that_is_no_plain_path_is_refused(given):
    with pytest.raises(vg.ServerError, match="--root_path must be a path such as /video"):
        Settings(root_path=given)


@pytest.mark.parametrize("prefix", ["/video", "/a/b", "/v", "/v1", "/v1/videos", "/health", "/health/live", "/docs"])
@pytest.mark.parametrize("told_by", ["flag", "header"])
def test_each_route_is_reached_with_or_without_the_prefix_and_keeps_its_need_for_the_key(prefix, told_by):
    app = build(prefix if told_by == "flag" else "", api_key="sesame")
    headers = {"X-Forwarded-Prefix": prefix} if told_by == "header" else {}
    for route in ROUTES:
        for path in (route, prefix + route):
            reply = ask(app, path, headers | {"Authorization": "Bearer sesame"})
            assert (reply["route"], reply["url"]) == (route, f"http://127.0.0.1:8000{prefix}")
            assert ask(app, path, headers)["status"] == (401 if route.startswith("/v1") else 200)


@pytest.mark.parametrize(
    ("headers", "url"),
    [
        (PUBLIC, "https://example.com"),
        (PUBLIC | {"X-Forwarded-Port": "443"}, "https://example.com"),
        (PUBLIC | {"X-Forwarded-Port": "8443"}, "https://example.com:8443"),
        (PUBLIC | {"X-Forwarded-Host": "example.com:8443", "X-Forwarded-Port": "443"}, "https://example.com:8443"),
        ({"Host": "localhost", "X-Forwarded-Port": "8080"}, "http://localhost:8080"),
        ({"X-Forwarded-Host": "[::1]:81"}, "http://[::1]:81"),
        ({"X-Forwarded-Host": "example.com, inner", "X-Forwarded-Proto": "HTTPS, http"}, "https://example.com"),
        ({"X-Forwarded-Prefix": "/user/jo%20o%27brien"}, "http://127.0.0.1:8000/user/jo%20o%27brien"),
        ({"X-Forwarded-Prefix": "/a/, /vid%C3%A9o"}, "http://127.0.0.1:8000/a/vid%C3%A9o"),
        ({"Forwarded": 'for="[::1]:5";Host="example.com:81";proto=https, host=inner'}, "https://example.com:81"),
        (PUBLIC | {"Forwarded": "host=other;proto=http"}, "https://example.com"),
    ],
)
def test_a_proxys_headers_give_the_address(headers, url):
    assert ask(build(), "/v1/models", headers)["url"] == url


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("X-Forwarded-Host", "example.com/path"),
        ("X-Forwarded-Host", "a@example.com"),
        ("X-Forwarded-Host", "\xe9"),
        ("X-Forwarded-Port", "65536"),
        ("X-Forwarded-Port", "\xb2"),
        ("X-Forwarded-Proto", "javascript"),
        ("X-Forwarded-Prefix", "//example.com"),
        ("X-Forwarded-Prefix", "/a" * 600),
    ],
    ids=lambda value: value[:20],
)
def test_a_header_that_makes_no_sense_is_refused_by_name(name, value):
    reply = ask(build(), "/v1/models", {name: value})
    assert reply["status"] == 400 and name in reply["message"] and len(reply["message"]) < 400


def test_headers_count_only_from_a_trusted_address(monkeypatch, caplog):
    headers = PUBLIC | {"X-Forwarded-Prefix": "/video", "X-Forwarded-For": "192.0.2.7"}
    app = build()
    for _ in range(2):
        reply = ask(app, "/v1/models", headers, peer="10.1.2.3")
        assert (reply["url"], reply["client"]) == ("http://127.0.0.1:8000", "10.1.2.3")
    assert caplog.text.count("add it to FORWARDED_ALLOW_IPS") == 1
    monkeypatch.setenv("FORWARDED_ALLOW_IPS", "10.0.0.0/8")
    reply = ask(build(), "/v1/models", headers, peer="10.1.2.3")
    assert (reply["url"], reply["client"]) == ("https://example.com/video", "192.0.2.7")


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        (PUBLIC | {"Origin": "https://example.com"}, 200),
        ({"Host": "example.com:443", "Origin": "https://example.com"}, 200),
        ({"Host": "example.com", "X-Forwarded-Port": "81", "Origin": "http://example.com:81"}, 200),
        ({"Origin": "https://example.com", "Sec-Fetch-Site": "same-origin"}, 200),
        ({"Host": "example.com", "Origin": "http://example.com:81"}, 403),
        (PUBLIC | {"Origin": "https://example.com:8443"}, 403),
        (PUBLIC | {"Origin": "https://other.example"}, 403),
        (PUBLIC | {"Origin": "null"}, 403),
        (PUBLIC | {"Origin": "http://example.com", "Sec-Fetch-Site": "cross-site"}, 403),
    ],
)
def test_only_our_own_page_gets_in_even_where_the_proxy_adds_the_key(headers, status):
    assert ask(build(api_key="k"), "/v1/videos", headers | {"Authorization": "Bearer k"})["status"] == status


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "rebound.example", "X-Forwarded-Host": "localhost"},
        {"Host": "rebound.example", "Forwarded": "host=localhost"},
        {"X-Forwarded-Host": "rebound.example", "Origin": "http://rebound.example"},
    ],
)
def test_a_proxys_headers_do_not_let_a_rebound_name_in(headers):
    reply = ask(build(), "/v1/videos", headers)
    assert reply["status"] == 403 and "host name 'rebound.example' is refused" in reply["message"]


def test_the_real_servers_urls_redirects_and_document_follow_the_headers(server):
    # With X-Forwarded-For, uvicorn's own handling would hide that the proxy is on loopback.
    headers = PUBLIC | {"X-Forwarded-Prefix": "/v1", "X-Forwarded-For": "192.0.2.7"}
    body = {"prompt": "a car", "num_inference_steps": 1}
    url = first_image(requests.post(f"{server.url}/v1/images/generations", json=body, headers=headers))["url"]
    assert url.startswith("https://example.com/v1/v1/images/image_")
    assert server.get(url.removeprefix("https://example.com"), headers=headers).content[1:4] == b"PNG"
    redirect = server.get("/v1/videos/?limit=1", headers=headers, allow_redirects=False)
    assert (redirect.status_code, redirect.headers["location"]) == (307, "/v1/v1/videos?limit=1")
    assert server.get("/openapi.json", headers=headers).json()["servers"] == [{"url": "/v1"}]
    assert "servers" not in server.get("/openapi.json").json()
    bare = server.get("/video", headers={"X-Forwarded-Prefix": "/video"}, allow_redirects=False)
    assert bare.headers["location"] == "/video/"
