"""Counts the replies."""

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from visualgen.server.access import PROBES
from visualgen.server.metrics import ServerMetrics


class ObserveRequests:
    def __init__(self, app: ASGIApp, metrics: ServerMetrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def count_and_send(message: Message) -> None:
            if message["type"] == "http.response.start" and not scope["path"].endswith(PROBES):
                self._metrics.replies[message["status"]] += 1
            await send(message)

        await self._app(scope, receive, count_and_send)
