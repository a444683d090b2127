"""The routes that report on the server itself."""

from fastapi import APIRouter, Request, Response

from visualgen.server.metrics import ServerMetrics
from visualgen.server.replies import VersionResponse, describe_server, json_reply
from visualgen.server.serving import Serving
from visualgen.server.wire import JSON

TEXT = "text/plain"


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

    @router.get("/metrics", responses={200: {"content": {TEXT: {}}}})
    async def metrics(request: Request) -> Response:
        """Answers with JSON, or with Prometheus's text if the Accept header asks for text/plain."""
        accept = request.headers.get("accept", "")
        if TEXT in accept and JSON not in accept:
            return Response(server_metrics.as_text(), media_type=f"{TEXT}; version=0.0.4")
        return json_reply(server_metrics.as_json())

    return router
