import contextlib
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from tests.helpers import FIRST_FRAME

FORM = {"prompt": "a car", "num_inference_steps": "3", "num_frames": "5"}


def submit(server, key, image=None, **fields):
    files = {"image_reference": image or FIRST_FRAME.read_bytes()}
    return requests.post(f"{server.url}/v1/videos", data=FORM | fields, files=files, headers={"Idempotency-Key": key})


def test_tries_that_arrive_together_make_one_job(server):
    with ThreadPoolExecutor(3) as pool:
        replies = list(pool.map(lambda _: submit(server, "one"), range(3)))
    assert {reply.status_code for reply in replies} == {202}
    assert len({(reply.json()["id"], reply.json()["seed"]) for reply in replies}) == 1
    assert sorted(reply.headers.get("idempotent-replayed", "") for reply in replies) == ["", "true", "true"]
    (job,) = server.client.jobs()
    job.result()
    assert submit(server, "one").json()["status"] == "completed"
    assert server.media() == []
    assert server.counts("generations_total")["completed"] == 1


def test_a_key_is_for_one_request_and_ends_with_its_job(server):
    first = submit(server, "one").json()["id"]
    for other in (submit(server, "one", seed=1), submit(server, "one", image=FIRST_FRAME.read_bytes() + b" ")):
        assert other.status_code == 422
        assert f"another request, which made {first}" in other.json()["message"]
    assert submit(server, "two").json()["id"] != first
    server.client.job(first).cancel()
    assert submit(server, "one", seed=1).status_code == 202


def test_a_refused_request_does_not_use_up_its_key(server):
    assert submit(server, "one", size="3x3").status_code == 400
    assert submit(server, "one").status_code == 202


def test_a_repeat_is_answered_though_the_queue_is_full(server, denoising):
    ids = [submit(server, f"key {n}", prompt=denoising.prompt).json()["id"] for n in range(4)]
    assert submit(server, "new").status_code == 429
    assert submit(server, "key 3", prompt=denoising.prompt).json()["id"] == ids[3]


@pytest.mark.parametrize("key", ["", "k" * 256, "clé"])
def test_a_malformed_key_is_refused(server, key):
    reply = submit(server, key)
    assert reply.status_code == 400
    assert "Idempotency-Key must be 1 to 255" in reply.json()["message"]


@pytest.mark.slow
def test_a_key_outlives_a_kill_but_not_a_job_that_an_older_server_deleted(server):
    kept, deleted = (submit(server, key).json()["id"] for key in ("kept", "deleted"))
    server.stop(9)
    with contextlib.closing(sqlite3.connect(server.storage / "jobs.sqlite3")) as database, database:
        database.execute("DELETE FROM jobs WHERE id = ?", (deleted,))
    server.start()
    assert submit(server, "kept").json()["id"] == kept
    assert submit(server, "deleted").json()["id"] not in (kept, deleted)
