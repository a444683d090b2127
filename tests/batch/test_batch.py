import json
import random
import signal
import subprocess
import sys
import time
from contextlib import closing

import numpy as np
import pytest
from PIL import Image

import visualgen as vg
from tests.helpers import FIRST_FRAME, run_cli, wait_until
from tests.server.stub import Process, frames_for
from visualgen.batch.servers import OwnServer
from visualgen.media.formats import decode

pytestmark = pytest.mark.slow  # each starts servers of its own


@pytest.fixture
def server(tmp_path):
    with Process(tmp_path / "storage") as server:
        yield server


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


def test_it_starts_its_own_server_and_carries_on_past_bad_rows(tmp_path):
    rows = [
        {"prompt": "the car jumps <script>", "image": str(FIRST_FRAME)},
        {"prompt": "a decapitated man"},
        {"prompt": "a car", "guidance_scale": 6},
        {"prompt": "a red robot", "format": "png", "id": "robot 1"},
    ]
    (tmp_path / "table.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows) + "{broken\n")
    checked = run_cli("batch", "table.jsonl", "--out", "out", "--check", cwd=tmp_path)
    assert checked.returncode == 1 and "Line 2 is blocked" in checked.stderr and not (tmp_path / "out").exists()
    result = run_cli("batch", "table.jsonl", "--out", "out", cwd=tmp_path)
    entries = manifest(tmp_path)
    assert result.returncode == 1 and "5 rows: 2 done, 2 invalid, 1 blocked" in result.stdout, result.stderr
    assert [entry["status"] for entry in entries] == ["done", "blocked", "invalid", "done", "invalid"]
    assert entries[0]["receipt"]["request"]["task"] == "image-to-video" and entries[3]["file"].startswith(
        "files/robot-1-"
    )
    assert Image.open(tmp_path / "out/contact_sheet.png").width > 1000
    assert "&lt;script&gt;" in (page := (tmp_path / "out/index.html").read_text()) and "<script" not in page


def test_an_edited_table_redoes_only_what_changed_and_loses_nothing(server, tmp_path):
    write_table(tmp_path, "a car,1", "a car,2", "a car,3")
    assert run_cli(*arguments(server), cwd=tmp_path).returncode == 0
    first, before = manifest(tmp_path), made(tmp_path)
    write_table(tmp_path, "a car,9", "a car,3", "a car,1")
    assert "1 earlier result(s) match no row" in run_cli(*arguments(server), cwd=tmp_path).stdout
    assert manifest(tmp_path, "retired.jsonl") == [first[1]] and before.items() < made(tmp_path).items()
    write_table(tmp_path, "a car,1", "a car,2", "a car,3", "a car,9")
    (tmp_path / "out" / first[0]["file"]).write_bytes(b"damaged")
    assert run_cli(*arguments(server), cwd=tmp_path).returncode == 0 and not (tmp_path / "out/retired.jsonl").exists()
    assert_whole(tmp_path, [1, 2, 3, 9])
    assert server.get("/metrics").json()["generations_total"]["completed"] == 5


def test_a_dead_servers_rows_go_to_the_other(server, tmp_path):
    write_table(tmp_path, *(f"a car,{seed}" for seed in range(16)), steps=15)
    with Process(tmp_path / "second") as second:
        batch = start(tmp_path, server, second)
        wait_until(
            lambda: (figures := second.get("/metrics").json())["generations_total"]["completed"] and figures["running"]
        )
        second.stop(signal.SIGKILL)
    assert batch.wait(120) == 0, batch.stdout.read()
    assert_whole(tmp_path, range(16))


def test_ctrl_c_and_a_lost_server_leave_a_manifest_to_resume_from(server, tmp_path):
    (hold := tmp_path / "hold").touch()
    write_table(tmp_path, "a car,0", f"hold {hold},1", "a car,2")
    batch = start(tmp_path, server)
    wait_until(lambda: made(tmp_path))
    assert "another batch is writing" in run_cli(*arguments(server), cwd=tmp_path).stderr
    batch.send_signal(signal.SIGTERM)
    assert "1 done" in batch.communicate(timeout=60)[0] and batch.returncode == 130
    assert [entry["status"] for entry in manifest(tmp_path)] == ["done", "pending", "pending"]
    batch = start(tmp_path, server, flags=["--patience", "1"])
    wait_until(lambda: server.get("/metrics").json()["waiting"])
    server.stop(signal.SIGKILL)
    assert "no server has been ready for 1 s" in batch.communicate(timeout=60)[0]
    hold.unlink()
    assert run_cli(*arguments(server.start()), cwd=tmp_path).returncode == 0
    assert_whole(tmp_path, range(3))


def test_a_data_set_takes_one_model(server, student_server, tmp_path):
    write_table(tmp_path, "a car,0", steps=4)
    assert "takes one model" in run_cli(*arguments(server, student_server), cwd=tmp_path).stderr
    assert run_cli(*arguments(server), cwd=tmp_path).returncode == 0
    assert "was made with pocket " in run_cli(*arguments(student_server), cwd=tmp_path).stderr


def test_a_server_that_joins_with_another_model_is_left_out(server, tmp_path):
    (hold := tmp_path / "hold").touch()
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
    with closing(OwnServer(lambda: children.append(Child(tmp_path).start()) or children[-1], None, None)) as server:
        children[0].stop(signal.SIGKILL)
        with pytest.raises(vg.ServerError, match=r"(?s)Its log ends.*Ready"):
            server.ping()
        assert server.ping() and server.url == children[1].url


def test_files_that_no_batch_wrote_are_not_written_over(server, tmp_path):
    write_table(tmp_path, "a car,0")
    (tmp_path / "out").mkdir()
    for name in ("index.html", "manifest.jsonl"):
        (tmp_path / "out" / name).write_text('{"mine": 1}\n')
        assert "another --out" in run_cli(*arguments(server), cwd=tmp_path).stderr
        assert (tmp_path / "out" / name).read_text() == '{"mine": 1}\n'


def test_a_manifest_of_format_1_resumes(tmp_path):
    """The key and the seed of a row must never change, or a finished data set would be made again."""
    from visualgen.batch.manifest import Manifest
    from visualgen.batch.rows import read_rows
    from visualgen.batch.table import read_table

    (tmp_path / "table.csv").write_text("prompt,fps,use_guardrails\na car,8,false\n")
    (tmp_path / "clip.mp4").write_bytes(b"clip")
    stored = {
        "format": 1,
        "row": 1,
        "line": 2,
        "key": "bab2cc363068",
        "prompt": "a car",
        "seed": 251395645237853,
        "image": None,
    }
    stored |= {"labels": {}, "status": "done", "error": None, "file": "clip.mp4", "bytes": 4, "flags": []}
    stored |= {"model": {"name": "pocket", "fingerprint": None}, "receipt": {"format": 1}}
    (tmp_path / "manifest.jsonl").write_text(json.dumps(stored))
    assert Manifest(tmp_path, list(read_rows(read_table(tmp_path / "table.csv"), tmp_path, "mp4", []))).entries == [
        stored
    ]


def test_after_20_kills_every_row_is_done_and_none_twice(server, tmp_path):
    rng, finished = random.Random(0), {}
    write_table(tmp_path, *(f"a car,{seed}" for seed in range(120)))
    for _ in range(20):
        batch = start(tmp_path, server, server)
        wait_until(lambda: len(made(tmp_path)) > len(finished))  # noqa: B023
        time.sleep(rng.uniform(0, 0.1))
        batch.kill()
        batch.communicate()
        assert finished.items() < made(tmp_path).items()
        finished = made(tmp_path)
    assert run_cli(*arguments(server), cwd=tmp_path).returncode == 0 and finished.items() < made(tmp_path).items()
    assert_whole(tmp_path, range(120))
