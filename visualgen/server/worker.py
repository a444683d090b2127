"""The process that holds the model.

It answers each order on one pipe: None once the frames are made, or a VisualGenError. A second thread then checks and
encodes those frames, and sends the file or an error down another pipe, while the first takes the next order.
"""

import ctypes
import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, Protocol

from visualgen.errors import GenerationError, OutOfMemoryError, RequestError, VisualGenError, WorkerLostError
from visualgen.logs import log_to_stderr
from visualgen.request.plan import Plan
from visualgen.request.receipt import ReceiptJson
from visualgen.request.service import Service

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Order:
    plan: Plan
    format: str
    embed_receipt: bool


@dataclass(frozen=True)
class Made:
    data: bytes
    format: str
    receipt: ReceiptJson


class Signals(ctypes.Structure):
    """Memory that both processes share while frames are made. Each field has one writer, so no lock is needed."""

    _fields_ = (("progress", ctypes.c_double), ("cancel", ctypes.c_bool))


class Model(Protocol):
    """The part of the engine's `Maker` that a worker uses."""

    fingerprint: str

    def generate(self, plan: Plan, on_step: Callable[[Any], None]) -> Any: ...

    def encode(self, generation: Any, format: str, embed_receipt: bool) -> tuple[bytes, ReceiptJson]: ...

    def check_device(self, failure: Exception) -> None: ...


Load = Callable[[Service], Model]


class CancelledError(RequestError):
    def __init__(self, message: str = "the request was cancelled") -> None:
        super().__init__(message, status=499)


def load_runner(service: Service) -> Model:
    from visualgen.engine.start import start_engine

    return start_engine(service, on_lost=lambda: os._exit(1))  # so that the server sees it, and starts all afresh


def exit_with_parent() -> None:
    """Even after a kill -9 of the server, no worker may keep the GPU."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def portable(error: Exception, kind: type[GenerationError] = GenerationError) -> VisualGenError:
    """An error that the HTTP process can unpickle without importing torch. An unexpected one becomes a `kind`."""
    if isinstance(error, VisualGenError):
        return error
    log.error("Unexpected error", exc_info=error)
    if isinstance(error, MemoryError):
        return OutOfMemoryError("out of memory: try a smaller size or fewer frames")
    return kind(f"{type(error).__name__}: {error}")


def make_frames(order: Order, model: Model, signals: Signals) -> Any:
    def on_step(step: Any) -> None:
        if signals.cancel:
            raise CancelledError(f"it was cancelled after step {step.number} of {step.total}")
        signals.progress = step.number / (step.total + 1)  # decoding counts as one more

    try:
        return model.generate(order.plan, on_step)
    except Exception as error:
        model.check_device(error)
        raise


def send_file(order: Order, generation: Any, model: Model, files: Connection) -> None:
    try:
        data, receipt = model.encode(generation, order.format, order.embed_receipt)
        files.send(Made(data, order.format, receipt))
    except Exception as error:
        files.send(portable(error))


def work(orders: Connection, files: Connection, signals: Signals, load: Load, service: Service, log_level: int) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # Ctrl-C and systemd reach the whole group; the server decides
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()
    log_to_stderr(log_level)
    try:
        model = load(service)
    except Exception as error:
        orders.send(portable(error, WorkerLostError))  # a GPU may be busy for a moment, so it is worth another try
        return
    orders.send(model.fingerprint)
    encoder = ThreadPoolExecutor(1, "encoder")
    while True:
        try:
            order = orders.recv()
            encoder.submit(send_file, order, make_frames(order, model, signals), model, files)
            orders.send(None)
        except (EOFError, ConnectionError):
            return
        except Exception as error:
            orders.send(portable(error))
