"""Restarts a server under steady load, by SIGTERM or by kill -9, and counts what was lost or made twice.

python -m benchmarks.restarts sigterm 20 --model pocket-4step
python -m benchmarks.restarts kill 200

Without --model the server runs the tests' stand-in, which loads at once. It exits 1 if it finds a fault.
"""

import argparse
import contextlib
import itertools
import json
import random
import re
import signal
import sqlite3
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import requests

from tests.server.stub import Process

PROMPT = "a red car drives right"
SEEDS = 5  # few, so that each one's clip can be made beforehand
PAUSE_SECONDS = 0.05
JOB_PAUSE_SECONDS = 0.25  # slower than the server makes them, so that the queue does not fill


def clip_request(number: int) -> dict[str, Any]:
    return {"prompt": PROMPT, "seed": number % SEEDS, "num_frames": 5, "num_inference_steps": 4, "format": "avi"}


class Load:
    """Callers that send until they are told to stop, with plain `requests` or with our client."""

    def __init__(self, server: Process) -> None:
        self.url = server.url
        self.client = server.client
        self.expected = [self.post("/v1/videos/sync", seed).content for seed in range(SEEDS)]
        self.stopped = threading.Event()
        self.numbers = itertools.count()
        self.outcomes: list[str] = []
        self.jobs: dict[str, int] = {}  # each accepted job's number, by its id
        self.unanswered: list[int] = []  # the numbers of requests whose connection was refused or closed

    def post(self, route: str, number: int) -> requests.Response:
        headers = {"Idempotency-Key": f"job-{number}", "X-Request-Id": f"caller-{number}"}
        return requests.post(self.url + route, json=clip_request(number), headers=headers, timeout=120)

    def send_requests(self) -> None:
        """Ask for clips, and never try one again."""
        while not self.stopped.is_set():
            number = next(self.numbers)
            try:
                reply = self.post("/v1/videos/sync", number)
            except requests.ConnectionError:
                self.unanswered.append(number)
                time.sleep(PAUSE_SECONDS)
                continue
            if reply.status_code == 503 and "takes no new work" in reply.text:
                self.outcomes.append("refused while draining")
                time.sleep(PAUSE_SECONDS)
            else:
                self.outcomes.append("made" if reply.content == self.expected[number % SEEDS] else "FAILED")

    def call_client(self) -> None:
        """Ask for clips through our client, which waits for the next server by itself."""
        while not self.stopped.is_set():
            number = next(self.numbers)
            clip = self.client.video(**clip_request(number))
            self.outcomes.append("made for vg.Client" if clip.data == self.expected[number % SEEDS] else "FAILED")

    def send_jobs(self) -> None:
        """Send each job, with its key, until a server has accepted it."""
        while not self.stopped.wait(JOB_PAUSE_SECONDS):
            number = next(self.numbers)
            while not self.try_job(number):
                time.sleep(PAUSE_SECONDS)

    def try_job(self, number: int) -> bool:
        try:
            reply = self.post("/v1/videos", number)
        except (requests.ConnectionError, requests.exceptions.ChunkedEncodingError):
            return False
        if reply.status_code in (429, 503):
            return False
        self.jobs[reply.json()["id"]] = number
        if "idempotent-replayed" in reply.headers:
            self.outcomes.append("a job's reply was lost, and its key found it")
        return True


def restart_under_load(server: Process, number: signal.Signals, restarts: int) -> dict[str, Any]:
    """Return what happened. Every count under `faults` should be 0."""
    rng = random.Random(0)
    load = Load(server)
    callers = [load.send_jobs] * 2
    if number == signal.SIGTERM:  # a kill is bound to fail a synchronous request
        callers += [load.send_requests, load.send_requests, load.call_client]
    logs = ""
    exit_codes = []
    with ThreadPoolExecutor(len(callers)) as pool:
        calling = [pool.submit(caller) for caller in callers]
        try:
            for _ in range(restarts):
                time.sleep(rng.uniform(0.1, 1))
                exit_codes.append(server.stop(number))
                logs += server.logs
                server.start()
        finally:
            load.stopped.set()
        for caller in calling:
            caller.result()

    clips = {job.id: job.result().data for job in server.client.jobs()}
    server.stop()
    logs += server.logs
    with contextlib.closing(sqlite3.connect(server.storage / "jobs.sqlite3")) as database:
        (started_again,) = database.execute("SELECT count(*) FROM jobs WHERE starts > 1").fetchone()
    completions = Counter(re.findall(r"Job (\w+) completed", logs))
    faults = {
        "requests that failed": load.outcomes.count("FAILED"),
        "jobs lost or wrong": sum(clips.get(id) != load.expected[n % SEEDS] for id, n in load.jobs.items()),
        "jobs that no caller knows of": len(clips.keys() - load.jobs.keys()),
        "jobs completed twice": sum(count > 1 for count in completions.values()),
        "stray files": len(server.files()) - len(clips) + len(server.media()),
        "tracebacks": logs.count("Traceback"),
    }
    if number == signal.SIGTERM:
        seen = {int(found) for found in re.findall(r"\[caller-(\d+)\]", logs)}
        faults["requests that the server saw and did not answer"] = len(seen & set(load.unanswered))
        faults["generations cut short"] = logs.count("Generation stopped")
        faults["jobs started twice"] = started_again
        faults["exit codes other than 0"] = sum(map(bool, exit_codes))
    return {
        "outcomes": Counter(load.outcomes),
        "connections refused": len(load.unanswered),
        "jobs": len(load.jobs),
        "jobs that were interrupted and started again": started_again,
        "faults": faults,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("how", choices=("sigterm", "kill"))
    parser.add_argument("restarts", type=int)
    parser.add_argument("--model", help="A real model, such as pocket-4step")
    arguments = parser.parse_args()
    number = signal.SIGTERM if arguments.how == "sigterm" else signal.SIGKILL
    real = {"model": arguments.model, "module": "visualgen"} if arguments.model else {}
    with tempfile.TemporaryDirectory() as folder, Process(Path(folder), "--no_embed_receipt", **real) as server:
        report = restart_under_load(server, number, arguments.restarts)
    print(json.dumps(report, indent=2))
    sys.exit(any(report["faults"].values()))


if __name__ == "__main__":
    main()
