"""Builds the ASGI app: who may call it, the routes that report on the server itself, and the OpenAPI document."""

import asyncio
import contextlib
import hmac
import ipaddress
import re
import socket
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector
from pydantic.json_schema import models_json_schema
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from visualgen import __version__
from visualgen.errors import RequestError, VisualGenError, quote
from visualgen.server.replies import ErrorResponse, VersionResponse, describe_server, error_reply, json_reply
from visualgen.server.routes import REF_TEMPLATE, check_and_receipt_routes, image_routes, job_routes, video_routes
from visualgen.server.serving import Serving
from visualgen.server.wire import JSON, ImageBody, VideoBody

TEXT = "text/plain"
MAX_LINGER_SECONDS = 60
DESCRIPTION = (
    "The HTTP API of `trtllm-serve` VisualGen. A field that is absent or null takes the model's default. "
    "The spellings of OpenAI, vLLM-Omni and SGLang are taken too, where they do not conflict."
)
ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": ErrorResponse, "description": "Refused. A 429 comes with Retry-After"},
    "5XX": {"model": ErrorResponse, "description": "Generation or storage failed, or the server is shutting down"},
}
METRIC_HELP = {
    "ready": "1 while a worker holds the model",
    "uptime_seconds": "Time since the server started",
    "waiting": "Requests and jobs that wait for the worker",
    "running": "Requests and jobs that are being generated or encoded",
    "queue_limit": "The most unfinished requests and jobs that the server holds",
    "workers_started_total": "Workers that have loaded the model",
    "busy_seconds_total": "Time during which any request or job was running",
    "generations_total": "Generations that have ended, by outcome",
    "replies_total": "HTTP replies, but for those of /health, by status",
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
    app.include_router(check_and_receipt_routes(serving))
    complete_openapi(app, needs_key=bool(serving.settings.api_key))
    # Around the app and not within it, so that it also counts the 500 for an unexpected error.
    guarded = AccessMiddleware(app, serving.settings.api_key, loopback, metrics.replies)
    return LingeringClose(guarded)


def complete_openapi(app: FastAPI, *, needs_key: bool) -> None:
    """Add the request bodies and the key, which FastAPI cannot see. It caches the document, so the additions last."""
    document = app.openapi()
    _, bodies = models_json_schema([(ImageBody, "validation"), (VideoBody, "validation")], ref_template=REF_TEMPLATE)
    document["components"]["schemas"] |= bodies["$defs"]
    if needs_key:
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"key": []}]
        document["paths"]["/health"]["get"]["security"] = []


class AccessMiddleware:
    """Turns away callers without the key, and other sites' pages, before any body is read. It counts the replies."""

    def __init__(self, app: ASGIApp, api_key: str | None, loopback: bool, replies: Counter[int]) -> None:
        self._app = app
        self._api_key = api_key
        self._loopback = loopback
        self._replies = replies

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Refuse a request that may not come in, or pass it on. Either way, count its reply."""
        if scope["type"] != "http" or scope["path"] == "/health":
            await self._app(scope, receive, send)
            return

        async def count_and_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._replies[message["status"]] += 1
                message["headers"] = [*message["headers"], (b"x-content-type-options", b"nosniff")]
            await send(message)

        request = Request(scope)
        try:
            check_origin(request.headers, request.method)
            if self._api_key:
                check_bearer(request.headers, self._api_key)
            elif self._loopback:
                check_host(request.headers.get("host", ""))
        except RequestError as error:
            refusal = error_reply(request, error)
            await refusal(scope, receive, count_and_send)
            return
        await self._app(scope, receive, count_and_send)


class LingeringClose:
    """Reads and drops the rest of a refused upload, so that its sender gets the refusal and no broken pipe.

    uvicorn does that itself on a connection that is kept alive, but urllib and many proxies ask it to close.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Pass a request on, and hold back the end of its reply until its body has all arrived."""
        if scope["type"] != "http" or scope["method"] != "POST" or not asks_to_close(scope):
            await self._app(scope, receive, send)
            return
        is_sending = True

        async def receive_and_note() -> Message:
            nonlocal is_sending
            message = await receive()
            is_sending = message.get("more_body", False)
            return message

        async def send_and_linger(message: Message) -> None:
            if is_sending and message["type"] == "http.response.body" and not message.get("more_body"):
                await send({**message, "more_body": True})  # its length is stated, so the caller can read it now
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(MAX_LINGER_SECONDS):
                        while is_sending:
                            await receive_and_note()
                message = {"type": "http.response.body"}
            await send(message)

        await self._app(scope, receive_and_note, send_and_linger)


def asks_to_close(scope: Scope) -> bool:
    return scope["http_version"] == "1.0" or Headers(scope=scope).get("connection", "").lower() == "close"


def check_origin(headers: Headers, method: str) -> None:
    """Refuse a request that another site's page has made. Browsers set these headers, and pages cannot."""
    refusal = RequestError("requests from another site's page are refused", status=403)
    if "origin" in headers:
        _, _, origin_host = headers["origin"].partition("://")
        if origin_host.lower() != headers.get("host", "").lower():
            raise refusal
    follows_a_link = method == "GET" and headers.get("sec-fetch-dest") == "document"  # which is harmless
    if headers.get("sec-fetch-site") in ("cross-site", "same-site") and not follows_a_link:
        raise refusal


def check_bearer(headers: Headers, api_key: str) -> None:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(), api_key.encode()):
        raise RequestError("this server needs its API key, sent as `Authorization: Bearer KEY`", status=401)


def check_host(host: str) -> None:
    """Refuse a foreign host name: a page can point its own name at loopback, and so pass for the same site."""
    try:
        name = urlsplit(f"//{host}").hostname or "localhost"
        if name not in ("localhost", socket.gethostname().lower()):
            ipaddress.ip_address(name)  # raises unless it is an address
    except ValueError:
        raise RequestError(
            f"the host name {quote(host)} is refused: use localhost, or behind a proxy set --api_key", status=403
        ) from None


class ServerMetrics(Collector):
    """The figures of /metrics. Each app has a registry of its own, as several may live in one process."""

    def __init__(self, serving: Serving) -> None:
        self.started = int(time.time())
        self.replies: Counter[int] = Counter()
        self._serving = serving
        self._registry = CollectorRegistry()
        self._registry.register(self)

    def as_json(self) -> dict[str, Any]:
        supervisor = self._serving.supervisor
        return {
            "ready": int(supervisor.ready),
            "uptime_seconds": int(time.time()) - self.started,
            "waiting": len(supervisor.queue.waiting),
            "running": len(supervisor.queue.running),
            "queue_limit": self._serving.settings.max_queue,
            "workers_started_total": supervisor.workers_started,
            "busy_seconds_total": round(supervisor.busy_seconds, 4),
            "generations_total": dict(supervisor.generations),
            "replies_total": dict(sorted(self.replies.items())),
        }

    def as_text(self) -> bytes:
        # The library writes 1 as "1.0". Prometheus takes either, but a shell script compares the text.
        return re.sub(rb"\.0\n", b"\n", generate_latest(self._registry))

    def collect(self) -> Iterator[Metric]:
        """Give prometheus_client the same figures as the JSON has."""
        for key, value in self.as_json().items():
            name = f"visualgen_{key}"
            if isinstance(value, dict):
                by_status = CounterMetricFamily(name, METRIC_HELP[key], labels=["status"])
                for status, count in value.items():
                    by_status.add_metric([str(status)], count)
                yield by_status
            elif key.endswith("_total"):
                yield CounterMetricFamily(name, METRIC_HELP[key], value)
            else:
                yield GaugeMetricFamily(name, METRIC_HELP[key], value)


def status_routes(serving: Serving, server_metrics: ServerMetrics) -> APIRouter:
    """Return the routes that describe the server and make nothing."""
    router = APIRouter(tags=["server"])

    @router.get("/health", response_class=Response, responses={503: {"content": {TEXT: {}}}})
    async def health() -> Response:
        """Answers 200 while a worker holds the model, and 503 while one is loading it. It needs no key."""
        if serving.supervisor.ready:
            return Response()
        return Response("The model is loading", status_code=503, media_type=TEXT)

    @router.get("/version", response_model=VersionResponse)
    async def version() -> Response:
        """Tells a client that this is not trtllm-serve, and what more it may ask for."""
        return json_reply(describe_server(serving.service.checkpoint))

    @router.get("/v1/models")
    async def models() -> Response:
        model = {
            "id": serving.service.checkpoint.name,
            "object": "model",
            "created": server_metrics.started,
            "owned_by": "visualgen",
            "fingerprint": serving.supervisor.fingerprint,
            "runtime": serving.service.runtime(),
        }
        return json_reply({"object": "list", "data": [model]})

    @router.get("/metrics", responses={200: {"content": {TEXT: {}}}})
    async def metrics(request: Request) -> Response:
        """Answers with JSON, or with Prometheus's text if the Accept header asks for text/plain."""
        accept = request.headers.get("accept", "")
        if TEXT in accept and JSON not in accept:
            return Response(server_metrics.as_text(), media_type=f"{TEXT}; version=0.0.4")
        return json_reply(server_metrics.as_json())

    return router
