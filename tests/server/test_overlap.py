"""The next request takes the device while the one before it is checked, encoded and stored."""

import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import visualgen as vg
from tests.helpers import wait_until
from tests.server.stub import frames_for

QUICK = {"num_inference_steps": 3, "num_frames": 5, "format": "safetensors"}


def submit(server, prompt, seed):
    return server.client.submit(prompt, seed=seed, **QUICK)


def overlap(server, encoding, denoising):
    """Two jobs, with seeds 0 and 1: the first is being encoded, and the second is in its second step."""
    jobs = [submit(server, encoding.prompt, 0), submit(server, denoising.prompt, 1)]
    encoding.wait_until_reached()
    denoising.wait_until_reached()
    return jobs


def states(server):
    return [(job.status, job.progress) for job in server.client.jobs()]


def assert_own_clips(jobs):
    for seed, job in enumerate(jobs):
        assert np.array_equal(job.result(timeout=60).frames, frames_for(seed, 5))


def test_two_are_under_way_and_no_more(server, encoding, denoising):
    jobs = [*overlap(server, encoding, denoising), submit(server, "a car", 2)]
    assert states(server) == [("in_progress", 75), ("in_progress", 25), ("queued", 0)]
    denoising.open()
    wait_until(lambda: jobs[1].refresh().progress == 75)
    with pytest.raises(TimeoutError):
        jobs[1].result(timeout=0.3)
    assert states(server) == [("in_progress", 75), ("in_progress", 75), ("queued", 0)]
    assert (server.metrics()["running"], server.metrics()["waiting"]) == (2, 1)
    encoding.open()
    assert_own_clips(jobs)
    assert server.counts("generations_total") == {"completed": 3, "failed": 0, "cancelled": 0}


def test_deleting_or_failing_one_of_the_two_spares_the_other(server, encoding, denoising):
    first, second = overlap(server, encoding, denoising)
    first.cancel()
    denoising.open()
    broken = submit(server, "fail encoding", 2)
    last = submit(server, "a car", 3)
    encoding.open()
    assert np.array_equal(second.result().frames, frames_for(1, 5))
    with pytest.raises(vg.GenerationError, match="the encoder refused"):
        broken.result()
    assert np.array_equal(last.result().frames, frames_for(3, 5))
    assert server.files() == [f"{job.id}_0.safetensors" for job in (second, last)]
    assert server.counts("workers_started_total") == 0


def test_a_request_outlives_the_crash_of_the_job_behind_it(server, encoding):
    with ThreadPoolExecutor() as pool:
        innocent = pool.submit(server.client.video, encoding.prompt, seed=0, **QUICK)
        encoding.wait_until_reached()
        poison = submit(server, "crash", 1)
        encoding.wait_until_reached()  # again, on the next worker
        assert poison.refresh().status == "in_progress"
        assert server.metrics()["running"] == 1
        encoding.open()
        assert np.array_equal(innocent.result().frames, frames_for(0, 5))
    with pytest.raises(vg.GenerationError, match="ended the worker 3 times"):
        poison.result()
    assert submit(server, "a car", 2).result()
    assert server.counts("workers_started_total") == 3


def test_a_job_that_crashes_the_encoder_fails_alone(server):
    poison = submit(server, "crash encoding", 1)
    innocent = submit(server, "a car", 0)
    with pytest.raises(vg.GenerationError, match="ended the worker 3 times"):
        poison.result()
    assert_own_clips([innocent])
    assert submit(server, "a car", 2).result()
    assert server.counts("workers_started_total") == 3


def test_a_worker_with_a_broken_device_still_delivers_the_file_before(server, encoding):
    job = submit(server, encoding.prompt, 0)
    with ThreadPoolExecutor() as pool:
        breaking = pool.submit(server.post, "/v1/videos/sync", prompt="break the device")
        wait_until(lambda: not server.client.health(), 30)
        encoding.open()
        assert breaking.result().status_code == 500
    assert_own_clips([job])
    assert "will run again" not in server.new_logs


@pytest.mark.parametrize("number", [None, signal.SIGKILL], ids=["stopped", "killed"])
def test_both_jobs_outlive_the_server_and_then_run_one_at_a_time(server, encoding, denoising, number):
    jobs = overlap(server, encoding, denoising)
    denoising.open()
    wait_until(lambda: jobs[1].refresh().progress == 75)
    server.stop(number)
    assert "Traceback" not in server.new_logs
    server.start()
    encoding.wait_until_reached()
    assert states(server) == [("in_progress", 75), ("queued", 0)]
    encoding.open()
    assert_own_clips(jobs)
