"""The real server around a model that loads at once and fails on command, for tests of all but the model.

Run as a module, it takes `visualgen`'s arguments.
"""

import errno
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import requests
import safetensors.numpy

import visualgen as vg
from tests.helpers import ROOT, wait_until
from visualgen.checkpoint.fingerprint import fingerprint
from visualgen.errors import WorkerLostError
from visualgen.files import write_atomically
from visualgen.media.formats import encode
from visualgen.request.progress import PROGRESS_FILE, Progress, chunks_done
from visualgen.request.receipt import start_receipt
from visualgen.vitals import cpu_vitals

STEP_SECONDS = 0.01


def frames_for(seed, count):
    """Coloured squares that only the seed decides."""
    return np.random.default_rng(seed).integers(256, size=(count, 4, 6, 3), dtype=np.uint8).repeat(16, 1).repeat(16, 2)


def wait_at(prompt, word):
    """If the prompt is `word PATH`, leave PATH.reached, and wait for as long as PATH exists."""
    if prompt.startswith(f"{word} "):
        path = Path(prompt.removeprefix(f"{word} "))
        path.with_name(f"{path.name}.reached").touch()
        wait_until(lambda: not path.exists())


def work_at(prompt):
    """Keep a core busy for as long as the prompt's PATH exists."""
    word, _, path = prompt.partition(" ")
    if word == "compute":
        while Path(path).exists():
            pass
    if word == "compile":
        subprocess.run(["sh", "-c", 'while [ -e "$0" ]; do :; done', path], check=True)


def first_image(reply):
    """Return the first item of the image route's reply."""
    return reply.json()["data"][0]


class Gate:
    """Stops the request with its `prompt` at one stage, `hold` or `encoding`, until it is opened."""

    def __init__(self, stage, path):
        self.path = path
        self.prompt = f"{stage} {path}"
        path.touch()

    def wait_until_reached(self):
        reached = self.path.with_name(f"{self.path.name}.reached")
        wait_until(reached.exists, 30)
        reached.unlink()

    def open(self):
        self.path.unlink(missing_ok=True)


class StubEngine:
    """Stands in for the engine, and fails on command.

    The prompts `crash`, `memory`, `damaged video` and `break the device` do that. `hold PATH` waits in step 2.
    `compute PATH` works there instead, and `compile PATH` has another process work.

    Once the frames are made, `crash encoding`, `fail encoding` and `encoding PATH` do likewise.

    A plan of several chunks keeps only their count. It holds in its third chunk, and there meets the prompts
    `crash in chunk 3` and `fill the disk`. `crash after each chunk` does that.
    """

    def __init__(self, service):
        self.checkpoint = service.checkpoint
        self.fingerprint = fingerprint(service.checkpoint.location)
        self.broken = False

    def take_steps(self, plan, on_step, chunk):
        steps = plan.num_inference_steps
        for number in range(1, steps + 1):
            time.sleep(STEP_SECONDS)
            if number == 2 and chunk == min(plan.chunk_count, 3):
                wait_at(plan.prompt, "hold")
                work_at(plan.prompt)
            on_step(SimpleNamespace(number=(chunk - 1) * steps + number, total=plan.chunk_count * steps))

    def make_chunks(self, plan, on_step, folder):
        for chunk in range(chunks_done(folder) + 1, plan.chunk_count + 1):
            self.take_steps(plan, on_step, chunk)
            if chunk == 3 and plan.prompt == "crash in chunk 3":
                os.kill(os.getpid(), signal.SIGKILL)
            if chunk == 3 and plan.prompt == "fill the disk":
                raise OSError(errno.ENOSPC, "No space left on device")
            progress = Progress(request="", chunks_done=chunk).model_dump_json()
            write_atomically(folder / PROGRESS_FILE, safetensors.numpy.save({}, {"progress": progress}))
            if plan.prompt == "crash after each chunk":
                os.kill(os.getpid(), signal.SIGKILL)

    def generate(self, plan, on_step, *, folder=None):
        if plan.chunk_count > 1:
            self.make_chunks(plan, on_step, folder)
        else:
            self.take_steps(plan, on_step, chunk=1)
        if plan.prompt == "damaged video":
            raise vg.RequestError("frame 70 could not be decoded")
        if plan.prompt == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if plan.prompt == "memory":
            raise MemoryError
        if plan.prompt == "break the device":
            self.broken = True
            raise RuntimeError("a kernel failed")
        frames = frames_for(plan.seed, plan.num_frames)
        if plan.image:
            frames[0] = plan.image.pixels
        return SimpleNamespace(plan=plan, outputs=SimpleNamespace(video=frames, action=None))

    def encode(self, generation, format, embed_receipt, quality=95):
        plan = generation.plan
        frames = generation.outputs.video
        wait_at(plan.prompt, "encoding")
        if plan.prompt == "crash encoding":
            os.kill(os.getpid(), signal.SIGKILL)
        if plan.prompt == "fail encoding":
            raise ValueError("the encoder refused")
        data = encode(frames, format, plan.frame_rate if plan.output_type == "video" else None, quality)
        receipt = start_receipt(plan, self.checkpoint, self.fingerprint)
        receipt.seconds["denoise"] = plan.num_inference_steps * STEP_SECONDS
        return data, receipt.to_json()

    def encode_to_file(self, generation, format, embed_receipt, path):
        data, receipt = self.encode(generation, format, embed_receipt)
        path.write_bytes(data)
        return receipt

    def vitals(self):
        return cpu_vitals()

    def check_device(self, failure):
        if self.broken:
            raise WorkerLostError("the device no longer works")


class Process:
    """A server that a test can kill and start again, on the same port and storage."""

    def __init__(self, storage, *flags, model="pocket", module="tests.server.stub"):
        self.storage = storage
        self.flags = flags
        self.model = model
        self.module = module
        self.port = 0

    def start(self, wait=True):
        flags = ["--port", self.port, "--storage", self.storage, *self.flags, "--tied_to_stdin"]
        arguments = ["serve", self.model, *flags]
        self.process = subprocess.Popen(
            [sys.executable, "-m", self.module, *map(str, arguments)],
            cwd=ROOT,
            stdin=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.lines = []
        self._reader = threading.Thread(target=self.lines.extend, args=(self.process.stderr,), daemon=True)
        self._reader.start()
        if wait:
            wait_until(lambda: "Ready (" in self.logs or not self._reader.is_alive())
            assert self._reader.is_alive(), self.logs
            self.port = int(re.search(r"Listening on \S+:(\d+)", self.logs)[1])
            self.url = f"http://127.0.0.1:{self.port}"
            self.client = vg.Client(self.url)
            wait_until(self.client.health)
        return self

    @property
    def logs(self):
        return "".join(self.lines)

    @property
    def worker(self):
        return psutil.Process(int(re.findall(r"Ready \(worker (\d+)\)", self.logs)[-1]))

    def get(self, route, **options):
        return requests.get(self.url + route, **options)

    def post(self, route, **fields):
        return requests.post(self.url + route, json={"prompt": "a car", "num_inference_steps": 3} | fields)

    def metrics(self):
        return self.get("/metrics").json()

    def media(self):
        """List the jobs that have media in the storage."""
        return sorted(path.name for path in (self.storage / "media").iterdir())

    def files(self):
        return sorted(path.name for path in (self.storage / "files").iterdir())

    def stop(self, number=None):
        """Send a signal, and wait for the end. Without one, stop it at once, as `vg.serve` does."""
        if number:
            self.process.send_signal(number)
        else:
            self.process.stdin.close()
        return self.wait()

    def wait(self):
        self.process.wait(60)
        self.process.stdin.close()
        self._reader.join(60)
        return self.process.returncode

    def __enter__(self):
        return self.start()

    def __exit__(self, *exception):
        self.stop()


if __name__ == "__main__":
    from visualgen.cli import main
    from visualgen.server.run import run_server

    run_server.__kwdefaults__["load"] = StubEngine
    main()
