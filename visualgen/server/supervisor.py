"""The supervisor feeds the queue's requests to the worker, and replaces a worker that dies or stalls."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from visualgen.errors import CheckpointError, OutOfMemoryError, ServerError, VisualGenError, WorkerLostError
from visualgen.logs import request_id
from visualgen.request.service import Service
from visualgen.server.request_queue import QueuedRequest, RequestQueue
from visualgen.server.settings import Settings
from visualgen.server.timings import Timings
from visualgen.server.watchdog import Watchdog
from visualgen.server.worker import (
    EngineFactory,
    RequestCancelledError,
    ShuttingDownError,
    WorkerOutput,
    as_visualgen_error,
)
from visualgen.server.worker_process import POLL_SECONDS, WorkerProcess

log = logging.getLogger(__name__)

MAX_LOAD_TRIES = 3
FETCH_SECONDS = 1  # after a result, for its caller to fetch the receipt, the image or the job's clip
MAX_POLL_SECONDS = 4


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

    def __init__(
        self,
        service: Service,
        load: EngineFactory,
        on_failure: Callable[[], None],
        stall_seconds: float = Settings.stall_seconds,
    ) -> None:
        self.queue = RequestQueue()
        self.fingerprint = service.fingerprint()
        self.ready = False
        self.failure: VisualGenError | None = None
        self.workers_started = 0
        self.worker_stalls = 0
        self.timings = Timings()
        self.generations = {"completed": 0, "failed": 0, "cancelled": 0}
        self.busy_seconds = 0.0
        self.fetches_expected_until = 0.0  # by time.monotonic. A drain waits for them
        self._busy_until = 0.0
        self._stall_seconds = stall_seconds
        self._watchdog: Watchdog | None = None
        self._service = service
        self._load = load
        self._on_failure = on_failure
        self._stopping = False  # not an Event, whose lock a signal handler could not take twice
        self._thread = threading.Thread(target=self._supervise, name="supervisor", daemon=True)

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    @property
    def worker_is_frozen(self) -> bool:
        return self._watchdog is not None and self._watchdog.is_frozen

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
        """Start a worker, and give it requests until it dies or stalls, or the server stops."""
        worker = WorkerProcess(self._service, self._load, self.queue.shared, lambda: self._stopping)
        log.info("Starting worker %d", worker.pid)
        self._watchdog = Watchdog(worker, self._stall_seconds, lambda: self._stopping)
        lost: list[RequestRun] = []
        try:
            with self._watchdog:
                if worker.wait_until_loaded() != self.fingerprint:
                    raise CheckpointError("the model's files have changed since this server started: start it again")
                self._feed(worker, lost)
        finally:
            self.ready = False
            if worker.stall:
                self.worker_stalls += 1
            worker.kill()
            if lost:  # before the wait for its end, which a hung driver can draw out
                self._fail_or_retry(lost)
            worker.close()
        if not self._stopping:
            log.warning("The worker ended with exit code %s; starting another", worker.exit_code())

    def _feed(self, worker: WorkerProcess, lost: list[RequestRun]) -> None:
        """Give a loaded worker one request after another. Those that are lost with it are added to `lost`."""
        self.ready = True
        self.workers_started += 1
        log.info("Ready (worker %d)", worker.pid)
        # Every run ends on this one thread, in order. Leaving the block waits for it, so a
        # worker whose device has broken still delivers the file that it was encoding.
        with ThreadPoolExecutor(1, "collector") as collector:
            while self.ready and not worker.has_ended() and not self._stopping:
                request = self.queue.start_next(POLL_SECONDS)
                if request:
                    run = self._generate(request, worker)
                    collector.submit(self._collect, run, worker, lost)
            self.ready = False

    def _generate(self, request: QueuedRequest, worker: WorkerProcess) -> RequestRun:
        """Have the worker make a request's frames, and return when the device is free again."""
        run = RequestRun(request, started=time.monotonic())
        if request.progress is None:  # it has not run before
            self.timings.queue_wait.observe(run.started - request.joined_at)
        try:
            worker.generate(replace(request.prepare(), log_id=request.log_id))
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
            log.warning("%d request(s) will run again, one at a time, as %s", len(lost), first.error)
            self.queue.retry_one_by_one([run.request for run in lost])
        elif isinstance(first.error, OutOfMemoryError):
            # It has cost the ranks, but a job must not take it for a death, which would be tried again.
            self._finish(first.request, OutOfMemoryError(str(first.error)))
        else:
            self._finish(first.request, first.error)

    def _finish(self, request: QueuedRequest, outcome: WorkerOutput | VisualGenError) -> None:
        request_id.set(request.log_id)
        if isinstance(outcome, WorkerOutput):
            self.generations["completed"] += 1
            self.timings.record_stages(outcome.receipt)
        elif isinstance(outcome, RequestCancelledError | ShuttingDownError):
            self.generations["cancelled"] += 1
            log.info("Generation stopped: %s", outcome)
        else:
            self.generations["failed"] += 1
            log.error("Generation failed: %s", outcome)
        self._expect_fetch(request)  # before the request leaves the queue, or a drain could end between the two
        self.queue.finish(request, outcome)
        self._expect_fetch(request)  # storing a job takes time
        request_id.set(None)

    def _expect_fetch(self, request: QueuedRequest) -> None:
        """Note until when the caller may come for a result. The longer a job has taken, the less often it is polled."""
        now = time.monotonic()
        next_poll = min((now - request.joined_at) / 10, MAX_POLL_SECONDS) if request.is_job else 0
        self.fetches_expected_until = max(self.fetches_expected_until, now + next_poll + FETCH_SECONDS)
