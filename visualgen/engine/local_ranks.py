"""Ranks on this machine, under a torchrun of our own, which ends them all if one dies. rank.py is the other side."""

import logging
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
from typing import Any

import torch
from torch import Tensor

from visualgen.engine.maker import Maker
from visualgen.errors import RequestError, WorkerLostError
from visualgen.models.step import OnStep, Step
from visualgen.request.plan import Plan
from visualgen.request.receipt import ReceiptJson
from visualgen.request.service import Service

ORDERS, SOCKET, ERROR = "orders.pickle", "socket", "error.pickle"  # in a folder that only this user can read


def torchrun(ranks: int, folder: Path, module: str, stderr: int | None = None) -> "subprocess.Popen[bytes]":
    """The ranks watch its stdin, and end when that closes: even if this process is killed."""
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", f"--log-dir={folder}"]
    defaults = {
        "OMP_NUM_THREADS": str(max(torch.get_num_threads() // ranks, 1)),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "PYTHONSAFEPATH": "1",  # a torch.py in the working directory must not stand in for torch
    }
    command = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *meeting, "-m", module]
    return subprocess.Popen(
        [sys.executable, *command, str(folder)],
        stdin=subprocess.PIPE,
        stderr=stderr,
        env=defaults | os.environ,
        start_new_session=True,
    )


class LocalRanks(Maker):
    device = "cpu"  # the ranks hold the GPUs, and rank 0 checks its own

    def __init__(self, service: Service, warm_up: bool, on_lost: Callable[[], object] | None) -> None:
        self.service, self.warm_up, self.on_lost = service, warm_up, on_lost
        self.running = threading.Lock()
        self.current_step: object = None
        self.start()

    def start(self) -> None:
        self.scratch, self.pipe, self.ready = tempfile.TemporaryDirectory(prefix="visualgen-"), None, False
        folder, level = Path(self.scratch.name), logging.getLogger("visualgen").getEffectiveLevel()
        (folder / ORDERS).write_bytes(pickle.dumps((self.service, self.warm_up, level)))
        with socket.create_server(str(folder / SOCKET), family=socket.AF_UNIX) as listener:
            self.process = torchrun(self.service.args.parallel_config.ranks, folder, "visualgen.engine.rank")
            try:
                listener.settimeout(0.1)
                while self.pipe is None and self.process.poll() is None:
                    with suppress(TimeoutError):
                        self.pipe = Connection(listener.accept()[0].detach())
                self.fingerprint = self.exchange()
            except BaseException:
                self.close()
                raise
        self.ready = True
        if self.on_lost:
            threading.Thread(target=self.watch, args=(self.process, self.on_lost), daemon=True).start()

    def watch(self, process: "subprocess.Popen[bytes]", on_lost: Callable[[], object]) -> None:
        process.wait()
        with self.running:  # a request that is under way reports the cause itself
            if self.ready and process is self.process:
                self.scratch.cleanup()
                on_lost()

    def exchange(self, *message: Any) -> Any:
        """Send the message, if there is one, and return rank 0's reply."""
        try:
            if self.pipe is None:
                raise EOFError
            if message:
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
            left = Path(self.scratch.name, ERROR)
            reply = pickle.loads(left.read_bytes()) if left.exists() else reply
            self.close()
        if isinstance(reply, Exception):
            raise reply
        return reply

    def preview(self, step: object) -> Tensor:
        if step is not self.current_step:
            raise RequestError("on several ranks, a step's preview() works only while on_step has that step")
        return torch.from_numpy(self.exchange("preview"))

    def show_step(self, on_step: OnStep, number: int, total: int, sigma: float) -> None:
        self.current_step = step = object()
        try:
            on_step(Step(number, total, sigma, partial(self.preview, step)))
        except BaseException:
            if self.ready:
                self.exchange("stop")
            raise
        finally:
            self.current_step = None

    def make_frames(self, plan: Plan, on_step: OnStep | None = None) -> tuple[Tensor, ReceiptJson]:
        with self.running:
            if not self.ready or self.process.poll() is not None:
                self.close()
                self.start()
            kind, *content = self.exchange("run", plan)
            while kind == "step":
                if on_step:
                    self.show_step(on_step, *content)
                kind, *content = self.exchange("go")
        return torch.from_numpy(content[0]), content[1]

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
