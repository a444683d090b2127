"""The client, the OpenAI SDK and a browser, through a real nginx with the guide's own config, at /video."""

import json
import socket
from contextlib import contextmanager
from types import SimpleNamespace

import openai
import pytest
import requests

import visualgen as vg
from tests.browser import needs_browser, open_browser
from tests.helpers import FIRST_FRAME, wait_until
from tests.server.nginx import location_from_the_guide, needs_nginx, run_nginx
from tests.server.stub import Process
from visualgen.server.wire import JSON, MULTIPART

pytestmark = [pytest.mark.slow, needs_nginx, pytest.mark.filterwarnings("ignore::DeprecationWarning")]

KEY = {"Authorization": "Bearer sesame"}
# Browsers send no Sec-Fetch headers to a name on plain HTTP, so there Origin alone decides.
NAME = "video.test"
NAME_IS_LOOPBACK = [f"--host-resolver-rules=MAP {NAME} 127.0.0.1", "--no-proxy-server"]
# A second way in, which strips its path, leaves Host as nginx's default, and adds the key.
STRIPPING = """
location /signed/in/ {
    proxy_pass http://127.0.0.1:PORT/;
    proxy_set_header X-Forwarded-Host $http_host;
    proxy_set_header X-Forwarded-Prefix /signed/in;
    proxy_set_header Authorization "Bearer sesame";
}
"""


@pytest.fixture(scope="module")
def proxy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nginx")
    with Process(tmp_path_factory.mktemp("storage"), "--root_path", "/video", "--api_key", "sesame") as server:
        locations = location_from_the_guide(server.port) + STRIPPING.replace("PORT", str(server.port))
        with run_nginx(folder, locations) as port:
            host = f"http://127.0.0.1:{port}"
            yield SimpleNamespace(server=server, folder=folder, port=port, host=host, url=f"{host}/video")


@pytest.fixture(scope="module")
def browser():
    with open_browser(*NAME_IS_LOOPBACK) as context:
        yield context


@pytest.mark.parametrize("path", ["/video", "/signed/in"])
def test_the_client_and_the_sdk_get_what_they_would_without_a_proxy(proxy, path):
    url = proxy.host + path
    direct = vg.Client(proxy.server.url, api_key="sesame")
    client = vg.Client(url, api_key="sesame")
    options = {"seed": 1, "num_inference_steps": 2}
    still = direct.image("a car", **options).data
    clip = direct.video("a car", image=FIRST_FRAME, **options).data
    assert client.health() and client.image("a car", **options).data == still
    assert client.video("a car", image=FIRST_FRAME, **options).data == clip
    assert client.submit("a car", image=FIRST_FRAME, **options).result().data == clip

    sdk = openai.OpenAI(base_url=f"{url}/v1", api_key="sesame")
    assert sdk.models.retrieve("pocket").id == "pocket"
    image_url = sdk.images.generate(prompt="a car", extra_body=options).data[0].url
    assert image_url.startswith(f"{url}/v1/images/") and requests.get(image_url, headers=KEY).content == still
    job = sdk.videos.create_and_poll(
        prompt="a car", input_reference=FIRST_FRAME, extra_body=options, poll_interval_ms=20
    )
    assert sdk.videos.download_content(job.id).read() == clip
    assert requests.get(f"{url}/v1/videos/", headers=KEY).url == f"{url}/v1/videos"


def test_a_caller_without_the_key_gets_the_pages_but_not_the_models_name(proxy):
    for route in ("", "/", "/docs", "/docs/", "/openapi.json", "/health"):
        reply = requests.get(proxy.url + route)
        assert reply.ok and "pocket" not in reply.text
    assert "pocket" in requests.get(f"{proxy.url}/", headers=KEY).text
    assert requests.get(f"{proxy.url}/v1/models").status_code == 401
    assert proxy.server.get("/health").ok and proxy.server.get("/video/health").ok


def test_the_config_passes_uploads_and_ids_but_no_forged_headers(proxy):
    padded = FIRST_FRAME.read_bytes() + bytes(3 << 20)
    form = {"prompt": (None, "a car"), "image_reference": ("car.png", padded)}
    reply = requests.post(f"{proxy.url}/v1/check/video", files=form, headers=KEY)
    assert reply.ok
    wait_until(lambda: reply.headers["x-request-id"] in (proxy.folder / "access.log").read_text().split(), 10)
    forged = {"X-Forwarded-Host": "a", "X-Forwarded-Port": "1", "X-Forwarded-Prefix": "/b", "Forwarded": "host=c"}
    assert requests.get(f"{proxy.url}/", headers=forged | {"Accept": "application/json"}).json()["url"] == proxy.url


def test_a_hang_up_reaches_the_server(proxy, denoising):
    body = json.dumps({"prompt": denoising.prompt})
    head = f"Host: a\r\nAuthorization: Bearer sesame\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    with socket.create_connection(("127.0.0.1", proxy.port)) as connection:
        connection.sendall(f"POST /video/v1/videos/sync HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        denoising.wait_until_reached()
    assert requests.get(f"{proxy.url}/health").ok  # by now, nginx has seen the hang-up
    denoising.open()
    wait_until(lambda: proxy.server.get("/metrics", headers=KEY).json()["generations_total"]["cancelled"], 30)


@needs_browser
def test_each_generating_route_runs_from_docs_with_nothing_edited(proxy, browser):
    from playwright.sync_api import expect

    site = f"http://{NAME}:{proxy.port}"
    page = browser.new_page()
    asked = []
    sent = []
    errors = []
    page.on("request", lambda request: asked.append(request.url))
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("pageerror", errors.append)
    page.goto(f"{site}/video")
    page.get_by_role("link", name="/docs").click()
    page.locator("button.authorize").click()
    page.locator(".modal-ux input").fill("sesame")
    page.locator(".modal-ux button.authorize").click()
    page.locator(".modal-ux .btn-done").click()

    @contextmanager
    def trying_out(route):
        block = page.locator(f'.opblock-post:has([data-path="{route}"])')
        block.locator(".opblock-summary-control").click()
        block.locator(".try-out__btn").click()
        yield block
        block.locator(".opblock-summary-control").click()  # each open block slows the page

    def execute(block):
        with page.expect_response(lambda reply: reply.request.method == "POST") as caught:
            block.locator("button.execute").click()
        assert caught.value.ok, caught.value.text()
        sent.append(caught.value.request.headers["content-type"].partition(";")[0])
        return block.locator(".live-responses-table")

    def change_to_form(block):
        block.locator(".btn-clear").click()
        block.locator(".body-param-content-type select").select_option(MULTIPART)
        expect(block.locator('[data-property-name="prompt"] input[type=text]')).not_to_have_value("")

    with trying_out("/v1/images/generations") as block:
        expect(execute(block).locator("img.result")).to_have_js_property("naturalWidth", 96)
    with trying_out("/v1/videos/sync") as block:
        expect(execute(block).locator("video")).to_have_js_property("videoWidth", 96)
        change_to_form(block)
        expect(execute(block).locator("video")).to_have_js_property("videoWidth", 96)
        expect(block.locator("a[download]")).to_be_visible()
    with trying_out("/v1/videos") as block:
        expect(execute(block)).to_contain_text('"object": "video"')
        change_to_form(block)
        expect(execute(block)).to_contain_text('"object": "video"')
    assert sent == [JSON, JSON, MULTIPART, JSON, MULTIPART]
    assert errors == []
    assert [url for url in asked if not url.startswith((f"{site}/video", f"blob:{site}", "data:"))] == []


@needs_browser
def test_a_video_element_seeks(proxy, browser):
    job = vg.Client(proxy.url, api_key="sesame").submit("a car", num_inference_steps=1, fps=2)
    job.result()
    page = browser.new_page()
    page.goto(f"http://{NAME}:{proxy.port}/signed/in/v1/models")
    # Without ranges, Chromium has nothing that is `seekable`, and goes back to the start.
    seek = """async (url) => {
        const video = Object.assign(document.createElement("video"), { src: url });
        const next = (event) => new Promise((done, fail) => { video[event] = done; video.onerror = fail; });
        await next("onloadedmetadata");
        video.currentTime = 3;
        await next("onseeked");
        return video.currentTime;
    }"""
    assert page.evaluate(seek, f"videos/{job.id}/content") == 3
