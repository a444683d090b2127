"""The queue of requests, and the supervisor that feeds them to the worker and replaces a worker that dies.

Two requests may be running: one has the device, while the one before it is checked, encoded and stored.
"""

import logging
import multiprocessing
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from visualgen.errors import CheckpointError, OutOfMemoryError, ServerError, VisualGenError, WorkerLostError, printable
from visualgen.request.service import Service
from visualgen.server.worker import (
    POLL_SECONDS,
    EngineFactory,
    RequestCancelledError,
    SharedState,
    ShuttingDownError,
    WorkerOutput,
    WorkerProcess,
    WorkerRequest,
    as_visualgen_error,
)

log = logging.getLogger(__name__)

MAX_RUNNING = 2
MAX_LOAD_TRIES = 3


@dataclass(eq=False)
class QueuedRequest:
    """A synchronous request or a job, from when it joins the queue until its future is resolved."""

    prepare: Callable[[], WorkerRequest]  # called when its turn comes, so a waiting job takes no memory
    future: Future[WorkerOutput] = field(default_factory=Future)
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

    def start_next(self, timeout: float) -> QueuedRequest | None:
        """Give the device to the first waiting request, if that can start within `timeout` seconds."""
        with self._changed:
            if not self._changed.wait_for(self._can_start_next, timeout):
                return None
            request = self.waiting.popleft()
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

    def _can_start_next(self) -> bool:
        if not self.waiting:
            return False
        if not self.running:
            return True
        if len(self.running) == MAX_RUNNING:
            return False
        return not any(request.exclusive for request in (*self.running, self.waiting[0]))


@dataclass
class RequestRun:
    """One run of a request on one worker. If that worker dies, the request may get another run."""

    request: QueuedRequest
    started: float
    has_frames: bool = False
    error: VisualGenError | None = None


class Supervisor:
    """Keeps a worker alive and busy, from a thread of its own.

    That thread calls `on_failure` if no worker can load the model.
    """

    def __init__(self, service: Service, load: EngineFactory, on_failure: Callable[[], None]) -> None:
        self.queue = RequestQueue()
        self.fingerprint = service.fingerprint()
        self.ready = False
        self.failure: VisualGenError | None = None
        self.workers_started = 0
        self.generations = {"completed": 0, "failed": 0, "cancelled": 0}
        self.busy_seconds = 0.0
        self._busy_until = 0.0
        self._service = service
        self._load = load
        self._on_failure = on_failure
        self._stopping = False  # not an Event, whose lock a signal handler could not take twice
        self._thread = threading.Thread(target=self._supervise, name="supervisor", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self, *, wait: bool = True) -> None:
        self._stopping = True
        if wait:
            self._thread.join()

    def _supervise(self) -> None:
        """Run one worker after another, until told to stop or until none can load the model."""
        failed_loads = 0  # in a row
        while not self._stopping:
            try:
                self._run_worker()
                failed_loads = 0
                if self._service.torchrun_rank is not None and not self._stopping:
                    raise ServerError("the ranks have parted: start torchrun again, on every machine")
            except Exception as error:
                failed_loads += 1
                has_loaded_before = self.workers_started > 0  # so it is likely to load again
                if isinstance(error, WorkerLostError) and has_loaded_before and failed_loads < MAX_LOAD_TRIES:
                    log.warning("While loading, %s; starting another", error)
                elif not self._stopping:
                    self.failure = as_visualgen_error(error)
                    self._stopping = True
                    self._on_failure()
        self.queue.close(f"the server is shutting down: {self.failure or 'it was told to'}")

    def _run_worker(self) -> None:
        """Start a worker, and give it requests until it dies or the server stops."""
        worker = WorkerProcess(self._service, self._load, self.queue.shared, lambda: self._stopping)
        lost: list[RequestRun] = []
        try:
            if worker.wait_until_loaded() != self.fingerprint:
                raise CheckpointError("the model's files have changed since this server started: start it again")
            self.ready = True
            self.workers_started += 1
            log.info("Ready (worker %d)", worker.pid)
            # Every run ends on this one thread, in order. Leaving the block waits for it, so a
            # worker whose device has broken still delivers the file that it was encoding.
            with ThreadPoolExecutor(1, "collector") as collector:
                while self.ready and worker.exit_code() is None and not self._stopping:
                    request = self.queue.start_next(POLL_SECONDS)
                    if request:
                        run = self._generate(request, worker)
                        collector.submit(self._collect, run, worker, lost)
                self.ready = False
        finally:
            self.ready = False
            worker.kill()
        if lost:
            self._fail_or_retry(lost)
        if not self._stopping:
            log.warning("The worker ended with exit code %s; starting another", worker.exit_code())

    def _generate(self, request: QueuedRequest, worker: WorkerProcess) -> RequestRun:
        """Have the worker make a request's frames, and return when the device is free again."""
        run = RequestRun(request, started=time.monotonic())
        try:
            worker.generate(request.prepare())
            run.has_frames = True
        except Exception as error:
            self._record_error(run, error)
        self.queue.release_device(request)
        return run

    def _collect(self, run: RequestRun, worker: WorkerProcess, lost: list[RequestRun]) -> None:
        """Wait for the encoded file, and finish the request. If the worker is lost, add the run to `lost` instead."""
        outcome: WorkerOutput | VisualGenError
        if run.error:
            outcome = run.error
        else:
            try:
                outcome = worker.wait_for_output()
            except Exception as error:
                outcome = self._record_error(run, error)

        now = time.monotonic()
        self.busy_seconds += now - max(run.started, self._busy_until)  # time that two requests share counts once
        self._busy_until = now

        if isinstance(outcome, WorkerLostError):
            lost.append(run)
        else:
            self._finish(run.request, outcome)

    def _record_error(self, run: RequestRun, error: Exception) -> VisualGenError:
        run.error = as_visualgen_error(error)
        if isinstance(error, WorkerLostError):
            self.ready = False
        return run.error

    def _fail_or_retry(self, lost: list[RequestRun]) -> None:
        """Fail the request that must have ended the worker. If none must have, try each again by itself.

        The first run decides. If it had its frames, the worker may have died of encoding them, of the next
        request, or of a rank that neither was using.
        """
        first = lost[0]
        assert first.error
        if first.has_frames and not first.request.exclusive:
            log.warning("While encoding, %s; %d request(s) will run again, one at a time", first.error, len(lost))
            self.queue.retry_one_by_one([run.request for run in lost])
        elif isinstance(first.error, OutOfMemoryError):
            # It has cost the ranks, but a job must not take it for a death, which would be tried again.
            self._finish(first.request, OutOfMemoryError(str(first.error)))
        else:
            self._finish(first.request, first.error)

    def _finish(self, request: QueuedRequest, outcome: WorkerOutput | VisualGenError) -> None:
        if isinstance(outcome, WorkerOutput):
            self.generations["completed"] += 1
        elif isinstance(outcome, RequestCancelledError | ShuttingDownError):
            self.generations["cancelled"] += 1
            log.info("Generation stopped: %s", outcome)
        else:
            self.generations["failed"] += 1
            log.error("Generation failed: %s", printable(str(outcome)))
        self.queue.finish(request, outcome)
