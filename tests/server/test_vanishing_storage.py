"""A job is accepted only if the next server will find it."""

import contextlib
import os
import shutil
import signal
import sqlite3
import stat

import numpy as np
import pytest
from PIL import Image

import visualgen as vg
from tests.helpers import FIRST_FRAME, wait_until
from tests.server.stub import Process
from visualgen.guardrail.policy import make_policy
from visualgen.request.service import open_service
from visualgen.server import database_file
from visualgen.server import storage as storage_module
from visualgen.server.serving import Serving, summarize_job
from visualgen.server.settings import Settings
from visualgen.server.storage import Storage
from visualgen.server.supervisor import Supervisor
from visualgen.server.wire import VideoBody
from visualgen.server.worker import StorageError, WorkerRequest

QUICK = {"num_inference_steps": 3, "num_frames": 5, "format": "safetensors"}
LOSSES = {
    "folder": shutil.rmtree,
    "parent": lambda folder: shutil.rmtree(folder.parent),
    "moved": lambda folder: folder.rename(folder.with_name("elsewhere")),
    "database": lambda folder: (folder / "jobs.sqlite3").unlink(),
    "journal": lambda folder: (folder / "jobs.sqlite3-wal").unlink(),
    "media": lambda folder: shutil.rmtree(folder / "media"),
}


@pytest.fixture(scope="module")
def service():
    return open_service("pocket", None, None, make_policy("off", None, False))


@pytest.fixture
def serving(tmp_path, service):
    with contextlib.closing(Storage(tmp_path / "state/storage")) as storage:
        supervisor = Supervisor(service, None, None)  # it is never started
        supervisor.ready = True
        yield Serving(service, Settings(), supervisor, storage)


def accept(serving):
    params = vg.VisualGenParams(image_reference=vg.MediaRef(FIRST_FRAME.read_bytes(), "bytes"))
    plan = serving.service.admit("a car", params)
    summary = summarize_job(VideoBody(prompt="a car"), plan, "pocket")
    return serving.jobs.create(WorkerRequest(plan, "mp4", True), summary).job.id


def found_after_a_kill(folder, tmp_path):
    """Open a copy of the files as they are now, and list its jobs. Each maps to whether it has its first frame."""
    copy = shutil.copytree(folder, tmp_path / "copy")
    with contextlib.closing(Storage(copy)) as storage:
        ids = [row["id"] for row in storage.select("SELECT id FROM jobs")]
    return {id: (copy / f"media/{id}/image.npy").exists() for id in ids}


@pytest.mark.parametrize("loss", LOSSES)
def test_jobs_from_before_and_after_a_loss_are_found_again(serving, tmp_path, loss):
    folder = serving.storage.folder
    before = accept(serving)
    LOSSES[loss](folder)
    after = accept(serving)
    assert serving.why_not_ready() is None
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    with pytest.raises(StorageError, match="another server is using it"):
        Storage(folder)
    assert found_after_a_kill(folder, tmp_path) == {before: loss in ("database", "journal"), after: True}


def test_a_folder_that_goes_while_a_job_is_written_still_gets_that_job(serving, tmp_path, monkeypatch):
    write_media = serving.storage.write_media

    def write_and_lose(job_id, media):
        monkeypatch.undo()
        write_media(job_id, media)
        shutil.rmtree(serving.storage.folder)

    monkeypatch.setattr(serving.storage, "write_media", write_and_lose)
    job_id = accept(serving)
    assert found_after_a_kill(serving.storage.folder, tmp_path) == {job_id: True}


@pytest.mark.parametrize("mishap", ["the folder goes again", "the copy cannot be opened"])
def test_a_mishap_while_the_database_is_written_again_is_got_over(serving, tmp_path, monkeypatch, mishap):
    folder = serving.storage.folder
    before = accept(serving)
    connect_alone = storage_module.connect_alone

    def connect_with_mishap(database):
        monkeypatch.undo()
        if mishap == "the copy cannot be opened":
            raise sqlite3.OperationalError("too many open files")
        connection = connect_alone(database)
        shutil.rmtree(folder)
        return connection

    monkeypatch.setattr(storage_module, "connect_alone", connect_with_mishap)
    shutil.rmtree(folder)
    with pytest.raises(StorageError, match="storage cannot be used"):
        accept(serving)
    after = accept(serving)
    assert found_after_a_kill(folder, tmp_path) == {before: False, after: True}


def test_a_database_that_has_taken_its_place_is_left_alone(serving):
    folder = serving.storage.folder
    shutil.rmtree(folder)
    Storage(folder).close()
    theirs = (folder / "jobs.sqlite3").read_bytes()
    with pytest.raises(StorageError, match="another database has taken the place"):
        accept(serving)
    assert "storage cannot be used" in serving.why_not_ready()
    assert (folder / "jobs.sqlite3").read_bytes() == theirs


def test_a_folder_that_cannot_be_written_to_is_refused_at_the_start_and_later(serving, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: path.name != "files")  # root may write anywhere
    with pytest.raises(StorageError, match="this user may not write to files/"):
        accept(serving)
    assert "may not write" in serving.why_not_ready()
    (tmp_path / "other/files").mkdir(parents=True)
    with pytest.raises(StorageError, match="this user may not write to files/"):
        Storage(tmp_path / "other")


def test_nothing_is_written_beneath_a_disk_that_is_no_longer_mounted(serving):
    storage = serving.storage
    opened = storage._opened_files
    storage._opened_files = opened._replace(main=database_file.FileId(opened.main.disk + 1, 1))
    shutil.rmtree(storage.folder)
    with pytest.raises(StorageError, match="its disk is no longer mounted"):
        accept(serving)
    assert not storage.folder.exists()


@pytest.mark.slow
def test_a_server_refuses_jobs_and_says_so_until_its_folder_can_be_made_again(tmp_path, denoising):
    with Process(tmp_path / "state/storage") as server:
        (tmp_path / "file").touch()
        (tmp_path / "state").rename(tmp_path / "gone")
        (tmp_path / "file").rename(tmp_path / "state")
        wait_until(lambda: server.get("/health").status_code == 503)
        assert "storage cannot be used" in server.get("/health/live").text
        assert server.post("/v1/videos").status_code == 503
        assert server.post("/v1/videos/sync").status_code == 200
        assert server.metrics()["refusals_total"]["storage"] == 1

        (tmp_path / "state").unlink()
        wait_until(server.client.health)
        job = server.client.submit(denoising.prompt, image=FIRST_FRAME, **QUICK)
        server.stop(signal.SIGKILL)
        denoising.open()
        server.start()
        assert np.array_equal(job.result().frames[0], Image.open(FIRST_FRAME))


def test_a_job_whose_chunks_go_before_they_are_encoded_fails_and_does_not_wait_for_ever(server, encoding):
    job = server.client.submit(encoding.prompt, num_frames=61, num_inference_steps=1, extra_params={"chunked": True})
    encoding.wait_until_reached()
    shutil.rmtree(server.storage / "media" / job.id)
    encoding.open()
    with pytest.raises(vg.GenerationError, match="chunks were removed from the server's storage"):
        job.result()
