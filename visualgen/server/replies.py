"""Errors as HTTP replies: upstream's flat body, with OpenAI's `error` object inside it."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from fastapi import Request, Response
from starlette.exceptions import HTTPException

from visualgen.errors import GuardrailError, OutOfMemoryError, RequestError, ServerError
from visualgen.hints import printable

log = logging.getLogger(__name__)

BUSY = (ServerError, OutOfMemoryError)
TYPES = {404: "NotFoundError", 500: "InternalServerError", 501: "NotImplementedError", 503: "ServiceUnavailableError"}


def json_reply(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """In ASCII, so that no text of a user's can fail to encode."""
    return Response(json.dumps(body), status, headers, media_type="application/json")


def error_reply(request: Request, error: Exception) -> Response:
    headers: Mapping[str, str] | None = None
    if isinstance(error, HTTPException):
        status, message, headers = (
            error.status_code,
            f"{error.detail}: {request.method} {request.url.path}",
            error.headers,
        )
    else:
        status = error.status if isinstance(error, RequestError) else 503 if isinstance(error, BUSY) else 500
        message = str(error)
    if isinstance(error, GuardrailError):  # upstream reports a block in its log, so people look there
        log.warning("%s", printable(" ".join(message.split())))
    if status in (500, 501):  # the same request would fail again, at the same cost
        headers = {"x-should-retry": "false"}
    detail = {"message": message, "type": TYPES.get(status, "BadRequestError"), "param": None, "code": status}
    return json_reply({"object": "error", **detail, "error": detail | {"code": str(status)}}, status, headers)
