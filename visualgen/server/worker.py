"""The worker, which is the process that holds the model, and `WorkerProcess`, the HTTP process's handle on it.

Two pipes join them. The worker answers each request on the first: with None once the frames are made, or with a
VisualGenError. Another thread then checks and encodes those frames and sends the file, or an error, down the second
pipe. Meanwhile the main thread takes the next request.
"""

import contextlib
import ctypes
import errno
import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from visualgen.errors import (
    GenerationError,
    OutOfMemoryError,
    RequestError,
    ServerError,
    VisualGenError,
    WorkerLostError,
)
from visualgen.logs import log_to_stderr
from visualgen.media.formats import DEFAULT_QUALITY
from visualgen.request.plan import Plan
from visualgen.request.receipt import ReceiptJson
from visualgen.request.service import Service

if TYPE_CHECKING:  # the HTTP process imports this module too, and must not import torch
    from visualgen.engine.executor import Executor, Generation
    from visualgen.models.outputs import Step

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@dataclass(frozen=True)
class WorkerRequest:
    plan: Plan
    format: str
    embed_receipt: bool
    folder: Path | None = None  # for the finished chunks of a plan that has several
    quality: int = DEFAULT_QUALITY  # of a JPEG or a WebP


@dataclass(frozen=True)
class WorkerOutput:
    data: bytes | BinaryIO  # the encoded file. A long clip's stays on disk, open, and so outlives its folder
    format: str
    receipt: ReceiptJson
    action: list[list[float]] | None = None  # for a job's `action`, whatever the file's format


@dataclass(frozen=True)
class OutputOnDisk:
    """How a long clip's output travels from the worker: without its data."""

    path: Path
    output: WorkerOutput


class SharedState(ctypes.Structure):
    """Memory that both processes share while frames are made. Each field has one writer, so no lock is needed."""

    _fields_ = (("progress", ctypes.c_double), ("cancel", ctypes.c_bool))


EngineFactory = Callable[[Service], "Executor"]


class RequestCancelledError(RequestError):
    def __init__(self, message: str = "the request was cancelled") -> None:
        super().__init__(message, status=499)


class ShuttingDownError(ServerError):
    pass


class StorageError(ServerError):
    pass


def load_runner(service: Service) -> "Executor":
    """Start the real engine. If it loses a rank, the worker exits, so that the server starts all of them afresh."""
    from visualgen.engine.start import start_engine

    return start_engine(service, on_lost=lambda: os._exit(1))


def exit_with_parent() -> None:
    """Wait for the HTTP process to end, and then exit. Even after a kill -9, no worker may keep the GPU."""
    parent = multiprocessing.parent_process()
    if parent:
        parent.join()
        os._exit(1)


def as_visualgen_error(error: Exception, fallback: type[GenerationError] = GenerationError) -> VisualGenError:
    """Convert an error into one that the HTTP process can unpickle without importing torch."""
    if isinstance(error, VisualGenError):
        return error
    if isinstance(error, OSError) and error.errno in NO_ROOM:
        return StorageError(f"the server's storage failed: {error.strerror}")
    log.error("Unexpected error", exc_info=error)
    if isinstance(error, MemoryError):
        return OutOfMemoryError("out of memory: try a smaller size or fewer frames")
    return fallback(f"{type(error).__name__}: {error}")


def generate(engine: "Executor", request: WorkerRequest, shared: SharedState) -> "Generation":
    """Make the frames. After each step, report the progress, or stop if the request has been cancelled."""

    def on_step(step: "Step") -> None:
        if shared.cancel:
            raise RequestCancelledError(f"it was cancelled after step {step.number} of {step.total}")
        shared.progress = step.number / (step.total + 1)  # decoding counts as one more

    try:
        return engine.generate(request.plan, on_step, folder=request.folder)
    except Exception as error:
        engine.check_device(error)
        raise


def encode_and_send(engine: "Executor", request: WorkerRequest, generation: "Generation", outputs: Connection) -> None:
    try:
        action = None if generation.outputs.action is None else generation.outputs.action.tolist()
        if request.folder:
            path = request.folder / f"clip.{request.format}"
            receipt = engine.encode_to_file(generation, request.format, request.embed_receipt, path)
            outputs.send(OutputOnDisk(path, WorkerOutput(b"", request.format, receipt, action)))
        else:
            data, receipt = engine.encode(generation, request.format, request.embed_receipt, request.quality)
            outputs.send(WorkerOutput(data, request.format, receipt, action))
    except Exception as error:
        was_deleted = request.folder and not request.folder.exists()
        outputs.send(RequestCancelledError() if was_deleted else as_visualgen_error(error))


def worker_main(
    requests: Connection,
    outputs: Connection,
    shared: SharedState,
    load: EngineFactory,
    service: Service,
    log_level: int,
) -> None:
    """Load the model, send its fingerprint, and answer requests until their pipe closes."""
    for number in (signal.SIGINT, signal.SIGTERM):  # Ctrl-C and systemd reach the whole group; the server decides
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()
    log_to_stderr(log_level)
    try:
        engine = load(service)
    except Exception as error:
        # A GPU may be busy for a moment, so an unexpected error is worth another worker.
        requests.send(as_visualgen_error(error, fallback=WorkerLostError))
        return
    requests.send(engine.fingerprint)

    encoder = ThreadPoolExecutor(1, "encoder")
    while True:
        try:
            request = requests.recv()
            generation = generate(engine, request, shared)
            encoder.submit(encode_and_send, engine, request, generation, outputs)
            del generation  # or the frames would stay in memory all through the next request
            requests.send(None)
        except (EOFError, ConnectionError):
            return
        except Exception as error:
            requests.send(as_visualgen_error(error))


class WorkerProcess:
    """Starts a worker and talks to it.

    One thread may wait for frames while another waits for an output. Both give up once `is_stopping()` is true.
    """

    def __init__(
        self, service: Service, load: EngineFactory, shared: SharedState, is_stopping: Callable[[], bool]
    ) -> None:
        self._is_stopping = is_stopping
        self._reap_lock = threading.Lock()  # of two threads that ask how a process ended, one gets no answer
        context = multiprocessing.get_context("spawn")
        self._requests, child_requests = context.Pipe()
        self._outputs, child_outputs = context.Pipe(duplex=False)
        arguments = (child_requests, child_outputs, shared, load, service, log.getEffectiveLevel())
        self._process = context.Process(target=worker_main, args=arguments)
        self._process.start()
        self.pid = self._process.pid
        child_requests.close()
        child_outputs.close()

    def wait_until_loaded(self) -> str:
        """Wait for the model to load, and return its fingerprint."""
        return self._receive(self._requests)

    def generate(self, request: WorkerRequest) -> None:
        """Send a request, and wait until its frames are made and the device is free for the next."""
        with contextlib.suppress(OSError):  # the worker has died, as the wait for its answer will say
            self._requests.send(request)
        self._receive(self._requests)

    def wait_for_output(self) -> WorkerOutput:
        """Wait for the next encoded file. They come in the order in which their frames were made."""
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

    def kill(self) -> None:
        with self._reap_lock:
            self._process.kill()
            self._process.join()
        self._requests.close()
        self._outputs.close()

    def _receive(self, pipe: Connection) -> Any:
        """Return the worker's next message, or raise it if it is an error."""
        try:
            self._wait_until_readable(pipe)
            message = pipe.recv()
        except (EOFError, OSError):
            raise WorkerLostError(self._describe_death()) from None
        if isinstance(message, VisualGenError):
            raise message
        return message

    def _wait_until_readable(self, pipe: Connection) -> None:
        # `is_stopping` is asked first: once one wait has given up, its late reply must not answer the next.
        while not self._is_stopping():
            if pipe.poll(POLL_SECONDS):
                return
        raise ShuttingDownError("the server is shutting down")

    def _describe_death(self) -> str:
        with self._reap_lock:
            self._process.join()
        code = self.exit_code()
        message = f"the worker died with exit code {code}"
        if code == -signal.SIGKILL:
            message += " (it was killed, most often for lack of memory)"
        return message
