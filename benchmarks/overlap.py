"""What a server gains by denoising the next clip while it checks, encodes and stores the last. Use an idle machine.

python -m benchmarks.overlap

A wait stands in for the GPU, which likewise leaves the CPU free. The output check, x264 and the disk are real.
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from tests.helpers import FIRST_FRAME
from tests.server.stub import Process
from visualgen import cli
from visualgen.engine.executor import Executor, Generation
from visualgen.models.outputs import OnStep, Outputs
from visualgen.request.chunk import Chunk
from visualgen.request.plan import Plan
from visualgen.request.receipt import start_receipt
from visualgen.request.service import Service
from visualgen.server.run import run_server

WIDTH = 1280
HEIGHT = 720
FRAMES = 49
DEVICE_SECONDS = 6
CLIPS = 8


class WaitingExecutor(Executor):
    """Waits as long as a device would work, and returns the same pan across a grainy picture for every request."""

    device = "cpu"

    def __init__(self, service: Service) -> None:
        self.checkpoint = service.checkpoint
        self.fingerprint = service.fingerprint()
        picture = np.asarray(Image.open(FIRST_FRAME).convert("RGB").resize((WIDTH, HEIGHT)))
        grainy = (picture + np.random.default_rng(0).normal(0, 4, picture.shape)).clip(0, 255).astype(np.uint8)
        self.frames = torch.from_numpy(np.stack([np.roll(grainy, 3 * index, axis=1) for index in range(FRAMES)]))

    def generate_chunk(self, plan: Plan, chunk: Chunk, on_step: OnStep | None) -> Generation:
        time.sleep(DEVICE_SECONDS)
        return Generation(Outputs(self.frames), start_receipt(plan, self.checkpoint, self.fingerprint))

    def close(self) -> None:
        """There are no other ranks."""


def time_clips(server: Process, *, queued: bool) -> dict[str, float]:
    """Submit the jobs all at once, or each when the last has finished, which leaves nothing to overlap."""
    busy_before = server.get("/metrics").json()["busy_seconds_total"]
    jobs = []
    for _ in range(CLIPS):
        jobs.append(server.client.submit("a car"))
        if not queued:
            jobs[-1].result()
    stages = [job.result().receipt["seconds"] for job in jobs]
    each = (server.get("/metrics").json()["busy_seconds_total"] - busy_before) / CLIPS  # without the client's polling
    return {
        "seconds a clip": round(each, 2),
        "seconds of checking and encoding": round(
            statistics.mean(stage["output_check"] + stage["write_file"] for stage in stages), 2
        ),
        "share of the time that the device works": round(DEVICE_SECONDS / each, 2),
    }


def serve() -> None:
    """Run `visualgen serve` around the waiting executor."""
    run_server.__kwdefaults__["load"] = WaitingExecutor
    cli.main()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, Process(Path(folder), module="benchmarks.overlap") as server:
        figures = {"one at a time": time_clips(server, queued=False), "queued": time_clips(server, queued=True)}
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    if sys.argv[1:2] == ["serve"]:  # as `Process` starts it
        serve()
    else:
        main()
