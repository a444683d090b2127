"""Sends 20,000 mixed good and bad requests to the real server around a stand-in model, and looks for leaks.

python -m benchmarks.soak [--requests 20000] [--clients 8]

It exits 1 on a 5xx, a wrong or missing reply, a traceback in the log, growth from the second quarter to the last, or
a complaint from promtool, which must be installed.
"""

import argparse
import json
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import psutil

from benchmarks.load import positive
from benchmarks.soak_mix import MIX, Visitor
from benchmarks.traffic import draw_kind
from tests.helpers import wait_until
from tests.server.stub import Process
from visualgen.client.addresses import exempt_from_proxy

KEY = "the-soak-tests-key"
SAMPLE_SECONDS = 0.25
SHOWN_MISSES = 20
# Huge requests come last, in four rounds of their own. The heap that they leave free would hide a slow leak.
REQUESTS_PER_HUGE_ONE = 100
# What each figure may gain from the second quarter to the last. The first fills the caches and the pools of threads.
MAY_GROW = {"MiB": 16, "threads": 8, "open files": 8}
HUGE_MAY_GROW_MIB = 64  # the server lets that much of ended uploads wait for the garbage collector
MAY_GAIN_SERIES = 4  # a rare status has no series until it is first sent


def measure(process: psutil.Process) -> dict[str, float]:
    return {"MiB": process.memory_info().rss / 2**20, "threads": process.num_threads(), "open files": process.num_fds()}


def read_metrics(server: Process, accept: str) -> str:
    return server.get("/metrics", headers={"Authorization": f"Bearer {KEY}", "Accept": accept}).text


def count_series(server: Process) -> int:
    return sum(not line.startswith("#") for line in read_metrics(server, "text/plain").splitlines())


def visit(port: int, mix: Mapping[str, float], quarter: int, client: int, count: int) -> Visitor:
    """Do actions of the mix until `count` requests have been sent. They are the same in every run."""
    rng = random.Random(f"{quarter} {client}")
    visitor = Visitor(port, KEY, rng)
    while visitor.statuses.total() < count:
        visitor.do(draw_kind(rng, mix))
    visitor.close()
    return visitor


def ask_promtool(metrics: str) -> str:
    """Return "clean", or else promtool's complaints."""
    promtool = shutil.which("promtool") or shutil.which("promtool", path=Path(sys.executable).parent)
    if not promtool:
        return "it is not installed: run .ci/install-tools"
    result = subprocess.run([promtool, "check", "metrics"], input=metrics, capture_output=True, text=True, check=False)
    complaints = (result.stdout + result.stderr).strip()
    return complaints or ("clean" if result.returncode == 0 else f"it ended with {result.returncode}")


def soak(server: Process, count: int, client_count: int) -> dict[str, Any]:
    """Send the requests in four quarters, and take the median of each process's figures in each."""
    processes = {"http": psutil.Process(server.process.pid), "worker": server.worker}
    by_quarter: dict[str, dict[str, list[float]]] = {name: {figure: [] for figure in MAY_GROW} for name in processes}
    series = []
    after_huge = []
    visitors = []
    share = -(-count // (4 * client_count))
    started = time.monotonic()
    with ThreadPoolExecutor(client_count) as pool:
        for quarter in range(4):
            visits = [pool.submit(visit, server.port, MIX, quarter, client, share) for client in range(client_count)]
            samples: list[dict[str, dict[str, float]]] = []
            while wait(visits, SAMPLE_SECONDS).not_done or not samples:
                samples.append({name: measure(process) for name, process in processes.items()})
            for name, figures in by_quarter.items():
                for figure, medians in figures.items():
                    medians.append(round(statistics.median(sample[name][figure] for sample in samples), 1))
            series.append(count_series(server))
            visitors += [each.result() for each in visits]
        share = max(share // REQUESTS_PER_HUGE_ONE, 1)
        for turn in range(4):
            visits = [
                pool.submit(visit, server.port, {"huge": 1}, turn, client, share) for client in range(client_count)
            ]
            visitors += [each.result() for each in visits]
            after_huge.append(round(measure(processes["http"])["MiB"], 1))
    seconds = time.monotonic() - started

    def read_counts() -> dict[str, Any]:
        return json.loads(read_metrics(server, "application/json"))

    wait_until(lambda: not any(map(read_counts().get, ("waiting", "running"))))
    counts = read_counts()
    statuses = sum((visitor.statuses for visitor in visitors), Counter[str]())
    return {
        "requests": statuses.total(),
        "seconds": round(seconds, 1),
        "actions": sum((visitor.actions for visitor in visitors), Counter[str]()),
        "statuses": dict(sorted(statuses.items())),
        "statuses by the server's count": counts["replies_total"],
        "generations": counts["generations_total"],
        "median in each quarter": by_quarter,
        "MiB after each round of huge requests": after_huge,
        "metric series after each quarter": series,
        "promtool": ask_promtool(read_metrics(server, "text/plain")),
        "tracebacks in the log": server.logs.count("Traceback (most recent call last)"),
        "wrong replies": [wrong for visitor in visitors for wrong in visitor.wrong],
    }


def find_misses(report: dict[str, Any]) -> Iterator[str]:
    for status, count in report["statuses by the server's count"].items():
        if status.startswith("5"):  # also those whose client had hung up
            yield f"the server sent {count} replies with {status}"
    if failed := report["generations"].get("failed"):
        yield f"{failed} generations failed"
    if report["wrong replies"]:
        yield f"{len(report['wrong replies'])} replies were wrong or missing"
    if report["tracebacks in the log"]:
        yield f"the log has {report['tracebacks in the log']} tracebacks"
    for process, figures in report["median in each quarter"].items():
        for figure, (_, second, _, last) in figures.items():
            if last - second > MAY_GROW[figure]:
                yield f"the {process} process went from {second:g} to {last:g} {figure}"
    _, second, _, last = report["MiB after each round of huge requests"]
    if last - second > HUGE_MAY_GROW_MIB:
        yield f"with huge requests, the http process went from {second:g} to {last:g} MiB"
    _, second, _, last = report["metric series after each quarter"]
    if last - second > MAY_GAIN_SERIES:
        yield f"the metrics went from {second} to {last} series"
    if report["promtool"] != "clean":
        yield f"promtool: {report['promtool']}"


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=positive, default=20_000)
    parser.add_argument("--clients", type=positive, default=8)
    parser.add_argument("--log", type=Path, help="a file in which to keep the server's log")
    flags = parser.parse_args(arguments)

    exempt_from_proxy("http://127.0.0.1")
    with (
        tempfile.TemporaryDirectory() as folder,
        Process(Path(folder), "--api_key", KEY, model="pocket-4step") as server,
    ):
        try:
            report = soak(server, flags.requests, flags.clients)
        finally:
            if flags.log:
                flags.log.write_text(server.logs)
    misses = list(find_misses(report))
    print(json.dumps(report | {"wrong replies": report["wrong replies"][:SHOWN_MISSES], "misses": misses}, indent=2))
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
