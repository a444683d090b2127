"""The figures of /metrics, as JSON and as Prometheus's text."""

import re
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from visualgen.server.serving import Serving

METRIC_HELP = {
    "ready": "1 while a worker holds the model",
    "uptime_seconds": "Time since the server started",
    "waiting": "Requests and jobs that wait for the worker",
    "running": "Requests and jobs that are being generated or encoded",
    "queue_limit": "The most unfinished requests and jobs that the server holds",
    "workers_started_total": "Workers that have loaded the model",
    "busy_seconds_total": "Time during which any request or job was running",
    "generations_total": "Generations that have ended, by outcome",
    "replies_total": "HTTP replies, but for those of /health, by status",
}


class ServerMetrics(Collector):
    """The figures of /metrics. Each app has a registry of its own, as several may live in one process."""

    def __init__(self, serving: Serving) -> None:
        self.started = int(time.time())
        self.replies: Counter[int] = Counter()
        self._serving = serving
        self._registry = CollectorRegistry()
        self._registry.register(self)

    def as_json(self) -> dict[str, Any]:
        supervisor = self._serving.supervisor
        return {
            "ready": int(supervisor.ready),
            "uptime_seconds": int(time.time()) - self.started,
            "waiting": len(supervisor.queue.waiting),
            "running": len(supervisor.queue.running),
            "queue_limit": self._serving.settings.max_queue,
            "workers_started_total": supervisor.workers_started,
            "busy_seconds_total": round(supervisor.busy_seconds, 4),
            "generations_total": dict(supervisor.generations),
            "replies_total": dict(sorted(self.replies.items())),
        }

    def as_text(self) -> bytes:
        # The library writes 1 as "1.0". Prometheus takes either, but a shell script compares the text.
        return re.sub(rb"\.0\n", b"\n", generate_latest(self._registry))

    def collect(self) -> Iterator[Metric]:
        """Give prometheus_client the same figures as the JSON has."""
        for key, value in self.as_json().items():
            name = f"visualgen_{key}"
            if isinstance(value, dict):
                by_status = CounterMetricFamily(name, METRIC_HELP[key], labels=["status"])
                for status, count in value.items():
                    by_status.add_metric([str(status)], count)
                yield by_status
            elif key.endswith("_total"):
                yield CounterMetricFamily(name, METRIC_HELP[key], value)
            else:
                yield GaugeMetricFamily(name, METRIC_HELP[key], value)
