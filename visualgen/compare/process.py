"""A process for one side, so that its peak memory is its own, and its death takes no other side with it.

`SideProcess` is the command's handle. It sends calls down a pipe to a `SideWorker`, which holds the model. Only that
process imports torch, so the command itself takes nothing on a GPU.
"""

import logging
import multiprocessing
import signal
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Concatenate, NamedTuple, ParamSpec, TypeVar

import numpy as np

from visualgen.compare.report import PeakMemory
from visualgen.compare.sides import Side
from visualgen.errors import ConfigError, VisualGenError, WorkerLostError
from visualgen.logs import log_to_stderr
from visualgen.request.plan import Plan
from visualgen.request.receipt import Receipt
from visualgen.request.service import Service
from visualgen.server.worker import as_visualgen_error, exit_with_parent

if TYPE_CHECKING:
    from visualgen.engine.runner import ModelRunner

Arguments = ParamSpec("Arguments")
Reply = TypeVar("Reply")

SECONDS_TO_CLOSE = 15


class Survey(NamedTuple):
    device: str  # its name
    threads: int  # that torch computes with on the CPU
    fit_together: bool


def forget_prompts(runner: "ModelRunner") -> None:
    """Drop a rank's kept prompts, or every round but the first would skip the reasoner. Only Cosmos3 keeps any."""
    forget = getattr(runner.pipeline, "forget_prompts", None)
    if forget:
        forget()


def rank_peak_memory(runner: "ModelRunner") -> PeakMemory:
    from visualgen.compare.memory import take_peak_memory

    return take_peak_memory(runner.device)


class SideWorker:
    """What a side's process can be asked to do."""

    def survey(self, sides: Sequence[Side]) -> Survey:
        """Plan every side for the real device, without loading any. Raises ConfigError if one cannot run there."""
        import torch

        from visualgen.compare.memory import fit_together
        from visualgen.device import choose_device, probe_device
        from visualgen.kernels.measure import device_name

        device = probe_device(choose_device(sides[0].service.device))
        executions = []
        for side in sides:
            try:
                executions.append(side.service.plan_execution(device))
            except ConfigError as error:
                raise ConfigError(f"{side.name}: {error}") from None
        return Survey(device_name(device.type), torch.get_num_threads(), fit_together(executions, sides[0].plans))

    def load(self, service: Service) -> None:
        from visualgen.engine.start import start_engine

        self.engine = start_engine(service, warm_up=False)  # the rounds warm up, at the requests' own shapes

    def run(self, plan: Plan, frames_file: Path | None = None) -> Receipt:
        """Run a request as if its prompt were new, and save its frames if a file is given."""
        self.engine.on_each_rank(forget_prompts)
        outputs, receipt = self.engine.run(plan)
        if frames_file:
            np.save(frames_file, outputs.video.numpy())
        return receipt

    def take_peak_memory(self) -> PeakMemory:
        """Return the peaks since the last call: of all ranks together on the host, and of the fullest GPU."""
        peaks = self.engine.on_each_rank(rank_peak_memory)
        on_gpus = [peak.gpu for peak in peaks if peak.gpu is not None]
        return PeakMemory(host=sum(peak.host for peak in peaks), gpu=max(on_gpus, default=None))

    def close(self) -> None:
        if hasattr(self, "engine"):
            self.engine.close()


def answer_calls(pipe: Connection) -> None:
    """Run each call that arrives on a `SideWorker`, and send back its result or its error, until the pipe closes."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the command decides
    threading.Thread(target=exit_with_parent, daemon=True).start()
    log_to_stderr(logging.ERROR)  # the warnings are in the receipts
    worker = SideWorker()
    with suppress(EOFError, ConnectionError):
        while True:
            method, arguments, keywords = pipe.recv()
            try:
                reply = method(worker, *arguments, **keywords)
            except Exception as error:
                reply = as_visualgen_error(error)
            pipe.send(reply)
    worker.close()


class SideProcess:
    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, child_pipe = context.Pipe()
        self.process = context.Process(target=answer_calls, args=(child_pipe,))
        self.process.start()
        child_pipe.close()
        self.is_busy = False

    def call(
        self,
        method: Callable[Concatenate[SideWorker, Arguments], Reply],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Reply:
        """Run a method of `SideWorker` in the process. Raises its error, or WorkerLostError if the process died."""
        self.is_busy = True
        try:
            self.pipe.send((method, arguments, keywords))
            reply = self.pipe.recv()
        except (EOFError, OSError):
            self.process.join()
            if self.process.exitcode == -signal.SIGKILL:
                raise WorkerLostError("its process was killed, most likely for lack of memory") from None
            raise WorkerLostError(f"its process died with exit code {self.process.exitcode}") from None
        self.is_busy = False
        if isinstance(reply, VisualGenError):
            raise reply
        return reply

    def close(self) -> None:
        """End the process, and wait until its memory is free. After Ctrl-C it may be in mid-call, and is killed."""
        self.pipe.close()
        if not self.is_busy:
            self.process.join(SECONDS_TO_CLOSE)
        self.process.kill()
        self.process.join()
