"""Exports to LeRobot's format. The slow test reads one with LeRobot itself: see lerobot_reader.py."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.dataset.exports import ALL_TRAIN, export, run_offline
from tests.dataset.sets import done_entry, squares, write_manifest
from visualgen.dataset.export import lerobot
from visualgen.errors import RequestError
from visualgen.media.formats import decode, encode

CAMERA = "observation.images.main"
HALVES = {"train": 0.5, "test": 0.5}
PROMPTS = ["drive left", "", "drive left", "2024-01-02", "<b>jump</b>"]


def rollout(folder, row, steps=4, width=2, **fields):
    actions = np.random.default_rng(row).normal(size=(steps, width)).astype(np.float32)
    fields = {"frames": squares(row, steps + 1), "labels": {"id": f"r{row}"}, "frame_rate": 10} | fields
    return done_entry(folder, row, actions=actions, **fields)


def make_rollouts(folder):
    """Write rollouts of several lengths and formats, and return each one's frames, actions and prompt by its id."""
    entries = [
        rollout(folder, row, 4 + 4 * (row % 3), prompt=prompt, format="safetensors" if row == 3 else "mp4")
        for row, prompt in enumerate(PROMPTS)
    ]
    write_manifest(folder, entries)
    return {
        entry.id: {
            "frames": decode((folder / entry.file).read_bytes(), Path(entry.file).suffix[1:]),
            "actions": np.float32(json.loads((folder / entry.actions_file).read_text())["action"]),
            "prompt": entry.prompt,
        }
        for entry in entries
    }


def test_the_tables_describe_each_episode(tmp_path, monkeypatch):
    monkeypatch.setattr(lerobot, "FILES_PER_CHUNK", 2)
    monkeypatch.setattr(lerobot, "EPISODES_PER_DATA_FILE", 2)
    ours = make_rollouts(tmp_path / "set")
    out = tmp_path / "out"
    assert "Exported 5 episodes" in export(tmp_path / "set", out, format="lerobot", splits=HALVES)

    info = json.loads((out / "meta/info.json").read_text())
    rows = pd.read_parquet(out / "meta/rows.parquet")
    tasks = pd.read_parquet(out / "meta/tasks.parquet")
    assert (info["fps"], info["total_frames"], info["total_tasks"], info["robot_type"]) == (10, 36, 4, "pusht")
    in_train = sum(rows["split"] == "train")
    assert info["splits"] == {"train": f"0:{in_train}", "test": f"{in_train}:5"}
    assert list(rows["split"]) == ["train"] * in_train + ["test"] * (5 - in_train)

    shown = []
    for episode in pd.read_parquet(out / "meta/episodes").to_dict("records"):
        wanted = ours[rows["id"][episode["episode_index"]]]
        place = {name: episode[f"data/{name}"] for name in ("chunk_index", "file_index")}
        frames = pd.read_parquet(out / info["data_path"].format(**place)).set_index("index")
        frames = frames.loc[episode["dataset_from_index"] : episode["dataset_to_index"] - 1]
        assert np.array_equal(np.stack(frames["action"]), wanted["actions"])
        assert set(tasks.index[frames["task_index"]]) == {wanted["prompt"]} == set(episode["tasks"])
        assert episode["stats/action/mean"] == pytest.approx(wanted["actions"].mean(0), abs=1e-6)
        place = {name: episode[f"videos/{CAMERA}/{name}"] for name in ("chunk_index", "file_index")}
        video = decode((out / info["video_path"].format(video_key=CAMERA, **place)).read_bytes(), "mp4")
        assert np.abs(video.astype(int) - wanted["frames"]).mean() < 6  # the last frame too
        shown.append(video[:-1] / 255)

    stats = json.loads((out / "meta/stats.json").read_text())
    actions = np.concatenate([wanted["actions"] for wanted in ours.values()])
    assert stats["action"]["q99"] == pytest.approx(np.quantile(actions, 0.99, axis=0))
    pixels = np.concatenate(shown).reshape(-1, 3)
    for name, wanted in {"mean": pixels.mean(0), "std": pixels.std(0), "q50": np.median(pixels, 0)}.items():
        assert np.array(stats[CAMERA][name]) == pytest.approx(wanted.reshape(3, 1, 1), abs=0.005)


def test_actions_inside_a_safetensors_file_are_found(tmp_path):
    folder = tmp_path / "set"
    actions = np.float32([[1], [2], [3], [4]])
    entry = done_entry(folder, 0, format="safetensors")
    entry.bytes = (folder / entry.file).write_bytes(encode(squares(0), "safetensors", 12, action=actions))
    entry.receipt["request"]["actions"] = {"domain_name": None, "domain_id": 31}
    export(write_manifest(folder, [entry]), tmp_path / "out", format="lerobot", splits=ALL_TRAIN)
    assert list(pd.read_parquet(tmp_path / "out/data")["action"]) == [1, 2, 3, 4]
    [row] = pd.read_parquet(tmp_path / "out/meta/rows.parquet").to_dict("records")
    assert (row["action_units"], row["action_domain"]) == ("model", "31")


@pytest.mark.parametrize(
    ("fields", "stated", "message"),
    [
        ({"frame_rate": 15}, {}, r"frame rate \(10.0 in 'r0'; 15.0 in 'r1'\)"),
        ({"frames": squares(1)[:, :32]}, {}, r"size \('96x64' in 'r0'; '96x32' in 'r1'\)"),
        ({"width": 3}, {}, r"action width \(2 in 'r0'; 3 in 'r1'\)"),
        ({}, {"domain": "av", "units": "model"}, r"domain \('pusht' in 'r0'; 'av' in 'r1'\), and in units"),
        ({"frames": squares(1, 4)}, {}, "row 'r1' has 4 actions and 4 frames"),
    ],
)
def test_rows_that_cannot_share_a_data_set_are_refused_by_name(tmp_path, fields, stated, message):
    folder = tmp_path / "set"
    odd = rollout(folder, 1, **fields)
    actions_file = folder / odd.actions_file
    actions_file.write_text(json.dumps(json.loads(actions_file.read_text()) | stated))
    with pytest.raises(RequestError, match=message):
        export(write_manifest(folder, [rollout(folder, 0), odd]), tmp_path / "out", format="lerobot")
    assert list(tmp_path.iterdir()) == [folder]


@pytest.fixture(scope="module")
def lerobot_environment(tmp_path_factory):
    """Say how to run LeRobot: with $LEROBOT_PYTHON, which has all of it, or else with its code alone beside ours."""
    if os.environ.get("LEROBOT_PYTHON"):
        return {"python": os.environ["LEROBOT_PYTHON"]}
    target = tmp_path_factory.mktemp("lerobot")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", target]
    subprocess.run([*pip, "lerobot==0.4.4"], check=True)
    return {"variables": {"PYTHONPATH": str(target)}}


def check_with_lerobot(folder, ours, tmp_path, environment):
    """Export a set, delete it, move the export, and compare what LeRobot reads with `ours`."""
    export(folder, tmp_path / "out", format="lerobot", splits=HALVES, group="id")
    shutil.rmtree(folder)
    moved = (tmp_path / "out").rename(tmp_path / "moved here")
    script = Path(__file__).with_name("lerobot_reader.py")
    told = run_offline(script, moved, tmp_path / "read.npz", home=tmp_path / "home", **environment)
    read = np.load(tmp_path / "read.npz")

    rows = pd.read_parquet(moved / "meta/rows.parquet")
    assert sorted(rows["id"]) == sorted(ours)
    index = 0
    splits = {}
    for episode, (name, split) in enumerate(zip(rows["id"], rows["split"], strict=True)):
        actions = ours[name]["actions"]
        frames = ours[name]["frames"].transpose(0, 3, 1, 2) / 255
        for step in range(len(actions)):
            assert told["tasks"][index] == ours[name]["prompt"]
            assert np.array_equal(read["actions"][index], actions[step])
            ahead = np.arange(step, step + 3)
            assert np.array_equal(read["action_windows"][index], actions[ahead.clip(max=len(actions) - 1)])
            assert np.array_equal(read["action_is_pad"][index], ahead >= len(actions))
            # Decoders round colours differently, so a frame must be near ours, and no other frame clearly nearer.
            distances = np.abs(frames - read["frames"][index]).mean((1, 2, 3))
            assert distances[step] < min(0.03, distances.min() + 0.001)
            assert np.array_equal(read["frame_windows"][index], read["frames"][[index - (step > 0), index]])
            splits.setdefault(split, []).append(episode)
            index += 1
    assert (len(told["tasks"]), told["splits"], told["fps"]) == (index, splits, rows["frame_rate"][0])
    assert read["frame_std"].ravel() == pytest.approx(read["frames"].std((0, 2, 3), dtype=float), abs=0.01)
    for name in ("frame_std", "action_std"):  # LeRobot's sum of our episodes' statistics gives our totals
        assert read[f"merged_{name}"] == pytest.approx(read[name])


@pytest.mark.slow
def test_lerobots_own_reader_opens_a_moved_export(tmp_path, lerobot_environment):
    ours = make_rollouts(tmp_path / "set")
    check_with_lerobot(tmp_path / "set", ours, tmp_path, lerobot_environment)
