"""The worker, which is the process that holds the model, and what it and the HTTP process send each other.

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
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from tqdm import tqdm

from visualgen.errors import (
    GenerationError,
    OutOfMemoryError,
    RequestError,
    ServerError,
    VisualGenError,
    WorkerLostError,
)
from visualgen.logs import LogSetup, log_to_stderr, request_id
from visualgen.media.formats import DEFAULT_QUALITY
from visualgen.request.plan import Plan
from visualgen.request.receipt import ReceiptJson
from visualgen.request.service import Service

if TYPE_CHECKING:  # the HTTP process imports this module too, and must not import torch
    from visualgen.engine.executor import Executor, Generation
    from visualgen.models.outputs import Step

log = logging.getLogger(__name__)

PULSE_SECONDS = 0.2
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
PR_SET_PDEATHSIG = 1  # of Linux's prctl
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@dataclass(frozen=True)
class WorkerRequest:
    plan: Plan
    format: str
    embed_receipt: bool
    folder: Path | None = None  # for the finished chunks of a plan that has several
    quality: int = DEFAULT_QUALITY  # of a JPEG or a WebP
    log_id: str | None = None  # the id of the request or the job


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
    """Memory that both processes share. Each field has one writer at a time, so no lock is needed."""

    _fields_ = (
        ("progress", ctypes.c_double),  # of the request that has the device
        ("cancel", ctypes.c_bool),
        ("steps", ctypes.c_uint64),  # of all requests together
        ("pulses", ctypes.c_uint64),  # it grows for as long as the worker is not frozen
        # As in `Vitals`.
        ("used_bytes", ctypes.c_uint64),
        ("total_bytes", ctypes.c_uint64),
        ("on_gpu", ctypes.c_bool),
        ("moves", ctypes.c_uint64),
    )


EngineFactory = Callable[[Service], "Executor"]


class RequestCancelledError(RequestError):
    def __init__(self, message: str = "the request was cancelled") -> None:
        super().__init__(message, status=499)


class ShuttingDownError(ServerError):
    pass


class StorageError(ServerError):
    pass


class WorkerStalledError(WorkerLostError):
    """The watchdog has killed the worker."""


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


def keep_pulsing(engine: "Executor", shared: SharedState) -> None:
    """Show that this process is alive, and pass on the engine's vitals."""
    while True:
        with contextlib.suppress(Exception):  # a broken device is for a request to report
            shared.used_bytes, shared.total_bytes, shared.on_gpu, shared.moves = engine.vitals()
        shared.pulses += 1
        time.sleep(PULSE_SECONDS)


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
        shared.steps += 1
        if shared.cancel:
            raise RequestCancelledError(f"it was cancelled after step {step.number} of {step.total}")
        shared.progress = step.number / (step.total + 1)  # decoding counts as one more

    try:
        return engine.generate(request.plan, on_step, folder=request.folder)
    except Exception as error:
        engine.check_device(error)
        raise


def encode_and_send(engine: "Executor", request: WorkerRequest, generation: "Generation", outputs: Connection) -> None:
    request_id.set(request.log_id)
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
    log_setup: LogSetup,
) -> None:
    """Load the model, send its fingerprint, and answer requests until their pipe closes."""
    for number in STOP_SIGNALS:  # a signal may reach the whole group; the server decides
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)  # they have been held back since this process started
    if sys.platform == "linux":  # a frozen worker cannot notice by itself that the server has been killed
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    threading.Thread(target=exit_with_parent, daemon=True).start()
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which Python reports as leaked when a worker is killed
    log_to_stderr(*log_setup)
    try:
        engine = load(service)
    except Exception as error:
        # A GPU may be busy for a moment, so an unexpected error is worth another worker.
        requests.send(as_visualgen_error(error, fallback=WorkerLostError))
        return
    threading.Thread(target=keep_pulsing, args=(engine, shared), daemon=True).start()
    requests.send(engine.fingerprint)

    encoder = ThreadPoolExecutor(1, "encoder")
    while True:
        try:
            request = requests.recv()
            request_id.set(request.log_id)
            generation = generate(engine, request, shared)
            encoder.submit(encode_and_send, engine, request, generation, outputs)
            del generation  # or the frames would stay in memory all through the next request
            requests.send(None)
        except (EOFError, ConnectionError):
            return
        except Exception as error:
            requests.send(as_visualgen_error(error))
