"""What torchrun runs for a `TorchrunExecutor`. Rank 0 takes requests from that object, and the others from rank 0."""

import logging
import os
import pickle
import shutil
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Client, Connection
from pathlib import Path

from torch import Tensor
from torch.utils._pytree import tree_map_only

from visualgen.engine.runner import ModelRunner, as_out_of_memory
from visualgen.engine.start import start_rank
from visualgen.engine.torchrun import ARGUMENTS_FILE, ERROR_FILE, SOCKET_FILE, VITALS_FILE, StepReport
from visualgen.errors import VisualGenError, WorkerLostError
from visualgen.files import write_atomically
from visualgen.logs import log_to_stderr
from visualgen.models.outputs import Step

VITALS_SECONDS = 0.25


class StopRequested(Exception):
    pass


def exit_with_owner(folder: Path) -> None:
    """Wait for the process that started the ranks to close their stdin, and then exit."""
    while os.read(sys.stdin.fileno(), 4096):
        pass
    shutil.rmtree(folder, ignore_errors=True)  # an owner that was killed could not tidy up
    os._exit(0)


def report_vitals(runner: ModelRunner, folder: Path) -> None:
    """Keep writing rank 0's vitals for the owner. The pipe will not do, as its two ends take turns."""
    written = None
    while True:
        with suppress(OSError, RuntimeError):  # a broken disk or GPU is for a request to report
            vitals = runner.vitals()
            if vitals != written:
                partial = folder / f"{VITALS_FILE}.partial"
                partial.write_bytes(pickle.dumps(vitals))
                partial.replace(folder / VITALS_FILE)
                written = vitals
        time.sleep(VITALS_SECONDS)


def serve(runner: ModelRunner, pipe: Connection) -> None:
    """Answer the owner's messages, for as long as this process lives."""

    def on_step(step: Step) -> None:
        pipe.send(StepReport(step.number, step.total, step.sigma, step.chunk, step.chunks))
        while (answer := pipe.recv()) == "preview":
            try:
                pipe.send(step.preview().numpy())
            except (VisualGenError, RuntimeError, MemoryError) as error:
                pipe.send(as_out_of_memory(error) or error)
        if answer == "stop":
            raise StopRequested

    pipe.send(runner.fingerprint)
    while True:
        message = pipe.recv()
        if callable(message):
            pipe.send(runner.on_each_rank(message))
            continue
        plan, chunk = message
        try:
            pipe.send(tree_map_only(Tensor, Tensor.numpy, runner.generate_chunk(plan, chunk, on_step)))
        except StopRequested:
            pipe.send("stopped")
        except VisualGenError as error:
            runner.check_device(error)
            pipe.send(error)


def main(folder: Path) -> None:
    """Load the model and serve. On an error, leave it in `folder` for the owner, and exit at once."""
    watcher = threading.Thread(target=exit_with_owner, args=(folder,), daemon=True)
    watcher.start()
    try:
        service, warm_up, log_setup = pickle.loads((folder / ARGUMENTS_FILE).read_bytes())
        is_rank_0 = service.torchrun_rank == 0
        log_to_stderr(log_setup.level if is_rank_0 else logging.ERROR, log_setup.format)
        pipe = Client(str(folder / SOCKET_FILE)) if is_rank_0 else None
        runner = start_rank(service, warm_up)
        assert pipe
        threading.Thread(target=report_vitals, args=(runner, folder), daemon=True).start()
        serve(runner, pipe)
    except Exception as error:
        watcher.join(1)  # if the owner is closing, this is no failure
        known = error if isinstance(error, VisualGenError) else WorkerLostError(f"a rank failed: {error!r}")
        if not (folder / ERROR_FILE).exists():
            write_atomically(folder / ERROR_FILE, pickle.dumps(known))
        if isinstance(known, WorkerLostError):
            logging.getLogger("visualgen").exception("Rank %s failed", os.environ["RANK"])
        os._exit(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
