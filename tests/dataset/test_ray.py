"""A batch on a real Ray cluster of two nodes on this machine."""

import secrets
import shutil
import tempfile
from pathlib import Path

import numpy as np
import psutil
import pytest

import visualgen as vg
from tests.helpers import FIRST_FRAME, QUICK, wait_until
from visualgen.dataset.manifest import Manifest
from visualgen.dataset.on_ray import ActorSettings, RayActors, choose_resource
from visualgen.dataset.stored import open_result, read_set

ROWS = vg.grid("the car {motion}", motion=["jumps", "reverses"], seed=range(6), image=FIRST_FRAME, format="safetensors")


@pytest.fixture
def cluster(monkeypatch):
    """Two nodes with a CPU each, on loopback alone."""
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # which makes loopback the nodes' address
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())  # or Ray writes one into the home folder
    folder = tempfile.mkdtemp()  # a socket's path must be short
    monkeypatch.setenv("RAY_TMPDIR", folder)
    from ray.cluster_utils import Cluster

    # Even with its statistics off, a head's API server asks the clouds' metadata addresses where it runs.
    monkeypatch.setattr("ray._private.node.Node.start_api_server", lambda *arguments, **options: None)
    node = {"num_cpus": 1, "object_store_memory": 100 << 20, "node_ip_address": "127.0.0.1"}
    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
    cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False, "_system_config": quick})
    try:
        cluster.second = cluster.add_node(**node)
        yield cluster
    finally:
        cluster.shutdown()
        shutil.rmtree(folder, ignore_errors=True)


def processes_of(node):
    return psutil.Process(node.all_processes["raylet"][0].process.pid).children(recursive=True)


def servers_on(node):
    return [process for process in processes_of(node) if "--tied_to_stdin" in process.cmdline()]


@pytest.mark.slow
def test_with_a_node_killed_midway_every_row_is_done_once_with_the_same_pixels(cluster, tmp_path, monkeypatch, capsys):
    give_work = RayActors._give_work
    doomed = []

    def kill_the_node_while_both_work(actors, slot, waiting, outcomes):
        if slot.state == "loaded" and not (doomed or all(each.state == "loaded" for each in actors._slots)):
            return  # or on a busy machine, the first actor could make every row
        give_work(actors, slot, waiting, outcomes)
        if not doomed and outcomes.rows_left <= 8:
            doomed.extend(servers_on(cluster.second))
            cluster.remove_node(cluster.second, allow_graceful=False)

    monkeypatch.setattr(RayActors, "_give_work", kill_the_node_while_both_work)
    finished = []
    finish = Manifest.finish
    monkeypatch.setattr(
        Manifest, "finish", lambda self, row, *more: (finished.append(row.number), finish(self, row, *more))
    )

    rows = [*ROWS, {"prompt": "a car", "image": FIRST_FRAME, "width": 97, "height": 64}]
    data = vg.batch(rows, tmp_path / "ray", ray=cluster.address, config=QUICK)
    assert "will be tried again, as its actor was lost" in capsys.readouterr().err
    assert sorted(finished) == list(range(1, len(ROWS) + 1))
    alone = vg.batch(rows, tmp_path / "alone", config=QUICK)
    assert data.table()["status"].tolist() == ["done"] * len(ROWS) + ["invalid"]
    assert len(list(Path(data.folder, "files").iterdir())) == len(ROWS)
    for ours, theirs in zip(read_set(data.folder)[:-1], read_set(alone.folder), strict=False):
        assert np.array_equal(open_result(data.folder, ours).frames, open_result(alone.folder, theirs).frames)
    assert len(doomed) == 1
    wait_until(lambda: not servers_on(cluster.head_node) and not doomed[0].is_running(), 30)


@pytest.mark.slow
def test_ray_restarts_an_actor_that_dies_and_retries_a_row_that_fails(cluster, tmp_path, monkeypatch):
    give_work = RayActors._give_work
    killed = []

    def kill_the_actor_and_in_the_next_round_its_server(actors, slot, waiting, outcomes):
        give_work(actors, slot, waiting, outcomes)
        if slot.row and slot.row.rejections == len(killed):
            (server,) = servers_on(cluster.head_node) + servers_on(cluster.second)
            (server if killed else server.parent()).kill()
            killed.append(server)

    monkeypatch.setattr(RayActors, "_give_work", kill_the_actor_and_in_the_next_round_its_server)
    rows = [{"prompt": "a red car jumps", "seed": 1}]
    data = vg.batch(rows, tmp_path, ray=cluster.address, actors=1, config=QUICK, reject_if="flags >= 0", retries=1)
    assert len(killed) == 2
    assert data.table()[["status", "rejections"]].to_numpy().tolist() == [["rejected", 2]]  # two rounds, on one actor


@pytest.mark.parametrize(
    ("device", "ranks", "nodes", "taken"),
    [
        (None, 4, [{"CPU": 2}, {"CPU": 64, "GPU": 8}], ("GPU", 4)),
        ("cuda", 1, [{"CPU": 2}], ("GPU", 1)),  # an autoscaler may bring one
        ("cpu", 1, [{"memory": 1}, {"CPU": 1, "GPU": 1}, {"CPU": 64}], ("CPU", 64)),
    ],
)
def test_an_actor_takes_a_gpu_for_each_rank_or_else_a_nodes_cpus(device, ranks, nodes, taken):
    assert choose_resource(nodes, ActorSettings("a model", {"device": device}, None, ranks)) == taken
