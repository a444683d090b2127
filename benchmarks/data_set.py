"""How a data set's time grows with its rows, against a stand-in server that answers at once.

python -m benchmarks.data_set [--rows 1000 10000 1000]. Each size is the whole job in a process of its own:
make, score for motion and near-duplicates, reject, make again and export. The stand-in runs in this process.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import visualgen as vg
from tests.dataset.fast_server import FastServer
from tests.dataset.sets import squares
from visualgen.media.formats import encode

DIFFERENT_CLIPS = 256
VECTOR_LENGTH = 816  # as with dinov2-small


class QuickDuplicates(vg.scorers.Duplicates):
    """The shipped comparison, on vectors that take no model: that would add a cost per row, and hide any other."""

    def embed(self, clip: Any) -> np.ndarray:
        vector = np.resize(clip.frames[:, ::8, ::8].astype(np.float32) - 127.5, VECTOR_LENGTH)
        return vector / np.linalg.norm(vector)


class CannedServer(FastServer):
    def make_clip(self, body: dict[str, Any]) -> bytes:
        return canned_clip(body["seed"] % DIFFERENT_CLIPS)


@cache
def canned_clip(number: int) -> bytes:
    return encode(squares(number), "mp4", 12)


def run_job(count: int, url: str) -> dict[str, float]:
    """Time each stage. A few rows go first, so that imports count for neither size."""
    seconds: dict[str, float] = {}
    for size in (20, count):
        with tempfile.TemporaryDirectory() as folder:
            started = time.perf_counter()
            rows = vg.grid("car {number} {time}", number=range(size // 2), time=["by day", "at night"])
            data = vg.batch(rows, Path(folder, "clips"), url=url, scorers=["motion", QuickDuplicates()])
            made = time.perf_counter()
            data.reject(data.table().iloc[::20])
            rejected = time.perf_counter()
            data.export(Path(folder, "export"))
            ended = time.perf_counter()
            if set(data.table()["status"]) != {"done"}:
                raise SystemExit(f"not every row is done: {data}")
        seconds = {"make and score": made - started, "reject": rejected - made, "export": ended - rejected}
    return seconds | {"all": sum(seconds.values()), "MB": psutil.Process().memory_info().rss / 1e6}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 10_000, 1000])
    parser.add_argument("--url", help=argparse.SUPPRESS)  # given to the child
    options = parser.parse_args()
    if options.url:
        print(json.dumps(run_job(options.rows[0], options.url)))
        return

    for number in range(DIFFERENT_CLIPS):
        canned_clip(number)
    totals: dict[int, list[float]] = {}
    for count in options.rows:
        with CannedServer() as server:
            command = [sys.executable, "-m", "benchmarks.data_set", "--rows", str(count), "--url", server.url]
            figures = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        totals.setdefault(count, []).append(figures["all"])
        print(f"{count:,} rows:", ", ".join(f"{name} {value:.1f}" for name, value in figures.items()), flush=True)
    small, large = min(totals), max(totals)
    print(f"{large / small:g}x the rows take {np.mean(totals[large]) / np.mean(totals[small]):.2f}x the time")


if __name__ == "__main__":
    main()
