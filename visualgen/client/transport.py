"""HTTP to one server: its key, what it says of itself, and requests that are tried until they get through."""

import contextlib
import logging
import os
import re
import time
import uuid
from functools import cached_property
from typing import Any, NamedTuple

import requests
import urllib3

from visualgen.client.addresses import Session, base_url
from visualgen.client.failures import describe_body, raise_for_error
from visualgen.client.retries import (
    Contact,
    Repeat,
    Retries,
    Setback,
    SetbackError,
    TurnedAwayError,
    raise_for_setback,
    setback_of,
)
from visualgen.errors import RequestError, ServerError, VisualGenError

log = logging.getLogger(__name__)

IMAGES = "/v1/images/generations"
SYNC = "/v1/videos/sync"
JOBS = "/v1/videos"
QUICK_SECONDS = 10  # for connecting, and for a reply that takes no work
CALL_SECONDS = 60  # for a reply that may be large, but generates nothing
ACCEPT_SECONDS = 300  # for the reply to a job's creation, if it is safe to ask again and there is no `timeout`
MAY_EXIST = "The job may have been made all the same: look in client.jobs() before you send it again"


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
    idempotent_jobs: bool = False  # a second POST with one Idempotency-Key gives the first one's job

    @classmethod
    def from_version(cls, version: dict[str, Any]) -> "ServerFacts":
        """Read the reply of /version."""
        is_ours = version.get("server") == "visualgen" and "chunked" in version.get("features", ())
        about_model = {key: version.get(key) for key in ("policy", "modes", "domains", "frame_rate")}
        return cls(is_ours=is_ours, idempotent_jobs=version.get("idempotent_jobs") is True, **about_model)


def check_key(key: str) -> None:
    if not re.fullmatch(r"[!-~]+", key):
        raise ServerError(
            "the API key (or VISUALGEN_API_KEY) must be printable ASCII, with no spaces or line breaks, and not empty"
        )


def is_unsent(error: requests.RequestException) -> bool:
    """Say whether a request failed before a connection was made, so that no server can have it."""
    reason = getattr(error.args[0], "reason", None) if error.args else None
    if isinstance(reason, urllib3.exceptions.ProxyError):  # also raised if a proxy hangs up after it has the request
        reason = reason.original_error
    return isinstance(reason, urllib3.exceptions.ConnectTimeoutError)  # as a refusal and an unknown name are too


class Transport:
    """Sends requests to one server, with its key."""

    hands_back_work = False  # True in a batch, which would sooner use another server than wait for a restart

    def __init__(self, url: str, api_key: str | None, timeout: float | None) -> None:
        self.url = base_url(url)
        self.timeout = timeout
        self.key = api_key or os.environ.get("VISUALGEN_API_KEY")
        if self.key:
            check_key(self.key)
        self.refuses_output_type = False  # as trtllm-serve does, unless its model is Cosmos3
        self._contact = Contact()

    @cached_property
    def facts(self) -> ServerFacts:
        """Ask the server what it is, once. A refused key raises, and is not taken for an answer."""
        reply = self.persist("GET", "/version", timeout=QUICK_SECONDS)
        if reply.status_code == 404:
            return ServerFacts()
        raise_for_error(reply)
        return ServerFacts.from_version(self.document(reply, "version"))

    def objections(self, size: str) -> str:
        """Return what our server says of a plain request of this size: its refusal, or its warnings."""
        return self.persist("POST", "/v1/check/video", {"prompt": "", "size": size}).text

    def send(
        self,
        method: str,
        route: str,
        body: Any = None,
        timeout: float | None = QUICK_SECONDS,
        headers: dict[str, str] | None = None,
    ) -> requests.Response:
        """Send a request once, and return the reply whatever its status."""
        content: dict[str, Any] = (
            {"data": body.texts, "files": body.files} if isinstance(body, Form) else {"json": body}
        )
        with Session(self.key) as session:
            try:
                reply = session.request(
                    method, self.url + route, headers=headers, timeout=(QUICK_SECONDS, timeout), **content
                )
            except (requests.exceptions.InvalidJSONError, TypeError) as error:
                raise RequestError(f"the request cannot be written as JSON: {error}") from None
            except requests.ReadTimeout:
                message = f"{self.url} did not answer within {timeout or QUICK_SECONDS:g} s"
                raise SetbackError(message, Setback.LATE) from None
            except requests.RequestException as error:
                message = f"cannot reach {self.url} ({type(error).__name__}): is the server running?"
                raise SetbackError(message, Setback.UNREACHED if is_unsent(error) else Setback.BROKEN) from error
        if setback_of(reply) not in (Setback.BROKEN, Setback.LATE):
            self._contact.note_answer()
        return reply

    def persist(
        self,
        method: str,
        route: str,
        body: Any = None,
        *,
        timeout: float | None = CALL_SECONDS,
        accept: str = "*/*",
        waits: bool = True,
    ) -> requests.Response:
        """Send a request until the server has its last word, which is returned whatever its status.

        Raises ServerError when `Retries` gives up. `waits` is False for a caller that has a loop of its own.
        """
        headers = {"Accept": accept}
        repeat = Repeat.WORK
        creates_job = (method, route) == ("POST", JOBS)
        if creates_job:
            headers["Idempotency-Key"] = str(uuid.uuid4())
            repeat = Repeat.FREE if self._has_idempotent_jobs() else Repeat.DUPLICATE
        if repeat is Repeat.FREE:
            timeout = timeout or ACCEPT_SECONDS
        hands_back = self.hands_back_work and method == "POST"
        if hands_back and repeat is Repeat.WORK:
            repeat = Repeat.DUPLICATE  # the batch must count this try, as the row may be what ends the server
        retries = Retries(self._contact, repeat, self.timeout if waits else 0)
        has_warned = False

        while True:
            try:
                reply = self.send(method, route, body, timeout, headers)
                raise_for_setback(reply)
                return reply
            except SetbackError as error:
                failure = error
            is_down = failure.setback is Setback.UNREACHED and not retries.may_have_arrived
            if hands_back and (is_down or failure.setback is Setback.DRAINING):
                raise TurnedAwayError(str(failure))
            pause = retries.pause_after(failure)
            if pause is None:
                if creates_job and retries.may_have_arrived:
                    failure.add_note(MAY_EXIST)
                raise failure
            if failure.setback is Setback.DRAINING and not has_warned:  # the wait may take minutes
                log.warning("Waiting for %s to restart. It answered %s", self.url, failure)
                has_warned = True
            time.sleep(pause)

    def call(
        self, method: str, route: str, body: Any = None, *, slow: bool = False, accept: str = "*/*", waits: bool = True
    ) -> requests.Response:
        """Send a request as `persist` does, and raise unless it succeeds. A `slow` one may take all of `timeout`."""
        timeout = self.timeout if slow else CALL_SECONDS
        reply = self.persist(method, route, body, timeout=timeout, accept=accept, waits=waits)
        raise_for_error(reply)
        return reply

    def _has_idempotent_jobs(self) -> bool:
        """Ask before the job is sent, since the server that answers afterwards may be another."""
        try:
            return self.facts.idempotent_jobs
        except VisualGenError:  # a proxy may pass on only /v1. Any other trouble will meet the job too
            return False

    def document(self, reply: requests.Response, key: str) -> dict[str, Any]:
        """Return the reply's JSON object, which must hold `key`."""
        with contextlib.suppress(ValueError):
            document = reply.json()
            if isinstance(document, dict) and key in document:
                return document
        raise ServerError(f"{self.url} does not answer as a VisualGen server does: {describe_body(reply)}")
