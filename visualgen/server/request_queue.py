"""The queue that synchronous requests and jobs share.

Two requests may be running: one has the device, while the one before it is checked, encoded and stored.
"""

import multiprocessing
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from visualgen.errors import VisualGenError
from visualgen.server.worker import RequestCancelledError, SharedState, ShuttingDownError, WorkerOutput, WorkerRequest

MAX_RUNNING = 2


@dataclass(eq=False)
class QueuedRequest:
    """A synchronous request or a job, from when it joins the queue until its future is resolved."""

    prepare: Callable[[], WorkerRequest]  # called when its turn comes, so a waiting job takes no memory
    log_id: str | None = None
    is_job: bool = False
    future: Future[WorkerOutput] = field(default_factory=Future)
    joined_at: float = field(default_factory=time.monotonic)
    exclusive: bool = False  # it shares the worker with no other request, so that a death has only one suspect
    interrupted: bool = False  # it was started again after a death that another request may have caused
    cancelled: bool = False
    progress: float | None = None  # None until it first starts

    def resolve(self, outcome: WorkerOutput | VisualGenError) -> None:
        if isinstance(outcome, WorkerOutput):
            self.future.set_result(outcome)
        else:
            self.future.set_exception(outcome)


class RequestQueue:
    """The waiting and the running requests, first come, first served. Any thread may use it."""

    def __init__(self) -> None:
        self.waiting: deque[QueuedRequest] = deque()
        self.running: list[QueuedRequest] = []
        self.draining = False  # if so, jobs are not started: they are stored, and wait for the next server
        self.shared: SharedState = multiprocessing.RawValue(SharedState)
        self._on_device: QueuedRequest | None = None  # the request that `shared` is about
        self._changed = threading.Condition()
        self._closed_because: str | None = None

    def add(self, request: QueuedRequest) -> None:
        request.future.set_running_or_notify_cancel()  # from now on only `cancel` below can cancel it
        with self._changed:
            if not self._closed_because:
                self.waiting.append(request)
                self._changed.notify()
                return
        request.resolve(ShuttingDownError(self._closed_because))

    def cancel(self, request: QueuedRequest) -> None:
        """Drop a waiting request, or stop a running one at its next step. One whose frames are made goes on."""
        with self._changed:
            request.cancelled = True
            if request is self._on_device:
                self.shared.cancel = True
            if request not in self.waiting:
                return
            self.waiting.remove(request)
        request.resolve(RequestCancelledError())

    def progress(self, request: QueuedRequest | None) -> float | None:
        """Return a share from 0 to 1 once the request has started, and None before."""
        if request is None:
            return None
        with self._changed:
            if request is self._on_device:
                return self.shared.progress
            return request.progress

    def has_work(self) -> bool:
        """Say whether any request is running, or will be started."""
        with self._changed:
            return bool(self.running or self._first_to_start())

    def start_next(self, timeout: float) -> QueuedRequest | None:
        """Give the device to the first waiting request, if that can start within `timeout` seconds."""
        with self._changed:
            request = self._changed.wait_for(self._can_start_now, timeout)
            if request is None:
                return None
            self.waiting.remove(request)
            self.shared.progress = 0
            self.shared.cancel = request.cancelled
            self.running.append(request)
            self._on_device = request
            return request

    def release_device(self, request: QueuedRequest) -> None:
        with self._changed:
            request.progress = self.shared.progress
            self._on_device = None

    def finish(self, request: QueuedRequest, outcome: WorkerOutput | VisualGenError) -> None:
        """Resolve a running request. A job keeps its place until it is stored, so results cannot pile up."""
        request.resolve(outcome)
        with self._changed:
            self.running.remove(request)
            self._changed.notify()

    def retry_one_by_one(self, requests: list[QueuedRequest]) -> None:
        """Put running requests back at the head of the queue, each to have the worker to itself."""
        with self._changed:
            for request in reversed(requests):
                request.exclusive = True
                request.interrupted = True
                self.running.remove(request)
                self.waiting.appendleft(request)

    def close(self, reason: str) -> None:
        """Fail every waiting request, and every one that is added later."""
        with self._changed:
            self._closed_because = reason
            abandoned = list(self.waiting)
            self.waiting.clear()
        for request in abandoned:
            request.resolve(ShuttingDownError(reason))

    def _first_to_start(self) -> QueuedRequest | None:
        return next((request for request in self.waiting if not (self.draining and request.is_job)), None)

    def _can_start_now(self) -> QueuedRequest | None:
        """Return the first request to start, unless it must wait for those that are running."""
        first = self._first_to_start()
        if first is None or not self.running:
            return first
        if len(self.running) == MAX_RUNNING or any(request.exclusive for request in (*self.running, first)):
            return None
        return first
