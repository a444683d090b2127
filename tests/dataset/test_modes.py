"""Rows in every mode, against the client's own calls."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import visualgen as vg
from tests.client.stand_in import StandIn
from tests.helpers import FIRST_FRAME, QUICK, ROOT, run_cli
from visualgen.dataset.stored import open_result, read_set

ACTIONS = np.tile([1.0, -0.5], (16, 1))
TABLE = """id;prompt;image;video;control;depth;edge;actions;domain;units;action_mode;seconds;sound;control_guidance
sound;a red car jumps;;;;;;;;;;;yes;
extend;the car drives right;;car.mp4;;;;;;;;1;;
edge;a blue car at night;;car.mp4;Edge;;;;;;;;;1,5
both;a green car;;car.mp4;;car_depth.mp4;low;;;;;;;
play;;car.png;;;;;steps.csv;pusht;model;;;;
infer;;;car.mp4;;;;;pusht;model;inverse_dynamics;;;
act;go left;car.png;;;;;;pusht;model;policy;;;
"""


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "assets/clips", tmp_path / "my project"))
    shutil.copy(FIRST_FRAME, "car.png")
    pd.DataFrame(ACTIONS, columns=["dx", "dy"]).to_csv("steps.csv")
    Path("table.csv").write_text(TABLE)


def results(data):
    entries = read_set(data.folder)
    assert [entry.error for entry in entries] == [None] * len(entries)
    return {entry.id: open_result(data.folder, entry) for entry in entries}


@pytest.mark.slow
def test_each_row_gives_what_the_clients_call_does():
    few_steps = {"num_inference_steps": 2}
    rows = pd.read_csv("table.csv", sep=";", decimal=",").assign(seed=3, **few_steps)
    with vg.serve("pocket-omni", config=QUICK) as server:
        data = vg.batch(rows, "out", url=server.url, format="safetensors")
        client = vg.Client(server.url)
        assert client.jobs() == []  # none is left to fill the server's disk
        same = {"seed": 3, "format": "safetensors"} | few_steps
        robot = {"domain": "pusht", "units": "model"} | same
        wanted = {
            "sound": client.video("a red car jumps", sound=True, **same),
            "extend": client.extend("car.mp4", "the car drives right", seconds=1, **same),
            "edge": client.transfer("car.mp4", "a blue car at night", control_guidance=1.5, **same),
            "both": client.transfer(
                "car.mp4", "a green car", control={"edge": "low", "depth": "car_depth.mp4"}, **same
            ),
            "play": client.simulate("car.png", ACTIONS, **robot),
            "infer": client.infer_actions("car.mp4", **robot),
            "act": client.act("car.png", "go left", **robot),
        }
        for name, clip in results(data).items():
            assert np.array_equal(clip.frames, wanted[name].frames), name
            assert np.array_equal(clip.actions, wanted[name].actions), name
        assert np.array_equal(results(data)["sound"].audio, wanted["sound"].audio)

        shutil.move("car.mp4", "gone.mp4")
        again = results(data.reject(["edge", "infer"]))
        assert not np.array_equal(again["edge"].frames, wanted["edge"].frames) and again["infer"].actions.shape == (
            16,
            2,
        )


def test_trtllm_serve_without_ffmpeg_still_gives_mp4_in_every_mode(student):
    with StandIn(student) as server:
        server.has_ffmpeg = False
        rows = [{"id": "plain", "prompt": "a red car jumps", "seed": 1, "num_frames": 5}]
        plain = results(vg.batch(rows, "plain", url=server.url))["plain"]
        made = results(vg.batch("table.csv", "out", url=server.url))
    exact = student.generate("a red car jumps", vg.VisualGenParams(seed=1, num_frames=5)).video[0].numpy()
    assert np.abs(plain.frames.astype(int) - exact).mean() < 4 and "no ffmpeg" in plain.receipt["warnings"][0]
    assert {clip.data[4:8] for clip in (plain, *made.values())} == {b"ftyp"}
    assert made["sound"].audio is not None and np.array_equal(made["play"].actions, ACTIONS)


def test_a_check_of_every_mode_loads_no_model_and_writes_nothing():
    bad = [
        {"prompt": "a decapitated man", "video": "car.mp4", "control": "edge"},
        {"image": "car.png", "actions": [[1, 2, 3]] * 16, "domain": "pusht", "units": "model"},
    ]
    good = pd.read_csv("table.csv", sep=";", decimal=",").to_json(orient="records", lines=True)
    Path("table.jsonl").write_text(good + "\n".join(map(json.dumps, bad)))
    checked = run_cli(
        "batch", "table.jsonl", "--out", "out", "--model", "pocket-omni", "--check", flags=["-X", "importtime"]
    )
    assert checked.stdout == "9 rows: 7 pending, 1 blocked, 1 invalid\n" and "takes 2 values" in checked.stderr
    assert " torch\n" not in checked.stderr and not Path("out").exists()


PLAY = {"image": "car.png", "actions": "steps.csv", "domain": "pusht", "units": "model"}


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"video": "cra.mp4"}, "did you mean 'car.mp4'"),
        ({"video": "car.png"}, "is an image"),
        ({"video": "car.mp4", "image": "car.png"}, "keep one"),
        ({"video": "car.mp4", "format": "png"}, "asks for a still"),
        ({"video": "car.mp4", "control": "edges"}, "did you mean 'edge'"),
        ({"video": "car.mp4", "control": "depth"}, "name a clip in the column depth"),
        ({"video": "car.mp4", "seg": True}, "must be a clip's path"),
        ({"image": "car.png", "edge": True}, "cannot be combined"),
        ({"control": "edge"}, "which is None"),
        ({"control_guidance": 2}, "control_guidance"),
        ({"units": "model"}, "units needs actions"),
        ({"domain": "pusht"}, "domain_name"),
        ({"sound": True, "enable_audio": False}, "given twice"),
        (PLAY | {"units": None}, "in the column units"),
        (PLAY | {"action_mode": "policy"}, "finds the actions itself"),
        (PLAY | {"image": None}, "needs an image"),
        (PLAY | {"seconds": 2}, "does not take seconds"),
        (PLAY | {"state": "1, 2"}, "state is for a policy"),
        (PLAY | {"actions": "car.png"}, "must be .json"),
        (PLAY | {"format": "pt"}, "pt format"),
    ],
)
def test_a_row_whose_cells_conflict_names_the_cause(row, problem):
    assert problem in vg.batch([{"prompt": "a car"} | row], "out", model="pocket-omni").table()["error"][1]


def test_a_row_follows_the_content_of_its_inputs_and_a_request_file_may_name_them():
    Path("request.json").write_text(
        '{"prompt": "on", "model_mode": "forward_dynamics", "vision_path": "car.png", "action_path": "steps.csv",'
        ' "domain_name": "pusht", "num_frames": 17}'
    )
    rows = [{"prompt": "request.json", "units": "model"}, PLAY | {"actions": pd.DataFrame(ACTIONS, columns=["x", "y"])}]
    with StandIn() as server:
        for clip in results(vg.batch(rows, "out", url=server.url)).values():
            assert np.array_equal(clip.actions, ACTIONS)
        pd.DataFrame(-ACTIONS).to_csv("steps.csv", header=False, index=False)
        changed, _ = results(vg.batch(rows, "out", url=server.url)).values()
    assert np.array_equal(changed.actions, -ACTIONS) and len(server.seen) == 3
