"""One part's process: what its `run` is given, and how its checks reach the results."""

import importlib
import json
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu.results import Results
from benchmarks.gpu.sizes import SIZES


class Part:
    def __init__(self, name: str, results: Results, scratch: Path) -> None:
        document = results.read()
        self.name = name
        self.results = results
        self.scratch = scratch
        self.device: str = document["machine"]["device"]
        self.size = SIZES[document["size"]]

    def clock(self) -> float:
        """Read the time once the device has finished its work."""
        if self.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def save(self, check: str, outcome: str, figures: dict[str, Any]) -> None:
        self.results.save_check(self.name, check, outcome, figures)

    @contextmanager
    def check(self, name: str) -> Iterator[dict[str, Any]]:
        """Yield a dict for the check's figures. An error fails this check, keeps its figures, and stops no other."""
        figures: dict[str, Any] = {}
        self.save(name, "unfinished", figures)
        try:
            yield figures
            outcome = "passed"
        except Exception as error:
            traceback.print_exc()
            figures["error"] = f"{type(error).__name__}: {error}"
            outcome = "failed"
        self.save(name, outcome, figures)
        print(f"{outcome}: {name}: {json.dumps(figures)}")


if __name__ == "__main__":
    name, results_path, scratch = sys.argv[1:]
    part = Part(name, Results(Path(results_path)), Path(scratch))
    try:
        if part.device == "cuda" and not torch.cuda.is_available():  # or some tests would pass on the CPU
            raise RuntimeError("the GPU has gone since the run began")
        importlib.import_module(f"benchmarks.gpu.{name}").run(part)
    except Exception as error:
        part.save("set-up", "failed", {"error": f"{type(error).__name__}: {error}"})
        raise
