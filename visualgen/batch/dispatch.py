"""Spreads rows over servers, a row at a time for each, and carries on when one of them fails."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from visualgen.batch.manifest import Manifest
from visualgen.batch.rows import Row
from visualgen.batch.servers import Model, Server, check_same_model, flags_of
from visualgen.client.results import Result
from visualgen.errors import CheckpointError, GenerationError, GuardrailError, RequestError, ServerError

T = TypeVar("T")
TRIES = 3
PING_SECONDS, MISSED_PINGS = 10, 3  # a machine that loses power closes no connection
PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.25, 30
SAVE_SECONDS = 60


def in_background(work: Callable[..., T], *arguments: Any) -> Future[T]:
    """On a daemon thread, unlike an executor's, so that a request which hangs cannot hold up the exit."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def refusal_status(error: RequestError) -> str:
    return "blocked" if isinstance(error, GuardrailError) else "invalid"


def make_while_alive(server: Server, row: Row) -> Result:
    making, missed = in_background(server.make, row), 0
    while wait([making], PING_SECONDS).not_done:
        try:
            server.ping()
            missed = 0
        except ServerError:
            if (missed := missed + 1) == MISSED_PINGS:
                raise
    return making.result()


class Dispatch:
    """`say` gets a line for each thing that goes wrong. `patience` is how long every server may be down."""

    def __init__(
        self, rows: list[Row], manifest: Manifest, model: Model, patience: float, say: Callable[[str], None]
    ) -> None:
        self._manifest, self._model, self._patience, self._say = manifest, model, patience, say
        self._waiting, self._left = deque(rows), len(rows)
        self._failures: dict[int, list[Server]] = defaultdict(list)  # by row: where it has failed
        self._up: set[Server] = set()
        self._changed, self._stopped = threading.Condition(), threading.Event()

    def run(self, servers: list[Server], on_progress: Callable[[int], None], on_save: Callable[[], None]) -> None:
        """`on_progress` gets the number of rows that are left."""
        lanes = [in_background(self._serve, server) for server in servers]
        saved = last_up = time.monotonic()
        try:
            while self._left:
                for lane in wait(lanes, 0.1, "FIRST_EXCEPTION").done:
                    lane.result()
                on_progress(self._left)
                now = time.monotonic()
                last_up = now if self._up else last_up
                if now - last_up > self._patience:
                    raise ServerError(f"no server has been ready for {self._patience:g} s")
                if now - saved > SAVE_SECONDS:
                    self._manifest.save()
                    on_save()
                    saved = time.monotonic()
        finally:
            self._stopped.set()
            on_progress(self._left)  # after Ctrl-C too, so that the bar agrees with the summary

    def _serve(self, server: Server) -> None:
        failures, said = 0, None  # in a row: a server that fails everything quickly must not take every row
        while self._left and not self._stopped.is_set():
            if trouble := self._probe(server):
                if trouble != said:
                    self._say(f"Waiting for a server: {trouble}")
                self._stopped.wait(PAUSE_SECONDS)
            elif row := self._take(server):
                failures = 0 if self._try(server, row) else min(failures + 1, 10)
                self._stopped.wait(min(PAUSE_SECONDS * (2**failures - 1), LONGEST_PAUSE_SECONDS))
            said = trouble

    def _probe(self, server: Server) -> str | None:
        """Why it cannot take a row now. The model is asked for each time, since a restart may have changed it."""
        try:
            if not server.ping():
                raise ServerError(f"{server.url} is not ready")
            check_same_model(server.model(), server.url, self._model, "this run began with")
        except (ServerError, GenerationError, CheckpointError) as error:
            self._up.discard(server)
            return str(error)
        self._up.add(server)
        return None

    def _take(self, server: Server) -> Row | None:
        """A row that failed here is left to the servers that have not tried it."""
        with self._changed:
            up = self._up.copy()
            for row in self._waiting:
                untried = up.difference(self._failures.get(row.number, ()))
                if server in untried or not untried:
                    self._waiting.remove(row)
                    return row
            self._changed.wait(2)
            return None

    def _try(self, server: Server, row: Row) -> bool:
        """Whether the server did its part."""
        try:
            result = make_while_alive(server, row)
            flags = flags_of(result)
        except RequestError as error:
            self._give_up(row, refusal_status(error), error)
        except (ServerError, GenerationError) as error:
            self._retry(server, row, error)
            return False
        else:
            if not self._stopped.is_set():
                self._manifest.finish(row, result, flags, self._model)
                self._count()
        return True

    def _retry(self, server: Server, row: Row, error: Exception) -> None:
        with self._changed:
            self._failures[row.number].append(server)
            if len(self._failures[row.number]) >= TRIES:
                return self._give_up(row, "failed", error)
            self._waiting.append(row)
            self._changed.notify_all()
        if not self._stopped.is_set():
            self._say(f"Line {row.line} will be tried again: {error}")

    def _give_up(self, row: Row, status: str, error: Exception) -> None:
        if not self._stopped.is_set():
            self._say(f"Line {row.line} is {status}: {error}")
            self._manifest.mark(row, status, str(error))
            self._count()

    def _count(self) -> None:
        with self._changed:
            self._left -= 1
            self._changed.notify_all()
