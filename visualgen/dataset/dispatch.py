"""Sends rows to servers, a row at a time for each, and carries on when one of the servers fails."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from pathlib import PurePath
from typing import Any, TypeVar

from pydantic import ValidationError

from visualgen import launch
from visualgen.client.http import IMAGES
from visualgen.client.jobs import SYNC
from visualgen.client.results import MediaResult, read_clip, read_picture
from visualgen.client.transport import Transport, raise_for_error
from visualgen.dataset.dataset import Manifest, ModelIdentity, RowStatus
from visualgen.dataset.rows import BatchRow
from visualgen.errors import CheckpointError, GenerationError, GuardrailError, RequestError, ServerError
from visualgen.media.formats import decode
from visualgen.media.output_check import check_output

T = TypeVar("T")

TRIES = 3  # for each row
NOT_THE_ROWS_FAULT = (401, 403, 404, 405)
CHECK_SECONDS = 60
# A machine that loses power closes no connection, so a server is pinged while it works.
PING_SECONDS = 10
MISSED_PINGS = 3
PAUSE_SECONDS = 0.25
LONGEST_PAUSE_SECONDS = 30
SAVE_SECONDS = 60


class Endpoint:
    """A batch's connection to one server, ours or trtllm-serve."""

    def __init__(self, url: str, api_key: str | None, timeout: float | None) -> None:
        self._transport = Transport(url, api_key, timeout)

    @property
    def url(self) -> str:
        return self._transport.url

    def ping(self) -> bool:
        """Ask whether the server is ready. Raises ServerError if it does not answer at all."""
        return self._transport.send("GET", "/health").status_code == 200

    def model(self) -> ModelIdentity:
        try:
            reply = self._transport.call("GET", "/v1/models")
            listed = self._transport.document(reply, "data")["data"]
            first = listed[0]
            return ModelIdentity(name=str(first["id"]), fingerprint=first.get("fingerprint"))
        except (RequestError, LookupError, TypeError, ValidationError) as error:
            raise ServerError(f"{self.url} does not list its model: {error}") from None

    def check(self, row: BatchRow) -> list[str] | None:
        """Return the row's warnings, or None from a server that cannot check. Raises RequestError for a bad row."""
        route = "/v1/check/image" if row.is_still else "/v1/check/video"
        reply = self._transport.send("POST", route, row.body(), CHECK_SECONDS)
        if reply.status_code not in (200, 400, 413, 422):
            return None
        raise_for_error(reply)
        return self._transport.document(reply, "warnings")["warnings"]

    def generate(self, row: BatchRow) -> MediaResult:
        """Make a row's result on a synchronous route, so that a batch that is killed leaves no work behind."""
        body = row.body()
        try:
            reply = self._transport.call("POST", IMAGES if row.is_still else SYNC, body, slow=True)
        except RequestError as error:
            if error.status in NOT_THE_ROWS_FAULT:
                raise ServerError(f"{self.url} answered {error.status}: {error}") from None
            raise
        if row.is_still:
            return read_picture(self._transport, reply, body)
        return read_clip(self._transport, reply, body)


class ChildEndpoint(Endpoint):
    """The endpoint of a server that the batch starts, and starts again if it ends."""

    def __init__(self, start: Callable[[], launch.Server], api_key: str | None, timeout: float | None) -> None:
        self._start = start
        self._api_key = api_key
        self._timeout = timeout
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
            self._transport = Transport(self._child.url, self._api_key, self._timeout)
        return super().ping()

    def close(self) -> None:
        self._closed = True
        self._child.stop()


def check_same_model(model: ModelIdentity, where: str, other: ModelIdentity, elsewhere: str) -> None:
    """Refuse two different models, as in "`where` runs `model`, but `elsewhere` `other`"."""
    if model.fingerprint and other.fingerprint:
        same = model.fingerprint == other.fingerprint
    else:  # trtllm-serve tells only a name, which may be a path
        same = PurePath(model.name).name == PurePath(other.name).name
    if not same:
        raise CheckpointError(f"{where} runs {model}, but {elsewhere} {other}. A data set takes one model")


def output_flags(result: MediaResult) -> list[str] | None:
    """Return what the output check found. trtllm-serve checks no output, so for its results the check runs here."""
    flags = result.receipt.get("flags")
    if flags is not None or result.format == "pt":
        return flags
    try:
        return [flag for flag, _sentence in check_output(decode(result.data, result.format))]
    except RequestError as error:
        raise ServerError(str(error)) from None


def refusal_status(error: RequestError) -> RowStatus:
    return "blocked" if isinstance(error, GuardrailError) else "invalid"


def in_background(work: Callable[..., T], *arguments: Any) -> Future[T]:
    """Run `work` on a daemon thread, unlike an executor's, so that a request which hangs cannot hold up the exit."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def generate_while_alive(endpoint: Endpoint, row: BatchRow) -> MediaResult:
    """Wait for a row's result for as long as its server answers pings."""
    generation = in_background(endpoint.generate, row)
    missed = 0
    while wait([generation], PING_SECONDS).not_done:
        try:
            endpoint.ping()
            missed = 0
        except ServerError:
            missed += 1
            if missed == MISSED_PINGS:
                raise
    return generation.result()


class Dispatcher:
    """A queue of rows, from which one thread for each endpoint takes the next.

    `patience` is how many seconds every server may be down. `say` gets a line for each thing that goes wrong.
    """

    def __init__(
        self,
        rows: list[BatchRow],
        manifest: Manifest,
        model: ModelIdentity,
        patience: float,
        say: Callable[[str], None],
    ) -> None:
        self._manifest = manifest
        self._model = model
        self._patience = patience
        self._say = say
        self._waiting = deque(rows)
        self._rows_left = len(rows)  # waiting or under way
        self._failed_on: dict[int, list[Endpoint]] = defaultdict(list)  # by the row's number
        self._ready: set[Endpoint] = set()
        self._changed = threading.Condition()
        self._stopped = threading.Event()

    def run(self, endpoints: list[Endpoint], on_progress: Callable[[int], None], on_save: Callable[[], None]) -> None:
        """Work until every row is done or given up. `on_progress` gets the number of rows that are left."""
        feeders = [in_background(self._feed, endpoint) for endpoint in endpoints]
        last_saved = time.monotonic()
        last_ready = last_saved
        try:
            while self._rows_left:
                for feeder in wait(feeders, 0.1, FIRST_EXCEPTION).done:
                    feeder.result()  # raises what ended it, such as a full disk
                on_progress(self._rows_left)
                now = time.monotonic()
                if self._ready:
                    last_ready = now
                if now - last_ready > self._patience:
                    raise ServerError(f"no server has been ready for {self._patience:g} s")
                if now - last_saved > SAVE_SECONDS:
                    self._manifest.save()
                    on_save()
                    last_saved = time.monotonic()
        finally:
            self._stopped.set()
            on_progress(self._rows_left)  # after Ctrl-C too, so that the bar agrees with the summary

    def _feed(self, endpoint: Endpoint) -> None:
        """Keep one server busy for as long as rows are left."""
        failure_streak = 0
        last_trouble = None
        while self._rows_left and not self._stopped.is_set():
            trouble = self._probe(endpoint)
            if trouble and trouble != last_trouble:
                self._say(f"Waiting for a server: {trouble}")
            last_trouble = trouble
            if trouble:
                self._stopped.wait(PAUSE_SECONDS)
                continue
            row = self._take_row(endpoint)
            if row is None:
                continue
            if self._try_row(endpoint, row):
                failure_streak = 0
            else:
                # Back off, or a server that fails everything quickly would take every row.
                failure_streak = min(failure_streak + 1, 10)
                pause = PAUSE_SECONDS * (2**failure_streak - 1)
                self._stopped.wait(min(pause, LONGEST_PAUSE_SECONDS))

    def _probe(self, endpoint: Endpoint) -> str | None:
        """Return why a server cannot take a row now, or None if it can. A restart may have changed its model."""
        try:
            if not endpoint.ping():
                raise ServerError(f"{endpoint.url} is not ready")
            check_same_model(endpoint.model(), endpoint.url, self._model, "this run began with")
        except (ServerError, GenerationError, CheckpointError) as error:
            self._ready.discard(endpoint)
            return str(error)
        self._ready.add(endpoint)
        return None

    def _take_row(self, endpoint: Endpoint) -> BatchRow | None:
        """Take the next row, or wait a little and return None. One that failed here is left to the other servers."""
        with self._changed:
            ready = self._ready.copy()
            for row in self._waiting:
                untried = ready.difference(self._failed_on.get(row.number, ()))
                if endpoint in untried or not untried:
                    self._waiting.remove(row)
                    return row
            self._changed.wait(2)
            return None

    def _try_row(self, endpoint: Endpoint, row: BatchRow) -> bool:
        """Send a row and record the outcome. Returns False if the server failed, which refusing a bad row is not."""
        try:
            result = generate_while_alive(endpoint, row)
            flags = output_flags(result)
        except RequestError as error:
            self._give_up(row, refusal_status(error), error)
            return True
        except (ServerError, GenerationError) as error:
            self._retry(endpoint, row, error)
            return False
        if not self._stopped.is_set():
            self._manifest.finish(row, result, flags, self._model)
            self._count_row()
        return True

    def _retry(self, endpoint: Endpoint, row: BatchRow, error: Exception) -> None:
        with self._changed:
            self._failed_on[row.number].append(endpoint)
            if len(self._failed_on[row.number]) >= TRIES:
                self._give_up(row, "failed", error)
                return
            self._waiting.append(row)
            self._changed.notify_all()
        if not self._stopped.is_set():
            self._say(f"Line {row.line} will be tried again: {error}")

    def _give_up(self, row: BatchRow, status: RowStatus, error: Exception) -> None:
        if not self._stopped.is_set():
            self._say(f"Line {row.line} is {status}: {error}")
            self._manifest.mark(row, status, str(error))
            self._count_row()

    def _count_row(self) -> None:
        with self._changed:
            self._rows_left -= 1
            self._changed.notify_all()
