"""How the time and the peak memory of `client.extend` follow a clip's length. Use an idle Linux machine.

python -m benchmarks.long_clip

The model is small, with random weights, so that the frames are most of what could grow. Each length gets a new server.
"""

import argparse
import re
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

import visualgen as vg
from tests.helpers import QUICK
from tests.modes.oracles import clip, save_omni

WIDTH = 320
HEIGHT = 192
FRAME_RATE = 24
FIELDS = {"seed": 0, "fps": FRAME_RATE, "num_inference_steps": 4, "extra_params": {"num_video_frames_per_chunk": 53}}


class Run(NamedTuple):
    seconds: float
    worker_bytes: int
    http_bytes: int


def peak_bytes(process: psutil.Process) -> int:
    """Read the most memory that a process has held, mapped files included."""
    found = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())
    assert found
    return 1024 * int(found[1])


def extend(model: Path, seconds: float) -> Run:
    source = clip(5, WIDTH, HEIGHT)
    with vg.serve(model, config=QUICK) as server:
        client = vg.Client(server.url)
        client.extend(source, "a red car", seconds=0.2, sound=True, **FIELDS)  # loads the sound's decoder
        started = time.perf_counter()
        client.extend(source, "a red car", seconds=seconds, sound=True, **FIELDS)
        taken = time.perf_counter() - started
        (http,) = [child for child in psutil.Process().children() if "serve" in child.cmdline()]
        return Run(taken, max(map(peak_bytes, http.children())), peak_bytes(http))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=6, help="of the shorter clip")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    lengths = (options.seconds, 10 * options.seconds)
    with tempfile.TemporaryDirectory() as folder:
        model = save_omni(Path(folder), distilled=True)
        rounds = [[extend(model, seconds) for seconds in lengths] for _ in range(options.rounds)]

    medians = [Run(*map(statistics.median, zip(*runs, strict=True))) for runs in zip(*rounds, strict=True)]
    for seconds, run in zip(lengths, medians, strict=True):
        frames = seconds * FRAME_RATE * WIDTH * HEIGHT * 3
        print(
            f"{seconds:g} s of video ({frames / 1e6:.0f} MB of frames): {run.seconds:.1f} s, "
            f"worker {run.worker_bytes / 1e6:.0f} MB, HTTP process {run.http_bytes / 1e6:.0f} MB"
        )
    short, long = medians
    print("ratios:", ", ".join(f"{name} {getattr(long, name) / getattr(short, name):.2f}x" for name in Run._fields))
    print("time in each round:", ", ".join(f"{long.seconds / short.seconds:.2f}x" for short, long in rounds))


if __name__ == "__main__":
    main()
