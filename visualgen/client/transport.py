"""HTTP to one server: its address, its key, and its errors as ours."""

import contextlib
import os
import re
import time
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import requests

from visualgen.errors import GenerationError, GuardrailError, RequestError, ServerError, quote
from visualgen.guardrail.policy import BLOCKED

QUICK_SECONDS = 10  # for connecting, and for a reply that takes no work
BARE_FAILURES = ("Video generation failed", "Image generation failed")
CALL_SECONDS = 60  # for a reply that may be large, but generates nothing
MAX_RETRY_PAUSE_SECONDS = 60


class Form(NamedTuple):
    """A multipart body."""

    texts: dict[str, str]
    files: dict[str, bytes]


class ServerFacts(NamedTuple):
    """What a server says of itself. trtllm-serve says none of it, and nor does our first release."""

    is_ours: bool = False  # it reads any kind of clip, checks requests, and takes `chunked`
    policy: dict[str, Any] | None = None  # the domain_name, chunk_size and fps of a Policy-DROID checkpoint
    modes: list[str] | None = None  # what its model can do beyond plain stills and clips
    domains: list[str] | None = None  # whose actions fit its model
    frame_rate: float | None = None  # of a model that was trained at only one

    @classmethod
    def from_version(cls, version: dict[str, Any]) -> "ServerFacts":
        """Read the reply of /version."""
        is_ours = version.get("server") == "visualgen" and "chunked" in version.get("features", ())
        return cls(is_ours, *(version.get(key) for key in ("policy", "modes", "domains", "frame_rate")))


def check_key(key: str) -> None:
    if not re.fullmatch(r"[!-~]+", key):
        raise ServerError(
            "the API key (or VISUALGEN_API_KEY) must be printable ASCII, with no spaces or line breaks, and not empty"
        )


def check_url(url: str) -> None:
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return
    except ValueError:  # as for a port that is no number
        pass
    raise ServerError(f"the server's URL must look like http://localhost:8000 (got {quote(url)})")


def explain_failure(message: str) -> str:
    """Add the likely cause to a failure for which trtllm-serve gives none."""
    if message in BARE_FAILURES:
        return f"{message}. trtllm-serve answers a guardrail block like this; its log has the cause"
    return message


def raise_for_error(reply: requests.Response) -> None:
    """Raise the error of ours that a failed reply stands for, with the server's message."""
    if reply.status_code in (200, 202):
        return
    message = reply.text[:500] or reply.reason
    with contextlib.suppress(ValueError, KeyError, TypeError):
        body = reply.json()
        message = str(body["message"] if "message" in body else body["error"]["message"])
    if 400 <= reply.status_code < 500 and reply.status_code not in (408, 429):  # those two may work another time
        if message.startswith(BLOCKED):
            raise GuardrailError(message, status=reply.status_code)
        raise RequestError(message, status=reply.status_code)
    if reply.status_code == 500:
        raise GenerationError(explain_failure(message))
    raise ServerError(f"HTTP {reply.status_code}: {message}")


def retry_pause(reply: requests.Response) -> int:
    """Return the seconds that a 429 asks us to wait, within limits."""
    asked = reply.headers.get("retry-after", "")
    if not asked.isdecimal():
        return 1
    return min(max(int(asked), 1), MAX_RETRY_PAUSE_SECONDS)


class Transport:
    """Sends requests to one server, with its key."""

    def __init__(self, url: str, api_key: str | None, timeout: float | None) -> None:
        check_url(url)
        self.url = url.rstrip("/").removesuffix("/v1")
        self.timeout = timeout
        self._is_local = urlsplit(url).hostname in ("localhost", "127.0.0.1", "::1")
        self.key = api_key or os.environ.get("VISUALGEN_API_KEY")
        if self.key:
            check_key(self.key)

    @cached_property
    def facts(self) -> ServerFacts:
        """Ask the server what it is, once. A refused key raises, and is not taken for an answer."""
        reply = self.send("GET", "/version")
        if reply.status_code == 404:
            return ServerFacts()
        raise_for_error(reply)
        return ServerFacts.from_version(self.document(reply, "version"))

    def objections(self, size: str) -> str:
        """Return what our server says of a plain request of this size: its refusal, or its warnings."""
        return self.send("POST", "/v1/check/video", {"prompt": "", "size": size}, CALL_SECONDS).text

    def _authorize(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        request.headers["Authorization"] = f"Bearer {self.key}"
        return request

    def send(
        self, method: str, route: str, body: Any = None, timeout: float | None = QUICK_SECONDS, accept: str = "*/*"
    ) -> requests.Response:
        """Send one request, and return the reply whatever its status."""
        content: dict[str, Any] = (
            {"data": body.texts, "files": body.files} if isinstance(body, Form) else {"json": body}
        )
        with requests.Session() as session:
            session.trust_env = not self._is_local  # a company's proxy cannot reach this machine's loopback
            session.headers["Accept"] = accept
            if self.key:
                session.auth = self._authorize  # a plain header would lose to ~/.netrc
            try:
                return session.request(method, self.url + route, timeout=(QUICK_SECONDS, timeout), **content)
            except (requests.exceptions.InvalidJSONError, TypeError) as error:
                raise RequestError(f"the request cannot be written as JSON: {error}") from None
            except requests.ReadTimeout:
                raise ServerError(f"{self.url} did not answer within {timeout or QUICK_SECONDS:g} s") from None
            except requests.RequestException as error:
                raise ServerError(
                    f"cannot reach {self.url} ({type(error).__name__}): is the server running?"
                ) from error

    def call(
        self, method: str, route: str, body: Any = None, *, slow: bool = False, accept: str = "*/*"
    ) -> requests.Response:
        """Send a request, and raise unless it succeeds. A `slow` one, which generates, may take all of `timeout`.

        While the server's queue is full, try again when it says to, within `timeout`.
        """
        reply_timeout = self.timeout if slow else CALL_SECONDS
        started = time.monotonic()
        while True:
            reply = self.send(method, route, body, reply_timeout, accept)
            if reply.status_code != 429:
                break
            pause = retry_pause(reply)
            if self.timeout is not None and time.monotonic() + pause - started > self.timeout:
                break
            time.sleep(pause)
        raise_for_error(reply)
        return reply

    def document(self, reply: requests.Response, key: str) -> dict[str, Any]:
        """Return the reply's JSON object, which must hold `key`."""
        with contextlib.suppress(ValueError):
            document = reply.json()
            if isinstance(document, dict) and key in document:
                return document
        raise ServerError(f"{self.url} does not answer as a VisualGen server does: {quote(reply.text)}")
