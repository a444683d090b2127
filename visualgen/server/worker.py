"""The process that holds the model. It answers each order with a result or a VisualGenError."""

import ctypes
import logging
import multiprocessing
import os
import re
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, Protocol

from visualgen.errors import (
    GenerationError,
    GuardrailError,
    OutOfMemoryError,
    RequestError,
    VisualGenError,
    WorkerLostError,
)
from visualgen.logs import log_to_stderr
from visualgen.request.plan import Plan
from visualgen.request.receipt import Receipt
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
    receipt: Receipt


class Signals(ctypes.Structure):
    """Memory that both processes share while an order runs. Each field has one writer, so no lock is needed."""

    _fields_ = (("progress", ctypes.c_double), ("cancel", ctypes.c_bool))


class Model(Protocol):
    fingerprint: str

    def make_file(
        self, plan: Plan, format: str, embed_receipt: bool, on_step: Callable[[Any], None]
    ) -> tuple[bytes, Receipt]: ...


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


def portable(error: Exception) -> VisualGenError:
    """An error that the HTTP process can unpickle without importing torch."""
    broken = re.search("CUDA(?! out of memory)|CUBLAS|cuDNN", str(error))  # every later call would fail too
    if isinstance(error, GuardrailError) and error.status == 500 and broken:
        return WorkerLostError(str(error))
    if isinstance(error, VisualGenError):
        return error
    log.error("Unexpected error", exc_info=error)
    if isinstance(error, MemoryError):
        return OutOfMemoryError("out of memory: try a smaller size or fewer frames")
    return (WorkerLostError if broken else GenerationError)(f"{type(error).__name__}: {error}")


def fill(order: Order, model: Model, signals: Signals) -> Made:
    def on_step(step: Any) -> None:
        if signals.cancel:
            raise CancelledError(f"it was cancelled after step {step.number} of {step.total}")
        signals.progress = step.number / (step.total + 1)  # decoding counts as one more

    data, receipt = model.make_file(order.plan, order.format, order.embed_receipt, on_step)
    return Made(data, order.format, receipt)


def work(pipe: Connection, signals: Signals, load: Load, service: Service, log_level: int) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # Ctrl-C and systemd reach the whole group; the server decides
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()
    log_to_stderr(log_level)
    try:
        model = load(service)
    except Exception as error:
        pipe.send(portable(error))
        return
    pipe.send(model.fingerprint)
    while True:
        try:
            pipe.send(fill(pipe.recv(), model, signals))
        except (EOFError, ConnectionError):
            return
        except Exception as error:
            pipe.send(portable(error))
