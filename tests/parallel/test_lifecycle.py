"""Ranks that we start, and ranks that torchrun starts."""

import json
import os
import shutil
import subprocess
import sys
import time

import psutil
import pytest
import requests
from PIL import Image

import visualgen as vg
from tests.helpers import IMAGE, QUICK, ROOT, copy_model, levels_apart, wait_until

pytestmark = pytest.mark.slow
TWO = QUICK | {"parallel_config": {"ulysses_size": 2}}


def ranks_under(pid):
    """Not torchrun itself, whose command line names the module too."""
    found = [each for each in psutil.Process(pid).children(recursive=True) if each.status() != "zombie"]
    return [each for each in found if "visualgen.engine.rank" in each.cmdline() and "RANK" in each.environ()]


def test_the_engine_cancels_previews_and_outlives_the_timeout(student, monkeypatch):
    monkeypatch.setenv("VISUALGEN_RANK_TIMEOUT", "4")
    params, previews = vg.VisualGenParams(seed=0, extra_params=IMAGE), []
    with vg.VisualGen(
        "pocket-4step", QUICK | {"parallel_config": {"ulysses_size": 2, "parallel_vae_size": 2}}
    ) as engine:
        ranks = ranks_under(os.getpid())
        with pytest.raises(ZeroDivisionError):
            engine.generate("a robot", params, on_step=lambda step: 1 / (step.number - 2))
        with pytest.raises(vg.RequestError, match="too few to share among 2 ranks"):
            engine.generate("a car", params.model_copy(update={"width": 8, "height": 8}))
        engine.generate("a car", params, on_step=(steps := []).append)
        with pytest.raises(vg.RequestError, match="only while on_step has that step"):
            steps[0].preview()
        time.sleep(6)
        got = engine.generate("a red car", params, on_step=lambda step: previews.append(step.preview()))
        assert len(ranks) == 2 and ranks_under(os.getpid()) == ranks
        (frozen := next(rank for rank in ranks if rank.environ()["RANK"] == "1")).suspend()
        try:
            with pytest.raises(vg.GenerationError, match="a rank has gone"):
                engine.generate("a car", params)
        finally:
            frozen.kill()
    assert levels_apart(got.image, student.generate("a red car", params).image) <= 1
    assert len(previews) == 4 and levels_apart(previews[-1], got.image) <= 1
    wait_until(lambda: not any(rank.is_running() for rank in ranks), 10)


def test_a_failure_while_loading_reaches_the_caller(tmp_path):
    folder = copy_model("pocket-4step", tmp_path)
    (folder / "transformer/diffusion_pytorch_model.safetensors").write_bytes(b"")
    with pytest.raises(vg.CheckpointError, match="is the download complete"):
        vg.VisualGen(folder, TWO)


def test_a_rank_that_runs_out_of_memory_fails_that_job_alone():
    with vg.serve("pocket", config=TWO) as server:
        client = vg.Client(server.url)
        client.image("a car", num_inference_steps=2)
        rank = next(rank for rank in ranks_under(os.getpid()) if rank.environ()["RANK"] == "1")
        rank.rlimit(psutil.RLIMIT_DATA, (1, 1))
        large, small = (client.submit("a car", num_inference_steps=2, num_frames=count) for count in (33, 1))
        with pytest.raises(vg.GenerationError, match="out of memory"):
            large.result(timeout=200)
        assert len(small.result(timeout=200).frames) == 1 and server.logs.count("Ready (") == 2


def test_a_killed_rank_is_noticed_its_jobs_complete_and_stopping_leaves_none(teacher):
    with vg.serve("pocket", config=TWO) as server:
        client = vg.Client(server.url)
        jobs = [client.submit("a red car", seed=seed, num_frames=5, format="safetensors") for seed in range(2)]
        wait_until(lambda: jobs[0].refresh() and jobs[0].progress)
        first = ranks_under(os.getpid())
        killed = time.monotonic()
        next(rank for rank in first if rank.environ()["RANK"] == "1").kill()
        wait_until(lambda: not client.health(), 30)
        print(f"health was 503 after {time.monotonic() - killed:.1f} s")
        wanted = teacher.generate("a red car", vg.VisualGenParams(seed=0, num_frames=5)).video[0]
        assert (
            levels_apart(jobs[0].result(timeout=200).frames, wanted) <= 1
            and len(jobs[1].result(timeout=200).frames) == 5
        )
        second = ranks_under(os.getpid())
        leader = next(rank for rank in second if rank.environ()["RANK"] == "0")

        def reports_its_memory():
            used = requests.get(f"{server.url}/metrics").json()["device_memory_bytes"]["used"]
            return used == pytest.approx(leader.memory_info().rss, rel=0.05)

        wait_until(reports_its_memory, 10)
        assert client.health() and len(second) == 2 and not any(rank.is_running() for rank in first)
    wait_until(lambda: not any(rank.is_running() and rank.status() != "zombie" for rank in second), 10)


UNSHARE = ["unshare", "--user", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]


def test_two_nodes_in_two_network_namespaces_serve_a_request(student, tmp_path):
    if not (shutil.which("ip") and shutil.which("unshare")) or subprocess.run([*UNSHARE, "true"]).returncode:
        pytest.skip("needs iproute2, and leave to make network namespaces")
    (tmp_path / "two.yaml").write_text("{parallel_config: {ulysses_size: 2}, compilation_config: {skip_warmup: true}}")
    command = [*UNSHARE, "bash", ROOT / "tests/parallel/two_nodes.sh", sys.executable]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-5000:]
    wanted = student.generate("a red car", vg.VisualGenParams(seed=0, extra_params=IMAGE)).image[0]
    assert levels_apart(Image.open(tmp_path / "car.png"), wanted) <= 1
    assert json.loads((tmp_path / "receipt.json").read_text())["runtime"]["ranks"] == 2
