"""The process that holds the model. It answers each message with a result or a VisualGenError."""

import logging
import multiprocessing
import os
import re
import signal
import threading
from multiprocessing.connection import Connection

from visualgen.errors import GenerationError, VisualGenError
from visualgen.logs import log_to_stderr
from visualgen.media.formats import encode
from visualgen.request.receipt import Stopwatch
from visualgen.request.service import Service

log = logging.getLogger(__name__)


class DeviceError(GenerationError):
    """After a CUDA error every later call fails too, so the worker must be replaced."""


def exit_with_parent() -> None:
    """Even after a kill -9 of the server, no worker may keep the GPU."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def portable(error: Exception) -> VisualGenError:
    """An error that the HTTP process can unpickle without importing torch."""
    if isinstance(error, VisualGenError):
        return error
    log.error("Unexpected error", exc_info=error)
    kind = DeviceError if re.search("CUDA|CUBLAS|cuDNN", str(error)) else GenerationError
    return kind(f"{type(error).__name__}: {error}")


def work(pipe: Connection, service: Service, log_level: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group; the server decides
    threading.Thread(target=exit_with_parent, daemon=True).start()
    log_to_stderr(log_level)
    try:
        from visualgen.engine.runner import Runner

        runner = Runner(service)
    except Exception as error:
        pipe.send(portable(error))
        return
    pipe.send("ready")
    while True:
        try:
            plan, format = pipe.recv()
        except EOFError:
            return
        try:
            frames, receipt = runner.run(plan)
            watch = Stopwatch(receipt)
            data = encode(frames.numpy(), format, plan.frame_rate)
            watch.lap("write_file")
            pipe.send((data, receipt))
        except Exception as error:
            pipe.send(portable(error))
