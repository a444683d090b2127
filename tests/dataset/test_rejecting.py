"""Rejecting results, making their rows again, pruning, and keeping a set to one config."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import visualgen as vg
from tests.dataset.fast_server import FastServer
from tests.dataset.sets import squares
from tests.helpers import FIRST_FRAME, ROOT
from visualgen.cli import app
from visualgen.dataset import dispatch
from visualgen.media.formats import decode

ROWS = [{"id": name, "prompt": "a car", "seed": seed, "format": "safetensors"} for seed, name in enumerate("abc")]
INT8 = {"attention_config": {"backend": "TRTLLM"}}


def a_fails_b_fails_once(clip, row):
    return {"match": row["id"] != "a" and row["seed"] != 1}


def files(folder="out/files"):
    return sorted(path.name for path in Path(folder).iterdir())


def test_a_threshold_has_rows_made_again_up_to_a_limit_and_the_history_stays(make, fast, lines):
    for _ in range(2):  # the second run has nothing to do
        make(ROWS, scorers=[a_fails_b_fails_once], reject_if="match < 1", retries=2)
    a, b, c = lines()
    assert [(line["status"], len(line["history"])) for line in (a, b, c)] == [("rejected", 3), ("done", 1), ("done", 0)]
    assert (a["error"], a["file"]) == ("match < 1", None)
    assert len({body["seed"] for body in fast.asked}) == len(fast.asked) == 6
    for result in (*a["history"], *b["history"], b, c):
        frames = decode(Path("out", result["file"]).read_bytes(), "safetensors")
        assert np.array_equal(frames, squares(result["seed"]))
    assert b["history"][0].items() >= {"seed": 1, "reason": "match < 1", "scores": {"match": 0}}.items()

    make(ROWS, scorers=[a_fails_b_fails_once], reject_if="match < 1", retries=3)
    assert len(lines()[0]["history"]) == 4 and len(fast.asked) == 7


def test_the_new_seed_is_the_same_wherever_and_however_a_row_is_rejected(make, lines):
    make(ROWS).reject("b")
    make(ROWS[::-1], out="other", scorers=[a_fails_b_fails_once]).reject(where="match == 0")
    assert lines()[1]["seed"] == lines("other/manifest.jsonl")[1]["seed"] == 191665621837614  # for good


def test_a_row_that_is_dropped_stays_dropped_though_it_leaves_the_table_and_comes_back(make, fast):
    make(ROWS).reject(["a"], retries=0, reason="blurred")
    make(ROWS[1:]).prune()
    table = make(ROWS).table()
    assert table.loc[1, ["status", "error"]].tolist() == ["rejected", "blurred"] and len(fast.asked) == 3


def test_a_rejection_outlives_a_server_that_fails(make, fast, lines, monkeypatch):
    monkeypatch.setattr(dispatch, "PAUSE_SECONDS", 0)
    data = make(ROWS)
    fast.spoil_file = lambda data: data[:100]
    assert data.reject("a").table()["status"][1] == "failed"
    del fast.spoil_file
    data.reject("a")
    assert (lines()[0]["status"], len(lines()[0]["history"])) == ("done", 1) and lines()[0]["seed"] != 0


def test_a_journal_that_a_crash_left_does_not_undo_a_rejection(make, lines):
    data = make(ROWS)
    before = Path("out/manifest.jsonl").read_bytes()
    data.reject("a", retries=0)
    Path("out/.journal.jsonl").write_bytes(before)
    assert make(ROWS).table()["status"].tolist() == ["rejected", "done", "done"]


def test_the_pages_list_can_be_used_twice(make, fast, command, lines):
    make(ROWS)
    Path("rejects.txt").write_text(Path(lines()[1]["file"]).name + "\r\n\r\n", encoding="utf-16")
    for _ in range(2):
        result = command("--reject_list", "rejects.txt")
        assert result.exit_code == 0 and "3 done, 1 made again" in result.stdout
    assert len(fast.asked) == 4


def test_an_infinite_score_is_caught_by_its_threshold(make):
    data = make(ROWS, scorers=lambda clip, row: {"q": [1, np.inf, -np.inf][row["seed"]]}, reject_if="q > 5", retries=0)
    assert data.table()["status"].tolist() == ["done", "rejected", "done"]


def test_flags_can_be_a_threshold(make):
    table = make(["the car stands still", "the car jumps"], reject_if="flags > 0", retries=1).table()
    assert table[["status", "rejections"]].to_numpy().tolist() == [["rejected", 2], ["done", 0]]


def test_a_mistake_rejects_nothing(make, fast):
    data = make(vg.grid("a car", seed=range(20), format="png"), scorers=lambda clip, row: {"match": 1})
    first = data.table()["id"][1]
    for call, message in [
        (lambda: data.reject([first, "nobody"]), r"no row or file named \['nobody'\]"),
        (lambda: data.reject(where="mach < 1"), "did you mean 'match'"),
        (lambda: data.reject(where="match > 0"), "the wrong way round"),
        (lambda: data.reject(), "say what to reject"),
        (lambda: vg.batch(out="out").reject(first), "was made with pocket "),
    ]:
        with pytest.raises(vg.VisualGenError, match=message):
            call()
    assert data.table()["rejections"].sum() == 0 and len(fast.asked) == 20


def test_a_threshold_with_no_scorer_is_refused_before_any_row_is_made(make, fast):
    with pytest.raises(vg.RequestError, match="Add its scorer"):
        make(ROWS, reject_if="match < 1")
    assert fast.asked == []


def test_a_result_that_lacks_the_score_does_not_pass_in_silence(make, capsys):
    make(ROWS, scorers=lambda clip, row: {"match": 1} if row["seed"] else {}, reject_if="match < 1")
    assert "1 result(s) have no 'match'" in capsys.readouterr().err


def test_pruning_deletes_what_is_rejected_or_retired_and_nothing_else(make, command, lines):
    shutil.copy(FIRST_FRAME, "a.png")
    with_image = {"prompt": "a car", "image": "a.png"}
    make([*ROWS, with_image]).reject("a")
    Path("out/files/mine.txt").touch()
    Path("a.png").unlink()
    make([*ROWS, with_image]).prune()  # its result is retired only because its image cannot be read
    assert len(files()) == 5 and len(files("out/inputs")) == 1

    make(ROWS)
    assert "Pruned 2 file(s)" in command("--prune").stderr
    assert files() == sorted([*(Path(line["file"]).name for line in lines()), "mine.txt"])
    assert files("out/inputs") == [] and len(files("out/previews")) == 3 and not Path("out/retired.jsonl").exists()
    assert [(attempt["seed"], attempt["pruned"]) for attempt in lines()[0]["history"]] == [(0, True)]


@pytest.mark.parametrize("tells_its_setup", [True, False])
@pytest.mark.parametrize(
    ("runtime", "change"),
    [
        ({"config": INT8}, "attention_config.backend is 'TRTLLM', and was the default"),
        ({"dtype": "bfloat16"}, "dtype is 'bfloat16', and was 'float32'"),
        ({"emulate": True}, "emulate is True, and was False"),
    ],
)
def test_another_config_is_refused_unless_asked_for_and_is_then_recorded(
    make, fast, lines, runtime, change, tells_its_setup
):
    fast.tells_its_setup = tells_its_setup
    make(ROWS[:1])
    fast.runtime = runtime
    with pytest.raises(vg.ConfigError, match=change):
        make(ROWS)
    assert len(files()) == 1
    make(ROWS[:2], allow_config_change=True)
    (record,) = lines("out/config_changes.jsonl")
    assert (record["format"], record["rows_done"], record["changes"]) == (1, 1, [change])
    first, second, third = make(ROWS).table()["setup"]  # the new one is now the set's
    assert first != second == third


def test_what_cannot_change_a_pixel_is_no_change(make, fast):
    make(ROWS[:1])
    harmless = {"compilation_config": {"skip_warmup": True}, "attention_config": {"backend": "VANILLA"}}
    fast.runtime = {"config": harmless | {"cpu_offload_config": {"enable": True}}}
    assert make(ROWS).table()["setup"].nunique() == 1


def test_servers_with_two_configs_are_refused(make, fast):
    with FastServer(config=INT8) as other, pytest.raises(vg.ConfigError, match="takes one config"):
        make(ROWS, url=[fast.url, other.url])
    assert fast.asked == []


def test_our_server_tells_the_config_that_its_receipts_hold(student_server, tmp_path):
    vg.batch(["a red car"], tmp_path, url=student_server.url, format="png")
    vg.batch(["a red car", "a blue car"], tmp_path, url=student_server.url, format="png")
    with pytest.raises(vg.ConfigError, match=r"attention_config\.backend is the default"):
        vg.batch(["a green car", "a red car"], tmp_path)  # before any server is started


def test_release_1s_folder_is_scored_and_exported_and_half_a_file_in_it_is_not_done(tmp_path, lines, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/release_1/data/batch", tmp_path / "old"))
    data = vg.batch(out="clips", scorers=["motion"])
    assert data.table()["movement"].notna().tolist()[1:] == [True, True, False]
    assert len(list(data.export("exported").rglob("*.mp4"))) == 2
    with pytest.raises(vg.RequestError, match="run it once with its table"):
        data.reject("b")

    entries = [json.loads(line) for line in (ROOT / "tests/release_1/data/batch/clips/manifest.jsonl").open()]
    half = Path("clips", entries[2]["file"])
    entries[2]["bytes"] = half.write_bytes(half.read_bytes()[:4000])
    Path("clips/manifest.jsonl").write_text("\n".join(map(json.dumps, entries)))
    checked = CliRunner().invoke(app, ["batch", "table.csv", "--out", "clips", "--label", "site", "--check"])
    assert "Line 4 will be made again" in checked.stderr and "2 done, 1 pending" in checked.stdout
