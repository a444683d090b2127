"""Builds the ASGI app from its routes and its middleware."""

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from visualgen import __version__
from visualgen.errors import VisualGenError
from visualgen.server.access import OPEN_PATHS, AccessMiddleware
from visualgen.server.lingering import LingeringClose
from visualgen.server.metrics import ServerMetrics
from visualgen.server.observing import ObserveRequests
from visualgen.server.openapi import DESCRIPTION, ERROR_RESPONSES, complete_openapi
from visualgen.server.pages import page_routes
from visualgen.server.proxies import BehindProxy
from visualgen.server.replies import error_reply
from visualgen.server.routes import (
    check_and_receipt_routes,
    image_routes,
    job_routes,
    model_routes,
    video_routes,
)
from visualgen.server.serving import Serving
from visualgen.server.status import status_routes


def create_app(serving: Serving, *, loopback: bool) -> ASGIApp:
    """Build the app. `loopback` says that only this machine can reach it."""
    app = FastAPI(
        title="visualgen",
        version=__version__,
        description=DESCRIPTION,
        docs_url=None,
        redoc_url=None,
        responses=ERROR_RESPONSES,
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
    app.include_router(page_routes(serving))
    complete_openapi(app, serving.service.checkpoint, needs_key=bool(serving.settings.api_key))
    guarded = AccessMiddleware(app, serving.settings.api_key, loopback)
    proxied = BehindProxy(guarded, serving.settings.root_path, route_paths=[*app.openapi()["paths"], *OPEN_PATHS])
    # Around the app and not within it, so that it also sees the 500 for an unexpected error.
    return LingeringClose(ObserveRequests(proxied, serving, metrics))
