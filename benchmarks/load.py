"""Puts a server under load. Use an idle machine.

python -m benchmarks.load
python -m benchmarks.load --url http://gpu-box:8000 --mix clip=3,job=1 --requests 40 --clients 4

Without a URL it starts our server, sends it good and bad requests, checks every result, and finds what the server adds
to a request. With one, it reports that server's throughput, latencies and errors.
"""

import argparse
import http.client
import json
import math
import random
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import requests

import visualgen as vg
from benchmarks.timing import KINDS, Workload, time_server
from benchmarks.traffic import BAD_FIELDS, clip_request, draw_kind, image_request
from tests.server.stub import Process, first_image
from visualgen.client.addresses import exempt_from_proxy
from visualgen.client.bodies import image_bytes
from visualgen.client.transport import IMAGES, JOBS, SYNC, Transport
from visualgen.errors import quote, shorten

REQUESTS = 1000
CLIENTS = 16
SEEDS = 20
MIX = {"image": 40, "clip": 12, "job": 13, "bad": 20, "hang up": 8, "delete": 7}
URL_REQUESTS = 20  # few, as a real model may take minutes for each
URL_CLIENTS = 2
URL_MIX = {"clip": 1.0}
URL_PROMPT = "the red car drives right"
FOR_A_URL = ("prompt", "size", "num_frames", "num_inference_steps", "image", "timeout")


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


def act(server: Process, expected: dict[tuple[str, int], bytes], mix: Mapping[str, float], number: int) -> str:
    """Do the action of the mix that `number` draws, and return its name. `expected` has each seed's files."""
    rng = random.Random(number)
    url = server.url
    kind = draw_kind(rng, mix)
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


def under_load(server: Process, mix: Mapping[str, float], count: int, client_count: int) -> dict[str, Any]:
    """Send the whole mix, and meanwhile watch /health and the memory of both processes."""
    expected = {(kind, seed): fetch_file(server.url, kind, seed) for kind in ("image", "clip") for seed in range(SEEDS)}
    processes = {"http": psutil.Process(server.process.pid), "worker": server.worker}
    done = threading.Event()
    waits: list[float] = []
    memory: dict[str, list[int]] = {name: [] for name in processes}

    def watch() -> None:
        while not done.wait(0.05) or len(waits) < 4:  # one for each quarter, however short the run
            started = time.perf_counter()
            server.get("/health").raise_for_status()
            waits.append(1000 * (time.perf_counter() - started))
            for name, process in processes.items():
                memory[name].append(process.memory_info().rss >> 20)

    with ThreadPoolExecutor(1) as pool, ThreadPoolExecutor(client_count) as clients:
        watching = pool.submit(watch)
        try:
            outcomes = Counter(clients.map(lambda number: act(server, expected, mix, number), range(count)))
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


def load_own_server(mix: Mapping[str, float], count: int, client_count: int) -> dict[str, Any]:
    with (
        tempfile.TemporaryDirectory() as folder,
        Process(Path(folder), model="pocket-4step", module="visualgen") as server,
    ):
        exempt_from_proxy(server.url)
        added = {"image": added_ms(server, IMAGES, image_request(0)), "clip": added_ms(server, SYNC, clip_request(0))}
        return {"added ms": added, **under_load(server, mix, count, client_count)}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"it must be 1 or more (got {text})")
    return int(text)


def read_mix(text: str) -> dict[str, float]:
    """Read weights such as `image=3,clip=1`. A kind alone has the weight 1."""
    mix = {}
    for item in text.split(","):
        kind, _, weight = item.partition("=")
        try:
            mix[kind.strip()] = float(weight or 1)
        except ValueError:
            raise argparse.ArgumentTypeError(f"it must look like image=3,clip=1 (got {quote(text)})") from None
    if not all(0 <= weight < math.inf for weight in mix.values()) or not any(mix.values()):
        raise argparse.ArgumentTypeError(f"weights must be 0 or more, and one above 0 (got {quote(text)})")
    return {kind: weight for kind, weight in mix.items() if weight}


def read_flags(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--url", help="a running server, ours or trtllm-serve. Its key is read from VISUALGEN_API_KEY")
    parser.add_argument("--requests", type=positive, help=f"{REQUESTS} by default, and {URL_REQUESTS} with a URL")
    parser.add_argument("--clients", type=positive, help=f"{CLIENTS} by default, and {URL_CLIENTS} with a URL")
    parser.add_argument("--mix", type=read_mix, help="weights, such as image=3,clip=1,job=1. With a URL: clip")
    group = parser.add_argument_group("with a URL (a field that is left out takes the model's default)")
    group.add_argument("--prompt")
    group.add_argument("--size", help="WxH")
    group.add_argument("--num_frames", "--frames", type=positive)
    group.add_argument("--num_inference_steps", "--steps", type=positive)
    group.add_argument("--image", type=Path, help="the first frame of each clip")
    group.add_argument("--timeout", type=positive, help="seconds for one request. By default there is no limit")
    flags = parser.parse_args(arguments)

    has_url = flags.url is not None
    kinds = KINDS if has_url else MIX
    if unknown := [kind for kind in flags.mix or () if kind not in kinds]:
        parser.error(f"--mix: the kinds are {', '.join(kinds)} (got {quote(unknown[0])})")
    if not has_url and (given := [f"--{name}" for name in FOR_A_URL if getattr(flags, name) is not None]):
        parser.error(f"only with --url: {', '.join(given)}")
    if list(flags.mix or ()) == ["image"] and (flags.num_frames or flags.image):
        parser.error("--num_frames and --image are for clips, and --mix has none")
    return flags


def main(arguments: list[str] | None = None) -> int:
    """Print the report, as JSON. Return 1 if any request went wrong."""
    flags = read_flags(arguments)
    if flags.url is None:
        report = load_own_server(flags.mix or MIX, flags.requests or REQUESTS, flags.clients or CLIENTS)
        print(json.dumps(report, indent=2))
        return int(any(outcome not in MIX for outcome in report["outcomes"]))
    try:
        workload = Workload(
            prompt=URL_PROMPT if flags.prompt is None else flags.prompt,
            size=flags.size,
            num_frames=flags.num_frames,
            num_inference_steps=flags.num_inference_steps,
            image=image_bytes(flags.image) if flags.image else None,
        )
        transport = Transport(flags.url, None, flags.timeout)
        count = flags.requests or URL_REQUESTS
        report = time_server(transport, workload, flags.mix or URL_MIX, count, flags.clients or URL_CLIENTS)
    except vg.VisualGenError as error:
        print(f"Error: {shorten(str(error))}", file=sys.stderr)
        return 1
    print(json.dumps(report, indent=2))
    return int(any(figures["errors"] for figures in report["kinds"].values()))


if __name__ == "__main__":
    sys.exit(main())
