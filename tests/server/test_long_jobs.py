"""Requests of several chunks: their progress, their folder, and what a kill or a deletion leaves."""

import http.client
import json
import re
import signal

import numpy as np
import pytest
import requests
import safetensors.numpy

from tests.helpers import QUICK, wait_until
from tests.server.stub import Process, frames_for
from visualgen.media.video import encode_mp4

FIVE_CHUNKS = {
    "num_frames": 25,
    "num_inference_steps": 3,
    "format": "safetensors",
    "extra_params": {"chunked": True, "num_video_frames_per_chunk": 9},
}


def submit(server, prompt):
    reply = server.post("/v1/videos", prompt=prompt, **FIVE_CHUNKS)
    assert reply.json()["chunks"] == {"done": 0, "total": 5}
    return f"/v1/videos/{reply.json()['id']}"


def state(server, route):
    job = server.get(route).json()
    return job["status"], job["chunks"]["done"], job["progress"]


def ending(server, route, timeout=120):
    wait_until(lambda: server.get(route).json()["completed_at"], timeout)
    return server.get(route).json()


@pytest.mark.parametrize("number", [None, signal.SIGKILL], ids=["stopped", "killed"])
def test_finished_chunks_and_their_progress_outlive_the_server(server, denoising, encoding, number):
    route = submit(server, denoising.prompt)
    denoising.wait_until_reached()
    assert state(server, route) == ("in_progress", 2, 43)  # 7 of 15 steps, and decoding
    server.stop(number)
    server.start()
    denoising.wait_until_reached()
    assert state(server, route) == ("in_progress", 2, 43)
    waiting = server.post("/v1/videos", prompt=encoding.prompt, num_inference_steps=1).json()
    assert waiting["chunks"] is None
    server.worker.kill()
    encoding.wait_until_reached()
    assert state(server, route) == ("queued", 2, 40)
    denoising.open()
    encoding.open()
    ending(server, route)
    assert state(server, route) == ("completed", 5, 100)
    wait_until(lambda: server.media() == [])


def test_a_job_that_finishes_chunks_between_deaths_is_not_given_up(server):
    job = ending(server, submit(server, "crash after each chunk"))
    assert job["status"] == "completed"
    assert server.counts("workers_started_total") == 5


@pytest.mark.parametrize(("prompt", "code"), [("crash in chunk 3", "worker_died"), ("fill the disk", "storage_failed")])
def test_a_job_that_gets_no_further_fails_and_says_how_far_it_came(server, prompt, code):
    route = submit(server, prompt)
    assert ending(server, route)["error"]["code"] == code
    wait_until(lambda: server.media() == [])
    assert state(server, route) == ("failed", 2, 40)


def test_deleting_a_job_in_mid_run_leaves_nothing(server, denoising):
    route = submit(server, denoising.prompt)
    denoising.wait_until_reached()
    assert requests.delete(server.url + route).ok
    denoising.open()
    wait_until(lambda: server.media() == [])
    assert "cancelled after step 8 of 15" in server.new_logs
    assert server.counts("generations_total") == {"completed": 0, "failed": 0, "cancelled": 1}


@pytest.mark.parametrize("hangs_up", [True, False])
def test_a_synchronous_requests_chunks_go_when_it_ends_or_at_the_next_start(server, denoising, hangs_up):
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    body = json.dumps({"prompt": denoising.prompt} | FIVE_CHUNKS)
    connection.request("POST", "/v1/videos/sync", body, {"content-type": "application/json"})
    denoising.wait_until_reached()
    assert len(list(server.storage.glob("media/*/chunks/*"))) == 1
    if hangs_up:
        connection.close()
        denoising.open()
    else:
        server.stop(signal.SIGKILL)
        connection.close()
        server.start()
    wait_until(lambda: server.media() == [])


def resumed_after(server):
    return int(re.search(r"Going on after chunk (\d+) of 24", server.logs)[1])


@pytest.mark.slow
def test_a_job_killed_midway_ends_with_the_pixels_of_one_left_alone(tmp_path, omni):
    (tmp_path / "config.yaml").write_text(json.dumps(QUICK))
    extras = FIVE_CHUNKS["extra_params"] | {"enable_audio": True, "condition_video_keep": "last"}
    form = FIVE_CHUNKS | {"prompt": "a car", "seed": 1, "size": "96x64", "num_frames": 101}
    form["extra_params"] = json.dumps(extras)
    upload = {"video_reference": encode_mp4(frames_for(0, 13), 24)}
    flags = ("--visual_gen_args", tmp_path / "config.yaml")
    with Process(tmp_path / "storage", *flags, model=omni["base"], module="visualgen") as server:
        alone = requests.post(f"{server.url}/v1/videos/sync", data=form, files=upload)
        job_id = requests.post(f"{server.url}/v1/videos", data=form, files=upload).json()["id"]
        route = f"/v1/videos/{job_id}"

        wait_until(lambda: state(server, route)[1] >= 2, 120)
        server.worker.kill()
        _, done, _ = state(server, route)
        wait_until(lambda: state(server, route)[1] >= done + 2, 120)
        _, done, progress = state(server, route)
        server.stop(signal.SIGKILL)
        assert resumed_after(server) >= 2
        server.start()
        status, done_now, _ = state(server, route)
        assert status != "completed" and done_now >= done and progress < 100

        assert ending(server, route)["chunks"] == {"done": 24, "total": 24}
        assert resumed_after(server) >= done
        resumed = safetensors.numpy.load(server.get(f"{route}/content").content)
    for key, wanted in safetensors.numpy.load(alone.content).items():
        assert np.array_equal(resumed[key], wanted), key
    assert resumed["video"].shape == (101, 64, 96, 3) and resumed["audio"].any()
