import math
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

import visualgen as vg
from tests.helpers import copy_model, wait_until

WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def worker_of(logs):
    return int(re.findall(r"Ready \(worker (\d+)\)", logs)[-1])


def state_of(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except OSError:
        return "Z"


@pytest.mark.slow
@linux_only
def test_a_killed_worker_fails_one_request_and_stopping_leaves_nothing():
    with vg.serve("pocket") as server, ThreadPoolExecutor() as pool:
        client = vg.Client(server.url)

        def start_a_long_request():
            wait_until(lambda: state_of(worker_of(server.logs)) == "S")
            pending = pool.submit(client.video, "a car", num_inference_steps=500)
            wait_until(lambda: state_of(worker_of(server.logs)) == "R")
            return pending

        before = client.image("a car", seed=0, num_inference_steps=2).data
        assert "libtorch" not in Path(f"/proc/{server._process.pid}/maps").read_text()
        pending = start_a_long_request()
        assert client.health()
        os.kill(worker_of(server.logs), signal.SIGKILL)
        with pytest.raises(vg.GenerationError, match="worker died"):
            pending.result()
        assert not client.health()
        assert client.image("a car", seed=0, num_inference_steps=2).data == before

        pending = start_a_long_request()
        server.stop()
        with pytest.raises(vg.ServerError, match="shutting down"):
            pending.result()
    assert state_of(worker_of(server.logs)) == "Z" and server._process.returncode == 0
    assert "Traceback" not in server.logs


@pytest.mark.slow
@linux_only
def test_the_server_goes_when_its_owner_is_killed():
    code = """if True:
        import os, visualgen as vg

        server = vg.serve("pocket-4step")
        print(server.logs, flush=True)
        if os.fork():
            os.kill(os.getpid(), 9)
        os.closerange(1, 3)
        while vg.Client(server.url).health():  # as a DataLoader's worker would, it holds the server's stdin open
            pass
        os._exit(0)
    """
    logs = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300).stdout
    wait_until(lambda: state_of(worker_of(logs)) == "Z")
    assert not vg.Client(re.search(r"http://\S+", logs)[0]).health()


@pytest.mark.slow
def test_weights_that_cannot_load_stop_the_start_with_the_cause(tmp_path):
    folder = copy_model("pocket-4step", tmp_path)
    (folder / WEIGHTS).write_bytes(b"version https://git-lfs")
    with pytest.raises(vg.ServerError, match="is the download complete"):
        vg.serve(folder)


@pytest.mark.slow
def test_nan_is_a_500_that_names_the_step_and_the_next_request_works(tmp_path):
    from visualgen.pocket.words import IDS

    folder = copy_model("pocket-4step", tmp_path)
    tensors = load_file(vg.checkpoint_path("pocket-4step") / WEIGHTS)
    tensors["embed_tokens.weight"] = tensors["embed_tokens.weight"].clone()
    tensors["embed_tokens.weight"][IDS["truck"]] = math.nan
    save_file(tensors, folder / WEIGHTS)
    with vg.serve(folder) as server:
        with pytest.raises(vg.GenerationError, match=r"Video generation failed: NaN .* step 1 of 4"):
            vg.Client(server.url).video("a truck")
        assert vg.Client(server.url).image("a car").pixels.std() > 10
