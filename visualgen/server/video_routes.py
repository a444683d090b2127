"""/v1/videos: synchronous clips, and jobs."""

import json
import time
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool

from visualgen.errors import RequestError
from visualgen.media.formats import CLIPS, MEDIA_TYPES, TENSORS
from visualgen.server.desk import Desk
from visualgen.server.openapi import gives_file, takes
from visualgen.server.replies import attachment, file_reply, json_reply, result_headers
from visualgen.server.results import new_id
from visualgen.server.schemas import Deleted, Job, JobList, VideoPath
from visualgen.server.wire import JSON, VideoBody

PAGE = 100  # jobs read at a time: the database and the interpreter are free in between


def video_routes(desk: Desk) -> APIRouter:
    router, jobs = APIRouter(prefix="/v1/videos", tags=["videos"]), desk.jobs
    clip = gives_file(CLIPS | TENSORS, VideoPath)

    @router.post("/generations", deprecated=True, openapi_extra=takes(VideoBody), **clip)
    @router.post("/sync", openapi_extra=takes(VideoBody), **clip)
    async def generate_video(request: Request) -> Response:
        """Answers with the clip. Closing the connection stops the work at the next step."""
        with desk.place():
            began, id = time.perf_counter(), new_id("video")
            body, order = await desk.admit(request, VideoBody)
            made = await desk.make(request, order)
            path = await desk.keep(id, 0, made, with_file=body.response_format == "path")
        headers = result_headers([made.receipt], time.perf_counter() - began)
        if path:
            return json_reply(VideoPath(id=id, output_path=path), headers=headers)
        return Response(made.data, 200, headers | attachment(f"{id}_0.{made.format}"), MEDIA_TYPES[made.format])

    @router.post("", status_code=202, response_model=Job, openapi_extra=takes(VideoBody))
    async def create_job(request: Request) -> Response:
        """The request is checked at once. An accepted job survives a restart."""
        with desk.place():
            body, order = await desk.admit(request, VideoBody)
            plan = order.plan
            summary = {
                "model": body.model or desk.service.checkpoint.name,
                "prompt": body.prompt,
                "seed": plan.seed,
                "size": f"{plan.width}x{plan.height}",
                "fps": plan.frame_rate,
                "seconds": f"{plan.num_frames / plan.frame_rate:.4g}",
                "duration": body.seconds,
                "response_format": body.response_format,
            }
            return json_reply(await run_in_threadpool(jobs.create, order, summary), 202)

    @router.get("", response_model=JobList)
    def list_jobs(
        after: str | None = None,
        limit: Annotated[int | None, Query(ge=1, le=10_000)] = None,
        order: Literal["asc", "desc"] = "asc",
    ) -> Response:
        """Oldest first, and all of them unless `limit` is given."""
        found: list[Job] = []
        while (limit is None or len(found) <= limit) and (page := jobs.page(after, PAGE, newest_first=order == "desc")):
            found, after = found + page, page[-1].id
        shown = found[:limit]
        first, last = (shown[0].id, shown[-1].id) if shown else (None, None)
        reply = JobList(data=[], first_id=first, last_id=last, has_more=len(found) > len(shown)).model_dump()
        reply["data"] = [job.model_dump() for job in shown]
        # In pieces: one call into C for thousands of long prompts would hold up health.
        return Response("".join(json.JSONEncoder().iterencode(reply)), media_type=JSON)

    @router.get("/{video_id}", response_model=Job)
    def get_job(video_id: str) -> Response:
        return json_reply(jobs.get(video_id))

    @router.get("/{video_id}/content", **clip)
    def download_video(video_id: str, variant: Literal["video"] = "video") -> Response:
        job = jobs.get(video_id)
        if job.status != "completed":
            reason = f": {job.error.message}" if job.error else ""
            raise RequestError(f"Video {job.id} is not ready (status: {job.status}){reason}")
        kept = desk.results.find("Video", job.id)
        if job.response_format == "path":
            return json_reply(VideoPath(id=job.id, output_path=str(kept.path)), headers=result_headers([kept.receipt]))
        return file_reply(kept, attachment(kept.path.name))

    @router.delete("/{video_id}", response_model=Deleted)
    def delete_job(video_id: str) -> Response:
        """Removes the job, its file and its receipt. A running job stops at the next step."""
        jobs.delete(video_id)
        return json_reply(Deleted(id=video_id))

    return router
