"""Feeds the worker one task at a time, and starts another if it dies."""

import logging
import multiprocessing
import threading
import time
from collections import Counter
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

from visualgen.errors import CheckpointError, OutOfMemoryError, ServerError, VisualGenError, WorkerLostError
from visualgen.hints import printable
from visualgen.request.service import Service
from visualgen.server.tasks import ShuttingDownError, Task, Tasks
from visualgen.server.worker import CancelledError, Load, Made, portable, work

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1
LOADING_TRIES = 3


class Supervisor:
    """`on_failure` is called, from another thread, if no worker can load the model."""

    def __init__(self, service: Service, load: Load, on_failure: Callable[[], None]) -> None:
        self.tasks, self.fingerprint = Tasks(), service.fingerprint()
        self.ready = False
        self.failure: VisualGenError | None = None
        self.counts: Counter[str] = Counter()
        self.busy_seconds = 0.0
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
        context = multiprocessing.get_context("spawn")
        pipe, far_end = context.Pipe()
        arguments = (far_end, self.tasks.signals, self._load, self._service, log.getEffectiveLevel())
        worker = context.Process(target=work, args=arguments)
        worker.start()
        far_end.close()
        try:
            if self._exchange(pipe, worker) != self.fingerprint:
                raise CheckpointError("the model's files have changed since this server started: start it again")
            self.ready = True
            self.counts["workers"] += 1
            log.info("Ready (worker %d)", worker.pid)
            while self.ready and worker.is_alive() and not self._stopping:
                if task := self.tasks.start_next(POLL_SECONDS):
                    task.settle(self._run(task, pipe, worker))
        finally:
            self.ready, self.tasks.running = False, None
            worker.kill()
            worker.join()
            pipe.close()
        if not self._stopping:
            log.warning("The worker ended with exit code %s; starting another", worker.exitcode)

    def _run(self, task: Task, pipe: Connection, worker: BaseProcess) -> Made | VisualGenError:
        started = time.monotonic()
        try:
            made = self._exchange(pipe, worker, task.prepare())
        except (CancelledError, ShuttingDownError) as error:
            self.counts["cancelled"] += 1
            log.info("Generation stopped: %s", error)
            return error
        except Exception as error:
            self.ready = not isinstance(error, WorkerLostError)
            self.counts["failed"] += 1
            log.error("Generation failed: %s", printable(str(error)))
            # That is no reason to try again, even if it has cost the ranks.
            return OutOfMemoryError(str(error)) if isinstance(error, OutOfMemoryError) else portable(error)
        finally:
            self.busy_seconds += time.monotonic() - started
        self.counts["completed"] += 1
        return made

    def _exchange(self, pipe: Connection, worker: BaseProcess, order: object = None) -> Any:
        try:
            if order:
                pipe.send(order)
            while not pipe.poll(POLL_SECONDS):
                if self._stopping:
                    raise ShuttingDownError("the server is shutting down")
            reply = pipe.recv()
        except (EOFError, OSError):
            worker.join()
            cause = " (it was killed, most often for lack of memory)" if worker.exitcode == -9 else ""
            raise WorkerLostError(f"the worker died with exit code {worker.exitcode}{cause}") from None
        if isinstance(reply, VisualGenError):
            raise reply
        return reply
