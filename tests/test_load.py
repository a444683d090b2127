"""The load test against the stand-in for trtllm-serve, and a short soak test."""

import json
import shutil

import pytest

import visualgen as vg
from benchmarks import load, soak
from benchmarks.timing import Sample, summarize
from tests.client.scripted import DROP, IMAGE, MODELS, Reply, Scripted
from tests.client.stand_in import StandIn
from tests.helpers import FIRST_FRAME


def test_it_times_trtllm_serve_and_deletes_only_its_own_jobs(capsys, monkeypatch):
    monkeypatch.setenv("VISUALGEN_API_KEY", "key")
    flags = ["--requests=8", "--mix=image,clip,job=2", "--prompt=a boat", "--size=48x32", "--frames=5"]
    with StandIn() as server:
        someone_elses = vg.Client(server.url).submit("a boat")
        server.seen.clear()
        assert load.main(["--url", server.url, "--image", str(FIRST_FRAME), *flags]) == 0
    kinds = json.loads(capsys.readouterr().out)["kinds"]
    assert list(server.jobs) == [someone_elses.id]
    assert len(server.seen) == 8 + 3 and [kind["ok"] for kind in kinds.values()] == [2, 2, 4]
    assert {(key, body["prompt"], body["size"]) for key, body in server.seen} == {("Bearer key", "a boat", "48x32")}
    clips = [body for _, body in server.seen if body.get("num_frames") == 5 and "image_reference" in body]
    assert len(clips) == kinds["clip"]["ok"] + kinds["job"]["ok"] + 2
    assert [kind["server timing ms"]["generation"]["p50"] for kind in kinds.values()] == [12.5] * 3


def test_it_times_flux_and_stops_at_a_kind_that_the_model_lacks(capsys):
    with StandIn(family="flux") as server:
        assert load.main(["--url", server.url, "--mix=image", "--requests=3"]) == 0
        assert load.main(["--url", server.url, "--mix=job"]) == 1
    assert "the first job failed" in capsys.readouterr().err and not server.jobs


def test_errors_are_counted_by_status_and_not_tried_again(capsys):
    with Scripted(MODELS, IMAGE, Reply(429), Reply(429), DROP, Reply(500, {"message": "NaN"}), IMAGE) as server:
        assert load.main(["--url", server.url, "--mix=image", "--requests=5", "--clients=1"]) == 1
    images = json.loads(capsys.readouterr().out)["kinds"]["image"]
    assert (images["ok"], images["errors"]) == (1, {"429": 2, "no reply": 1, "500": 1})


def test_failures_count_towards_neither_latency_nor_throughput():
    report = summarize([*(Sample("clip", ms / 1000) for ms in range(101)), Sample("clip", 9, error="500")], seconds=10)
    assert (report["latency ms"], report["ok per second"]) == ({"p50": 50, "p90": 90, "p99": 99, "max": 100}, 10.1)


@pytest.mark.parametrize("flag", ["--prompt=a car", "--mix=image=x", "--mix=image=0", "--mix=still", "--clients=0"])
def test_a_flag_that_cannot_work_is_refused(flag, capsys):
    with pytest.raises(SystemExit):
        load.main([flag])
    assert flag.split("=")[0] in capsys.readouterr().err.splitlines()[-1]


def test_the_soak_test_misses_each_kind_of_fault():
    report = {
        "statuses by the server's count": {"200": 9, "500": 1},
        "generations": {"failed": 1},
        "wrong replies": ["one"],
        "tracebacks in the log": 1,
        "median in each quarter": {"http": {"MiB": [80, 90, 100, 110], "threads": [2, 20, 20, 20]}},
        "metric series after each quarter": [100, 200, 300, 400],
        "MiB after each round of huge requests": [200, 300, 400, 500],
        "promtool": "no help text",
    }
    misses = list(soak.find_misses(report))
    assert len(misses) == 8 and "the http process went from 90 to 110 MiB" in misses


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("promtool"), reason=".ci/install-tools installs it")
def test_a_short_soak(capsys):
    soak.main(["--requests=400", "--clients=4"])
    report = json.loads(capsys.readouterr().out)
    assert not report["wrong replies"]
    assert not [miss for miss in report["misses"] if "went from" not in miss]  # it is still warming up
    assert report["requests"] >= 400 and report["actions"].keys() == {*soak.MIX, "huge"}
