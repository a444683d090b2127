import contextlib
import re

import prometheus_client
import pytest
from prometheus_client.parser import text_string_to_metric_families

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
}


def test_the_text_has_the_names_and_figures_of_the_json(server):
    assert server.post("/v1/images/generations").ok
    assert server.get("/v1/nothing").status_code == 404
    server.begin_test()  # which waits until the server is idle
    figures = server.metrics()
    text = server.get("/metrics", headers={"accept": "text/plain"}).text
    assert list(figures) == list(TYPES)
    assert re.findall(r"# TYPE visualgen_(\w+) (\w+)", text) == list(TYPES.items())
    assert sum(len(family.samples) for family in text_string_to_metric_families(text)) > len(TYPES)

    figures["replies_total"]["200"] += 1  # the reply with the JSON
    del figures["uptime_seconds"]
    wanted = []
    for name, value in figures.items():
        if isinstance(value, dict):
            wanted += [f'visualgen_{name}{{status="{status}"}} {count}' for status, count in value.items()]
        else:
            wanted.append(f"visualgen_{name} {value}".removesuffix(".0"))
    assert [line for line in text.splitlines() if not line.startswith(("#", "visualgen_uptime"))] == wanted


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
