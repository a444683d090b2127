import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import visualgen as vg
from visualgen.media.images import fetch_image

REPLIES = {"/image": (200, b"pixels"), "/moved": (302, b""), "/absent": (404, b""), "/large": (200, bytes(101))}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        if self.path == "/hangs-up":
            return
        status, body = REPLIES[self.path]
        self.send_response(status)
        self.send_header("Location", "/image")
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def url(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("visualgen.media.images.MAX_IMAGE_BYTES", 100)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_an_image_is_fetched(url):
    assert fetch_image(f"{url}/image") == b"pixels"


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("/moved", "redirects are not followed"),
        ("/absent", "it answered 404"),
        ("/large", "past the limit"),
        ("/hangs-up", "ConnectionError"),
    ],
)
def test_a_failure_is_named(url, path, message):
    with pytest.raises(vg.RequestError, match=message):
        fetch_image(url + path)
