"""Where the threads that make rows hand in what became of each."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol, TypeVar

from visualgen.dataset.endpoints import ServedModel
from visualgen.dataset.entries import ModelIdentity, RowStatus
from visualgen.dataset.manifest import Manifest, RowResult
from visualgen.dataset.one_setup import SetupKeeper
from visualgen.dataset.row import BatchRow
from visualgen.dataset.setups import check_same_model, setup_of
from visualgen.errors import GuardrailError, RequestError, shorten

T = TypeVar("T")

TRIES = 3  # for each row, if it is a server that fails


class Outcomes:
    """Records the rows of one round in the manifest. Any thread may call it, and once it is stopped it writes nothing.

    `say` gets a line for each thing that goes wrong.
    """

    def __init__(
        self, count: int, manifest: Manifest, model: ModelIdentity, setups: SetupKeeper, say: Callable[[str], None]
    ) -> None:
        self.folder = manifest.folder
        self.rows_left = count  # waiting or under way
        self.finished: deque[int] = deque()  # the numbers of rows that are done, for the main thread to score
        self.stopped = threading.Event()
        self.changed = threading.Condition()
        self._manifest = manifest
        self._model = model
        self._setups = setups
        self._say = say

    @property
    def is_open(self) -> bool:
        return self.rows_left > 0 and not self.stopped.is_set()

    def say(self, text: str) -> None:
        if not self.stopped.is_set():
            self._say(text)

    def check_server(self, served: ServedModel, where: str) -> None:
        """Refuse a server that has another model or config than the set."""
        check_same_model(served.identity, where, self._model, "this run began with")
        self._setups.check(served.setup, where)

    def finish(self, row: BatchRow, result: RowResult, where: str) -> None:
        with self.changed:
            if self.stopped.is_set():
                return
            self._setups.admit(setup_of(result.receipt), where)
            self._manifest.finish(row, result, self._model)
            self.finished.append(row.number)
            self._count_row()

    def give_up(self, row: BatchRow, status: RowStatus, error: object) -> None:
        with self.changed:
            if self.stopped.is_set():
                return
            self._say(f"Line {row.line} is {status}: {error}")
            self._manifest.mark(row, status, shorten(str(error)))
            self._count_row()

    def close(self) -> None:
        """Wait for any result that is being written, and take no more."""
        with self.changed:
            self.stopped.set()
            self.changed.notify_all()

    def _count_row(self) -> None:
        self.rows_left -= 1
        self.changed.notify_all()


class Workers(Protocol):
    """Whatever makes rows: some servers, or Ray's actors."""

    @property
    def is_ready(self) -> bool:
        """Whether any of them can take a row, or has one."""

    def begin(self, rows: list[BatchRow], outcomes: Outcomes) -> list[Future[None]]:
        """Start on the rows in the background, for as long as `outcomes` is open."""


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
