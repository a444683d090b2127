"""Ranks on this machine, under a torchrun of our own, which ends them all if one dies. rank.py is the other side.

This process sends rank 0 a `Plan` and a `Chunk`. After each step it gets a `StepReport`, and answers "go", "stop" or
"preview". The last reply is the `Generation`, or an error. Tensors travel as numpy arrays, since torch would put them
in /dev/shm.
"""

import os
import pickle
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from visualgen.engine.executor import Executor, Generation
from visualgen.engine.runner import ModelRunner, Result
from visualgen.errors import RequestError, WorkerLostError
from visualgen.logs import LogSetup
from visualgen.models.outputs import OnStep, Step
from visualgen.request.chunk import Chunk
from visualgen.request.plan import Plan
from visualgen.request.service import Service
from visualgen.vitals import RANK_MODULE, Vitals

# Files in a folder that only this user can read.
ARGUMENTS_FILE = "arguments.pickle"
SOCKET_FILE = "socket"
ERROR_FILE = "error.pickle"
VITALS_FILE = "vitals.pickle"  # rank 0 keeps it up to date


class StepReport(NamedTuple):
    number: int
    total: int
    sigma: float
    chunk: int
    chunks: int


def torchrun(ranks: int, folder: Path, module: str, stderr: int | None = None) -> "subprocess.Popen[bytes]":
    """Run `module` on so many ranks. They watch their stdin, and end when it closes: even if this process is killed."""
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", f"--log-dir={folder}"]
    defaults = {
        "OMP_NUM_THREADS": str(max(torch.get_num_threads() // ranks, 1)),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "PYTHONSAFEPATH": "1",  # a torch.py in the working directory must not stand in for torch
    }
    return subprocess.Popen(
        [*launcher, *rendezvous, "-m", module, str(folder)],
        stdin=subprocess.PIPE,
        stderr=stderr,
        env=defaults | os.environ,
        start_new_session=True,
    )


class TorchrunExecutor(Executor):
    device = "cpu"  # the ranks hold the GPUs, and rank 0 checks its own

    def __init__(self, service: Service, warm_up: bool, on_lost: Callable[[], object] | None) -> None:
        self.service = service
        self.checkpoint = service.checkpoint
        self.warm_up = warm_up
        self.on_lost = on_lost
        self.running = threading.Lock()
        self.current_step: StepReport | None = None  # while `on_step` has it
        self.start()

    def start(self) -> None:
        """Start the ranks, and wait until they have loaded the model."""
        self.ready = False
        self.pipe: Connection | None = None
        self.scratch = tempfile.TemporaryDirectory(prefix="visualgen-")
        folder = Path(self.scratch.name)
        (folder / ARGUMENTS_FILE).write_bytes(pickle.dumps((self.service, self.warm_up, LogSetup.of_this_process())))
        with socket.create_server(str(folder / SOCKET_FILE), family=socket.AF_UNIX) as listener:
            self.process = torchrun(self.service.args.parallel_config.ranks, folder, RANK_MODULE)
            try:
                self.accept_rank_0(listener)
                self.fingerprint = self.exchange()
            except BaseException:
                self.close()
                raise
        self.ready = True
        if self.on_lost:
            threading.Thread(target=self.watch, args=(self.process, self.on_lost), daemon=True).start()

    def accept_rank_0(self, listener: socket.socket) -> None:
        """Wait until rank 0 connects, or torchrun ends."""
        listener.settimeout(0.1)
        while self.pipe is None and self.process.poll() is None:
            with suppress(TimeoutError):
                connection, _ = listener.accept()
                self.pipe = Connection(connection.detach())

    def watch(self, process: "subprocess.Popen[bytes]", on_lost: Callable[[], object]) -> None:
        """Call `on_lost` if these ranks end without having been closed."""
        process.wait()
        with self.running:  # a request that is under way reports the cause itself
            if self.ready and process is self.process:
                self.scratch.cleanup()
                on_lost()

    def exchange(self, message: tuple[Plan, Chunk] | str | Callable[..., object] | None = None) -> Any:
        """Send the message, if there is one, and return rank 0's reply. If that is an error, raise it."""
        try:
            if self.pipe is None:
                raise EOFError
            if message is not None:
                self.pipe.send(message)
            reply = self.pipe.recv()
        except (EOFError, OSError):
            with suppress(subprocess.TimeoutExpired):  # the rank that failed may still be writing down why
                self.process.wait(5)
            reply = WorkerLostError("a rank died")
        except BaseException:  # after Ctrl-C nobody knows whose turn it is
            self.close()
            raise
        if isinstance(reply, WorkerLostError):  # rank 0 may only have seen another go
            first_error = Path(self.scratch.name, ERROR_FILE)
            if first_error.exists():
                reply = pickle.loads(first_error.read_bytes())
            self.close()
        if isinstance(reply, Exception):
            raise reply
        return reply

    def preview(self, step: StepReport) -> Tensor:
        if step is not self.current_step:
            raise RequestError("on several ranks, a step's preview() works only while on_step has that step")
        return torch.from_numpy(self.exchange("preview"))

    def show_step(self, on_step: OnStep, step: StepReport) -> None:
        """Pass a step to the caller, and stop the ranks if the caller raises."""
        self.current_step = step
        try:
            on_step(Step(step.number, step.total, step.sigma, partial(self.preview, step), step.chunk, step.chunks))
        except BaseException:
            if self.ready:
                self.exchange("stop")
            raise
        finally:
            self.current_step = None

    def generate_chunk(self, plan: Plan, chunk: Chunk, on_step: OnStep | None) -> Generation:
        with self.running:
            if not self.ready or self.process.poll() is not None:
                self.close()
                self.start()
            reply = self.exchange((plan, chunk))
            while isinstance(reply, StepReport):
                if on_step:
                    self.show_step(on_step, reply)
                reply = self.exchange("go")
        return tree_map_only(np.ndarray, torch.from_numpy, reply)

    def vitals(self) -> Vitals:
        """Pass on what rank 0 last wrote."""
        return pickle.loads(Path(self.scratch.name, VITALS_FILE).read_bytes())

    def on_each_rank(self, function: Callable[[ModelRunner], Result]) -> list[Result]:
        """Pass the call on to `ModelRunner.on_each_rank`."""
        with self.running:
            return self.exchange(function)

    def close(self) -> None:
        self.ready = False
        for end in (self.process.stdin, self.pipe):
            if end:
                end.close()
        try:
            self.process.wait(10)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        self.pipe = None
        self.scratch.cleanup()
