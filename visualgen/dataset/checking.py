"""Checks a row before any is made, on a running server or here.

A row in another mode goes through the client's own call, which prepares its request. The transports below check that
request in place of sending it, so the check sees just what the server would.
"""

import warnings
from functools import cached_property
from typing import Any, NoReturn

import requests

from visualgen.client import Client
from visualgen.client.failures import raise_for_error
from visualgen.client.file_calls import call_for_clip
from visualgen.client.transport import CALL_SECONDS, Form, ServerFacts, Transport
from visualgen.dataset.modes import file_request
from visualgen.dataset.row import BatchRow
from visualgen.errors import RequestError
from visualgen.request.service import Service
from visualgen.server.replies import describe_server
from visualgen.server.wire import ImageBody, VideoBody, make_plan, validate

VERDICTS = (200, 400, 413, 422)  # any other status says that the server has no such route


class Checked(Exception):  # not an error: it leaves the client's call once its request has passed
    def __init__(self, found: list[str] | None) -> None:
        self.warnings = found


class RemoteChecker(Transport):
    """Asks a running server. trtllm-serve cannot say."""

    hands_back_work = True

    def check_row(self, row: BatchRow) -> list[str] | None:
        """Return the row's warnings, or None if there is no telling. Raises RequestError for a bad row."""
        if row.is_plain:
            return self.check_body(row.body(), is_still=row.is_still)
        client = Client(self.url)
        client._transport = self
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as from_client:
            try:
                call_for_clip(client, file_request(row), on_progress=None)
            except Checked as checked:
                if checked.warnings is not None:
                    return [*(str(each.message) for each in from_client), *checked.warnings]
        return None

    def check_body(self, body: Any, *, is_still: bool = False, accept: str = "*/*") -> list[str] | None:
        route = "/v1/check/image" if is_still else "/v1/check/video"
        reply = self.send("POST", route, body, CALL_SECONDS, {"Accept": accept})
        if reply.status_code not in VERDICTS:
            return None
        raise_for_error(reply)
        return self.document(reply, "warnings")["warnings"]

    def call(
        self, method: str, route: str, body: Any = None, *, slow: bool = False, accept: str = "*/*", waits: bool = True
    ) -> requests.Response:
        raise Checked(self.check_body(body, accept=accept))


class LocalChecker(RemoteChecker):
    """Stands for a server that has not been started. It reads the checkpoint's JSON, and no weights."""

    def __init__(self, service: Service) -> None:
        super().__init__("http://localhost", None, None)
        self._service = service

    @cached_property
    def facts(self) -> ServerFacts:
        return ServerFacts.from_version(describe_server(self._service.checkpoint).model_dump())

    def check_body(self, body: Any, *, is_still: bool = False, accept: str = "*/*") -> list[str]:
        if isinstance(body, Form):  # only a server reads one. The client's own checks have passed
            return []
        checked = validate(ImageBody, body) if is_still else validate(VideoBody, body)
        return list(make_plan(checked, self._service).warnings)

    def objections(self, size: str) -> str:
        try:
            return str(self.check_body({"prompt": "", "size": size}))
        except RequestError as error:
            return str(error)

    def send(self, *arguments: Any, **options: Any) -> NoReturn:
        raise NotImplementedError("there is no server to send to")
