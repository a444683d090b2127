"""What the server answers: the schemas of its JSON, and the HTTP replies for documents, files and errors."""

import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, BinaryIO, Literal

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException

from visualgen import __version__
from visualgen.checkpoint.reader import Checkpoint
from visualgen.errors import DiskError, GuardrailError, OutOfMemoryError, RequestError, ServerError, excerpt, shorten
from visualgen.media.formats import MEDIA_TYPES
from visualgen.request.receipt import RECEIPT_HEADER, ReceiptJson
from visualgen.request.setups.actions import fitting_domains
from visualgen.server.wire import JSON
from visualgen.server.worker import StorageError

log = logging.getLogger(__name__)

CHUNK_BYTES = 1 << 20
ERROR_TYPE_KEY = "visualgen.error_type"  # in a request's scope, for the metrics
WORKER_STAGES = ("text_guardrail", "generation", "face_blur", "output_check", "write_file")
ERROR_TYPES = {
    401: "AuthenticationError",
    403: "PermissionDeniedError",
    404: "NotFoundError",
    429: "RateLimitError",
    500: "InternalServerError",
    501: "NotImplementedError",
    503: "ServiceUnavailableError",
}


class ImageItem(BaseModel):
    b64_json: str | None = None
    url: str | None = None
    path: str | None = None
    revised_prompt: str


class ImageResponse(BaseModel):
    created: int
    data: list[ImageItem]
    output_format: str
    quality: Literal["medium"] = "medium"
    size: str


class VideoPath(BaseModel):
    id: str
    output_path: str


class JobError(BaseModel):
    code: str = Field(
        description="model_changed, worker_died, worker_stalled, out_of_memory, storage_failed, invalid_input or "
        "generation_failed"
    )
    message: str


class JobChunks(BaseModel):
    done: int
    total: int


class JobAction(BaseModel):
    """A completed job's actions in the model's own space, as vLLM-Omni gives them."""

    data: list[list[float]] | None = Field(description="A row for each step. Null in the list of jobs")
    shape: list[int]
    dtype: str
    raw_action_dim: int
    domain_id: int


class VideoJob(BaseModel):
    id: str
    object: Literal["video"] = "video"
    status: Literal["queued", "in_progress", "completed", "failed"]
    progress: int = Field(default=0, description="Percent")
    created_at: int
    completed_at: int | None = None
    expires_at: int | None = Field(default=None, description="When a finished job will be deleted")
    error: JobError | None = None
    receipt_id: str | None = None
    model: str
    prompt: str
    seed: int
    size: str
    fps: float
    seconds: str = Field(description="The clip's length. A request with it and `fps` gets as many frames")
    duration: float | None = Field(description="The request's `seconds`")
    response_format: str
    chunks: JobChunks | None = Field(default=None, description="For a clip that is made in several chunks")
    action: JobAction | None = None


class JobList(BaseModel):
    object: Literal["list"] = "list"
    data: list[VideoJob]
    first_id: str | None
    last_id: str | None
    has_more: bool


class DeleteResponse(BaseModel):
    id: str
    object: Literal["video.deleted"] = "video.deleted"
    deleted: bool = True


class PolicyDefaults(BaseModel):
    domain_name: str
    chunk_size: int
    fps: float


class VersionResponse(BaseModel):
    version: str
    server: Literal["visualgen"] = "visualgen"
    features: list[str] = Field(default=["chunked"], description="The keys of extra_params that trtllm-serve lacks")
    idempotent_jobs: bool = Field(default=True, description="POST /v1/videos honours Idempotency-Key")
    modes: list[str] = Field(description="What the model can do beyond stills and clips from text or an image")
    domains: list[str] = Field(description="The named robots and vehicles whose actions fit the model")
    frame_rate: float | None = Field(description="For a model that was trained at only one")
    policy: PolicyDefaults | None = Field(description="For a checkpoint that was published as one robot's policy")


def describe_server(checkpoint: Checkpoint) -> VersionResponse:
    """Say what this server and its model offer. A mode that the model runs but was not trained for is left out."""
    policy = checkpoint.policy
    defaults = None
    if policy:
        defaults = PolicyDefaults(domain_name=policy.domain_name, chunk_size=policy.chunk_size, fps=policy.fps)
    modes = [] if checkpoint.trained_for and not policy else list(checkpoint.modes)
    return VersionResponse(
        version=__version__,
        modes=modes,
        domains=fitting_domains(checkpoint) if "policy" in modes else [],
        frame_rate=checkpoint.profile.trained_frame_rate,
        policy=defaults,
    )


class CheckResponse(BaseModel):
    warnings: list[str]


class ErrorInfo(BaseModel):
    message: str
    type: str
    param: None = None
    code: str


class ErrorResponse(BaseModel):
    """trtllm-serve's flat body, with OpenAI's `error` object inside it."""

    object: Literal["error"] = "error"
    message: str
    type: str
    param: None = None
    code: int
    error: ErrorInfo


class QueueFullError(RequestError):
    def __init__(self, contents: str, retry_after: int) -> None:
        super().__init__(f"the queue is full, with {contents}: try again in {retry_after} s", status=429)
        self.retry_after = retry_after


class DrainingError(ServerError):
    """This server is about to stop, but its successor or another replica will take the same request."""

    retry_after = 1


def json_reply(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Answer with JSON in ASCII, so that no text of a user's can fail to encode."""
    if isinstance(body, BaseModel):
        body = body.model_dump()
    return Response(json.dumps(body), status, headers, media_type=JSON)


def result_headers(receipts: Sequence[ReceiptJson], total_seconds: float | None = None) -> dict[str, str]:
    """Build the headers that name the receipts and give the timings. By default the total is the worker's time."""

    def seconds_in(stage: str) -> float:
        return sum(receipt["seconds"].get(stage, 0) for receipt in receipts)

    if total_seconds is None:
        total_seconds = sum(seconds_in(stage) for stage in WORKER_STAGES)
    timings = {"generation": seconds_in("generation"), "denoise": seconds_in("denoise"), "total": total_seconds}
    return {
        RECEIPT_HEADER: ", ".join(receipt["id"] for receipt in receipts),
        "Server-Timing": ", ".join(f"{name};dur={1000 * seconds:.6f}" for name, seconds in timings.items()),
    }


def attachment_header(file_name: str) -> dict[str, str]:
    return {"Content-Disposition": f'attachment; filename="{file_name}"'}


def data_reply(data: bytes | BinaryIO, format: str, headers: dict[str, str]) -> Response:
    """Answer with a file that is in memory, or that is open."""
    if isinstance(data, bytes):
        return Response(data, headers=headers, media_type=MEDIA_TYPES[format])
    length = {"Content-Length": str(os.fstat(data.fileno()).st_size)}
    return StreamingResponse(read_chunks(data), headers=headers | length, media_type=MEDIA_TYPES[format])


def read_chunks(file: BinaryIO) -> Iterator[bytes]:
    with file:
        while chunk := file.read(CHUNK_BYTES):
            yield chunk


def error_reply(request: Request, error: Exception) -> Response:
    """Answer any error with its status, in a body that both trtllm-serve's clients and OpenAI's can read."""
    message = str(error)
    headers: dict[str, str] = {}
    if isinstance(error, RequestError):
        status = error.status
    elif isinstance(error, RequestValidationError):
        status = 422
        message = "; ".join(f"{problem['loc'][-1]}: {problem['msg']}" for problem in error.errors())
    elif isinstance(error, HTTPException):
        status = error.status_code
        message = f"{error.detail}: {request.method} {excerpt(request.scope['path'])}"
        headers.update(error.headers or {})
    elif isinstance(error, ServerError | OutOfMemoryError | DiskError):
        status = 503
    else:
        status = 500

    message = shorten(message)
    request.scope[ERROR_TYPE_KEY] = type(error)
    if isinstance(error, GuardrailError):  # upstream reports a block in its log, so people look there
        log.warning("%s", " ".join(message.split()))
    if isinstance(error, StorageError):
        log.warning("Refused, as %s", message)
    if isinstance(error, QueueFullError | DrainingError):
        headers["Retry-After"] = str(error.retry_after)
    if status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    if status in (500, 501):  # the same request would fail again, at the same cost
        headers["x-should-retry"] = "false"

    error_type = ERROR_TYPES.get(status, "BadRequestError")
    info = ErrorInfo(message=message, type=error_type, code=str(status))
    return json_reply(ErrorResponse(message=message, type=error_type, code=status, error=info), status, headers)
