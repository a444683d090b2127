"""`visualgen batch` from end to end, against the real server around a stand-in model."""

import contextlib
import json
import random
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

import visualgen as vg
from tests.helpers import FIRST_FRAME, run_cli, wait_until
from tests.server.stub import Process, frames_for
from visualgen.cli import app
from visualgen.dataset.endpoints import ChildEndpoint
from visualgen.media.formats import decode


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Process(tmp_path_factory.mktemp("storage")) as server:
        yield server


@pytest.fixture
def doomed(tmp_path):
    """A server that the test may kill."""
    with Process(tmp_path / "storage") as server:
        yield server


def run_here(folder, *arguments):
    """Run the command in this process, which is quicker. An error of ours is in the result's `exception`."""
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        with contextlib.chdir(folder):
            return CliRunner().invoke(app, list(arguments))
    finally:
        signal.signal(signal.SIGTERM, on_sigterm)


def completed(server):
    return server.get("/metrics").json()["generations_total"]["completed"]


def write_table(folder, *rows, steps=2):
    lines = [f"{row},{steps},5" for row in rows]
    (folder / "table.csv").write_text("\n".join(["prompt,seed,num_inference_steps,num_frames", *lines]))


def arguments(*servers):
    return ["batch", "table.csv", "--out", "out", "--format", "safetensors", *(f"--url={each.url}" for each in servers)]


def start(folder, *servers, flags=()):
    command = [sys.executable, "-m", "visualgen", *arguments(*servers), *flags]
    return subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def manifest(folder, name="manifest.jsonl"):
    return [json.loads(line) for line in (folder / "out" / name).read_text().splitlines()]


def made(folder):
    """Each finished file, and what would change if it were written again."""
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in (folder / "out/files").glob("[!.]*")}


def assert_whole(folder, seeds):
    entries = manifest(folder)
    assert [(entry["status"], entry["receipt"]["request"]["seed"]) for entry in entries] == [
        ("done", seed) for seed in seeds
    ]
    for entry in entries:
        frames = decode((folder / "out" / entry["file"]).read_bytes(), "safetensors")
        assert np.array_equal(frames, frames_for(entry["seed"], 5))
    assert len(list((folder / "out/files").iterdir())) == len(entries)


@pytest.mark.parametrize("own_server", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_it_carries_on_past_bad_rows(server, tmp_path, own_server):
    command = ["batch", "table.jsonl", "--out", "out"]
    if not own_server:
        command.append(f"--url={server.url}")
    rows = [
        {"prompt": "the car jumps <script>", "image": str(FIRST_FRAME)},
        {"prompt": "a decapitated man"},
        {"prompt": "a car", "width": 97, "height": 64},
        {"prompt": "a red robot", "format": "png", "id": "robot 1"},
    ]
    (tmp_path / "table.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows) + "{broken\n")
    checked = run_here(tmp_path, *command, "--check")
    assert checked.exit_code == 1 and "Line 2 is blocked" in checked.stderr and not (tmp_path / "out").exists()
    result = run_here(tmp_path, *command)
    entries = manifest(tmp_path)
    assert result.exit_code == 1 and "5 rows: 2 done, 2 invalid, 1 blocked" in result.stdout, result.stderr
    assert [entry["status"] for entry in entries] == ["done", "blocked", "invalid", "done", "invalid"]
    clip, still = [entry for entry in entries if entry["status"] == "done"]
    assert clip["receipt"]["request"]["task"] == "image-to-video"
    assert still["file"].startswith("files/robot-1-")
    assert Image.open(tmp_path / "out/contact_sheet.png").width > 1000
    assert f"Review them in {tmp_path / 'out/index.html'}" in result.stdout


def test_an_edited_table_redoes_only_what_changed_and_loses_nothing(server, tmp_path):
    completed_before = completed(server)
    write_table(tmp_path, "a car,1", "a car,2", "a car,3")
    assert run_here(tmp_path, *arguments(server)).exit_code == 0
    first, second, _third = manifest(tmp_path)
    before = made(tmp_path)
    write_table(tmp_path, "a car,9", "a car,3", "a car,1")
    assert "1 earlier result(s) match no row" in run_here(tmp_path, *arguments(server)).stdout
    assert manifest(tmp_path, "retired.jsonl") == [second] and before.items() < made(tmp_path).items()
    write_table(tmp_path, "a car,1", "a car,2", "a car,3", "a car,9")
    (tmp_path / "out" / first["file"]).write_bytes(b"damaged")
    assert run_here(tmp_path, *arguments(server)).exit_code == 0 and not (tmp_path / "out/retired.jsonl").exists()
    assert_whole(tmp_path, [1, 2, 3, 9])
    assert completed(server) - completed_before == 5


def test_its_own_server_is_not_started_for_a_check(tmp_path):
    (tmp_path / "table.csv").write_text("prompt,guidance_scale\na car,6\na car,\n")
    result = run_here(tmp_path, "batch", "table.csv", "--out", "out", "--check")
    assert "Line 2 is invalid" in result.stderr and "guidance_scale" in result.stderr
    assert result.stdout == "2 rows: 1 invalid, 1 pending\n"


def test_warnings_are_counted_and_a_flood_of_bad_rows_is_cut_short(server, tmp_path):
    table = "prompt,model,seed\n" + "a café,other,1\n" * 2 + "a car,,bad\n" * 22
    (tmp_path / "table.csv").write_bytes(table.encode("cp1252"))
    said = run_here(tmp_path, *arguments(server)).stderr
    assert "Warning: the table is not UTF-8" in said
    assert said.count("Warning for 2 row(s): model 'other' was asked for") == 1
    assert said.count("is invalid") == 20 and "And 2 more bad rows" in said


def test_a_dead_servers_rows_go_to_the_other(server, doomed, tmp_path):
    write_table(tmp_path, *(f"a car,{seed}" for seed in range(16)), steps=15)
    batch = start(tmp_path, server, doomed)
    wait_until(lambda: completed(doomed) and doomed.get("/metrics").json()["running"])
    doomed.stop(signal.SIGKILL)
    assert batch.wait(120) == 0, batch.stdout.read()
    assert_whole(tmp_path, range(16))


def test_ctrl_c_and_a_lost_server_leave_a_manifest_to_resume_from(doomed, tmp_path):
    server = doomed
    hold = tmp_path / "hold"
    hold.touch()
    write_table(tmp_path, "a car,0", f"hold {hold},1", "a car,2")
    batch = start(tmp_path, server)
    wait_until(lambda: made(tmp_path))
    assert "another batch is writing" in str(run_here(tmp_path, *arguments(server)).exception)
    batch.send_signal(signal.SIGTERM)
    assert "1 done" in batch.communicate(timeout=60)[0] and batch.returncode == 130
    assert [entry["status"] for entry in manifest(tmp_path)] == ["done", "pending", "pending"]
    batch = start(tmp_path, server, flags=["--patience", "1"])
    wait_until(lambda: server.get("/metrics").json()["waiting"])
    server.stop(signal.SIGKILL)
    assert "no server has been ready for 1 s" in batch.communicate(timeout=60)[0]
    hold.unlink()
    assert run_here(tmp_path, *arguments(server.start())).exit_code == 0
    assert_whole(tmp_path, range(3))


def test_a_data_set_takes_one_model(server, tmp_path):
    write_table(tmp_path, "a car,0", steps=4)
    with Process(tmp_path / "second", model="pocket-4step") as student:
        assert "takes one model" in str(run_here(tmp_path, *arguments(server, student)).exception)
        assert run_here(tmp_path, *arguments(server)).exit_code == 0
        assert "was made with pocket " in run_cli(*arguments(student), cwd=tmp_path).stderr
    assert "cannot reach" in str(run_here(tmp_path, *arguments(student)).exception)


@pytest.mark.slow  # it starts a server twice; test_dispatch.py has the quick form
def test_a_server_that_joins_with_another_model_is_left_out(server, tmp_path):
    hold = tmp_path / "hold"
    hold.touch()
    write_table(tmp_path, f"hold {hold},0")
    with Process(tmp_path / "second", model="pocket-4step") as second:
        second.stop()
        batch = start(tmp_path, server, second)
        wait_until(lambda: server.get("/metrics").json()["running"])
        second.start()
        assert any("takes one model" in line for line in batch.stdout)
        hold.unlink()
        assert "1 done" in batch.communicate(timeout=60)[0] and batch.returncode == 0


def test_its_own_server_is_started_again(tmp_path):
    class Child(Process):
        def _has_ended(self):
            return self.process.poll() is not None

    children = []

    def start_child():
        children.append(Child(tmp_path).start())
        return children[-1]

    with contextlib.closing(ChildEndpoint(start_child, None, None)) as server:
        children[0].stop(signal.SIGKILL)
        with pytest.raises(vg.ServerError, match=r"(?s)Its log ends.*Ready"):
            server.ping()
        assert server.ping() and server.url == children[1].url


def test_files_that_no_batch_wrote_are_not_written_over(server, tmp_path):
    write_table(tmp_path, "a car,0")
    (tmp_path / "out").mkdir()
    for name in ("index.html", "manifest.jsonl"):
        (tmp_path / "out" / name).write_text('{"mine": 1}\n')
        assert "another --out" in str(run_here(tmp_path, *arguments(server)).exception)
        assert (tmp_path / "out" / name).read_text() == '{"mine": 1}\n'


@pytest.mark.parametrize("kills", [2, pytest.param(20, marks=pytest.mark.slow)])
def test_after_kills_every_row_is_done_and_none_twice(server, tmp_path, kills):
    rng = random.Random(0)
    finished = {}
    seeds = range(6 * kills + 20)
    write_table(tmp_path, *(f"a car,{seed}" for seed in seeds))
    for _ in range(kills):
        batch = start(tmp_path, server, server)
        wait_until(lambda: len(made(tmp_path)) > len(finished))  # noqa: B023
        time.sleep(rng.uniform(0, 0.1))
        batch.kill()
        batch.communicate()
        assert finished.items() < made(tmp_path).items()
        finished = made(tmp_path)
    assert run_here(tmp_path, *arguments(server)).exit_code == 0 and finished.items() < made(tmp_path).items()
    assert_whole(tmp_path, seeds)
