import http.client
import json
import random
import signal
import sqlite3
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import requests
from PIL import Image

import visualgen as vg
from tests.helpers import FIRST_FRAME, copy_model, edit_json, run_cli, wait_until
from tests.server.stub import Process, frames_for

pytestmark = pytest.mark.slow  # each starts servers of its own

QUICK = {"num_inference_steps": 3, "num_frames": 5, "format": "safetensors"}


@pytest.fixture
def server(tmp_path):
    with Process(tmp_path / "storage", "--max_queue", 4) as server:
        yield server


@pytest.fixture
def hold(tmp_path):
    (tmp_path / "hold").touch()
    return tmp_path / "hold"


def held_job(server, hold, **fields):
    job = server.client.submit(f"hold {hold}", **QUICK | {"num_inference_steps": 9} | fields)
    wait_until(lambda: job.refresh().progress == 10)
    return job


def test_states_are_true_and_deleting_stops_the_work_at_the_next_step(server, hold):
    first = held_job(server, hold)
    second, third = (server.client.submit("a car", seed=seed, **QUICK) for seed in (1, 2))
    assert [job.status for job in server.client.jobs()] == ["in_progress", "queued", "queued"]
    assert "is not ready (status: queued)" in server.get(f"/v1/videos/{second.id}/content").text
    with pytest.raises(TimeoutError):
        first.result(timeout=0.1)
    first.cancel()
    second.cancel()
    hold.unlink()
    assert np.array_equal(third.result().frames, frames_for(2, 5))
    assert "cancelled after step 2 of 9" in server.logs and server.files() == [f"{third.id}_0.safetensors"]
    assert server.get("/metrics").json()["generations_total"] == {"completed": 1, "failed": 0, "cancelled": 1}
    third.cancel()
    assert server.files() == [] and server.client.jobs() == []


def test_hanging_up_stops_the_work_and_frees_the_queue(server, hold):
    connections = [http.client.HTTPConnection("127.0.0.1", server.port) for _ in range(4)]
    for connection in connections:
        connection.request(
            "POST", "/v1/videos/sync", json.dumps({"prompt": f"hold {hold}"}), {"content-type": "application/json"}
        )
    wait_until(lambda: server.get("/metrics").json()["waiting"] == 3)
    refused = server.post("/v1/videos")
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    with pytest.raises(vg.ServerError, match="queue is full"):
        vg.Client(server.url, timeout=0.5).image("a car")
    with ThreadPoolExecutor() as pool:
        patient = pool.submit(server.client.image, "a car", seed=5, num_inference_steps=1)
        wait_until(lambda: server.get("/metrics").json()["replies_total"]["429"] >= 3)
        for connection in connections:
            connection.close()
        wait_until(lambda: server.get("/metrics").json()["replies_total"].get("499") == 3)
        hold.unlink()
        assert np.array_equal(patient.result().pixels, frames_for(5, 1)[0])
    assert "cancelled after step 2 of 35" in server.logs
    assert (
        'visualgen_generations_total{status="cancelled"} 1\n'
        in server.get("/metrics", headers={"accept": "text/plain"}).text
    )


def test_a_job_that_kills_the_worker_three_times_fails_alone(server):
    poison, hungry, sound = (server.client.submit(prompt, **QUICK) for prompt in ("crash", "memory", "a car"))
    with pytest.raises(vg.GenerationError, match=r"ended the worker 3 times.*exit code -9"):
        poison.result()
    with pytest.raises(vg.GenerationError, match="out of memory"):
        hungry.result()
    assert sound.result() and server.post("/v1/videos/sync", prompt="memory").status_code == 503
    assert server.get("/metrics").json()["workers_started_total"] == 4
    assert server.get(f"/v1/videos/{poison.id}").json()["error"]["code"] == "worker_died"


@pytest.mark.skipif(sys.platform != "linux", reason="limits another process")
def test_a_disk_with_no_room_at_all_fails_that_job_alone(server, hold):
    job, process = held_job(server, hold), psutil.Process(server.process.pid)
    before = process.rlimit(psutil.RLIMIT_FSIZE)
    process.rlimit(psutil.RLIMIT_FSIZE, (0, before[1]))
    hold.unlink()
    with pytest.raises(vg.GenerationError, match="storage failed"):
        job.result()
    assert server.post("/v1/videos").status_code == server.post("/v1/images/generations").status_code == 503
    assert server.client.video("a car", **QUICK).data and server.client.health() and server.files() == []
    process.rlimit(psutil.RLIMIT_FSIZE, before)
    assert server.client.submit("a car", **QUICK).result()
    assert [job.status for job in server.client.jobs()] == ["failed", "completed"]


def test_sigterm_keeps_jobs_with_their_seeds_and_first_frames(server, hold):
    image = server.post("/v1/images/generations", seed=1)
    running = held_job(server, hold, image=FIRST_FRAME, seed=7)
    unseeded = server.post("/v1/videos", **QUICK).json()
    server.worker.terminate()  # as systemd does, to the whole group
    assert server.stop() == 0 and "Traceback" not in server.logs and "died" not in server.logs
    hold.unlink()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(running.result)  # it outlasts the restart
        server.start()
        frames = waiting.result().frames
    assert np.array_equal(frames[0], Image.open(FIRST_FRAME)) and np.array_equal(frames[1:], frames_for(7, 5)[1:])
    assert np.array_equal(server.client.job(unseeded["id"]).result().frames, frames_for(unseeded["seed"], 5))
    assert requests.get(image.json()["data"][0]["url"]).content.startswith(b"\x89PNG")


def test_a_job_fails_if_the_model_has_changed(tmp_path, hold):
    with Process(tmp_path / "storage", model=copy_model("pocket", tmp_path)) as server:
        job = held_job(server, hold)
        edit_json(server.model / "scheduler/scheduler_config.json", flow_shift=2.0)
        server.worker.kill()
        assert server.process.wait(60) == 1
        server.stop()
        assert "files have changed" in server.logs
        server.start()
        with pytest.raises(vg.GenerationError, match="the model has changed"):
            job.result()


def test_results_expire_but_unfinished_jobs_do_not(tmp_path, hold):
    with Process(tmp_path / "storage", "--retention_hours", 0.5 / 3600) as server:
        server.post("/v1/images/generations")
        server.post("/v1/videos")
        held = held_job(server, hold)
        wait_until(lambda: [job.id for job in server.client.jobs()] == [held.id] and not server.files())
        time.sleep(1)
        assert held.refresh().status == "in_progress"


def test_storage_that_cannot_be_used_is_refused_and_left_as_it_is(server, tmp_path):
    def refusal(folder):
        return run_cli("serve", "pocket", "--port", 0, "--storage", folder).stderr

    assert "another server is using it" in refusal(server.storage)
    server.stop()
    database = server.storage / "jobs.sqlite3"
    sqlite3.connect(database).execute("PRAGMA user_version = 2").connection.close()
    before = database.read_bytes()
    assert "has format 2" in refusal(server.storage) and database.read_bytes() == before
    database.write_text("not a database" * 100)
    assert "not a database" in refusal(server.storage)


def test_results_outlive_a_lost_database(tmp_path):
    (tmp_path / "files").mkdir()
    (tmp_path / "files" / f"video_{'0' * 32}_0.mp4").write_text("a clip")
    with Process(tmp_path) as server:
        assert "no database" in server.logs
    assert [path.read_text() for path in tmp_path.glob("files-*/*")] == ["a clip"]


def test_storage_of_format_1_opens_whole(tmp_path):
    from visualgen.checkpoint.fingerprint import fingerprint
    from visualgen.checkpoint.locate import locate

    (tmp_path / "files").mkdir()
    script = Path(__file__).with_name("storage_format_1.sql").read_text()
    sqlite3.connect(tmp_path / "jobs.sqlite3").executescript(
        script.replace("FINGERPRINT", fingerprint(locate("pocket")))
    ).connection.close()
    done = f"video_{1:032x}"
    (tmp_path / f"files/{done}_0.mp4").write_bytes(b"the clip")
    for stray in (f"video_{9:032x}_0.mp4", f".{9:032x}.partial", "notes.txt"):
        (tmp_path / "files" / stray).touch()
    with Process(tmp_path, "--retention_hours", 1e6) as server:
        completed, failed, queued = server.client.jobs()
        assert server.get(f"/v1/videos/{completed.id}/content").content == b"the clip" and "memory" in failed.error
        assert np.array_equal(queued.result().frames, frames_for(3, 5))
        assert server.files() == ["notes.txt", f"{done}_0.mp4", f"{queued.id}_0.safetensors"]


def test_after_20_kills_every_accepted_job_completes(tmp_path):
    rng, accepted = random.Random(0), {}

    def keep_submitting(server):
        while True:
            try:
                seed = rng.randrange(2**32)
                accepted[server.client.submit("a car", seed=seed, **QUICK).id] = seed
            except vg.ServerError:
                return
            time.sleep(0.02)

    with Process(tmp_path) as server, ThreadPoolExecutor() as pool:
        for _ in range(20):
            submitting = pool.submit(keep_submitting, server)
            time.sleep(rng.uniform(0, 0.6))
            server.stop(signal.SIGKILL)
            submitting.result()
            server.start()
        jobs = {job.id: job.result().frames for job in server.client.jobs()}
        assert len(accepted) > 20 and all(
            np.array_equal(jobs[id], frames_for(seed, 5)) for id, seed in accepted.items()
        )
        assert server.files() == [f"{id}_0.safetensors" for id in jobs]
