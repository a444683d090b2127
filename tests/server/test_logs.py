import json
import logging
import re
from datetime import UTC, datetime

import pytest
import requests

from tests.helpers import wait_until
from tests.server.stub import Process
from visualgen.logs import TextFormatter

SYNC = "/v1/videos/sync"


def test_a_failure_can_be_found_in_the_log_by_the_reply_s_id(server):
    request_id = server.post(SYNC, prompt="fail encoding").headers["x-request-id"]
    wait_until(lambda: f'[{request_id}] 127.0.0.1 "POST {SYNC}" 500' in server.new_logs)
    records = re.findall(rf"^(\S+) (\w+) \[{request_id}\] (\S+ \S+)", server.new_logs, re.MULTILINE)
    assert [record[1:] for record in records[:2]] == [("ERROR", "Unexpected error"), ("ERROR", "Generation failed:")]
    assert abs(datetime.fromisoformat(records[0][0]) - datetime.now(UTC)).total_seconds() < 600


@pytest.mark.parametrize(("given", "is_kept"), [("3f2a-77c1", True), ("a b", False), ("x" * 129, False), ("é", False)])
def test_a_caller_s_own_id_is_kept_if_it_is_sound(server, given, is_kept):
    for route in ("/health", "/v1/nothing"):
        answered = server.get(route, headers={"X-Request-Id": given}).headers["x-request-id"]
        assert answered == given if is_kept else re.fullmatch(r"req_[0-9a-f]{16}", answered)


def test_a_job_s_lines_lead_back_to_the_request_that_made_it(server):
    reply = server.post("/v1/videos", prompt="memory")
    job_id = reply.json()["id"]
    wait_until(lambda: f"[{job_id}] Generation failed: out of memory" in server.new_logs)
    assert f"[{reply.headers['x-request-id']}] Accepted job {job_id}" in server.new_logs


def test_a_path_cannot_forge_a_line_and_polling_leaves_none(server):
    for route in ("/health", "/health/live", "/metrics", "/%0A2030-01-01 ERROR %1B[2J" + "x" * 9000):
        server.get(route)
    wait_until(lambda: " 404 " in server.new_logs)
    (line,) = [line for line in server.new_logs.splitlines() if "GET" in line and "/v1/videos" not in line]
    assert r"/\n2030-01-01 ERROR \x1b[2J" in line
    assert len(line) < 400


@pytest.mark.slow
def test_as_json_every_line_of_both_processes_parses(tmp_path):
    with Process(tmp_path, "--log_format", "json") as server:
        requests.post(server.url + SYNC, json={"prompt": "fail encoding"}, headers={"X-Request-Id": "mine"})
        second = Process(tmp_path, "--log_format", "json").start(wait=False)
        assert second.wait() == 1
    assert "another server is using it" in json.loads(second.lines[-1])["message"]
    unexpected, failed, reply = [line for line in map(json.loads, server.lines) if line.get("request_id") == "mine"]
    assert "ValueError: the encoder refused" in unexpected["traceback"]
    assert failed["level"] == "ERROR"
    assert (reply["method"], reply["path"], reply["status"]) == ("POST", SYNC, 500)


def test_a_long_traceback_keeps_every_cause():
    error = None
    for number in range(99):
        cause, error = error, RuntimeError(f"cause {number}")
        error.__cause__ = cause
    text = TextFormatter().format(logging.makeLogRecord({"exc_info": (RuntimeError, error, None)}))
    assert re.findall(r"cause (\d+)", text) == [str(number) for number in range(99)]
