"""/v1/images."""

import base64
import time
from dataclasses import replace
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from visualgen.errors import RequestError
from visualgen.media.formats import STILLS, TENSORS
from visualgen.server.desk import Desk
from visualgen.server.openapi import gives_file, takes
from visualgen.server.replies import file_reply, json_reply, result_headers
from visualgen.server.results import new_id
from visualgen.server.schemas import ImageItem, Images
from visualgen.server.wire import ImageBody


def image_routes(desk: Desk) -> APIRouter:
    router = APIRouter(prefix="/v1/images", tags=["images"])

    @router.post("/generations", response_model=Images, openapi_extra=takes(ImageBody))
    async def generate_images(request: Request) -> Response:
        """With `n`, the seeds are `seed`, `seed + 1` and so on, and each image has a receipt of its own."""
        with desk.place():
            began, id, items, receipts = time.perf_counter(), new_id("image"), [], []
            body, order = await desk.admit(request, ImageBody)
            plan, inline = order.plan, body.response_format == "b64_json"
            for n in range(body.n):
                made = await desk.make(request, replace(order, plan=replace(plan, seed=(plan.seed + n) % 2**64)))
                path = await desk.keep(id, n, made, with_file=not inline)
                url = f"{request.base_url}v1/images/{id}/content?i={n}"
                value = (
                    base64.b64encode(made.data).decode() if inline else path if body.response_format == "path" else url
                )
                items.append(ImageItem(revised_prompt=body.prompt, **{body.response_format: value}))
                receipts.append(made.receipt)
        size = f"{plan.width}x{plan.height}"
        reply = Images(created=int(time.time()), data=items, output_format=order.format, size=size)
        return json_reply(reply, headers=result_headers(receipts, time.perf_counter() - began))

    @router.get("/{image_id}/content", **gives_file(STILLS | TENSORS))
    def download_image(image_id: str, i: Annotated[int, Query(ge=0, le=2**31)] = 0) -> Response:
        return file_reply(desk.results.find("Image", image_id, i), {})

    @router.post("/edits", include_in_schema=False)
    async def edit_image() -> Response:
        raise RequestError("Image editing is not supported by Cosmos3", status=501)

    return router
