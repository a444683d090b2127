"""The client and a batch, while the real server drains and is started again."""

import itertools
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import visualgen as vg
from tests.helpers import wait_until
from tests.server.stub import Process, frames_for
from visualgen.client.retries import TurnedAwayError
from visualgen.dataset.endpoints import Endpoint
from visualgen.dataset.rows import read_rows
from visualgen.dataset.table import read_table

pytestmark = pytest.mark.slow

QUICK = {"num_inference_steps": 3, "format": "safetensors"}


def test_loops_of_each_call_run_through_a_restart(tmp_path, monkeypatch):
    monkeypatch.setattr("visualgen.client.retries.GAP_SECONDS", 60)  # however slowly this machine starts a server
    done = threading.Event()
    made = {"image": [], "video": [], "submit": [], "extend": []}

    def keep_calling(client, name):
        for seed in itertools.takewhile(lambda _: not done.is_set(), itertools.count()):
            if name == "image":
                result = client.image("a car", seed=seed, **QUICK)
            elif name == "extend":
                result = client.extend(frames_for(0, 5), "a car", seconds=1, seed=seed, **QUICK)
            else:
                result = getattr(client, name)("a car", seed=seed, num_frames=5, **QUICK)
            made[name].append(result.result() if name == "submit" else result)

    def wait_for_one_more_of_each(loops):
        before = {name: len(results) for name, results in made.items()}
        wait_until(lambda: any(loop.done() for loop in loops) or all(len(made[name]) > before[name] for name in made))

    with Process(tmp_path) as server, ThreadPoolExecutor(len(made)) as pool:
        loops = [pool.submit(keep_calling, vg.Client(server.url), name) for name in made]
        try:
            wait_for_one_more_of_each(loops)
            assert server.stop(signal.SIGTERM) == 0
            server.start()
            wait_for_one_more_of_each(loops)
        finally:
            done.set()
        for loop in loops:
            loop.result()
        assert len(server.client.jobs()) == len(made["submit"]) + len(made["extend"])
    for name, results in made.items():
        for seed, result in enumerate(results):
            assert np.array_equal(result.pixels if name == "image" else result.frames[0], frames_for(seed, 1)[0])
            assert result.receipt["request"]["seed"] == seed and result.receipt["model"]  # the server's own receipt


def test_a_batch_takes_its_rows_back_from_a_draining_server(tmp_path, denoising):
    (tmp_path / "table.csv").write_text("prompt,video,seconds\na car,,\na car,car.mp4,1\n")
    with Process(tmp_path / "storage") as server, ThreadPoolExecutor(1) as pool:
        server.client.video("a car", num_frames=5, num_inference_steps=3).save(tmp_path / "car.mp4")
        plain, continuation = read_rows(read_table(tmp_path / "table.csv"), tmp_path, "mp4", [])
        endpoint = Endpoint(server.url, None, None)
        running = server.client.submit(denoising.prompt, num_frames=5, **QUICK)
        denoising.wait_until_reached()
        waiting = pool.submit(endpoint.make, continuation)
        wait_until(lambda: waiting.done() or len(server.client.jobs()) == 2)

        server.process.send_signal(signal.SIGTERM)
        with pytest.raises(TurnedAwayError):
            waiting.result(60)
        with pytest.raises(TurnedAwayError):
            endpoint.make(plain)
        assert [job.id for job in server.client.jobs()] == [running.id]
