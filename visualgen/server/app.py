"""The routes."""

import asyncio
import base64
import dataclasses
import json
import logging
import time
from dataclasses import dataclass

from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from visualgen import __version__
from visualgen.errors import GenerationError, RequestError, VisualGenError
from visualgen.hints import quote
from visualgen.media.formats import MEDIA_TYPES, check_format
from visualgen.request.receipt import RECEIPT_HEADER, Receipt
from visualgen.request.service import Service
from visualgen.server.bodies import JSON, MULTIPART, read_fields
from visualgen.server.recent import Recent
from visualgen.server.replies import error_reply, json_reply
from visualgen.server.supervisor import Supervisor
from visualgen.server.wire import ImageBody, VideoBody, validate

log = logging.getLogger(__name__)

KEPT_IMAGE_BYTES, KEPT_RECEIPT_BYTES = 256 << 20, 64 << 20


@dataclass(frozen=True)
class Made:
    data: bytes
    format: str
    receipt: Receipt
    headers: dict[str, str]

    def name(self, kind: str) -> str:
        return self.receipt["id"].replace("receipt", kind)


def create_app(service: Service, supervisor: Supervisor) -> FastAPI:
    app = FastAPI(title="visualgen", version=__version__, openapi_url=None)
    for kind in (VisualGenError, HTTPException, Exception):
        app.add_exception_handler(kind, error_reply)
    started = int(time.time())
    images, receipts = Recent[Made](KEPT_IMAGE_BYTES), Recent[str](KEPT_RECEIPT_BYTES)

    async def make(body: ImageBody | VideoBody) -> Made:
        began, format = time.perf_counter(), check_format(body.format)
        if body.response_format == "path":
            raise RequestError("response_format 'path': not built yet: keeping files on the server")
        # Decoding an upload takes a while, and health must not wait for it.
        plan = await run_in_threadpool(service.admit, body.prompt, body.params(service.checkpoint))
        plan = dataclasses.replace(plan, warnings=(*body.warnings(service.checkpoint), *plan.warnings))
        try:
            data, receipt = await asyncio.wrap_future(supervisor.submit(plan, format))
        except GenerationError as error:
            log.error("Generation failed: %s", error)
            raise type(error)(f"{plan.output_type.capitalize()} generation failed: {error}") from None
        text = json.dumps(receipt)
        receipts.add(receipt["id"], text, len(text))
        seconds = {name: receipt["seconds"][name] for name in ("generation", "denoise")} | {
            "total": time.perf_counter() - began
        }
        timing = ", ".join(f"{name};dur={1000 * value:.6f}" for name, value in seconds.items())
        return Made(data, format, receipt, {RECEIPT_HEADER: receipt["id"], "Server-Timing": timing})

    @app.get("/health")
    async def health() -> Response:
        return Response() if supervisor.ready else Response("The model is loading", 503, media_type="text/plain")

    @app.get("/version")
    async def version() -> Response:
        return json_reply({"version": __version__})

    @app.get("/v1/models")
    async def models() -> Response:
        model = {"id": service.checkpoint.name, "object": "model", "created": started, "owned_by": "visualgen"}
        return json_reply({"object": "list", "data": [model]})

    @app.post("/v1/images/generations")
    async def generate_image(request: Request) -> Response:
        body = validate(ImageBody, await read_fields(request, JSON))
        made = await make(body)
        item = {"b64_json": None, "url": None, "path": None, "revised_prompt": body.prompt}
        if body.response_format == "url":
            images.add(made.name("image"), made, len(made.data) + len(json.dumps(made.receipt)))
            item["url"] = f"{request.base_url}v1/images/{made.name('image')}/content?i=0"
        else:
            item["b64_json"] = base64.b64encode(made.data).decode()
        size = "{width}x{height}".format_map(made.receipt["request"])
        reply = {
            "created": made.receipt["created"],
            "data": [item],
            "output_format": made.format,
            "quality": "medium",
            "size": size,
        }
        return json_reply(reply, headers=made.headers)

    @app.get("/v1/images/{image_id}/content")
    async def image_content(image_id: str, i: str = "0") -> Response:
        made = images.get(image_id)
        if made is None or i != "0":
            raise RequestError(f"Image {quote(image_id)} not found; only recent ones are kept", status=404)
        return Response(made.data, headers=made.headers, media_type=MEDIA_TYPES[made.format])

    @app.post("/v1/videos/sync")
    @app.post("/v1/videos/generations")
    async def generate_video(request: Request) -> Response:
        made = await make(validate(VideoBody, await read_fields(request, JSON, MULTIPART)))
        attachment = {"Content-Disposition": f'attachment; filename="{made.name("video")}_0.{made.format}"'}
        return Response(made.data, headers=made.headers | attachment, media_type=MEDIA_TYPES[made.format])

    @app.get("/v1/receipts/{receipt_id}")
    async def get_receipt(receipt_id: str) -> Response:
        text = receipts.get(receipt_id)
        if text is None:
            raise RequestError(f"Receipt {quote(receipt_id)} not found; only recent ones are kept", status=404)
        return Response(text, media_type=JSON)

    @app.post("/v1/images/edits")
    async def edit_image() -> Response:
        raise RequestError("Image editing is not supported by Cosmos3", status=501)

    @app.api_route("/v1/videos", methods=["GET", "POST"])
    async def video_jobs() -> Response:
        raise RequestError("not built yet: asynchronous jobs; use POST /v1/videos/sync", status=501)

    @app.get("/metrics")
    async def metrics() -> Response:
        raise RequestError("not built yet: metrics", status=501)

    return app
