"""A batch's connection to one server, ours or trtllm-serve: it sends a row, and proves that the result is whole."""

import contextlib
import json
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from pydantic import ValidationError

from visualgen import launch
from visualgen.client import Client
from visualgen.client.file_calls import call_for_clip
from visualgen.client.jobs import Job, make_clip
from visualgen.client.results import Clip, MediaResult
from visualgen.client.retries import TurnedAwayError
from visualgen.client.stills import make_picture
from visualgen.dataset.entries import ModelIdentity
from visualgen.dataset.manifest import RowResult
from visualgen.dataset.modes import file_request
from visualgen.dataset.row import BatchRow
from visualgen.dataset.setups import Setup, read_setup
from visualgen.dataset.whole import measure_whole
from visualgen.errors import RequestError, ServerError, VisualGenError
from visualgen.media.formats import CLIPS, decode
from visualgen.media.output_check import check_output

NOT_THE_ROWS_FAULT = (401, 403, 404, 405, 407)
NO_FFMPEG = "requires ffmpeg"  # in trtllm-serve's refusal of an MP4
ENCODED_HERE = "the server has no ffmpeg, so it sent the exact frames, and the MP4 was encoded by the batch"


class ServedModel(NamedTuple):
    identity: ModelIdentity
    setup: Setup | None  # trtllm-serve does not say, and nor does our first release


def connect(url: str, api_key: str | None, timeout: float | None) -> Client:
    """Return a client that raises TurnedAwayError where another would wait for its server to restart."""
    client = Client(url, api_key=api_key, timeout=timeout)
    client._transport.hands_back_work = True
    return client


class Endpoint:
    def __init__(self, url: str, api_key: str | None, timeout: float | None) -> None:
        self._client = connect(url, api_key, timeout)
        self._timeout = timeout
        self._lacks_ffmpeg = False

    @property
    def url(self) -> str:
        return self._client.url

    def ping(self) -> bool:
        """Ask whether the server is ready. Raises ServerError if it does not answer at all."""
        return self._client._transport.send("GET", "/health").status_code == 200

    def _is_draining(self) -> bool:
        try:
            return bool(self._client._transport.send("GET", "/metrics").json()["draining"])
        except (ServerError, ValueError, LookupError, TypeError):  # it is down, or it is our first release
            return False

    def model(self) -> ServedModel:
        try:
            first = self._client._get("/v1/models", required_key="data")["data"][0]
            identity = ModelIdentity(name=str(first["id"]), fingerprint=first.get("fingerprint"))
            return ServedModel(identity, read_setup(first.get("runtime")))
        except (RequestError, LookupError, TypeError, AttributeError, ValidationError) as error:
            raise ServerError(f"{self.url} does not list its model: {error}") from None

    def make(self, row: BatchRow) -> RowResult:
        """Make a row's result. A RequestError is the row's fault, and any other error is the server's."""
        try:
            result = self._generate_in_any_format(row)
        except RequestError as error:
            if error.status in NOT_THE_ROWS_FAULT:
                raise ServerError(f"{self.url} answered {error.status}: {error}") from None
            raise
        try:
            return as_stored(result, row)
        except RequestError as error:
            raise ServerError(f"{self.url} sent a result that is not whole: {error}") from None

    def _generate_in_any_format(self, row: BatchRow) -> MediaResult:
        """Ask for the row's format. From a server that cannot write MP4, ask for tensors, which lose nothing."""
        if row.fields["format"] != "mp4":
            return self._generate(row)
        if not self._lacks_ffmpeg:
            try:
                return self._generate(row)
            except VisualGenError as error:  # a job fails where a synchronous request is refused
                if NO_FFMPEG not in str(error):
                    raise
        self._lacks_ffmpeg = True
        result = self._generate(replace(row, fields=row.fields | {"format": "safetensors"}))
        result.receipt["warnings"].append(ENCODED_HERE)
        return result

    def _generate(self, row: BatchRow) -> MediaResult:
        """A plain row takes a synchronous route, so that a batch that is killed leaves no work behind."""
        transport = self._client._transport
        if not row.is_plain:
            return self._call_for_clip(row)
        body = row.body()
        if row.is_still:
            return make_picture(transport, body)
        return make_clip(transport, body)

    def _call_for_clip(self, row: BatchRow) -> Clip:
        """Make a row by the client's call. If that is a job, hold it to the timeout, and then free its storage."""
        started = time.monotonic()
        jobs: set[Job] = set()

        def watch(job: Job) -> None:
            jobs.add(job)
            if job.status == "queued" and not job.progress and self._is_draining():  # it would wait for the restart
                raise TurnedAwayError(f"{self.url} is draining")
            if self._timeout and job.status != "completed" and time.monotonic() - started > self._timeout:
                raise ServerError(f"{self.url} did not finish within {self._timeout:g} s.")

        is_ours = self._client._transport.facts.is_ours  # watching would make a job of trtllm-serve's transfer
        try:
            return call_for_clip(self._client, file_request(row), watch if is_ours else None)
        finally:
            for job in jobs:
                with contextlib.suppress(VisualGenError):
                    job.cancel()


class ChildEndpoint(Endpoint):
    """The endpoint of a server that the batch starts, and starts again if it ends."""

    def __init__(self, start: Callable[[], launch.Server], api_key: str | None, timeout: float | None) -> None:
        self._start = start
        self._api_key = api_key
        self._closed = False
        self._end_reported = False
        self._child = start()
        super().__init__(self._child.url, api_key, timeout)

    def ping(self) -> bool:
        """Ask whether the server is ready. If it has ended, one ping raises with its log, and the next restarts it."""
        if not self._closed and self._child._has_ended():
            if not self._end_reported:
                self._end_reported = True
                log_end = self._child.logs[-1000:]
                raise ServerError(f"ours has ended, and is being started again. Its log ends:\n{log_end}")
            self._child = self._start()
            self._end_reported = False
            self._client = connect(self._child.url, self._api_key, self._timeout)
        return super().ping()

    def close(self) -> None:
        self._closed = True
        self._child.stop()


def as_stored(result: MediaResult, row: BatchRow) -> RowResult:
    """Decode all of a result, and put it in its row's format. Raises RequestError if it is not whole."""
    shape = measure_whole(result.data, result.format)
    receipt = result.receipt
    if receipt["flags"] is None and result.format != "pt":  # trtllm-serve checks no output
        found = dict(check_output(decode(result.data, result.format)))
        receipt = receipt | {"flags": list(found), "warnings": [*receipt["warnings"], *found.values()]}
    if not isinstance(result, Clip):
        return RowResult(result.data, result.format, receipt, shape)

    actions = None
    if row.extras.get("action_mode") and result.actions is not None:
        domain = (receipt["units"] or {}).get("domain")
        actions = json.dumps({"units": result.units, "domain": domain, "action": result.actions.tolist()}).encode()
    format = row.fields["format"]
    if format not in CLIPS or format == result.format:
        return RowResult(result.data, result.format, receipt, shape, actions)
    data = result._convert(format)  # actions come as tensors, and so does a clip from a server without ffmpeg
    return RowResult(data, format, receipt, measure_whole(data, format), actions)
