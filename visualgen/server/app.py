"""Builds the ASGI app, and its OpenAPI document."""

from typing import Any

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from visualgen import __version__
from visualgen.errors import VisualGenError
from visualgen.server.access import AccessMiddleware
from visualgen.server.lingering import LingeringClose
from visualgen.server.metrics import ServerMetrics
from visualgen.server.observing import ObserveRequests
from visualgen.server.replies import ErrorResponse, error_reply
from visualgen.server.routes import (
    REF_TEMPLATE,
    check_and_receipt_routes,
    image_routes,
    job_routes,
    model_routes,
    video_routes,
)
from visualgen.server.serving import Serving
from visualgen.server.status import status_routes
from visualgen.server.wire import ImageBody, VideoBody

DESCRIPTION = (
    "The HTTP API of `trtllm-serve` VisualGen. A field that is absent or null takes the model's default. "
    "The spellings of OpenAI, vLLM-Omni and SGLang are taken too, where they do not conflict."
)
ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": ErrorResponse, "description": "Refused. A 429 comes with Retry-After"},
    "5XX": {"model": ErrorResponse, "description": "Generation or storage failed, or the server is shutting down"},
}


def create_app(serving: Serving, *, loopback: bool) -> ASGIApp:
    """Build the app. `loopback` says that only this machine can reach it."""
    app = FastAPI(
        title="visualgen", version=__version__, description=DESCRIPTION, redoc_url=None, responses=ERROR_RESPONSES
    )
    for error_type in (VisualGenError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(error_type, error_reply)
    metrics = ServerMetrics(serving)
    app.include_router(image_routes(serving))
    app.include_router(video_routes(serving))
    app.include_router(job_routes(serving))
    app.include_router(status_routes(serving, metrics))
    app.include_router(model_routes(serving))
    app.include_router(check_and_receipt_routes(serving))
    complete_openapi(app, needs_key=bool(serving.settings.api_key))
    guarded = AccessMiddleware(app, serving.settings.api_key, loopback)
    # Around the app and not within it, so that it also sees the 500 for an unexpected error.
    return LingeringClose(ObserveRequests(guarded, metrics))


def complete_openapi(app: FastAPI, *, needs_key: bool) -> None:
    """Add the request bodies and the key, which FastAPI cannot see. It caches the document, so the additions last."""
    document = app.openapi()
    _, bodies = models_json_schema([(ImageBody, "validation"), (VideoBody, "validation")], ref_template=REF_TEMPLATE)
    document["components"]["schemas"] |= bodies["$defs"]
    if needs_key:
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"key": []}]
        document["paths"]["/health"]["get"]["security"] = []
