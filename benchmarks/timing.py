"""Times a server at a URL, ours or trtllm-serve, for `python -m benchmarks.load --url`.

Nothing is sent again, since a retry would hide an error and stretch a latency.
"""

import contextlib
import random
import re
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import requests

from visualgen.client.bodies import image_body, video_body, without_output_type
from visualgen.client.failures import describe_failure
from visualgen.client.jobs import UPSTREAM_STATES, job_route
from visualgen.client.retries import Setback, SetbackError
from visualgen.client.stills import OUTPUT_TYPE_REFUSED
from visualgen.client.transport import CALL_SECONDS, IMAGES, JOBS, SYNC, Transport
from visualgen.errors import ServerError, excerpt

KINDS = ("image", "clip", "job")
PERCENTILES = (50, 90, 99)
MIN_POLL_SECONDS = 0.02
DURATION = re.compile(r"([\w-]+)\s*;[^,]*?dur=(\d+(?:\.\d+)?)")  # in a Server-Timing header


@dataclass(frozen=True)
class Workload:
    """What is asked for. A field that is None takes the model's default."""

    prompt: str
    size: str | None = None
    num_frames: int | None = None
    num_inference_steps: int | None = None
    image: bytes | None = None  # a clip's first frame


@dataclass(frozen=True)
class Sample:
    """How one request went."""

    kind: str
    seconds: float
    server_ms: dict[str, float] = field(default_factory=dict)
    error: str | None = None  # a status, or a word for a failure that has none
    message: str = ""


class FailedError(Exception):
    def __init__(self, error: str, message: str) -> None:
        super().__init__(message)
        self.error = error


class Caller:
    """Makes requests of one server, from any number of threads."""

    def __init__(self, transport: Transport, workload: Workload) -> None:
        self.stopped = threading.Event()
        self._transport = transport
        self._workload = workload

    def sample(self, kind: str, seed: int) -> Sample:
        """Time one request, from its sending to the last byte of its file."""
        body = self._body(kind, seed)
        with contextlib.ExitStack() as afterwards:
            started = time.perf_counter()
            try:
                if kind == "job":
                    reply = self._run_job(body, afterwards)
                else:
                    reply = self._send("POST", IMAGES if kind == "image" else SYNC, body)
            except FailedError as failure:
                return Sample(kind, time.perf_counter() - started, error=failure.error, message=str(failure))
            stages = DURATION.findall(reply.headers.get("server-timing", ""))
            return Sample(kind, time.perf_counter() - started, {name: float(ms) for name, ms in stages})

    def warm_up(self, kind: str) -> Sample:
        """Make one request that is not counted. It also shows whether the model takes `output_type`."""
        sample = self.sample(kind, seed=0)
        if OUTPUT_TYPE_REFUSED.search(sample.message):
            self._transport.refuses_output_type = True
            return self.sample(kind, seed=0)
        return sample

    def _body(self, kind: str, seed: int) -> dict[str, Any]:
        workload = self._workload
        fields: dict[str, Any] = {"size": workload.size, "num_inference_steps": workload.num_inference_steps}
        if kind != "image":
            return video_body(workload.prompt, workload.image, seed, fields | {"num_frames": workload.num_frames})
        body = image_body(workload.prompt, seed, fields)
        return without_output_type(body, "image") if self._transport.refuses_output_type else body

    def _send(self, method: str, route: str, body: Any = None) -> requests.Response:
        try:
            reply = self._transport.send(method, route, body, self._transport.timeout)
        except ServerError as error:
            is_late = isinstance(error, SetbackError) and error.setback is Setback.LATE
            raise FailedError("timeout" if is_late else "no reply", str(error)) from None
        if not reply.ok:
            raise FailedError(str(reply.status_code), describe_failure(reply))
        if "html" in reply.headers.get("content-type", ""):
            raise FailedError("bad reply", describe_failure(reply))
        return reply

    def _job_state(self, method: str, route: str, body: Any = None) -> dict[str, Any]:
        try:
            return self._transport.document(self._send(method, route, body), "status")
        except ServerError as error:
            raise FailedError("bad reply", str(error)) from None

    def _run_job(self, body: dict[str, Any], afterwards: contextlib.ExitStack) -> requests.Response:
        """Make a job, and return the reply with its file. It is deleted once the clock has stopped."""
        started = time.monotonic()
        job = self._job_state("POST", JOBS, body)
        route = job_route(job["id"])
        afterwards.callback(self._delete, route)
        while UPSTREAM_STATES.get(job["status"], job["status"]) in ("queued", "in_progress"):
            waited = time.monotonic() - started
            if self._transport.timeout and waited > self._transport.timeout:
                raise FailedError("timeout", f"the job was still {job['status']} after {waited:.0f} s")
            if self.stopped.wait(max(waited / 100, MIN_POLL_SECONDS)):  # so polling adds 20 ms, or 1%
                raise FailedError("stopped", "the test was interrupted")
            job = self._job_state("GET", route)
        if job["status"] != "completed":
            raise FailedError("job failed", str(job.get("error")))
        return self._send("GET", f"{route}/content")

    def _delete(self, route: str) -> None:
        with contextlib.suppress(ServerError):
            self._transport.send("DELETE", route, timeout=CALL_SECONDS)


def percentiles(values: list[float]) -> dict[str, float]:
    figures = {f"p{rank}": np.percentile(values, rank) for rank in PERCENTILES} | {"max": max(values)}
    return {name: round(float(value), 1) for name, value in figures.items()}


def summarize(samples: list[Sample], seconds: float) -> dict[str, Any]:
    """Report on one kind of request. Only those that succeeded count towards throughput and latency."""
    good = [sample for sample in samples if sample.error is None]
    failed = [sample for sample in samples if sample.error is not None]
    report: dict[str, Any] = {"sent": len(samples), "ok": len(good), "ok per second": round(len(good) / seconds, 4)}
    if good:
        report["latency ms"] = percentiles([1000 * sample.seconds for sample in good])
    stages = defaultdict(list)
    for sample in good:
        for name, ms in sample.server_ms.items():
            stages[name].append(ms)
    if stages:
        report["server timing ms"] = {name: percentiles(values) for name, values in stages.items()}
    report["errors"] = dict(Counter(sample.error for sample in failed))
    if failed:
        report["an error of each"] = {sample.error: excerpt(sample.message) for sample in failed}
    return report


def deal_kinds(mix: Mapping[str, float], count: int) -> list[str]:
    """Give each kind its share of the requests, in an order that is the same in every run."""
    ends = np.round(count * np.cumsum(list(mix.values())) / sum(mix.values()))
    kinds = np.repeat(list(mix), np.diff(ends, prepend=0).astype(int)).tolist()
    random.Random(0).shuffle(kinds)
    return kinds


def time_server(
    transport: Transport, workload: Workload, mix: Mapping[str, float], count: int, clients: int
) -> dict[str, Any]:
    """Send `count` requests, each client its next as soon as its last has ended. Raises ServerError for a bad start."""
    models = transport.document(transport.call("GET", "/v1/models"), "data")["data"]
    caller = Caller(transport, workload)
    for kind in mix:
        first = caller.warm_up(kind)
        if first.error:
            raise ServerError(
                f"the first {kind} failed, so nothing was timed. Check --mix and the fields. {first.message}"
            )

    kinds = deal_kinds(mix, count)
    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        try:
            samples = list(pool.map(caller.sample, kinds, range(1, count + 1)))
        finally:
            caller.stopped.set()  # after Ctrl-C, the jobs that are under way are deleted
    seconds = time.perf_counter() - started
    return {
        "url": transport.url,
        "models": [model["id"] for model in models],
        "clients": clients,
        "seconds": round(seconds, 3),
        "ok per second": round(sum(sample.error is None for sample in samples) / seconds, 4),
        "kinds": {kind: summarize([sample for sample in samples if sample.kind == kind], seconds) for kind in mix},
    }
