import contextlib
import re
import time

import prometheus_client
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.helpers import wait_until
from visualgen.guardrail.policy import make_policy
from visualgen.request.service import open_service
from visualgen.server.metrics import ServerMetrics
from visualgen.server.serving import Serving
from visualgen.server.settings import Settings
from visualgen.server.storage import Storage
from visualgen.server.supervisor import Supervisor

TYPES = {
    "ready": "gauge",
    "uptime_seconds": "gauge",
    "waiting": "gauge",
    "running": "gauge",
    "queue_limit": "gauge",
    "workers_started_total": "counter",
    "busy_seconds_total": "counter",
    "generations_total": "counter",
    "replies_total": "counter",
    "draining": "gauge",
    "worker_stalls_total": "counter",
    "refusals_total": "counter",
    "device_memory_bytes": "gauge",
}
LABELS = {"refusals_total": "cause", "device_memory_bytes": "kind"}


def read_samples(server):
    text = server.get("/metrics", headers={"accept": "text/plain"}).text
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    return {(sample.name.removeprefix("visualgen_"), *sample.labels.values()): sample.value for sample in samples}


def test_the_text_has_the_names_and_figures_of_the_json(server):
    assert server.post("/v1/images/generations").ok
    assert server.get("/v1/nothing").status_code == 404
    server.begin_test()  # which waits until the server is idle
    figures = server.metrics()
    text = server.get("/metrics", headers={"accept": "text/plain"}).text
    assert list(figures) == list(TYPES)
    assert re.findall(r"# TYPE visualgen_(\w+) (\w+)", text)[: len(TYPES)] == list(TYPES.items())
    assert sum(len(family.samples) for family in text_string_to_metric_families(text)) > len(TYPES)

    figures["replies_total"]["200"] += 1  # the reply with the JSON
    del figures["uptime_seconds"], figures["device_memory_bytes"]  # which move between the two replies
    wanted = []
    for name, value in figures.items():
        if isinstance(value, dict):
            label = LABELS.get(name, "status")
            wanted += [f'visualgen_{name}{{{label}="{key}"}} {count}' for key, count in value.items()]
        else:
            wanted.append(f"visualgen_{name} {value}".removesuffix(".0"))
    lines = [line for line in text.splitlines() if not line.startswith(("#", "visualgen_uptime"))]
    assert lines[: len(wanted)] == wanted


def test_the_histograms_agree_with_the_receipts_and_the_wait(server, denoising):
    before = read_samples(server)
    first = server.client.submit(denoising.prompt, num_inference_steps=3)
    second = server.client.submit("a car", num_inference_steps=3)
    time.sleep(0.11)
    denoising.open()
    denoised = sum(job.result().receipt["seconds"]["denoise"] for job in (first, second))
    grown = {key: value - before.get(key, 0) for key, value in read_samples(server).items()}
    assert grown["queue_wait_seconds_count",] == 2
    assert grown["queue_wait_seconds_bucket", "0.1"] <= 1
    assert grown["stage_seconds_count", "denoise"] == 2
    assert grown["stage_seconds_sum", "denoise"] == pytest.approx(denoised)


def test_on_a_cpu_the_device_s_memory_is_the_worker_s(server):
    def agrees():
        memory = {"used": server.worker.memory_info().rss, "total": psutil.virtual_memory().total}
        return server.metrics()["device_memory_bytes"] == pytest.approx(memory, rel=0.02)

    wait_until(agrees, 10)  # the worker reports five times a second


def test_refusals_are_counted_by_cause_and_failures_are_not(server):
    server.post("/v1/videos", prompt="a decapitated man")
    server.post("/v1/videos", sede=1)
    server.post("/v1/videos", size="3x3")
    server.get("/v1/nothing")
    server.get("/version", headers={"origin": "http://elsewhere.example"})
    server.post("/v1/videos/sync", prompt="memory")
    counted = {cause: count for cause, count in server.counts("refusals_total").items() if count}
    assert counted == {"guardrail": 1, "invalid": 2, "not_found": 1, "forbidden": 1}


@pytest.mark.parametrize(
    ("accept", "content_type"),
    [
        ("*/*", "application/json"),
        ("application/json, text/plain, */*", "application/json"),
        ("text/plain", "text/plain; version=0.0.4; charset=utf-8"),
        (
            "application/openmetrics-text;version=1.0.0,text/plain;version=0.0.4;q=0.5,*/*;q=0.1",
            "text/plain; version=0.0.4; charset=utf-8",
        ),
    ],
)
def test_the_accept_header_picks_the_form(server, accept, content_type):
    assert server.get("/metrics", headers={"accept": accept}).headers["content-type"] == content_type


def test_two_apps_in_one_process_count_apart(tmp_path):
    service = open_service("pocket", None, None, make_policy("off", None, False))
    supervisor = Supervisor(service, load=None, on_failure=None)  # it is never started
    with contextlib.closing(Storage(tmp_path)) as storage:
        first = ServerMetrics(Serving(service, Settings(max_queue=1), supervisor, storage))
        second = ServerMetrics(Serving(service, Settings(max_queue=20), supervisor, storage))
    first.replies[200] += 10
    assert b'visualgen_replies_total{status="200"} 10\n' in first.as_text()
    assert b'status="200"' not in second.as_text()
    assert b"visualgen_queue_limit 20\n" in second.as_text()
    assert b"visualgen" not in prometheus_client.generate_latest()
