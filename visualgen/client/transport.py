"""HTTP to one server: its address, its key, and its errors as ours."""

import contextlib
import os
import re
import time
from typing import Any
from urllib.parse import urlsplit

import requests

from visualgen.errors import GenerationError, GuardrailError, RequestError, ServerError, quote
from visualgen.guardrail.policy import BLOCKED

QUICK_SECONDS = 10  # for connecting, and for a reply that takes no work
BARE_FAILURES = ("Video generation failed", "Image generation failed")
LONGEST_PAUSE_SECONDS = 60


def check_key(key: str) -> None:
    if not re.fullmatch(r"[!-~]+", key):
        raise ServerError(
            "the API key (or VISUALGEN_API_KEY) must be printable ASCII, with no spaces or line breaks, and not empty"
        )


def explain_failure(message: str) -> str:
    if message in BARE_FAILURES:
        return f"{message}. trtllm-serve answers a guardrail block like this; its log has the cause"
    return message


def raise_for_error(reply: requests.Response) -> None:
    if reply.status_code in (200, 202):
        return
    message = reply.text[:500] or reply.reason
    with contextlib.suppress(ValueError, KeyError, TypeError):
        body = reply.json()
        message = str(body["message"] if "message" in body else body["error"]["message"])
    if 400 <= reply.status_code < 500 and reply.status_code not in (408, 429):
        raise (GuardrailError if message.startswith(BLOCKED) else RequestError)(message, status=reply.status_code)
    if reply.status_code == 500:
        raise GenerationError(explain_failure(message))
    raise ServerError(f"HTTP {reply.status_code}: {message}")


class Transport:
    def __init__(self, url: str, api_key: str | None, timeout: float | None) -> None:
        try:
            parts = urlsplit(url)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid:
            raise ServerError(f"the server's URL must look like http://localhost:8000 (got {quote(url)})")
        self.url, self.timeout = url.rstrip("/").removesuffix("/v1"), timeout
        self._local = parts.hostname in ("localhost", "127.0.0.1", "::1")
        self.key = api_key or os.environ.get("VISUALGEN_API_KEY")
        if self.key:
            check_key(self.key)

    def _sign(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        request.headers["Authorization"] = f"Bearer {self.key}"
        return request

    def send(
        self, method: str, route: str, body: Any = None, timeout: float | None = QUICK_SECONDS
    ) -> requests.Response:
        with requests.Session() as session:
            session.trust_env = not self._local  # a company's proxy cannot reach this machine's loopback
            session.auth = self._sign if self.key else None  # a plain header would lose to ~/.netrc
            try:
                return session.request(method, self.url + route, json=body, timeout=(QUICK_SECONDS, timeout))
            except (requests.exceptions.InvalidJSONError, TypeError) as error:
                raise RequestError(f"the request cannot be written as JSON: {error}") from None
            except requests.ReadTimeout:
                raise ServerError(f"{self.url} did not answer within {timeout or QUICK_SECONDS:g} s") from None
            except requests.RequestException as error:
                raise ServerError(
                    f"cannot reach {self.url} ({type(error).__name__}): is the server running?"
                ) from error

    def call(self, method: str, route: str, body: Any = None, *, slow: bool = False) -> requests.Response:
        """Raises unless it succeeds. While the queue is full, it waits as the server asks, within `timeout`."""
        started = time.monotonic()
        while (reply := self.send(method, route, body, self.timeout if slow else 6 * QUICK_SECONDS)).status_code == 429:
            asked = reply.headers.get("retry-after", "")
            pause = min(max(int(asked), 1), LONGEST_PAUSE_SECONDS) if asked.isdecimal() else 1
            if self.timeout is not None and time.monotonic() + pause - started > self.timeout:
                break
            time.sleep(pause)
        raise_for_error(reply)
        return reply

    def document(self, reply: requests.Response, key: str) -> dict[str, Any]:
        """The reply's JSON object, which must hold `key`."""
        with contextlib.suppress(ValueError):
            if isinstance(document := reply.json(), dict) and key in document:
                return document
        raise ServerError(f"{self.url} does not answer as a VisualGen server does: {quote(reply.text)}")
