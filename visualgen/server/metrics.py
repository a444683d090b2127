"""The figures of /metrics, as JSON and as Prometheus's text."""

import re
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from visualgen.errors import GuardrailError
from visualgen.server.replies import DrainingError
from visualgen.server.serving import Serving
from visualgen.server.worker import StorageError

METRIC_HELP = {
    "ready": "1 while /health answers 200",
    "uptime_seconds": "Time since the server started",
    "waiting": "Requests and jobs that wait for the worker",
    "running": "Requests and jobs that are being generated or encoded",
    "queue_limit": "The most unfinished requests and jobs that the server holds",
    "workers_started_total": "Workers that have loaded the model",
    "busy_seconds_total": "Time during which any request or job was running",
    "generations_total": "Generations that have ended, by outcome",
    "replies_total": "HTTP replies, but for those of /health, by status",
    "draining": "1 once the server has been told to stop",
    "worker_stalls_total": "Workers that were killed for making no progress",
    "refusals_total": "Requests that were refused, by cause",
    "device_memory_bytes": "The device's memory: what the worker uses, and all that there is",
}
LABELS = {
    "generations_total": "status",
    "replies_total": "status",
    "refusals_total": "cause",
    "device_memory_bytes": "kind",
}
CAUSE_BY_ERROR = {GuardrailError: "guardrail", DrainingError: "draining", StorageError: "storage"}
CAUSE_BY_STATUS = {
    400: "invalid",
    401: "unauthorized",
    403: "forbidden",
    404: "not_found",
    405: "not_found",
    408: "slow_upload",
    413: "too_large",
    416: "invalid",
    422: "invalid",
    429: "queue_full",
    501: "invalid",
}


class ServerMetrics(Collector):
    """The figures of /metrics. Each app has a registry of its own, as several may live in one process."""

    def __init__(self, serving: Serving) -> None:
        self.started = int(time.time())
        self.replies: Counter[int] = Counter()
        # Each starts at 0, as Prometheus finds no increase in a series that starts at 1.
        self._refusals = dict.fromkeys(sorted({*CAUSE_BY_ERROR.values(), *CAUSE_BY_STATUS.values()}), 0)
        self._serving = serving
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def count_reply(self, status: int, error_type: type | None) -> None:
        self.replies[status] += 1
        if error_type in CAUSE_BY_ERROR:
            self._refusals[CAUSE_BY_ERROR[error_type]] += 1
        elif status in CAUSE_BY_STATUS:
            self._refusals[CAUSE_BY_STATUS[status]] += 1

    def as_json(self) -> dict[str, Any]:
        supervisor = self._serving.supervisor
        shared = supervisor.queue.shared
        has_memory = supervisor.ready and shared.total_bytes > 0
        return {
            "ready": int(self._serving.why_not_ready() is None),
            "uptime_seconds": int(time.time()) - self.started,
            "waiting": len(supervisor.queue.waiting),
            "running": len(supervisor.queue.running),
            "queue_limit": self._serving.settings.max_queue,
            "workers_started_total": supervisor.workers_started,
            "busy_seconds_total": round(supervisor.busy_seconds, 4),
            "generations_total": dict(supervisor.generations),
            "replies_total": dict(sorted(self.replies.items())),
            "draining": int(self._serving.draining),
            "worker_stalls_total": supervisor.worker_stalls,
            "refusals_total": dict(self._refusals),
            "device_memory_bytes": {"used": shared.used_bytes, "total": shared.total_bytes} if has_memory else {},
        }

    def as_text(self) -> bytes:
        # The library writes 1 as "1.0". Prometheus takes either, but a shell script compares the text.
        return re.sub(rb"\.0\n", b"\n", generate_latest(self._registry))

    def collect(self) -> Iterator[Metric]:
        """Give prometheus_client the same figures as the JSON has, and then the histograms."""
        for key, value in self.as_json().items():
            family_type = CounterMetricFamily if key.endswith("_total") else GaugeMetricFamily
            if key in LABELS:
                family = family_type(f"visualgen_{key}", METRIC_HELP[key], labels=[LABELS[key]])
                for label, count in value.items():
                    family.add_metric([str(label)], count)
                yield family
            else:
                yield family_type(f"visualgen_{key}", METRIC_HELP[key], value)
        timings = self._serving.supervisor.timings
        yield from timings.queue_wait.collect()
        yield from timings.stages.collect()
