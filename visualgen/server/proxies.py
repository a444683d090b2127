"""Works out the address at which a caller sees the server, from --root_path and a reverse proxy's headers."""

import logging
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from urllib.parse import quote as percent_encode
from urllib.parse import urlsplit

from fastapi import Request
from python_multipart.multipart import parse_options_header
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.middleware.proxy_headers import ProxyHeadersMiddleware

from visualgen.errors import RequestError, quote
from visualgen.server.prefixes import first_segment, normalise_prefix, remove_prefix
from visualgen.server.replies import error_reply

log = logging.getLogger(__name__)

TRUST_VARIABLE = "FORWARDED_ALLOW_IPS"  # uvicorn's, and so is its default
TRUSTED_BY_DEFAULT = "127.0.0.1,::1"
FORWARDING_HEADERS = ("x-forwarded-proto", "x-forwarded-host", "x-forwarded-port", "x-forwarded-prefix", "forwarded")
PUBLIC_HOST = "visualgen.public_host"  # a key of the scope. Host stays as it came, for the check against rebinding
HOST = re.compile(r"(?P<name>[\w.-]{1,253}|\[[0-9a-fA-F:.]{2,45}\])(:(?P<port>\d{1,5}))?", re.ASCII)
PORT = re.compile(r"[1-9][0-9]{0,4}")
DEFAULT_PORTS = {"http": "80", "https": "443"}
SLASH_REDIRECT = 307


@dataclass(frozen=True)
class Forwarded:
    """What a proxy says of the address that its caller used. What it leaves out is empty."""

    scheme: str = ""
    host: str = ""
    prefix: str = ""


class BehindProxy:
    """Rewrites a request's scope, in place, to the scheme, host and path that its caller used.

    Afterwards `path` always starts with `root_path`, whether or not the proxy stripped that.
    """

    def __init__(self, app: ASGIApp, root_path: str, route_paths: Iterable[str]) -> None:
        # uvicorn's part runs after ours, as it replaces the proxy's address, on which trust rests, with the caller's.
        self._app = ProxyHeadersMiddleware(app, os.environ.get(TRUST_VARIABLE, TRUSTED_BY_DEFAULT))  # type: ignore[arg-type]
        self._root_path = root_path
        self._route_starts = {first_segment(path) for path in route_paths}
        self._has_warned = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Pass a request on, or refuse it if a trusted proxy's headers make no sense."""
        if scope["type"] == "http":
            try:
                forwarded = self._read_if_trusted(scope)
            except RequestError as error:
                await error_reply(Request(scope), error)(scope, receive, send)
                return
            self._rewrite(scope, forwarded)

        async def send_with_relative_redirects(message: Message) -> None:
            # A redirect that names no host is right even behind a proxy that does not tell us its own.
            if message["type"] == "http.response.start" and message["status"] == SLASH_REDIRECT:
                headers = MutableHeaders(scope=message)
                headers["location"] = urlsplit(headers["location"])._replace(scheme="", netloc="").geturl()
            await send(message)

        await self._app(scope, receive, send_with_relative_redirects)  # type: ignore[arg-type]

    def _read_if_trusted(self, scope: Scope) -> Forwarded:
        headers = Headers(scope=scope)
        if not any(name in headers for name in FORWARDING_HEADERS):
            return Forwarded()
        peer = scope["client"][0] if scope.get("client") else None
        if peer in self._app.trusted_hosts:
            return read_forwarded(headers, scope["scheme"])
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "X-Forwarded headers from %s are ignored: if it is your proxy, add it to %s", peer, TRUST_VARIABLE
            )
        return Forwarded()

    def _rewrite(self, scope: Scope, forwarded: Forwarded) -> None:
        path = scope["path"]
        for prefix in (forwarded.prefix, self._root_path):
            rest = remove_prefix(path, prefix, self._route_starts)
            if rest != path:
                path = rest
                break
        scope["root_path"] = forwarded.prefix or self._root_path
        scope["path"] = scope["root_path"] + path
        scope["scheme"] = forwarded.scheme or scope["scheme"]
        scope[PUBLIC_HOST] = forwarded.host or Headers(scope=scope).get("host", "")


def read_forwarded(headers: Headers, own_scheme: str) -> Forwarded:
    """Read the X-Forwarded headers, and for what they leave out, RFC 7239's Forwarded."""
    # Its pairs are written as a media type's options are.
    _, pairs = parse_options_header(f"forwarded; {first_value(headers, 'forwarded')}")
    scheme = first_value(headers, "x-forwarded-proto") or pairs.get(b"proto", b"").decode("latin-1") or own_scheme
    scheme = scheme.lower()
    if scheme not in DEFAULT_PORTS:
        raise RequestError(f"the proxy's X-Forwarded-Proto must be http or https (got {quote(scheme)})")
    host = first_value(headers, "x-forwarded-host") or pairs.get(b"host", b"").decode("latin-1")
    try:
        # Each proxy of a chain adds the part that it stripped.
        parts = ",".join(headers.getlist("x-forwarded-prefix")).split(",")
        prefix = normalise_prefix("".join(normalise_prefix(part) for part in parts))
    except ValueError as error:
        raise RequestError(f"the proxy's X-Forwarded-Prefix {error}") from None
    return Forwarded(scheme=scheme, host=join_host_and_port(host, headers, scheme), prefix=prefix)


def join_host_and_port(forwarded_host: str, headers: Headers, scheme: str) -> str:
    """Return the caller's host, with its port unless that is the scheme's own. Empty means that Host has it right."""
    port = first_value(headers, "x-forwarded-port")
    if not forwarded_host and not port:
        return ""
    if port and not (PORT.fullmatch(port) and int(port) < 2**16):
        raise RequestError(f"the proxy's X-Forwarded-Port must be a port's number (got {quote(port)})")
    text = forwarded_host or headers.get("host", "localhost")
    host = HOST.fullmatch(text)
    if not host:
        header = "X-Forwarded-Host" if forwarded_host else "Host"
        raise RequestError(f"the proxy's {header} must be a host's name, with or without a port (got {quote(text)})")
    if forwarded_host and host["port"]:  # it is the one that was typed. A proxy in a container knows only its inner one
        port = host["port"]
    if port in ("", DEFAULT_PORTS[scheme]):
        return host["name"]
    return f"{host['name']}:{port}"


def first_value(headers: Headers, name: str) -> str:
    """Return the first item of a header's list, which is from the proxy that is nearest to the caller."""
    return headers.get(name, "").partition(",")[0].strip()


def route_path(scope: Scope) -> str:
    """Return the request's path without the prefix."""
    return scope["path"].removeprefix(scope["root_path"])


def public_url(request: Request) -> str:
    """Return the server's address as this caller sees it, with the prefix and no slash at its end."""
    host = request.scope[PUBLIC_HOST]
    if not HOST.fullmatch(host):  # HTTP/1.0 needs no Host
        host = request.base_url.netloc
    prefix = percent_encode(request.scope["root_path"], safe="/@:+=")
    return f"{request.scope['scheme']}://{host}{prefix}"
