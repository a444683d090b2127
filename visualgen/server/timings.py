"""The histograms of /metrics: how long requests wait, and how long each of their stages takes."""

from prometheus_client import Histogram

from visualgen.request.receipt import ReceiptJson

# From a pocket model's stage to a long clip on a slow GPU.
BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 60, 120, 300, 600, 1800, 3600)


class Timings:
    def __init__(self) -> None:
        self.queue_wait = Histogram(
            "visualgen_queue_wait_seconds",
            "Time from joining the queue to starting on the device",
            buckets=BUCKETS,
            registry=None,
        )
        self.stages = Histogram(
            "visualgen_stage_seconds",
            "Time of each stage of a completed generation, as in its receipt",
            ["stage"],
            buckets=BUCKETS,
            registry=None,
        )

    def record_stages(self, receipt: ReceiptJson) -> None:
        for stage, seconds in receipt["seconds"].items():
            self.stages.labels(stage).observe(seconds)
