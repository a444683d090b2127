"""A server on loopback that answers from a script, and a clock that passes only when the client sleeps."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from typing import NamedTuple

from tests.helpers import FIRST_FRAME


class Reply(NamedTuple):
    status: int
    body: object = ""
    headers: dict | None = None


DROP = "close the connection without a reply"
HANG = "send no reply"
NGINX_PAGE = "<html>\r\n<head><title>{0}</title></head>\r\n<body>\r\n<center><h1>{0}</h1></center>\r\n</body></html>"
BAD_GATEWAY = Reply(502, NGINX_PAGE.format("502 Bad Gateway"))
GATEWAY_TIMEOUT = Reply(504, NGINX_PAGE.format("504 Gateway Time-out"))
DRAINING = Reply(503, {"message": "the server is draining"}, {"Retry-After": "5"})
IMAGE = Reply(200, {"data": [{"b64_json": base64.b64encode(FIRST_FRAME.read_bytes()).decode()}]})
JOB = Reply(202, {"id": "video_1", "status": "queued"})
MODELS = Reply(200, {"data": [{"id": "a model"}]})


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        script = self.server.script
        if self.path.endswith("/version"):
            reply = self.server.version
        else:
            self.server.seen.append(SimpleNamespace(method=self.command, path=self.path, headers=self.headers))
            reply = script.pop(0) if len(script) > 1 else script[0]
        if reply == HANG:
            self.rfile.read()  # until the client hangs up
        if reply in (DROP, HANG):
            return
        data = (reply.body if isinstance(reply.body, str) else json.dumps(reply.body)).encode()
        self.send_response(reply.status)
        for name, value in {"Content-Length": len(data), **(reply.headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    do_POST = do_GET
    do_DELETE = do_GET


class Scripted(ThreadingHTTPServer):
    """Gives its replies in turn, and the last for ever. /version is apart from that, and is not in `seen`."""

    def __init__(self, *script, idempotent=False, port=0):
        super().__init__(("127.0.0.1", port), Handler)
        self.script = list(script)
        self.version = Reply(200, {"version": "1", "idempotent_jobs": True} if idempotent else {"version": "1"})
        self.seen = []
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class Clock:
    """Stands for the module `time`. `on_sleep` is called after each sleep."""

    def __init__(self):
        self.slept = 0
        self.on_sleep = lambda: None

    def monotonic(self):
        return 1000 + self.slept

    def sleep(self, seconds):
        self.slept += seconds
        self.on_sleep()
