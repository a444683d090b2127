"""The routes that report on the server itself."""

from fastapi import APIRouter, Request, Response

from visualgen.server.metrics import ServerMetrics
from visualgen.server.replies import VersionResponse, describe_server, json_reply
from visualgen.server.serving import Serving
from visualgen.server.wire import JSON

TEXT = "text/plain"


def probe_reply(problem: str | None) -> Response:
    if problem is None:
        return Response()
    return Response(problem[0].upper() + problem[1:], status_code=503, media_type=TEXT)


def status_routes(serving: Serving, server_metrics: ServerMetrics) -> APIRouter:
    """Return the routes that describe the server and make nothing."""
    router = APIRouter(tags=["server"])

    @router.head("/health", include_in_schema=False)
    @router.get("/health", response_class=Response, responses={503: {"content": {TEXT: {}}}})
    async def health() -> Response:
        """Readiness: 200 if a request would be served now, or else 503 with the reason. It needs no key."""
        return probe_reply(serving.why_not_ready())

    @router.head("/health/live", include_in_schema=False)
    @router.get("/health/live", response_class=Response, responses={503: {"content": {TEXT: {}}}})
    async def liveness() -> Response:
        """Liveness: 503 only if the server should be restarted, so 200 while it loads or drains. It needs no key."""
        if not serving.supervisor.is_alive:
            return probe_reply("the server starts no more workers")
        return probe_reply(serving.storage.problem)

    @router.get("/version", response_model=VersionResponse)
    async def version() -> Response:
        """Tells a client that this is not trtllm-serve, and what more it may ask for."""
        return json_reply(describe_server(serving.service.checkpoint))

    @router.get("/metrics", responses={200: {"content": {TEXT: {}}}})
    async def metrics(request: Request) -> Response:
        """Answers with JSON, or with Prometheus's text if the Accept header asks for text/plain."""
        accept = request.headers.get("accept", "")
        if TEXT in accept and JSON not in accept:
            return Response(server_metrics.as_text(), media_type=f"{TEXT}; version=0.0.4")
        return json_reply(server_metrics.as_json())

    return router
