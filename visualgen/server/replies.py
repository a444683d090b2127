"""Documents, files and errors as HTTP replies."""

import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import StreamingResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from visualgen.errors import GuardrailError, OutOfMemoryError, RequestError, ServerError, printable
from visualgen.media.formats import MEDIA_TYPES, format_of
from visualgen.request.receipt import RECEIPT_HEADER, ReceiptJson
from visualgen.server.results import Kept
from visualgen.server.schemas import Error, Problem
from visualgen.server.wire import JSON

log = logging.getLogger(__name__)

BUSY = (ServerError, OutOfMemoryError)
TYPES = {
    401: "AuthenticationError",
    403: "PermissionDeniedError",
    404: "NotFoundError",
    429: "RateLimitError",
    500: "InternalServerError",
    501: "NotImplementedError",
    503: "ServiceUnavailableError",
}


class QueueFullError(RequestError):
    def __init__(self, limit: int, retry_after: int) -> None:
        super().__init__(f"the queue is full, with {limit} requests and jobs: try again in {retry_after} s", status=429)
        self.retry_after = retry_after


def json_reply(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """In ASCII, so that no text of a user's can fail to encode."""
    return Response(json.dumps(body.model_dump() if isinstance(body, BaseModel) else body), status, headers, JSON)


def result_headers(receipts: Sequence[ReceiptJson], total: float | None = None) -> dict[str, str]:
    """Without a `total`, it is the worker's time."""

    def spent(*stages: str) -> float:
        return sum(receipt["seconds"].get(stage, 0) for receipt in receipts for stage in stages)

    worker = spent("text_guardrail", "generation", "face_blur", "output_check", "write_file")
    seconds = {"generation": spent("generation"), "denoise": spent("denoise"), "total": total or worker}
    return {
        RECEIPT_HEADER: ", ".join(receipt["id"] for receipt in receipts),
        "Server-Timing": ", ".join(f"{name};dur={1000 * value:.6f}" for name, value in seconds.items()),
    }


def attachment(name: str) -> dict[str, str]:
    return {"Content-Disposition": f'attachment; filename="{name}"'}


def file_reply(kept: Kept, headers: Mapping[str, str]) -> Response:
    """The file is opened now, so that deleting it cannot cut the download short."""
    try:
        file = kept.path.open("rb")
    except FileNotFoundError:
        raise RequestError(f"{kept.path.name} not found: it has been removed from the storage", status=404) from None

    def chunks() -> Iterator[bytes]:
        with file:
            yield from iter(lambda: file.read(1 << 20), b"")

    known = result_headers([kept.receipt]) | {"Content-Length": str(os.fstat(file.fileno()).st_size)}
    return StreamingResponse(chunks(), headers={**known, **headers}, media_type=MEDIA_TYPES[format_of(kept.path)])


def error_reply(request: Request, error: Exception) -> Response:
    status, message = 503 if isinstance(error, BUSY) else 500, str(error)
    headers: dict[str, str] = {}
    if isinstance(error, RequestError):
        status = error.status
    elif isinstance(error, RequestValidationError):
        status, message = 422, "; ".join(f"{problem['loc'][-1]}: {problem['msg']}" for problem in error.errors())
    elif isinstance(error, HTTPException):
        status, message = error.status_code, f"{error.detail}: {request.method} {request.scope['path']}"
        headers |= error.headers or {}
    if isinstance(error, GuardrailError):  # upstream reports a block in its log, so people look there
        log.warning("%s", printable(" ".join(message.split())))
    if isinstance(error, QueueFullError):
        headers["Retry-After"] = str(error.retry_after)
    if status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    if status in (500, 501):  # the same request would fail again, at the same cost
        headers["x-should-retry"] = "false"
    problem = Problem(message=message, type=TYPES.get(status, "BadRequestError"), code=str(status))
    return json_reply(Error(message=message, type=problem.type, code=status, error=problem), status, headers)
