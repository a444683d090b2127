import contextlib
import http.client
import json
import math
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
from tests.helpers import FIRST_FRAME, copy_model, edit_json, wait_until
from tests.server.stub import Process, first_image, frames_for
from visualgen.guardrail.policy import make_policy
from visualgen.request.service import open_service
from visualgen.server.jobs import JobManager
from visualgen.server.serving import summarize_job
from visualgen.server.settings import Settings
from visualgen.server.storage import Storage
from visualgen.server.supervisor import Supervisor
from visualgen.server.wire import VideoBody
from visualgen.server.worker import WorkerRequest

QUICK = {"num_inference_steps": 3, "num_frames": 5, "format": "safetensors"}


def held_job(server, denoising, **fields):
    job = server.client.submit(denoising.prompt, **QUICK | {"num_inference_steps": 9} | fields)
    wait_until(lambda: job.refresh().progress == 10)
    return job


def test_states_are_true_and_deleting_stops_the_work_at_the_next_step(server, denoising):
    first = held_job(server, denoising)
    second, third = (server.client.submit("a car", seed=seed, **QUICK) for seed in (1, 2))
    assert [job.status for job in server.client.jobs()] == ["in_progress", "queued", "queued"]
    assert "is not ready (status: queued)" in server.get(f"/v1/videos/{second.id}/content").text
    with pytest.raises(TimeoutError):
        first.result(timeout=0.1)
    first.cancel()
    second.cancel()
    denoising.open()
    assert np.array_equal(third.result().frames, frames_for(2, 5))
    assert "cancelled after step 2 of 9" in server.new_logs and server.files() == [f"{third.id}_0.safetensors"]
    assert server.counts("generations_total") == {"completed": 1, "failed": 0, "cancelled": 1}
    third.cancel()
    assert server.files() == [] and server.client.jobs() == []


def test_hanging_up_stops_the_work_and_frees_the_queue(server, denoising):
    connections = [http.client.HTTPConnection("127.0.0.1", server.port) for _ in range(4)]
    for connection in connections:
        connection.request(
            "POST", "/v1/videos/sync", json.dumps({"prompt": denoising.prompt}), {"content-type": "application/json"}
        )
    wait_until(lambda: server.metrics()["waiting"] == 3)
    refused = server.post("/v1/videos")
    metrics = server.metrics()
    mean_seconds = metrics["busy_seconds_total"] / max(metrics["generations_total"]["completed"], 1)
    assert (refused.status_code, int(refused.headers["retry-after"])) == (429, max(math.ceil(mean_seconds), 1))
    with pytest.raises(vg.ServerError, match="queue is full"):
        vg.Client(server.url, timeout=0.5).image("a car")
    with ThreadPoolExecutor() as pool:
        patient = pool.submit(server.client.image, "a car", seed=5, num_inference_steps=1)
        wait_until(lambda: server.counts("replies_total")["429"] >= 3)
        for connection in connections:
            connection.close()
        wait_until(lambda: server.counts("replies_total").get("499") == 3)
        denoising.open()
        assert np.array_equal(patient.result().pixels, frames_for(5, 1)[0])
    assert "cancelled after step 2 of 35" in server.new_logs
    assert server.counts("generations_total")["cancelled"] == 1
    cancelled = server.metrics()["generations_total"]["cancelled"]
    text = server.get("/metrics", headers={"accept": "text/plain"}).text
    assert f'visualgen_generations_total{{status="cancelled"}} {cancelled}\n' in text


def test_a_job_that_kills_the_worker_three_times_fails_alone(server):
    poison, hungry, sound = (
        server.client.submit(prompt, image=FIRST_FRAME, **QUICK) for prompt in ("crash", "memory", "a car")
    )
    with pytest.raises(vg.GenerationError, match=r"ended the worker 3 times.*exit code -9"):
        poison.result()
    with pytest.raises(vg.GenerationError, match="out of memory"):
        hungry.result()
    assert sound.result() and server.post("/v1/videos/sync", prompt="memory").status_code == 503
    assert server.counts("workers_started_total") == 3
    assert server.media() == []
    assert server.get(f"/v1/videos/{poison.id}").json()["error"]["code"] == "worker_died"


@contextlib.contextmanager
def file_size_limit(server, size):
    """Make every write past `size` bytes of a file fail, as on a full disk."""
    if sys.platform != "linux":
        pytest.skip("limits another process")
    process = psutil.Process(server.process.pid)
    soft, hard = process.rlimit(psutil.RLIMIT_FSIZE)
    process.rlimit(psutil.RLIMIT_FSIZE, (size, hard))
    try:
        yield
    finally:
        process.rlimit(psutil.RLIMIT_FSIZE, (soft, hard))


def test_a_job_whose_row_finds_no_room_leaves_no_media(server):
    with file_size_limit(server, 20_000), pytest.raises(vg.ServerError, match=r"503.*disk"):  # the image needs less
        server.client.submit("a car " * 5000, image=FIRST_FRAME, **QUICK)
    assert server.media() == []
    assert server.client.jobs() == []


def test_media_are_on_disk_from_the_reply_until_the_job_ends(server, denoising):
    held = held_job(server, denoising)
    deleted, damaged, kept = (server.client.submit("a car", image=FIRST_FRAME, **QUICK) for _ in range(3))
    assert server.media() == [deleted.id, damaged.id, kept.id]
    assert np.array_equal(np.load(server.storage / f"media/{kept.id}/image.npy"), Image.open(FIRST_FRAME))
    deleted.cancel()
    assert server.media() == [damaged.id, kept.id]
    (server.storage / f"media/{damaged.id}/image.npy").write_bytes(b"")
    denoising.open()
    assert held.result()
    with pytest.raises(vg.GenerationError, match="is missing from the server's storage or is damaged"):
        damaged.result()
    assert server.get(f"/v1/videos/{damaged.id}").json()["error"]["code"] == "storage_failed"
    assert np.array_equal(kept.result().frames[0], Image.open(FIRST_FRAME))
    wait_until(lambda: server.media() == [])


def test_jobs_are_listed_in_pages(server):
    ids = [server.client.submit("a car", **QUICK).id for _ in range(3)]

    def page(**query):
        listing = server.get("/v1/videos", params=query).json()
        assert list(listing) == ["object", "data", "first_id", "last_id", "has_more"]
        return [job["id"] for job in listing["data"]], listing["last_id"], listing["has_more"]

    assert page(limit=2) == (ids[:2], ids[1], True)
    assert page(limit=2, after=ids[0]) == (ids[1:], ids[2], False)
    assert page(order="desc", after=ids[2]) == ([ids[1], ids[0]], ids[0], False)
    assert page(after=ids[2]) == ([], None, False)
    assert server.get("/v1/videos", params={"limit": 0}).status_code == 422


def test_only_a_job_can_be_deleted_and_a_lost_file_is_a_404(server):
    image_url = first_image(server.post("/v1/images/generations"))["url"]
    image_id = image_url.split("/")[-2]
    assert requests.delete(f"{server.url}/v1/videos/{image_id}").status_code == 404
    assert requests.get(image_url).ok
    (server.storage / f"files/{image_id}_0.png").unlink()
    assert "has been removed from the storage" in requests.get(image_url).json()["message"]
    assert server.get("/v1/receipts/none").json()["message"].startswith("Receipt 'none' not found")


def test_a_disk_with_no_room_at_all_fails_that_job_alone(server, denoising):
    job = held_job(server, denoising, image=FIRST_FRAME)
    with file_size_limit(server, 0):
        denoising.open()
        with pytest.raises(vg.GenerationError, match="storage failed"):
            job.result()
        assert server.post("/v1/videos").status_code == server.post("/v1/images/generations").status_code == 503
        with pytest.raises(vg.ServerError, match=r"503.*storage failed"):
            server.client.submit("a car", image=FIRST_FRAME, **QUICK)
        assert server.client.video("a car", **QUICK).data and server.client.health() and server.files() == []
        assert server.media() == [job.id]  # its failure is not yet written down, so a restart would run it again
    assert server.client.submit("a car", **QUICK).result()
    assert [job.status for job in server.client.jobs()] == ["failed", "completed"]


def test_a_stop_keeps_jobs_with_their_seeds_and_first_frames(server, denoising):
    image = server.post("/v1/images/generations", seed=1)
    running = held_job(server, denoising, image=FIRST_FRAME, seed=7)
    unseeded = server.post("/v1/videos", **QUICK).json()
    server.worker.terminate()  # as systemd does, to the whole group
    assert server.stop() == 0 and "Traceback" not in server.new_logs and "died" not in server.new_logs
    denoising.open()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(running.result)  # it outlasts the restart
        server.start()
        frames = waiting.result().frames
    assert np.array_equal(frames[0], Image.open(FIRST_FRAME)) and np.array_equal(frames[1:], frames_for(7, 5)[1:])
    assert np.array_equal(server.client.job(unseeded["id"]).result().frames, frames_for(unseeded["seed"], 5))
    assert requests.get(first_image(image)["url"]).content.startswith(b"\x89PNG")


def test_a_job_fails_if_the_model_has_changed(tmp_path, denoising):
    with Process(tmp_path / "storage", model=copy_model("pocket", tmp_path)) as server:
        job = held_job(server, denoising)
        edit_json(server.model / "scheduler/scheduler_config.json", flow_shift=2.0)
        server.worker.kill()
        assert server.process.wait(60) == 1
        server.stop()
        assert "files have changed" in server.logs
        server.start()
        with pytest.raises(vg.GenerationError, match="the model has changed"):
            job.result()


@pytest.mark.slow
def test_a_job_that_a_server_with_other_flags_resumes_says_so(tmp_path, denoising):
    with Process(tmp_path / "storage") as server:
        job = held_job(server, denoising)
        server.stop(signal.SIGKILL)
        server.flags = ("--fast", "--dtype", "float32")
        denoising.open()
        server.start()
        warning = "had neither --dtype nor --fast when it accepted this job, and has --dtype float32 --fast now"
        assert warning in job.result().receipt["warnings"][-1]
        assert "--fast" not in str(server.client.submit("a car", **QUICK).result().receipt["warnings"])


def test_results_expire_but_unfinished_jobs_do_not(tmp_path, denoising):
    with Process(tmp_path / "storage", "--retention_hours", 0.5 / 3600) as server:
        server.post("/v1/images/generations")
        server.post("/v1/videos")
        held = held_job(server, denoising)
        wait_until(lambda: [job.id for job in server.client.jobs()] == [held.id] and not server.files())
        assert held.refresh().status == "in_progress"


def test_storage_of_format_1_opens_whole(tmp_path):
    from visualgen.checkpoint.fingerprint import fingerprint
    from visualgen.checkpoint.locate import locate

    (tmp_path / "files").mkdir()
    script = Path(__file__).with_name("storage_format_1.sql").read_text()
    with contextlib.closing(sqlite3.connect(tmp_path / "jobs.sqlite3", isolation_level=None)) as database:
        database.executescript(script.replace("FINGERPRINT", fingerprint(locate("pocket"))))
        database.execute(  # a fourth job, with a field that no release has written
            """INSERT INTO jobs (id, created_at, fingerprint, format, summary, plan)
               SELECT 'video_unknown', created_at, fingerprint, format, summary, json_set(plan, '$.smell', 1)
               FROM jobs WHERE status = 'queued'"""
        )
    done = f"video_{1:032x}"
    (tmp_path / f"files/{done}_0.mp4").write_bytes(b"the clip")
    for stray in (f"video_{9:032x}_0.mp4", f".{9:032x}.partial", "notes.txt"):
        (tmp_path / "files" / stray).touch()
    with Process(tmp_path, "--retention_hours", 1e6) as server:
        completed, failed, queued, unknown = server.client.jobs()
        assert "Upgraded the storage from format 1 to format 2" in server.logs
        with pytest.raises(vg.GenerationError, match="a newer visualgen wrote it"):
            unknown.result()
        assert server.get(f"/v1/videos/{completed.id}/content").content == b"the clip" and "memory" in failed.error
        assert np.array_equal(queued.result().frames, frames_for(3, 5))
        assert server.files() == ["notes.txt", f"{done}_0.mp4", f"{queued.id}_0.safetensors"]


def test_a_second_server_on_the_same_storage_or_port_is_refused(server):
    with pytest.raises(vg.ServerError, match=r"(?s)stopped while starting.*another server is using it"):
        vg.serve("pocket", storage=server.storage, emulate=True, embed_receipt=False)
    with pytest.raises(vg.ServerError, match=rf"(?s)stopped while starting.*port {server.port} .* already in use"):
        vg.serve(vg.checkpoint_path("pocket"), port=server.port, api_key="sesame")


@pytest.mark.slow
def test_after_20_kills_every_accepted_job_completes(tmp_path, monkeypatch):
    monkeypatch.setattr("visualgen.client.retries.GAP_SECONDS", 0)  # a kill is to end each round's calls
    rng = random.Random(0)
    accepted = {}

    def keep_submitting(server):
        while True:
            try:
                seed = rng.randrange(2**32)
                accepted[server.client.submit("a car", image=FIRST_FRAME, seed=seed, **QUICK).id] = seed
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
        assert len(accepted) > 20
        for id, seed in accepted.items():
            assert np.array_equal(jobs[id][0], Image.open(FIRST_FRAME))
            assert np.array_equal(jobs[id][1:], frames_for(seed, 5)[1:])
        wait_until(lambda: server.media() == [])
        assert server.files() == [f"{id}_0.safetensors" for id in jobs]


def test_a_job_that_was_accepted_with_the_guardrail_off_meets_that_of_the_next_server(tmp_path):
    def jobs_with(guardrails, storage):
        service = open_service("pocket", None, None, make_policy(guardrails, None, False))
        return service, JobManager(storage, Supervisor(service, None, None), service, Settings())

    with contextlib.closing(Storage(tmp_path)) as storage:
        service, jobs = jobs_with("off", storage)
        plan = service.admit("a decapitated man", vg.VisualGenParams())
        job = jobs.create(WorkerRequest(plan, "mp4", True), summarize_job(VideoBody(prompt=""), plan, "pocket")).job
        assert not jobs.unfinished[job.id].prepare().plan.use_guardrails
        _, guarded = jobs_with("on", storage)
        guarded.resume()
        with pytest.raises(vg.GuardrailError, match="decapitated"):
            guarded.unfinished[job.id].prepare()
