"""The steps that every generating route takes: reserve a place, read and check the request, run it, keep the result."""

import asyncio
import contextlib
import dataclasses
import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from fastapi import Request
from fastapi.concurrency import run_in_threadpool
from python_multipart.multipart import Field, File, FormParser, parse_options_header
from starlette.requests import ClientDisconnect

from visualgen.errors import GenerationError, RequestError, quote
from visualgen.files import decode, parse_json
from visualgen.media.formats import check_format
from visualgen.request.params import MediaRef, VisualGenParams, as_list, read_reference
from visualgen.request.service import Service
from visualgen.server.jobs import JobManager
from visualgen.server.replies import QueueFullError
from visualgen.server.settings import Settings, check_references
from visualgen.server.storage import Storage, StorageError
from visualgen.server.supervisor import QueuedRequest, Supervisor
from visualgen.server.wire import JSON, MULTIPART, ImageBody, VideoBody, validate
from visualgen.server.worker import WorkerOutput, WorkerRequest

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 72 << 20  # the largest image, in base64, with room for the prompts
MAX_PARTS = 100
MAX_JSON_VALUES = 250_000  # counted by commas and brackets, of which the two prompts may hold 200,000
MAX_SILENCE_SECONDS = 60  # a stalled upload must not keep its place in the queue
MAX_CONCURRENT_CHECKS = 2  # decoding an upload can take a gigabyte, and more threads would slow /health down
MAX_RETRY_AFTER_SECONDS = 60

GenerationBodyT = TypeVar("GenerationBodyT", bound=ImageBody | VideoBody)


class Serving:
    """What the routes share. Slow steps run on threads, so that /health always answers at once."""

    def __init__(self, service: Service, settings: Settings, supervisor: Supervisor, storage: Storage) -> None:
        self.service = service
        self.settings = settings
        self.supervisor = supervisor
        self.storage = storage
        self.jobs = JobManager(storage, supervisor, service, settings)
        self._open_requests = 0
        self._check_slots = asyncio.Semaphore(MAX_CONCURRENT_CHECKS)

    @contextlib.contextmanager
    def reserve_place(self) -> Iterator[None]:
        """Hold a place in the queue, or raise a 429.

        Routes take it before they read the body, so the queue's limit also bounds the memory that uploads take.
        """
        if self._open_requests + len(self.jobs.unfinished) >= self.settings.max_queue:
            raise QueueFullError(self.settings.max_queue, self._retry_after())
        self._open_requests += 1
        try:
            yield
        finally:
            self._open_requests -= 1

    async def admit(self, request: Request, kind: type[GenerationBodyT]) -> tuple[GenerationBodyT, WorkerRequest]:
        """Read a request and make its plan, or refuse it."""
        checkpoint = self.service.checkpoint
        fields = await read_fields(request, kind.CONTENT_TYPES)
        body = await run_in_threadpool(validate, kind, fields)
        params = await run_in_threadpool(self._allowed_params, body)
        await download_image(params)
        async with self._check_slots:
            plan = await run_in_threadpool(self.service.admit, body.prompt, params)
        plan = dataclasses.replace(plan, warnings=(*body.warnings(checkpoint), *plan.warnings))
        return body, WorkerRequest(plan, check_format(body.format), self.settings.embed_receipt)

    async def generate(self, request: Request, worker_request: WorkerRequest) -> WorkerOutput:
        """Queue a synchronous request and wait for its file. The work stops if the caller hangs up."""
        queue = self.supervisor.queue
        queued = QueuedRequest(prepare=lambda: worker_request)
        queue.add(queued)
        disconnect = asyncio.ensure_future(request.receive())  # the body has been read, so nothing else can arrive
        disconnect.add_done_callback(lambda _: queue.cancel(queued))
        try:
            return await asyncio.wrap_future(queued.future)
        except GenerationError as error:
            kind = worker_request.plan.output_type.capitalize()
            raise type(error)(f"{kind} generation failed: {error}") from None
        finally:
            disconnect.cancel()

    async def save(self, owner: str, position: int, output: WorkerOutput, *, with_file: bool) -> Path | None:
        """Keep a result, and return its file's path. One that leaves in the reply is delivered even on a full disk."""
        try:
            return await run_in_threadpool(self.storage.save_result, owner, position, output, with_file=with_file)
        except StorageError as error:
            if with_file:
                raise
            log.warning("A receipt was not kept: %s", error)
            return None

    def _allowed_params(self, body: ImageBody | VideoBody) -> VisualGenParams:
        """Translate a body, and refuse it if it asks for a path or a URL that this server does not allow."""
        if body.response_format == "path" and not self.settings.allowed_paths:
            raise RequestError("response_format 'path': this server shows no local paths without --allow_path")
        check_references(body, self.settings)
        params = body.params(self.service.checkpoint)
        check_references(params, self.settings)  # the translation may make references out of plain text
        return params

    def _retry_after(self) -> int:
        """Estimate the seconds until a place is free, from the time that requests have taken so far."""
        completed = max(self.supervisor.generations["completed"], 1)
        mean_seconds = math.ceil(self.supervisor.busy_seconds / completed)
        return min(max(mean_seconds, 1), MAX_RETRY_AFTER_SECONDS)


async def download_image(params: VisualGenParams) -> None:
    """Replace an image's URL with its bytes, so that a host that stalls holds up no other request's check."""
    images = as_list(params.image_reference)
    if len(images) != 1:  # several are refused later
        return
    (image,) = images
    if image.format == "url":
        data = await asyncio.to_thread(read_reference, image)  # not on the threads that the routes use
        params.image_reference = MediaRef(data, "bytes", image.role)


async def read_fields(request: Request, content_types: tuple[str, ...]) -> dict[str, Any]:
    """Read a JSON or multipart body into plain fields."""
    header, options = parse_options_header(request.headers.get("content-type"))
    content_type = header.decode("latin-1").lower()
    if content_type not in content_types:
        raise RequestError(f"Unsupported content-type {quote(content_type)}: send {' or '.join(content_types)}")
    body = await read_body(request)
    if content_type == JSON:
        return await run_in_threadpool(parse_json_object, body, "the body must be a JSON object")
    return await run_in_threadpool(parse_multipart, body, options.get(b"boundary", b""))


async def read_body(request: Request) -> bytes:
    """Receive the body, and refuse it as soon as it is known to be too long or has stalled."""
    too_long = RequestError(f"the request body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB", status=413)
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_long
    body = bytearray()
    try:
        async with asyncio.timeout(MAX_SILENCE_SECONDS) as timeout:
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise too_long
                timeout.reschedule(asyncio.get_running_loop().time() + MAX_SILENCE_SECONDS)
    except TimeoutError:
        raise RequestError(f"no more of the body arrived for {MAX_SILENCE_SECONDS} s", status=408) from None
    except ClientDisconnect:
        raise RequestError("the connection closed before the body was complete") from None
    return bytes(body)


def parse_json_object(data: bytes, requirement: str) -> dict[str, Any]:
    """Parse a JSON object. A refusal starts with `requirement`."""
    if data.count(b",") + data.count(b"[") > MAX_JSON_VALUES:  # parsing holds the GIL, and so holds up /health
        raise RequestError(f"{requirement} of {MAX_JSON_VALUES:,} values at most", status=413)
    try:
        document = parse_json(decode(data))
    except ValueError as error:
        raise RequestError(f"{requirement}: {error}") from None
    if not isinstance(document, dict):
        raise RequestError(f"{requirement} (got {quote(document)})")
    return document


def parse_multipart(body: bytes, boundary: bytes) -> dict[str, Any]:
    """Parse a form. An empty text part counts as absent, and a repeated part keeps its last value."""
    closing_line = b"--" + boundary + b"--"
    if not boundary or closing_line not in body:
        raise RequestError("the multipart body is cut short, or its boundary is not the one in the content type")
    if body.count(b"\r\n--" + boundary) > MAX_PARTS:
        raise RequestError(f"the multipart body has more than the limit of {MAX_PARTS} parts", status=413)
    fields: dict[str, Any] = {}

    def on_field(part: Field) -> None:
        name = part_name(part)
        if part.value:
            fields[name] = parse_text_part(name, part.value)

    def on_file(part: File) -> None:
        name = part_name(part)
        if not name.endswith("_reference"):
            raise RequestError(f"{quote(name)} must be a text part, not a file (with curl, write < for @)", status=422)
        part.file_object.seek(0)
        fields[name] = MediaRef(part.file_object.read(), "bytes")

    try:
        parser = FormParser(
            MULTIPART, on_field, on_file, boundary=boundary, config={"MAX_MEMORY_FILE_SIZE": MAX_BODY_BYTES}
        )
        parser.write(body)
        parser.finalize()
    except RequestError:  # it is a ValueError too, but has its message already
        raise
    except ValueError as error:
        raise RequestError(f"the multipart body cannot be read: {error}") from None
    return fields


def part_name(part: Field | File) -> str:
    return (part.field_name or b"").decode(errors="replace")


def parse_text_part(name: str, data: bytes) -> Any:
    """Decode a part as a file would be, since `curl -F prompt=<file` sends a file as it was saved."""
    if name in ("extra_params", "extra_args"):
        return parse_json_object(data, f"{name!r} must be a JSON object string")
    try:
        text = decode(data)
        if name.endswith("_reference") and text.lstrip().startswith(("{", "[")):
            return parse_json(text)
        return text
    except ValueError as error:
        raise RequestError(f"{quote(name)} cannot be read: {error}") from None
