"""The steps that every generating route takes: reserve a place, read and check the request, run it, keep the result."""

import asyncio
import contextlib
import dataclasses
import gc
import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool

from visualgen.errors import GenerationError, RequestError
from visualgen.logs import request_id
from visualgen.request.plan import Plan
from visualgen.request.service import Service
from visualgen.server.allow_lists import check_references
from visualgen.server.bodies import HoldBytes, read_fields
from visualgen.server.idempotency import REPLAYED_HEADER, JobKey, digest_request, read_key
from visualgen.server.inputs import BodyInput, find_inputs, read_input
from visualgen.server.jobs import CHUNKS_LOST, AcceptedJob, JobManager
from visualgen.server.outputs import check_room, choose_format
from visualgen.server.replies import DrainingError, QueueFullError, json_reply
from visualgen.server.request_queue import QueuedRequest
from visualgen.server.settings import Settings
from visualgen.server.storage import Storage, new_id
from visualgen.server.storage_format import StoredChunkCount, StoredSummary
from visualgen.server.supervisor import Supervisor
from visualgen.server.wire import ImageBody, VideoBody, frames_to_seconds, make_plan, validate
from visualgen.server.worker import RequestCancelledError, ShuttingDownError, StorageError, WorkerOutput, WorkerRequest

log = logging.getLogger(__name__)

MAX_HELD_BYTES = 2 << 30  # of all open requests' uploads together. A job's are on disk once it is accepted
MAX_DROPPED_BYTES = 64 << 20  # of ended requests' uploads, which may still be in memory
MAX_CONCURRENT_CHECKS = 2  # decoding an upload can take a gigabyte, and more threads would slow /health down
MAX_RETRY_AFTER_SECONDS = 60

GenerationBodyT = TypeVar("GenerationBodyT", bound=ImageBody | VideoBody)


def summarize_job(body: VideoBody, plan: Plan, model: str) -> StoredSummary:
    return StoredSummary(
        model=body.model or model,
        prompt=body.prompt,
        seed=plan.seed,
        size=f"{plan.output_width}x{plan.height}",
        fps=plan.frame_rate,
        seconds=frames_to_seconds(plan.num_frames, plan.frame_rate),
        duration=body.seconds,
        response_format=body.response_format,
        chunks=StoredChunkCount(done=0, total=plan.chunk_count) if plan.chunk_count > 1 else None,
    )


class Serving:
    """What the routes share. Slow steps run on threads, so that /health always answers at once."""

    def __init__(self, service: Service, settings: Settings, supervisor: Supervisor, storage: Storage) -> None:
        self.service = service
        self.settings = settings
        self.supervisor = supervisor
        self.storage = storage
        self.jobs = JobManager(storage, supervisor, service, settings)
        self.drain_has_expired = False
        self._open_requests = 0
        self._held_bytes = 0
        self._dropped_bytes = 0
        self._check_slots = asyncio.Semaphore(MAX_CONCURRENT_CHECKS)

    @property
    def draining(self) -> bool:
        return self.supervisor.queue.draining

    def has_work(self) -> bool:
        """Say whether anything is under way that a drain should wait for."""
        return self._open_requests > 0 or self.supervisor.queue.has_work()

    def why_not_ready(self) -> str | None:
        """Say why a balancer should send requests elsewhere, or return None if it should not."""
        if self.draining:
            return "the server is shutting down"
        if self.storage.problem:
            return self.storage.problem
        if not self.supervisor.ready:
            return "the model is loading"
        if self.supervisor.worker_is_frozen:
            return "the worker makes no progress, and will be replaced after --stall_seconds"
        return None

    @contextlib.contextmanager
    def reserve_place(self, *, adds_work: bool = True) -> Iterator[HoldBytes]:
        """Hold a place in the queue, or raise a 429 or a 503. Routes take it before they read the body.

        It yields the function that counts the request's uploads against the room that all open requests share.
        """
        if adds_work and self.draining:
            raise DrainingError("the server is shutting down, and takes no new work: send the request again")
        if adds_work and self._open_requests + len(self.jobs.unfinished) >= self.settings.max_queue:
            raise QueueFullError(f"{self.settings.max_queue} requests and jobs", self._retry_after())
        if self._dropped_bytes > MAX_DROPPED_BYTES:
            # Tracebacks and the form parser keep uploads in reference cycles, and the collector does not weigh them.
            gc.collect()
            self._dropped_bytes = 0
        held = 0

        def hold(count: int) -> None:
            nonlocal held
            if held + count > MAX_HELD_BYTES:
                raise RequestError(f"the inputs together are over the limit of {MAX_HELD_BYTES >> 30} GiB", status=413)
            if self._held_bytes + count > MAX_HELD_BYTES:
                raise QueueFullError(f"{MAX_HELD_BYTES >> 30} GiB of uploads", self._retry_after())
            held += count
            self._held_bytes += count

        self._open_requests += 1
        try:
            yield hold
        finally:
            self._open_requests -= 1
            self._held_bytes -= held
            self._dropped_bytes += held

    async def admit(
        self, request: Request, kind: type[GenerationBodyT], hold: HoldBytes
    ) -> tuple[GenerationBodyT, WorkerRequest]:
        """Read a request and make its plan, or refuse it."""
        fields = await read_fields(request, kind.CONTENT_TYPES, hold, self.storage.folder)
        return await self._admit_fields(request, kind, fields, hold)

    async def _admit_fields(
        self, request: Request, kind: type[GenerationBodyT], fields: dict[str, Any], hold: HoldBytes
    ) -> tuple[GenerationBodyT, WorkerRequest]:
        body = await run_in_threadpool(validate, kind, fields)
        await run_in_threadpool(self._check_allowed, body)
        if isinstance(body, VideoBody):
            for found in list(find_inputs(body)):
                await self._read_input(body, found, hold)
        async with self._check_slots:
            plan = await run_in_threadpool(make_plan, body, self.service)
        format = choose_format(body, plan, request.headers.get("accept", ""))
        check_room(plan, format, self.storage.folder)
        return body, WorkerRequest(plan, format, self.settings.embed_receipt, quality=body.image_quality())

    async def generate(self, request: Request, worker_request: WorkerRequest) -> WorkerOutput:
        """Queue a synchronous request and wait for its file. The work stops if the caller hangs up."""
        queue = self.supervisor.queue
        queued = QueuedRequest(prepare=lambda: worker_request, log_id=request_id.get())
        if worker_request.plan.chunk_count > 1:
            owner = new_id("video")
            worker_request = dataclasses.replace(worker_request, folder=self.storage.chunk_folder(owner))
            queued.future.add_done_callback(lambda _: self.storage.remove_media(owner))
        queue.add(queued)
        disconnect = asyncio.ensure_future(request.receive())  # the body has been read, so nothing else can arrive
        disconnect.add_done_callback(lambda _: queue.cancel(queued))
        try:
            return await asyncio.wrap_future(queued.future)
        except ShuttingDownError:
            if self.drain_has_expired:
                raise DrainingError(
                    "the server is shutting down, and the request did not finish within --drain_seconds: send it again"
                ) from None
            raise
        except RequestCancelledError:
            if queued.cancelled:
                raise
            raise StorageError(CHUNKS_LOST) from None
        except GenerationError as error:
            kind = worker_request.plan.output_type.capitalize()
            raise type(error)(f"{kind} generation failed: {error}") from None
        finally:
            disconnect.cancel()

    async def accept_job(self, request: Request) -> Response:
        """Check a request and store it as a job. If its key has made a job already, answer with that one."""
        key = read_key(request.headers)
        is_known = key is not None and await run_in_threadpool(self.jobs.knows_key, key)
        with self.reserve_place(adds_work=not is_known) as hold:
            job, is_repeat = await self._find_or_create_job(request, key, hold)
        return json_reply(job, status=202, headers={REPLAYED_HEADER: "true"} if is_repeat else None)

    async def _find_or_create_job(self, request: Request, key: str | None, hold: HoldBytes) -> AcceptedJob:
        fields = await read_fields(request, VideoBody.CONTENT_TYPES, hold, self.storage.folder)
        job_key = None
        if key is not None:
            job_key = JobKey(key, await run_in_threadpool(digest_request, fields, request.headers.get("accept", "")))
            # Before the checks: a URL may have expired since, or a word list have changed.
            if earlier := await run_in_threadpool(self.jobs.find_by_key, job_key):
                return AcceptedJob(earlier, is_repeat=True)
        body, worker_request = await self._admit_fields(request, VideoBody, fields, hold)
        summary = summarize_job(body, worker_request.plan, self.service.checkpoint.name)
        return await run_in_threadpool(self.jobs.create, worker_request, summary, job_key)

    async def save(self, owner: str, position: int, output: WorkerOutput, *, with_file: bool) -> Path | None:
        """Keep a result, and return its file's path. One that leaves in the reply is delivered even on a full disk."""
        try:
            return await run_in_threadpool(self.storage.save_result, owner, position, output, with_file=with_file)
        except StorageError as error:
            if with_file:
                raise
            log.warning("A receipt was not kept: %s", error)
            return None

    def _check_allowed(self, body: ImageBody | VideoBody) -> None:
        """Refuse a body that asks for a path or a URL that this server does not allow."""
        if body.response_format == "path" and not self.settings.allowed_paths:
            raise RequestError("response_format 'path': this server shows no local paths without --allow_path")
        check_references(body, self.settings)

    async def _read_input(self, body: VideoBody, found: BodyInput, hold: HoldBytes) -> None:
        """Replace a reference with its bytes, and count those that did not come in the body."""
        if found.reference.format == "url":
            # On no check's slot, nor the routes' threads, so that a host that stalls holds up no other request.
            count = await asyncio.to_thread(read_input, body, found)
        else:
            async with self._check_slots:
                count = await run_in_threadpool(read_input, body, found)
        if found.reference.format in ("url", "path"):
            hold(count)

    def _retry_after(self) -> int:
        """Estimate the seconds until a place is free, from the time that requests have taken so far."""
        completed = max(self.supervisor.generations["completed"], 1)
        mean_seconds = math.ceil(self.supervisor.busy_seconds / completed)
        return min(max(mean_seconds, 1), MAX_RETRY_AFTER_SECONDS)
