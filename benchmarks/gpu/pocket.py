"""The tests in tests/gpu: the pocket models and the kernels' small checks. Nothing is timed, so they run together."""

import os
import sys

import pytest

from benchmarks.gpu.part import Part

MOST_PROCESSES = 8
CORES_EACH = 2


class Recorder:
    """A pytest plugin that saves each test as a check."""

    def __init__(self, part: Part) -> None:
        self.part = part

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.part.save(nodeid, "unfinished", {})

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.passed and report.when != "call":
            return
        figures = {"seconds": round(report.duration, 1), **dict(report.user_properties)}
        if not report.passed:
            figures["error" if report.failed else "reason"] = report.longreprtext[-2000:]
        self.part.save(report.nodeid, report.outcome, figures)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.part.save(report.nodeid, "failed", {"error": report.longreprtext[-2000:]})


def run(part: Part) -> None:
    """Run tests/gpu, and exit with pytest's code."""
    # Most of the time goes on compiling, which takes cores and leaves the GPU idle.
    processes = min(max((os.cpu_count() or 1) // CORES_EACH, 1), MOST_PROCESSES) if part.device == "cuda" else 0
    os.environ.setdefault("OMP_NUM_THREADS", str(CORES_EACH))
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # or each process starts one more for every core
    options = [
        "-q",
        "--tb=short",
        f"--numprocesses={processes}",
        "--dist=worksteal",
        f"--basetemp={part.scratch}/tests",
    ]
    sys.exit(pytest.main(["tests/gpu", *options], [Recorder(part)]))
