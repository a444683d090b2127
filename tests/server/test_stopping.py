import http.client
import re
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import requests

from benchmarks.restarts import restart_under_load
from tests.helpers import wait_until
from tests.server.stub import Process, frames_for

QUICK = {"num_inference_steps": 3, "num_frames": 5, "format": "safetensors"}
SYNC = "/v1/videos/sync"


def begin_drain(server, number=signal.SIGTERM):
    server.process.send_signal(number)
    wait_until(lambda: server.get("/health").status_code == 503)


def test_a_drain_finishes_what_callers_wait_for_and_leaves_waiting_jobs_stored(server, denoising):
    running = server.client.submit(denoising.prompt, seed=1, **QUICK)
    denoising.wait_until_reached()
    key = {"Idempotency-Key": "the waiting one"}
    body = {"prompt": "a car", "seed": 2} | QUICK
    waiting = requests.post(f"{server.url}/v1/videos", json=body, headers=key).json()
    with ThreadPoolExecutor() as pool:
        images = pool.submit(server.post, "/v1/images/generations", n=2)
        wait_until(lambda: server.metrics()["waiting"] == 2)
        begin_drain(server)

        assert server.get("/health").text == "The server is shutting down"
        assert server.get("/health/live").status_code == 200
        for route in (SYNC, "/v1/videos", "/v1/images/generations"):
            refused = server.post(route)
            assert refused.status_code == 503
            assert (refused.headers["retry-after"], refused.headers["connection"]) == ("1", "close")
        upload = requests.post(server.url + SYNC, files={"video_reference": bytes(20 << 20)})
        assert "takes no new work" in upload.text
        assert requests.post(f"{server.url}/v1/videos", json=body, headers=key).json()["id"] == waiting["id"]
        assert server.counts("refusals_total")["draining"] == 4
        assert server.metrics()["draining"] == 1

        denoising.open()
        urls = [item["url"] for item in images.result().json()["data"]]
    assert [requests.get(url).status_code for url in urls] == [200, 200]
    assert [job.status for job in server.client.jobs()] == ["completed", "queued"]
    assert server.wait() == 0
    assert "Traceback" not in server.new_logs

    server.start()
    assert np.array_equal(server.client.job(waiting["id"]).result().frames, frames_for(2, 5))
    assert np.array_equal(running.result().frames, frames_for(1, 5))
    assert server.metrics()["generations_total"]["completed"] == 1  # the first was not made again


@pytest.mark.slow
@pytest.mark.parametrize("first", [signal.SIGTERM, signal.SIGINT])
def test_a_second_signal_stops_at_once(server, denoising, first):
    with ThreadPoolExecutor() as pool:
        running = pool.submit(server.post, SYNC, prompt=denoising.prompt)
        denoising.wait_until_reached()
        begin_drain(server, first)
        assert server.stop(signal.SIGINT) == 0
    assert running.result().status_code == 503
    assert "retry-after" not in running.result().headers
    assert "Traceback" not in server.new_logs


@pytest.mark.slow
def test_what_is_left_at_the_limit_is_told_to_come_again(tmp_path, denoising):
    with Process(tmp_path / "storage", "--drain_seconds", 0.3) as server, ThreadPoolExecutor() as pool:
        job = server.client.submit(denoising.prompt, seed=3, **QUICK)
        denoising.wait_until_reached()
        waiting = pool.submit(server.post, SYNC)
        upload = http.client.HTTPConnection("127.0.0.1", server.port)
        upload.request("POST", SYNC, b"{", {"content-type": "application/json", "content-length": "99"})
        wait_until(lambda: server.metrics()["waiting"] == 1)
        assert server.stop(signal.SIGTERM) == 0
        assert "Traceback" not in server.logs
        with pytest.raises(ConnectionError):
            upload.getresponse()
        assert (waiting.result().status_code, waiting.result().headers["retry-after"]) == (503, "1")
        assert "did not finish within --drain_seconds" in waiting.result().text
        denoising.open()
        server.start()
        assert np.array_equal(job.result().frames, frames_for(3, 5))


@pytest.mark.slow
def test_a_slow_download_outlasts_the_listener_and_a_paused_one_is_cut_off(server):
    job = server.client.submit(
        "a car", **QUICK | {"num_frames": 1001, "num_inference_steps": 1}, extra_params={"chunked": True}
    )
    data = job.result().data
    download = http.client.HTTPConnection("127.0.0.1", server.port)
    download.request("GET", f"/v1/videos/{job.id}/content")
    reply = download.getresponse()
    paused = requests.get(f"{server.url}/v1/videos/{job.id}/content", stream=True)
    server.process.terminate()

    def has_stopped_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", server.port)) != 0

    wait_until(has_stopped_listening)
    with pytest.raises(subprocess.TimeoutExpired):
        server.process.wait(3)  # longer than uvicorn alone would wait
    assert reply.read() == data
    assert server.wait() == 0
    assert "Finishing 2 download(s)" in server.new_logs
    assert "Traceback" not in server.new_logs
    paused.close()


@pytest.mark.slow
def test_a_worker_ignores_sigterm_from_its_start_and_ends_with_its_server_though_frozen(tmp_path):
    server = Process(tmp_path).start(wait=False)
    wait_until(lambda: "Starting worker" in server.logs)
    worker = psutil.Process(int(re.search(r"Starting worker (\d+)", server.logs)[1]))
    worker.terminate()
    wait_until(lambda: "Ready (" in server.logs or server.process.poll() is not None)
    assert server.worker == worker
    worker.suspend()
    server.stop(signal.SIGKILL)
    wait_until(lambda: not worker.is_running() or worker.status() == "zombie", 10)


@pytest.mark.slow
def test_restarts_under_load_fail_no_request_and_lose_no_job(tmp_path):
    with Process(tmp_path) as server:
        report = restart_under_load(server, signal.SIGTERM, restarts=2)
    assert not any(report["faults"].values()), report
    assert report["jobs"] and report["outcomes"]["made"] and report["outcomes"]["refused while draining"]
