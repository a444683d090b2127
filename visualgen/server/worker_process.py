"""`WorkerProcess`, the HTTP process's handle on the worker."""

import contextlib
import multiprocessing
import signal
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from typing import Any, Literal

import psutil

from visualgen.errors import ServerError, VisualGenError, WorkerLostError
from visualgen.logs import LogSetup
from visualgen.request.service import Service
from visualgen.server.worker import (
    STOP_SIGNALS,
    EngineFactory,
    OutputOnDisk,
    RequestCancelledError,
    SharedState,
    ShuttingDownError,
    WorkerOutput,
    WorkerRequest,
    WorkerStalledError,
    worker_main,
)

POLL_SECONDS = 0.1
TIDYING_SECONDS = 1
MAX_DYING_SECONDS = 120  # a process with hundreds of gigabytes takes a while to give them back

Task = Literal["loading", "generating", "encoding"]


@contextlib.contextmanager
def stop_signals_blocked() -> Iterator[None]:
    """Block SIGINT and SIGTERM in this thread, and so in a process that it starts."""
    resource_tracker.ensure_running()  # starting that would unblock them
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class WorkerProcess:
    """Starts a worker and talks to it.

    One thread may wait for frames while another waits for an output. Both give up once `is_stopping()` is true.
    """

    def __init__(
        self, service: Service, load: EngineFactory, shared: SharedState, is_stopping: Callable[[], bool]
    ) -> None:
        self.shared = shared
        self.tasks: set[Task] = set()  # what it is being waited for
        self.stall: str | None = None  # why the watchdog has killed it
        self._is_stopping = is_stopping
        self._reap_lock = threading.Lock()  # of two threads that ask how a process ended, one gets no answer
        context = multiprocessing.get_context("spawn")
        self._requests, child_requests = context.Pipe()
        self._outputs, child_outputs = context.Pipe(duplex=False)
        arguments = (child_requests, child_outputs, shared, load, service, LogSetup.of_this_process())
        self._process = context.Process(target=worker_main, args=arguments)
        with stop_signals_blocked():  # until the worker has got far enough to ignore them
            self._process.start()
        self.pid = self._process.pid
        child_requests.close()
        child_outputs.close()

    def wait_until_loaded(self) -> str:
        """Wait for the model to load, and return its fingerprint."""
        with self._waiting_for("loading"):
            return self._receive(self._requests)

    def generate(self, request: WorkerRequest) -> None:
        """Send a request, and wait until its frames are made and the device is free for the next."""
        with self._waiting_for("generating"):
            with contextlib.suppress(OSError):  # the worker has died, as the wait for its answer will say
                self._requests.send(request)
            self._receive(self._requests)

    def wait_for_output(self) -> WorkerOutput:
        """Wait for the next encoded file. They come in the order in which their frames were made."""
        with self._waiting_for("encoding"):
            message = self._receive(self._outputs)
        if not isinstance(message, OutputOnDisk):
            return message
        try:
            return replace(message.output, data=message.path.open("rb"))
        except FileNotFoundError:  # its job has been deleted
            raise RequestCancelledError from None

    def exit_code(self) -> int | None:
        """Return the worker's exit code, or None while it is alive."""
        with self._reap_lock:
            return self._process.exitcode

    def has_ended(self) -> bool:
        return self.stall is not None or self.exit_code() is not None

    def processes(self) -> list[psutil.Process]:
        """List the worker, and all that it has started: ranks and compilers."""
        try:
            worker = psutil.Process(self.pid)
            return [worker, *worker.children(recursive=True)]
        except psutil.Error:
            return []

    def kill_as_stalled(self, reason: str) -> None:
        """Kill the worker. Ranks then tidy up and end by themselves, but for one that hangs, which is killed too."""
        descendants = self.processes()[1:]
        self.stall = reason
        self.kill()
        _, left = psutil.wait_procs(descendants, TIDYING_SECONDS)
        for process in left:
            with contextlib.suppress(psutil.Error):
                process.kill()

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        """Kill the worker, and wait until its device is free. Raise ServerError if that never happens."""
        with self._reap_lock:
            self._process.kill()
            self._process.join(MAX_DYING_SECONDS)
        self._requests.close()
        self._outputs.close()
        if self.exit_code() is None:
            raise ServerError(f"the worker ({self.pid}) cannot be killed: the driver of its GPU or disk has hung")

    @contextlib.contextmanager
    def _waiting_for(self, task: Task) -> Iterator[None]:
        self.tasks.add(task)
        try:
            yield
        finally:
            self.tasks.discard(task)

    def _receive(self, pipe: Connection) -> Any:
        """Return the worker's next message, or raise it if it is an error."""
        try:
            self._wait_until_readable(pipe)
            message = pipe.recv()
        except (EOFError, OSError):
            raise self._why_lost() from None
        if isinstance(message, VisualGenError):
            raise message
        return message

    def _wait_until_readable(self, pipe: Connection) -> None:
        # `is_stopping` is asked first: once one wait has given up, its late reply must not answer the next.
        while not self._is_stopping():
            if pipe.poll(POLL_SECONDS):
                return
            if self.stall:
                raise WorkerStalledError(self.stall)
        raise ShuttingDownError("the server is shutting down")

    def _why_lost(self) -> VisualGenError:
        if self._is_stopping():
            return ShuttingDownError("the server is shutting down")
        if self.stall:
            return WorkerStalledError(self.stall)
        with self._reap_lock:
            self._process.join()
        code = self.exit_code()
        message = f"the worker died with exit code {code}"
        if code == -signal.SIGKILL:
            message += " (it was killed, most often for lack of memory)"
        return WorkerLostError(message)
