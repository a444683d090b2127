"""The routes for images, videos and jobs. Their docstrings are shown to callers, in /docs."""

import base64
import json
import time
from dataclasses import replace
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response

from visualgen.errors import RequestError, quote
from visualgen.media.formats import CLIPS, STILLS, TENSORS
from visualgen.server.downloads import file_reply
from visualgen.server.jobs import JobManager
from visualgen.server.openapi import describe_body, describe_file
from visualgen.server.outputs import warn_of_lost_actions
from visualgen.server.proxies import public_url
from visualgen.server.replies import (
    CheckResponse,
    DeleteResponse,
    ImageItem,
    ImageResponse,
    JobList,
    VideoJob,
    VideoPath,
    attachment_header,
    data_reply,
    json_reply,
    result_headers,
)
from visualgen.server.serving import Serving
from visualgen.server.storage import new_id
from visualgen.server.wire import JSON, ImageBody, VideoBody

JOBS_PER_QUERY = 100  # the database and the GIL are free between queries


def image_routes(serving: Serving) -> APIRouter:
    """Return the routes that make images and download them."""
    router = APIRouter(prefix="/v1/images", tags=["images"])

    @router.post("/generations", response_model=ImageResponse, openapi_extra=describe_body(ImageBody))
    async def generate_images(request: Request) -> Response:
        """Makes `n` images, each with a receipt of its own. Their seeds are `seed`, `seed + 1` and so on."""
        started = time.perf_counter()
        image_id = new_id("image")
        items = []
        receipts = []
        with serving.reserve_place() as hold:
            body, first = await serving.admit(request, ImageBody, hold)
            for position in range(body.n):
                plan = replace(first.plan, seed=(first.plan.seed + position) % 2**64)
                output = await serving.generate(request, replace(first, plan=plan))
                path = await serving.save(image_id, position, output, with_file=body.response_format != "b64_json")
                item = ImageItem(revised_prompt=body.prompt)
                if body.response_format == "b64_json":
                    assert isinstance(output.data, bytes)
                    item.b64_json = base64.b64encode(output.data).decode()
                elif body.response_format == "path":
                    item.path = str(path)
                else:
                    item.url = f"{public_url(request)}/v1/images/{image_id}/content?i={position}"
                items.append(item)
                receipts.append(output.receipt)
        size = f"{first.plan.width}x{first.plan.height}"
        reply = ImageResponse(created=int(time.time()), data=items, output_format=first.format, size=size)
        return json_reply(reply, headers=result_headers(receipts, time.perf_counter() - started))

    @router.head("/{image_id}/content", include_in_schema=False)
    @router.get("/{image_id}/content", **describe_file(STILLS | TENSORS, has_ranges=True))
    def download_image(image_id: str, i: Annotated[int, Query(ge=0, le=2**31)] = 0) -> Response:
        """Gives the image at a `url` of a reply. HEAD and Range work."""
        return file_reply(serving.storage.find_result("Image", image_id, i), as_attachment=False)

    @router.post("/edits", include_in_schema=False)
    async def edit_image() -> Response:
        raise RequestError("Image editing is not supported by Cosmos3", status=501)

    return router


def video_routes(serving: Serving) -> APIRouter:
    """Return the route that makes a clip while the client waits, under both of its names."""
    router = APIRouter(prefix="/v1/videos", tags=["videos"])
    answers_with_clip = describe_file(CLIPS | TENSORS, or_json=VideoPath)

    @router.post("/generations", deprecated=True, openapi_extra=describe_body(VideoBody), **answers_with_clip)
    @router.post("/sync", openapi_extra=describe_body(VideoBody), **answers_with_clip)
    async def generate_video(request: Request) -> Response:
        """Answers with the clip. Closing the connection stops the work at the next step."""
        started = time.perf_counter()
        video_id = new_id("video")
        with serving.reserve_place() as hold:
            body, worker_request = await serving.admit(request, VideoBody, hold)
            output = await serving.generate(request, warn_of_lost_actions(worker_request))
            path = await serving.save(video_id, 0, output, with_file=body.response_format == "path")
        headers = result_headers([output.receipt], time.perf_counter() - started)
        if path:
            return json_reply(VideoPath(id=video_id, output_path=str(path)), headers=headers)
        headers |= attachment_header(f"{video_id}_0.{output.format}")
        return data_reply(output.data, output.format, headers)

    return router


def job_routes(serving: Serving) -> APIRouter:
    """Return the routes that make a clip in the background, and follow, download and delete it."""
    router = APIRouter(prefix="/v1/videos", tags=["videos"])
    jobs = serving.jobs

    @router.post("", status_code=202, response_model=VideoJob, openapi_extra=describe_body(VideoBody))
    async def create_job(request: Request) -> Response:
        """Checks the request at once, and stores it as a job. An accepted job survives a restart."""
        return await serving.accept_job(request)

    @router.get("", response_model=JobList)
    def list_jobs(
        after: str | None = None,
        limit: Annotated[int | None, Query(ge=1, le=10_000)] = None,
        order: Literal["asc", "desc"] = "asc",
    ) -> Response:
        """Lists the jobs, oldest first, and all of them unless `limit` is given."""
        job_list = build_job_list(jobs, after, limit, newest_first=order == "desc")
        # In pieces: one call into C for thousands of long prompts would hold the GIL, and so hold up /health.
        document = job_list.model_dump(exclude={"data": {"__all__"}})
        document["data"] = [job.model_dump() for job in job_list.data]
        return Response("".join(json.JSONEncoder().iterencode(document)), media_type=JSON)

    @router.get("/{video_id}", response_model=VideoJob)
    def get_job(video_id: str) -> Response:
        return json_reply(jobs.get(video_id))

    @router.head("/{video_id}/content", include_in_schema=False)
    @router.get("/{video_id}/content", **describe_file(CLIPS | TENSORS, or_json=VideoPath, has_ranges=True))
    def download_video(video_id: str, variant: Literal["video"] = "video") -> Response:
        """Gives a completed job's clip. HEAD and Range work, so a player can seek and a download can be resumed."""
        job = jobs.get(video_id)
        if job.status != "completed":
            message = f"Video {job.id} is not ready (status: {job.status})"
            if job.error:
                message += f": {job.error.message}"
            raise RequestError(message)
        result = serving.storage.find_result("Video", job.id)
        if job.response_format == "path":
            reply = VideoPath(id=job.id, output_path=str(result.path))
            return json_reply(reply, headers=result_headers([result.receipt]))
        return file_reply(result, as_attachment=True)

    @router.delete("/{video_id}", response_model=DeleteResponse)
    def delete_job(video_id: str) -> Response:
        """Removes the job, its files and its receipt. A running job stops at the next step."""
        jobs.delete(video_id)
        return json_reply(DeleteResponse(id=video_id))

    return router


def build_job_list(jobs: JobManager, after: str | None, limit: int | None, *, newest_first: bool) -> JobList:
    found: list[VideoJob] = []
    while limit is None or len(found) <= limit:  # one past the limit shows that there are more
        page = jobs.page(after, JOBS_PER_QUERY, newest_first=newest_first)
        if not page:
            break
        found += page
        after = page[-1].id
    shown = found[:limit]
    return JobList(
        data=shown,
        first_id=shown[0].id if shown else None,
        last_id=shown[-1].id if shown else None,
        has_more=len(found) > len(shown),
    )


def check_and_receipt_routes(serving: Serving) -> APIRouter:
    """Build the routes that trtllm-serve lacks: a dry run of a request, and the receipt of one that has run."""
    router = APIRouter(prefix="/v1", tags=["server"])

    async def check(request: Request, kind: type[ImageBody | VideoBody]) -> Response:
        with serving.reserve_place() as hold:
            _, worker_request = await serving.admit(request, kind, hold)
        return json_reply(CheckResponse(warnings=list(worker_request.plan.warnings)))

    @router.get("/receipts/{receipt_id}")
    def get_receipt(receipt_id: str) -> Response:
        """Gives the receipt that a reply's X-Receipt-Id header names."""
        return Response(serving.storage.find_receipt(receipt_id), media_type=JSON)

    @router.post("/check/image", response_model=CheckResponse, openapi_extra=describe_body(ImageBody))
    async def check_image_request(request: Request) -> Response:
        """Refuses what /v1/images/generations would, and makes nothing."""
        return await check(request, ImageBody)

    @router.post("/check/video", response_model=CheckResponse, openapi_extra=describe_body(VideoBody))
    async def check_video_request(request: Request) -> Response:
        """Refuses what /v1/videos would, and makes nothing."""
        return await check(request, VideoBody)

    return router


def model_routes(serving: Serving) -> APIRouter:
    """Return the routes that name the model."""
    router = APIRouter(tags=["server"])
    started = int(time.time())
    name = serving.service.checkpoint.name

    def describe_model() -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "visualgen",
            "fingerprint": serving.supervisor.fingerprint,
            "runtime": serving.service.runtime(),
        }

    @router.get("/v1/models/", include_in_schema=False)  # or the route below would take it for an empty name
    @router.get("/v1/models")
    async def models() -> Response:
        """Lists the one model that this server runs."""
        return json_reply({"object": "list", "data": [describe_model()]})

    @router.get("/v1/models/{model:path}")
    async def get_model(model: str) -> Response:
        """Gives that model by its `id`, which may have slashes."""
        # A folder's name starts with a slash, and proxies merge that with the one before it.
        if model.lstrip("/") != name.lstrip("/"):
            raise RequestError(f"Model {quote(model)} not found: this server runs {name}", status=404)
        return json_reply(describe_model())

    return router
