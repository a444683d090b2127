"""A stand-in for our server that answers at once, in this process, and can be told to answer badly."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.dataset.sets import RUNTIME, squares
from visualgen.media.formats import encode
from visualgen.request.receipt import blank_receipt


class Handler(BaseHTTPRequestHandler):
    """It sends no Content-Length, so a reply that is cut short looks whole to HTTP."""

    def log_message(self, *arguments):
        pass

    def answer(self, body, receipt_id=None):
        self.send_response(200)
        if receipt_id:
            self.send_header("X-Receipt-Id", receipt_id)
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def do_GET(self):
        server = self.server
        if self.path.startswith("/v1/receipts/"):
            runtime = RUNTIME | {"torch": "2", "compiled": False, "ranks": 1} | server.runtime
            flags = server.flags.get(self.path.removeprefix("/v1/receipts/"), [])
            warnings = ["the clip is frozen: nothing in it moves"] * len(flags)
            receipt = blank_receipt() | {"runtime": runtime, "flags": flags, "warnings": warnings}
            return self.answer(server.spoil_receipt(receipt))
        model = {"id": "pocket", "fingerprint": "abc"}
        if server.tells_its_setup:
            model["runtime"] = {"config": {}} | server.runtime
        self.answer({"data": [model]})

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.path.startswith("/v1/check/"):
            return self.answer({"warnings": []})
        server.asked.append(body)
        receipt_id = str(len(server.asked))
        if "stands still" in body["prompt"]:
            server.flags[receipt_id] = ["frozen"]
        if self.path == "/v1/images/generations":
            data = server.spoil_file(encode(squares(body["seed"], 1), body["format"], None))
            return self.answer({"data": [{"b64_json": base64.b64encode(data).decode()}]}, receipt_id)
        self.answer(server.spoil_file(server.make_clip(body)), receipt_id)


class FastServer(ThreadingHTTPServer):
    def __init__(self, **runtime):
        super().__init__(("127.0.0.1", 0), Handler)
        self.runtime = runtime
        self.tells_its_setup = True
        self.asked = []
        self.flags = {}
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def make_clip(self, body):
        return encode(squares(body["seed"]), body["format"], 12)

    def spoil_file(self, data):
        return data

    def spoil_receipt(self, receipt):
        return receipt

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()
