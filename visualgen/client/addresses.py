"""A server's address, and the way to it: a company's proxy never gets a request, or a key, meant for this machine."""

import ipaddress
import os
import socket
from typing import Any
from urllib.parse import urljoin, urlsplit

import requests

from visualgen.errors import ServerError, quote

LOOPBACK_NAMES = ("localhost", "localhost.localdomain", "ip6-localhost", "ip6-loopback")


def base_url(url: str) -> str:
    """Check a server's URL, and return it without a closing /v1. Any path before that is kept."""
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:  # as for a port that is no number
        is_valid = False
    if not is_valid or "?" in url or "#" in url:  # a route cannot follow a query
        raise ServerError(f"the server's URL must look like http://localhost:8000 (got {quote(url)})")
    return url.strip().rstrip("/").removesuffix("/v1")


def is_this_machine(url: str) -> bool:
    """Say whether a URL's host is this machine, however it is spelled. No name is looked up."""
    host = (urlsplit(url).hostname or "").removesuffix(".")
    if host in (*LOOPBACK_NAMES, socket.gethostname().lower()) or host.endswith(".localhost"):
        return True
    try:
        # inet_aton reads the short forms that a connection would, such as 127.1 and 0.
        address = ipaddress.ip_address(host if ":" in host else socket.inet_aton(host))
    except (OSError, ValueError):
        return False
    if isinstance(address, ipaddress.IPv6Address) and address.ipv4_mapped:
        address = address.ipv4_mapped
    return address.is_loopback or address.is_unspecified


def exempt_from_proxy(url: str) -> None:
    """Add a URL's host to `no_proxy` if it is this machine, for the sake of plain `requests`, curl and other SDKs."""
    if not is_this_machine(url) or not requests.utils.select_proxy(url, requests.utils.get_environ_proxies(url)):
        return
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    host = str(urlsplit(url).hostname)
    os.environ["no_proxy"] = f"{exempt},{host}" if exempt else host


class Session(requests.Session):
    """Sends a key as a bearer token, and chooses between the proxy and a direct connection anew at each redirect."""

    def __init__(self, key: str | None) -> None:
        super().__init__()
        self._key = key
        if key:
            self.auth = self._authorize  # a plain header would lose to ~/.netrc

    def _authorize(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        request.headers["Authorization"] = f"Bearer {self._key}"
        return request

    def send(self, request: requests.PreparedRequest, **options: Any) -> requests.Response:
        if is_this_machine(str(request.url)):
            options["proxies"] = {}
            request.headers.pop("Proxy-Authorization", None)
        return super().send(request, **options)

    def rebuild_auth(self, prepared_request: requests.PreparedRequest, response: requests.Response) -> None:
        """Keep the key for the same server alone. The base class would also put ~/.netrc in its place."""
        if not self._key:
            super().rebuild_auth(prepared_request, response)
        elif self.should_strip_auth(response.url, str(prepared_request.url)):
            prepared_request.headers.pop("Authorization", None)

    def rebuild_method(self, prepared_request: requests.PreparedRequest, response: requests.Response) -> None:
        """Refuse a redirect that would turn a POST or a DELETE into a GET, whose success would mean nothing."""
        if response.status_code in (301, 302) and prepared_request.method != "GET":
            target = urljoin(response.url, response.headers["location"])
            raise ServerError(f"the request was redirected to {quote(target)}: give the server's own URL")
        super().rebuild_method(prepared_request, response)
