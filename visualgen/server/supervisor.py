"""Feeds the worker one job at a time, and starts another if it dies."""

import logging
import multiprocessing
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

from visualgen.errors import GenerationError, ServerError, VisualGenError
from visualgen.request.plan import Plan
from visualgen.request.receipt import Receipt
from visualgen.request.service import Service
from visualgen.server.worker import DeviceError, portable, work

log = logging.getLogger(__name__)

Result = tuple[bytes, Receipt]
POLL_SECONDS = 0.1


class Supervisor:
    """`on_failure` is called, from another thread, if a worker cannot load the model."""

    def __init__(self, service: Service, on_failure: Callable[[], None]) -> None:
        self.ready = False
        self.failure: VisualGenError | None = None
        self._service, self._on_failure = service, on_failure
        self._jobs: queue.SimpleQueue[tuple[Plan, str, Future[Result]]] = queue.SimpleQueue()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._supervise, name="supervisor", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def submit(self, plan: Plan, format: str) -> Future[Result]:
        future: Future[Result] = Future()
        self._jobs.put((plan, format, future))
        if self._stopping.is_set():
            self._drain()
        return future

    def stop(self, *, wait: bool = True) -> None:
        self._stopping.set()
        if wait:
            self._thread.join()

    def _supervise(self) -> None:
        try:
            while not self._stopping.is_set():
                self._run_worker()
        except Exception as error:
            if not self._stopping.is_set():
                self.failure = portable(error)
                self._stopping.set()
                self._on_failure()
        self._drain()

    def _run_worker(self) -> None:
        context = multiprocessing.get_context("spawn")
        pipe, far_end = context.Pipe()
        worker = context.Process(target=work, args=(far_end, self._service, log.getEffectiveLevel()))
        worker.start()
        far_end.close()
        try:
            self._receive(pipe, worker)
            self.ready = True
            log.info("Ready (worker %d)", worker.pid)
            self._feed(pipe, worker)
        finally:
            self.ready = False
            worker.kill()
            worker.join()
            pipe.close()
        if not self._stopping.is_set():
            log.warning("The worker ended with exit code %s; starting another", worker.exitcode)

    def _feed(self, pipe: Connection, worker: BaseProcess) -> None:
        while self.ready and worker.is_alive() and not self._stopping.is_set():
            try:
                plan, format, future = self._jobs.get(timeout=POLL_SECONDS)
            except queue.Empty:
                continue
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(self._receive(pipe, worker, after_sending=(plan, format)))
                except VisualGenError as error:
                    self.ready = worker.is_alive() and not isinstance(error, DeviceError)
                    future.set_exception(error)

    def _receive(self, pipe: Connection, worker: BaseProcess, after_sending: object = None) -> Any:
        try:
            if after_sending:
                pipe.send(after_sending)
            while not pipe.poll(POLL_SECONDS):
                if self._stopping.is_set():
                    raise ServerError("the server is shutting down")
            reply = pipe.recv()
        except (EOFError, OSError):
            worker.join()
            cause = " (it was killed, most often for lack of memory)" if worker.exitcode == -9 else ""
            raise GenerationError(f"the worker died with exit code {worker.exitcode}{cause}") from None
        if isinstance(reply, VisualGenError):
            raise reply
        return reply

    def _drain(self) -> None:
        while True:
            try:
                future = self._jobs.get_nowait()[2]
            except queue.Empty:
                return
            if future.set_running_or_notify_cancel():
                future.set_exception(ServerError(f"the server is shutting down: {self.failure or 'it was told to'}"))
