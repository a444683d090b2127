"""Turns away callers without the key, and other sites' pages, before any body is read."""

import hmac
import ipaddress
import socket
from collections import Counter
from urllib.parse import urlsplit

from fastapi import Request
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from visualgen.errors import RequestError, quote
from visualgen.server.replies import error_reply


def check_bearer(headers: Headers, key: str) -> None:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(), key.encode()):
        raise RequestError("this server needs its API key, sent as `Authorization: Bearer KEY`", status=401)


def check_site(headers: Headers, method: str) -> None:
    """Browsers set these headers, and pages cannot. Following a link is harmless."""
    origin = headers.get("origin")
    foreign = origin is not None and origin.partition("://")[2].lower() != headers.get("host", "").lower()
    link = method == "GET" and headers.get("sec-fetch-dest") == "document"
    if foreign or (headers.get("sec-fetch-site") in ("cross-site", "same-site") and not link):
        raise RequestError("requests from another site's page are refused", status=403)


def check_host(host: str) -> None:
    """A page can point its own name at loopback, and so pass for the same site."""
    try:
        name = urlsplit(f"//{host}").hostname or "localhost"
        if name not in ("localhost", socket.gethostname().lower()):
            ipaddress.ip_address(name)
    except ValueError:
        raise RequestError(
            f"the host name {quote(host)} is refused: use localhost, or behind a proxy set --api_key", status=403
        ) from None


class Gate:
    """It also counts the replies, by status."""

    def __init__(self, app: ASGIApp, key: str | None, loopback: bool, replies: Counter[int]) -> None:
        self._app, self._key, self._loopback, self._replies = app, key, loopback, replies

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] == "/health":
            return await self._app(scope, receive, send)

        async def counted(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._replies[message["status"]] += 1
                message["headers"] = [*message["headers"], (b"x-content-type-options", b"nosniff")]
            await send(message)

        app, headers = self._app, Headers(scope=scope)
        try:
            check_site(headers, scope["method"])
            if self._key:
                check_bearer(headers, self._key)
            elif self._loopback:
                check_host(headers.get("host", ""))
        except RequestError as error:
            app = error_reply(Request(scope), error)
        await app(scope, receive, counted)
