"""Feeds the worker, settles what it returns, and starts another if it dies."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from visualgen.errors import CheckpointError, OutOfMemoryError, ServerError, VisualGenError, WorkerLostError, printable
from visualgen.request.service import Service
from visualgen.server.tasks import ShuttingDownError, Task, Tasks
from visualgen.server.worker import CancelledError, Load, Made, portable
from visualgen.server.worker_process import POLL_SECONDS, WorkerProcess

log = logging.getLogger(__name__)

LOADING_TRIES = 3


@dataclass
class Attempt:
    """One turn of a task on a worker."""

    task: Task
    started: float
    has_frames: bool = False
    error: VisualGenError | None = None


class Supervisor:
    """`on_failure` is called, from another thread, if no worker can load the model."""

    def __init__(self, service: Service, load: Load, on_failure: Callable[[], None]) -> None:
        self.tasks, self.fingerprint = Tasks(), service.fingerprint()
        self.ready = False
        self.failure: VisualGenError | None = None
        self.counts: Counter[str] = Counter()
        self.busy_seconds = 0.0
        self._busy_until = 0.0
        self._service, self._load, self._on_failure = service, load, on_failure
        self._stopping = False  # not an Event, whose lock a signal handler could not take twice
        self._thread = threading.Thread(target=self._supervise, name="supervisor", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self, *, wait: bool = True) -> None:
        self._stopping = True
        if wait:
            self._thread.join()

    def _supervise(self) -> None:
        deaths = 0  # in a row, while loading
        while not self._stopping:
            try:
                self._run_worker()
                deaths = 0
                if self._service.torchrun_rank is not None and not self._stopping:
                    raise ServerError("the ranks have parted: start torchrun again, on every machine")
            except Exception as error:
                deaths += 1
                # A model that has loaded before is likely to load again.
                if isinstance(error, WorkerLostError) and self.counts["workers"] and deaths < LOADING_TRIES:
                    log.warning("While loading, %s; starting another", error)
                elif not self._stopping:
                    self.failure, self._stopping = portable(error), True
                    self._on_failure()
        self.tasks.close(f"the server is shutting down: {self.failure or 'it was told to'}")

    def _run_worker(self) -> None:
        worker = WorkerProcess(self._service, self._load, self.tasks.signals, lambda: self._stopping)
        lost: list[Attempt] = []
        try:
            if worker.wait_for_model() != self.fingerprint:
                raise CheckpointError("the model's files have changed since this server started: start it again")
            self.ready = True
            self.counts["workers"] += 1
            log.info("Ready (worker %d)", worker.pid)
            # Every attempt ends on this one thread, in order. Leaving the block waits for it, so a
            # worker whose device has broken still delivers the file that it was encoding.
            with ThreadPoolExecutor(1, "collector") as collector:
                while self.ready and worker.exit_code() is None and not self._stopping:
                    if task := self.tasks.start_next(POLL_SECONDS):
                        collector.submit(self._collect, self._make_frames(task, worker), worker, lost)
                self.ready = False
        finally:
            self.ready = False
            worker.end()
        self._settle_lost(lost)
        if not self._stopping:
            log.warning("The worker ended with exit code %s; starting another", worker.exit_code())

    def _make_frames(self, task: Task, worker: WorkerProcess) -> Attempt:
        attempt = Attempt(task, time.monotonic())
        try:
            worker.make_frames(task.prepare())
            attempt.has_frames = True
        except Exception as error:
            self._note_error(attempt, error)
        self.tasks.leave_device(task)
        return attempt

    def _collect(self, attempt: Attempt, worker: WorkerProcess, lost: list[Attempt]) -> None:
        """Wait for the file, and settle the task. If the worker is lost, add it to `lost` instead."""
        outcome: Made | VisualGenError
        try:
            outcome = attempt.error or worker.wait_for_file()
        except Exception as error:
            outcome = self._note_error(attempt, error)
        now = time.monotonic()
        self.busy_seconds += now - max(attempt.started, self._busy_until)  # time that two tasks share counts once
        self._busy_until = now
        if isinstance(outcome, WorkerLostError):
            lost.append(attempt)
        else:
            self._settle(attempt.task, outcome)

    def _note_error(self, attempt: Attempt, error: Exception) -> VisualGenError:
        attempt.error = portable(error)
        if isinstance(error, WorkerLostError):
            self.ready = False
        return attempt.error

    def _settle_lost(self, lost: list[Attempt]) -> None:
        """Charge a worker's end to the task that must have caused it. If none must have, try each again, alone.

        The first attempt decides. If it had its frames, the worker may have died of encoding them, of the next
        task, or of a rank that neither was using.
        """
        if not lost:
            return
        first = lost[0]
        assert first.error
        if first.has_frames and not first.task.alone:
            log.warning("While encoding, %s; %d request(s) will run again, one at a time", first.error, len(lost))
            self.tasks.retry_alone([attempt.task for attempt in lost])
        elif isinstance(first.error, OutOfMemoryError):  # that is no reason to try again, though it has cost the ranks
            self._settle(first.task, OutOfMemoryError(str(first.error)))
        else:
            self._settle(first.task, first.error)

    def _settle(self, task: Task, outcome: Made | VisualGenError) -> None:
        if isinstance(outcome, Made):
            self.counts["completed"] += 1
        elif isinstance(outcome, CancelledError | ShuttingDownError):
            self.counts["cancelled"] += 1
            log.info("Generation stopped: %s", outcome)
        else:
            self.counts["failed"] += 1
            log.error("Generation failed: %s", printable(str(outcome)))
        self.tasks.finish(task, outcome)
