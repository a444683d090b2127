"""Who may call the server: the key, other sites' pages and foreign host names."""

import hmac
import ipaddress
import socket
from urllib.parse import urlsplit

from fastapi import Request
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from visualgen.errors import RequestError, quote
from visualgen.server.proxies import DEFAULT_PORTS, PUBLIC_HOST, route_path
from visualgen.server.replies import error_reply

PROBES = ("/health", "/health/live")
# A browser cannot send the key when it opens a page, so the pages and what they load do without it.
OPEN_PATHS = (*PROBES, "/", "/docs", "/openapi.json")


class AccessMiddleware:
    """Turns away callers without the key, and other sites' pages, before any body is read."""

    def __init__(self, app: ASGIApp, api_key: str | None, loopback: bool) -> None:
        self._app = app
        self._api_key = api_key
        self._loopback = loopback

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Refuse a request that may not come in, or pass it on."""
        if scope["type"] != "http" or route_path(scope) in PROBES:
            await self._app(scope, receive, send)
            return

        async def send_with_nosniff(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-content-type-options", b"nosniff")]
            await send(message)

        request = Request(scope)
        try:
            self._check(request)
        except RequestError as error:
            refusal = error_reply(request, error)
            await refusal(scope, receive, send_with_nosniff)
            return
        await self._app(scope, receive, send_with_nosniff)

    def _check(self, request: Request) -> None:
        headers = request.headers
        check_origin(headers, request.method, request.scope[PUBLIC_HOST])
        if self._api_key:
            if needs_key(route_path(request.scope)) and not has_key(headers, self._api_key):
                raise RequestError("this server needs its API key, sent as `Authorization: Bearer KEY`", status=401)
        elif self._loopback:
            # Host as it came: a page that passes for the same site can send any X-Forwarded-Host.
            check_host(headers.get("host", ""))
            # A proxy may have replaced Host, but then Origin still has the page's name.
            if "origin" in headers and not is_same_origin(headers):
                check_host(headers["origin"].partition("://")[2])


def needs_key(path: str) -> bool:
    """Say whether a route is for callers with the key alone. A slash at the end only leads to a redirect."""
    return (path.removesuffix("/") or "/") not in OPEN_PATHS and not path.startswith("/docs/")


def has_key(headers: Headers, api_key: str) -> bool:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(), api_key.encode())


def is_same_origin(headers: Headers) -> bool:
    """Say whether the browser vouches that the request is from our own page, which holds whatever a proxy does to Host.

    Browsers say so only over HTTPS and to loopback's own names, where a page cannot pass for us by rebinding its name.
    """
    return headers.get("sec-fetch-site") == "same-origin"


def check_origin(headers: Headers, method: str, public_host: str) -> None:
    """Refuse a request that another site's page has made. Browsers set these headers, and pages cannot."""
    refusal = "requests from another site's page are refused"
    follows_a_link = method == "GET" and headers.get("sec-fetch-dest") == "document"  # which is harmless
    if headers.get("sec-fetch-site") in ("cross-site", "same-site") and not follows_a_link:
        raise RequestError(refusal, status=403)
    if "origin" not in headers or is_same_origin(headers):
        return
    scheme, _, origin_host = headers["origin"].lower().partition("://")
    own_hosts = {public_host.lower(), headers.get("host", "").lower()}
    if not origin_host or own_hosts.isdisjoint({origin_host, f"{origin_host}:{DEFAULT_PORTS.get(scheme)}"}):
        raise RequestError(
            f"{refusal}: the page is at {quote(headers['origin'])}, and the server at {quote(public_host)}. "
            "A proxy must pass on the caller's Host header, with its port",
            status=403,
        )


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
