"""The parts, their shares of the time, and the processes that they run in. This process never touches the GPU."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from benchmarks.gpu.results import Results

ROOT = Path(__file__).resolve().parents[2]
# Each is a module here with a `run(part)`. The seconds are over twice an H100's, and serve as shares of the time.
SECONDS = {"kernels": 90, "pocket": 130, "blocks": 110, "nano": 100, "super_fp8": 110}


def time_limit(names: list[str], seconds_left: float) -> float:
    """Return the seconds that the first of these parts may take: all that the others can spare, or its share."""
    planned = sum(SECONDS[name] for name in names)
    own = SECONDS[names[0]]
    return max(seconds_left - (planned - own), seconds_left * own / planned, 0)


class Launcher:
    """Starts Python with the clone and `packages` on its path, so that nothing needs to be installed."""

    def __init__(self, packages: Path, *, hide_gpus: bool) -> None:
        paths = [str(ROOT), str(packages), os.environ.get("PYTHONPATH")]
        self.environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "PYTHONUNBUFFERED": "1",
            "HF_HUB_OFFLINE": "1",
        }
        if hide_gpus:
            self.environment["CUDA_VISIBLE_DEVICES"] = ""

    def output_of(self, module: str) -> bytes:
        return subprocess.check_output([sys.executable, "-m", module], cwd=ROOT, env=self.environment, timeout=120)

    def run_part(self, name: str, limit: float, results: Results) -> None:
        """Run a part in a process of its own, and end that after `limit` seconds."""
        on_gpu = results.read()["machine"]["device"] == "cuda"
        environment = self.environment | {"TRITON_INTERPRET": "0" if on_gpu else "1"}
        started = time.monotonic()
        results.start_part(name)
        with tempfile.TemporaryDirectory(prefix="visualgen-") as scratch:
            command = [sys.executable, "-m", "benchmarks.gpu.part", name, results.path, scratch]
            process = subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True)
            try:
                exit_code = process.wait(limit)
            except subprocess.TimeoutExpired:
                exit_code = None
            finally:
                with suppress(ProcessLookupError):  # its children too, which could keep the GPU
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        results.end_part(name, exit_code, time.monotonic() - started)
