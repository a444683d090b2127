"""Who may call the server: the key, other sites' pages and foreign host names."""

import hmac
import ipaddress
import socket
from urllib.parse import urlsplit

from fastapi import Request
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from visualgen.errors import RequestError, quote
from visualgen.server.replies import error_reply

PROBES = ("/health", "/health/live")


class AccessMiddleware:
    """Turns away callers without the key, and other sites' pages, before any body is read."""

    def __init__(self, app: ASGIApp, api_key: str | None, loopback: bool) -> None:
        self._app = app
        self._api_key = api_key
        self._loopback = loopback

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Refuse a request that may not come in, or pass it on."""
        if scope["type"] != "http" or scope["path"] in PROBES:
            await self._app(scope, receive, send)
            return

        async def send_with_nosniff(message: Message) -> None:
            if message["type"] == "http.response.start":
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
            await refusal(scope, receive, send_with_nosniff)
            return
        await self._app(scope, receive, send_with_nosniff)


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
