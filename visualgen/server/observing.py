"""Gives each request an id, and counts and logs its reply."""

import logging
import re
import secrets
import time

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from visualgen.errors import cut_middle, printable
from visualgen.logs import request_id
from visualgen.server.metrics import ServerMetrics
from visualgen.server.replies import ERROR_TYPE_KEY
from visualgen.server.serving import Serving

log = logging.getLogger(__name__)

SOUND_REQUEST_ID = re.compile(r"[A-Za-z0-9_.:=+/-]{1,128}")
MAX_LOGGED_PATH = 200
# Routes, by their functions' names, whose lines would drown out the rest of the log.
UNCOUNTED = ("health", "liveness")
POLLED = ("metrics", "get_job")


def choose_request_id(headers: Headers) -> str:
    """Take the id that a proxy or a client has given the request, so that their logs and ours agree, or make one."""
    given = headers.get("x-request-id", "")
    return given if SOUND_REQUEST_ID.fullmatch(given) else f"req_{secrets.token_hex(8)}"


def route_name(scope: Scope) -> str | None:
    return getattr(scope.get("route"), "name", None)


class ObserveRequests:
    def __init__(self, app: ASGIApp, serving: Serving, metrics: ServerMetrics) -> None:
        self._app = app
        self._serving = serving
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        started = time.perf_counter()
        this_id = choose_request_id(Headers(scope=scope))
        request_id.set(this_id)  # each request has a task of its own, so this needs no undoing

        async def observe_and_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-request-id", this_id.encode())]
                if self._serving.draining:  # so that a balancer can give the caller's next request to another replica
                    message["headers"].append((b"connection", b"close"))
                self._record(scope, message["status"], time.perf_counter() - started)
            await send(message)

        await self._app(scope, receive, observe_and_send)

    def _record(self, scope: Scope, status: int, seconds: float) -> None:
        route = route_name(scope)
        if route in UNCOUNTED:
            return
        self._metrics.count_reply(status, scope.get(ERROR_TYPE_KEY))
        level = logging.DEBUG if route in POLLED and status == 200 else logging.INFO
        method = scope["method"]
        path = printable(cut_middle(scope["path"], MAX_LOGGED_PATH))
        client, _ = scope.get("client") or ("-", 0)
        client = printable(cut_middle(client, MAX_LOGGED_PATH))  # a proxy's header may have set it
        fields = {"client": client, "method": method, "path": path, "status": status, "seconds": round(seconds, 4)}
        log.log(level, '%s "%s %s" %d in %.3f s', client, method, path, status, seconds, extra={"fields": fields})
