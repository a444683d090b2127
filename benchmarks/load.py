"""A server under 1,000 mixed requests from 16 clients, and what it adds to a request. Use an idle machine.

python -m benchmarks.load
"""

import base64
import http.client
import json
import random
import statistics
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import requests

import visualgen as vg
from tests.helpers import FIRST_FRAME
from tests.server.stub import Process, first_image

REQUESTS = 1000
CLIENTS = 16
SEEDS = 20
MIX = {"image": 40, "clip": 12, "job": 13, "bad": 20, "hang up": 8, "delete": 7}
IMAGES = "/v1/images/generations"
SYNC = "/v1/videos/sync"
JOBS = "/v1/videos"
FRAME = base64.b64encode(FIRST_FRAME.read_bytes()).decode()
BAD_FIELDS = (
    {"guidance_scale": 6},
    {"size": "4096x4096"},
    {"sede": 1},
    {"input_reference": FRAME[:400]},
    {"prompt": "a decapitated man"},
    {"prompt": "a car " * 20_000},
)


def image_request(seed: int) -> dict[str, Any]:
    return {"prompt": "a red car", "seed": seed}


def clip_request(seed: int) -> dict[str, Any]:
    return {"prompt": "the car jumps", "seed": seed, "num_frames": 5, "input_reference": FRAME}


def submit(url: str, seed: int) -> str:
    return requests.post(url + JOBS, json=clip_request(seed)).json()["id"]


def fetch_file(url: str, kind: str, seed: int) -> bytes:
    """Ask for an image, a clip or a job, and return its file."""
    if kind == "image":
        reply = requests.post(url + IMAGES, json=image_request(seed))
        return requests.get(first_image(reply)["url"]).content
    if kind == "clip":
        return requests.post(url + SYNC, json=clip_request(seed)).content
    return vg.Client(url).job(submit(url, seed)).result().data


def act(server: Process, expected: dict[tuple[str, int], bytes], number: int) -> str:
    """Do the action of the mix that `number` draws, and return its name. `expected` has each seed's files."""
    rng = random.Random(number)
    url = server.url
    (kind,) = rng.choices(list(MIX), list(MIX.values()))
    seed = rng.randrange(SEEDS)
    right = True
    if kind == "bad":
        reply = requests.post(url + rng.choice([SYNC, JOBS]), json=clip_request(seed) | rng.choice(BAD_FIELDS))
        right = reply.status_code in (400, 422)
    elif kind == "hang up":
        connection = http.client.HTTPConnection("127.0.0.1", server.port)
        connection.request("POST", SYNC, json.dumps(clip_request(seed)), {"content-type": "application/json"})
        time.sleep(rng.uniform(0, 4))
        connection.close()
    elif kind == "delete":
        job = f"{url}{JOBS}/{submit(url, seed)}"
        time.sleep(rng.uniform(0, 4))
        right = requests.delete(job).ok and requests.get(job).status_code == 404
    else:
        right = fetch_file(url, kind, seed) == expected["image" if kind == "image" else "clip", seed]
    return kind if right else f"{kind}: WRONG"


def under_load(server: Process) -> dict[str, Any]:
    """Send the whole mix, and meanwhile watch /health and the memory of both processes."""
    expected = {(kind, seed): fetch_file(server.url, kind, seed) for kind in ("image", "clip") for seed in range(SEEDS)}
    processes = {"http": psutil.Process(server.process.pid), "worker": server.worker}
    done = threading.Event()
    waits: list[float] = []
    memory: dict[str, list[int]] = {name: [] for name in processes}

    def watch() -> None:
        while not done.wait(0.05):
            started = time.perf_counter()
            server.get("/health").raise_for_status()
            waits.append(1000 * (time.perf_counter() - started))
            for name, process in processes.items():
                memory[name].append(process.memory_info().rss >> 20)

    with ThreadPoolExecutor(1) as pool, ThreadPoolExecutor(CLIENTS) as clients:
        watching = pool.submit(watch)
        try:
            outcomes = Counter(clients.map(lambda number: act(server, expected, number), range(REQUESTS)))
        finally:
            done.set()
        watching.result()
    quarter = len(waits) // 4
    figures = server.metrics()
    return {
        "outcomes": outcomes,
        "replies": figures["replies_total"],
        "generations": figures["generations_total"],
        "jobs kept": Counter(job.status for job in server.client.jobs()),
        "health ms": {
            "p50": statistics.median(waits),
            "p99": statistics.quantiles(waits, n=100)[98],
            "max": max(waits),
        },
        "median MiB in each quarter": {
            name: [statistics.median(sizes[n * quarter : (n + 1) * quarter]) for n in range(4)]
            for name, sizes in memory.items()
        },
    }


def added_ms(server: Process, route: str, body: dict[str, Any]) -> float:
    """Time a request's round trip, less the worker's own time for generating, checking and encoding."""
    added = []
    with requests.Session() as session:
        for _ in range(50):
            started = time.perf_counter()
            reply = session.post(server.url + route, json=body)
            total = time.perf_counter() - started
            seconds = session.get(f"{server.url}/v1/receipts/{reply.headers['x-receipt-id']}").json()["seconds"]
            added.append(1000 * (total - seconds["generation"] - seconds["output_check"] - seconds["write_file"]))
    return statistics.median(added)


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        Process(Path(folder), model="pocket-4step", module="visualgen") as server,
    ):
        added = {"image": added_ms(server, IMAGES, image_request(0)), "clip": added_ms(server, SYNC, clip_request(0))}
        print(json.dumps({"added ms": added, **under_load(server)}, indent=2))


if __name__ == "__main__":
    main()
