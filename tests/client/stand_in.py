"""trtllm-serve's contract at its strictest, for a distilled model. It shares no code with our server.

It has no receipts, refuses unknown fields, calls running jobs `generating`, and answers a guardrail
block with a bare 500. Only the pixels come from our engine, and in the modes of stand_in_modes.py not even those.
Without an engine they are grey. Its `family` decides which `extra_params` it takes, and what it makes.
"""

import base64
import email.parser
import email.policy
import json
import re
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np

import visualgen as vg
from tests.client import stand_in_modes as modes
from tests.client.stand_in_modes import Refusal
from visualgen.media.formats import encode

SAMPLING = {
    "negative_prompt",
    "width",
    "height",
    "seed",
    "num_inference_steps",
    "max_sequence_length",
    "guidance_scale",
}
SHARED = SAMPLING | {"prompt", "size", "extra_params", "model", "response_format", "format"}
FIELDS = {
    "image": SHARED | {"n", "quality", "style", "user"},
    "video": SHARED
    | {"num_frames", "seconds", "fps", "frame_rate", "image_reference", "video_reference", "input_reference"},
}
RESPONSE_FORMATS = {"image": ("url", "b64_json", "path"), "video": ("file", "path")}
EXTRAS = {"output_type", "flow_shift", "enable_audio", "use_guardrails", "use_system_prompt"}
EXTRAS |= {"use_duration_template", "use_resolution_template"} | modes.KEYS
FAMILY_EXTRAS = {"cosmos3": EXTRAS, "flux": set(), "qwen-image": set(), "wan": {"guidance_scale_2", "boundary_ratio"}}
FAMILY_MAKES = {"flux": "image", "qwen-image": "image", "wan": "video"}  # Cosmos3 goes by output_type
LIMITS = {"num_frames": 7200, "seconds": 60, "fps": 120, "frame_rate": 120}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def answer(self, body, status=200, kind="video/mp4"):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("content-type", kind if isinstance(body, bytes) else "application/json")
        self.send_header("content-length", str(len(data)))
        if status == 200 and (self.command == "POST" or self.path.endswith("/content")):
            self.send_header("server-timing", "generation;dur=12.500000, denoise;dur=10.000000, total;dur=14.000000")
        self.end_headers()
        self.wfile.write(data)

    def fields(self, kind):
        data = self.data
        encoding = self.headers["content-type"]
        if kind == "video" and encoding.startswith("multipart/form-data"):
            form = email.parser.BytesParser(policy=email.policy.HTTP).parsebytes(
                f"content-type: {encoding}\r\n\r\n".encode() + data
            )
            parts = {part.get_param("name", header="content-disposition"): part for part in form.iter_parts()}
            fields = {
                name: part.get_payload(decode=True) if part.get_filename() else part.get_content()
                for name, part in parts.items()
            }
            for name in fields.keys() & {"extra_params", "seed", "width", "height", *LIMITS}:
                fields[name] = json.loads(fields[name])
        else:
            fields = json.loads(data)
        self.server.seen.append((self.headers["authorization"], fields))
        for name in fields.keys() - FIELDS[kind]:
            raise Refusal(422, f"Unknown request field {name!r}")
        if not isinstance(fields["prompt"], str) or fields.get("response_format", "path") not in RESPONSE_FORMATS[kind]:
            raise Refusal(422, "prompt or response_format is invalid")
        for name in fields.keys() & LIMITS:
            if not 0 < fields[name] <= LIMITS[name] or (name == "num_frames" and type(fields[name]) is not int):
                raise Refusal(422, f"{name}: it is out of range, or of another type")
        supported = FAMILY_EXTRAS[self.server.family]
        if unknown := fields.get("extra_params", {}).keys() - supported:
            problem = f"Unknown extra_params {sorted(unknown)}. Supported: {sorted(supported)}"
            raise Refusal(400, f"Parameter validation failed:\n  - {problem}")
        return fields

    def make(self, kind, fields):
        extras = fields.get("extra_params", {})
        image = fields.get("image_reference")
        if isinstance(image, dict):
            image = base64.b64decode(image["content"], validate=True)
        if image and not image.startswith((b"\x89PNG", b"\xff\xd8")):
            raise Refusal(400, "not a recognized image")
        if fields.get("guidance_scale", 1.0) != 1.0:
            raise Refusal(400, "distilled Cosmos3 checkpoint: guidance_scale must be 1.0 or left unset")
        made = FAMILY_MAKES.get(self.server.family) or extras.get("output_type", "video")
        if "bleeding" in fields["prompt"] or made != kind:
            raise Refusal(500, f"{kind.capitalize()} generation failed")
        if fields.get("format") == "mp4" and not self.server.has_ffmpeg:
            raise Refusal(400, "MP4 format requires ffmpeg to be installed")
        if kind == "video" and modes.asks_for_a_mode(fields):
            return modes.make(fields, image, self.server)
        if self.server.engine is None:
            grey = np.full((5, 32, 48, 3), 128, np.uint8)
            return encode(grey[:1], "png", None) if kind == "image" else encode(grey, "mp4", 24)
        settings = {name: value for name, value in fields.items() if name in (*SAMPLING, "num_frames")}
        params = vg.VisualGenParams(
            **settings, extra_params=extras, image_reference=image and vg.MediaRef(image, "bytes")
        )
        try:
            out = self.server.engine.generate(fields["prompt"], params)
        except vg.GuardrailError:
            raise Refusal(500, f"{kind.capitalize()} generation failed") from None
        if kind == "image":
            return encode(out.image.numpy(), "png", None)
        if fields.get("format") == "safetensors":
            return encode(out.video[0].numpy(), "safetensors", 24)
        return encode(out.video[0].numpy(), "mp4" if self.server.has_ffmpeg else "avi", 24)

    def poll(self, job):
        """A job moves on by one state each time that it is looked at."""
        last = "failed" if job["error"] else "completed"
        job["status"] = {"queued": "generating", "generating": "postprocessing"}.get(job["status"], last)
        return job

    def route(self):
        jobs = self.server.jobs
        line = f"{self.command} {self.path}"
        if line == "GET /health":
            return self.answer(b"", kind="text/plain")
        if line == "GET /version":
            self.server.version_calls += 1
            return self.answer({"version": "1.3.0"})
        if line == "GET /v1/models":
            return self.answer({"object": "list", "data": [{"id": "/models/pocket-4step", "object": "model"}]})
        if line == "POST /v1/images/generations":
            fields = self.fields("image")
            data = base64.b64encode(self.make("image", fields)).decode()
            return self.answer({"data": [{"b64_json": data if fields.get("response_format") == "b64_json" else None}]})
        if line == "POST /v1/videos/sync":
            return self.answer(self.make("video", self.fields("video")))
        if line == "POST /v1/videos":
            fields = self.fields("video")
            data = None
            job = {"id": f"video_{uuid.uuid4().hex}", "status": "queued", "error": None, "progress": None}
            try:
                data = self.make("video", fields)
            except Refusal as refusal:
                job["error"] = refusal.args[1]
            job["prompt"] = fields["prompt"]
            jobs[job["id"]] = (job, data)
            return self.answer(job, 202)
        if line == "GET /v1/videos":
            return self.answer({"object": "list", "data": [job for job, _ in jobs.values()]})
        found = re.fullmatch(r"(?:GET|DELETE) /v1/videos/(?P<id>\w+)(?P<content>/content)?", line)
        if not found or found["id"] not in jobs:
            raise Refusal(404, "not found")
        if self.command == "DELETE":
            del jobs[found["id"]]
            return self.answer({"deleted": True})
        job, data = jobs[found["id"]]
        if not found["content"]:
            return self.answer(self.poll(job))
        if job["status"] != "completed":
            raise Refusal(400, f"is not ready (status: {job['status']})")
        return self.answer(data)

    def do_GET(self):
        self.data = self.rfile.read(int(self.headers.get("content-length", 0)))
        try:
            self.route()
        except Refusal as refusal:
            status, message = refusal.args
            self.answer({"object": "error", "message": message, "type": "Error", "param": None, "code": status}, status)

    do_POST = do_GET
    do_DELETE = do_GET


class StandIn(ThreadingHTTPServer):
    def __init__(self, engine=None, family="cosmos3"):
        super().__init__(("127.0.0.1", 0), Handler)
        self.engine = engine
        self.family = family
        self.jobs = {}
        self.seen = []
        self.has_ffmpeg = True
        self.heads = {"action", "sound"}
        self.is_policy_droid = False
        self.version_calls = 0
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()
