"""Exports to videofolder and imagefolder: which rows go in, their files and metadata, and the command."""

import json
import re
import shutil
import sys
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from tests.dataset.exports import ALL_TRAIN, OFFLINE, contents, export, read_rows
from tests.dataset.sets import MODEL, RUNTIME, done_entry, put_input, squares, write_manifest
from visualgen.cli import app
from visualgen.dataset.entries import ModelIdentity
from visualgen.dataset.stored import without_result
from visualgen.errors import RequestError
from visualgen.media.formats import encode

RELEASE_1 = Path(__file__).parents[1] / "release_1/data/batch"


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    """Hugging Face's library, offline, and with a cache of the test's own."""
    for name, value in OFFLINE.items():
        monkeypatch.setenv(name, value)
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)  # if another test has imported it already
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "DOWNLOADED_DATASETS_PATH", tmp_path / "cache/downloads")
    return datasets


def load_both_ways(datasets, out, builder="videofolder"):
    for loaded in (datasets.load_dataset(builder, data_dir=str(out)), datasets.load_dataset(str(out))):
        yield loaded.cast_column("video", datasets.Video(decode=False)) if builder == "videofolder" else loaded


def stills(folder, count, **fields):
    entries = [done_entry(folder, row, format="png", labels={"id": f"r{row}"}, **fields) for row in range(count)]
    for entry in entries:  # so that a row is the same in any folder
        entry.receipt |= {"id": entry.key, "created": 0}
    return entries


def replace_file(folder, entry, data):
    (folder / entry.file).write_bytes(data)
    entry.bytes = len(data)


def test_a_moved_export_loads_both_ways_with_its_inputs_and_actions(tmp_path, datasets):
    folder = tmp_path / "set"
    entries = []
    for row in range(12):  # more inputs than clips, and names that the loader reads as splits
        inputs = {
            "video": put_input(folder, b"video %d" % row, ".mp4"),
            "image": put_input(folder, b"frame %d" % row, ".png"),
            "depth": put_input(folder, b"hint %d" % row, ".eval"),
            "stats": put_input(folder, b"{}", ".test"),
        }
        name = ["test", "../val/x", "my-train-1"][row % 3] + f"-{row}"
        actions = np.full((4, 2), row / 4) if row % 2 else None
        entries.append(done_entry(folder, row, labels={"id": name}, inputs=inputs, actions=actions))
    clips = {entry.id: (folder / entry.file).read_bytes() for entry in entries}
    before = contents(write_manifest(folder, entries))

    said = export(folder, tmp_path / "out", splits={"train": 0.4, "validation": 0.3, "test": 0.3})
    assert contents(folder) == before
    assert re.search(r"Exported 12 clips to .*out as videofolder: train \d+, validation \d+, test \d+$", said)
    shutil.rmtree(folder)
    moved = (tmp_path / "out").rename(tmp_path / "my test-set")
    ours = read_rows(moved)

    for loaded in load_both_ways(datasets, moved):
        assert list(loaded) == ["train", "validation", "test"]
        assert sum(map(len, loaded.values())) == 12
        for split, rows in loaded.items():
            for row in rows:
                number = row["seed"]
                assert ours[row["id"]]["split"] == split
                assert Path(row["video"]["path"]).read_bytes() == clips[row["id"]]
                assert (moved / row["input_video"]).read_bytes() == b"video %d" % number
                assert (moved / row["input_depth"]).read_bytes() == b"hint %d" % number
                assert row["actions"] == ([[number / 4] * 2] * 4 if number % 2 else None)
                assert row["action_units"] == ("physical" if number % 2 else None)
    receipts = [json.loads(line) for line in (moved / "receipts.jsonl").read_text().splitlines()]
    assert {line["id"]: line["receipt"] for line in receipts} == {entry.id: entry.receipt for entry in entries}
    assert all((moved / line["file"]).read_bytes() == clips[line["id"]] for line in receipts)


def test_the_loaders_cache_does_not_hide_a_new_export_or_a_move(tmp_path, datasets):
    folder = tmp_path / "set"
    entries = stills(folder, 3)
    out = tmp_path / "a/out"
    for count in (2, 3):
        export(write_manifest(folder, entries[:count]), out, splits=ALL_TRAIN)
        assert [len(loaded["train"]) for loaded in load_both_ways(datasets, out, "imagefolder")] == [count, count]
    moved = out.parent.rename(tmp_path / "b") / "out"
    for loaded in load_both_ways(datasets, moved, "imagefolder"):
        assert np.array_equal(loaded["train"][2]["image"], squares(2, 1)[0])


def test_no_label_breaks_the_loader_or_changes_on_the_way(tmp_path, datasets):
    kept = {
        "day": ["2024-01-02", "2024-01-03"],
        "zip": ["007", "1e3"],
        "sometimes": [None, 3],
        "big": [2**63 - 1, -1],
        "speed": [1, 0.5],
        "wet": [True, False],
        "label": ["x", "y"],
        "a.b": ["=1+1", "NaN"],
        "_type": ["Video", "Image"],
        "never": [None, None],
    }
    renamed = {
        "file_name": "label_file_name_",
        "file_names": "label_file_names_",
        "x_file_name": "x_file_name_",
        "video": "label_video",
        "image": "label_image",
        "prompt": "label_prompt",
        "__filename": "label___filename",
        ".a": "label_.a",
        "": "label_",
        "odd\ud800": "odd\\ud800",
    }
    as_text = {
        "mixed": ([1, "two"], ["1", "two"]),
        "nested": ([{"file_name": "a"}, [1]], ['{"file_name": "a"}', "[1]"]),
        "huge": ([2**63, 1], [str(2**63), "1"]),
        "inexact": ([2**60 + 1, 0.5], [str(2**60 + 1), "0.5"]),
        "broken": (["\udc80", "é"], ["\\udc80", "é"]),
    }
    folder = tmp_path / "set"
    entries = []
    for row in range(10):
        labels = {name: values[row % 2] for name, values in kept.items()}
        labels |= {name: "../missing.png" for name in renamed} | {"id": row}
        labels |= {name: given[row % 2] for name, (given, _) in as_text.items()}
        scores = {"wet": row / 2, "failed": None}
        seed = 2**64 - 1 - row
        entries.append(done_entry(folder, row, format="png", prompt="\ud83d", labels=labels, scores=scores, seed=seed))
    said = export(write_manifest(folder, entries), tmp_path / "out", splits={"train": 0.5, "test": 0.5})
    assert re.findall("no one type holds the values of '(.*?)'", said) == ["mixed", "nested", "huge", "inexact"]
    assert "the column seed is text" in said

    for loaded in load_both_ways(datasets, tmp_path / "out", "imagefolder"):
        rows = [*loaded["train"], *loaded["test"]]
        assert len(rows) == 10
        for row in rows:
            number = int(row["id"])
            assert np.array_equal(row["image"], squares(number, 1)[0])
            assert (row["prompt"], row["seed"], row["mode"]) == ("\\ud83d", str(2**64 - 1 - number), "image")
            assert (row["score_wet"], row["failed"]) == (number / 2, None)
            assert {name: row[name] for name in kept} == {name: values[number % 2] for name, values in kept.items()}
            assert {row[column] for column in renamed.values()} == {"../missing.png"}
            assert all(row[name] == written[number % 2] for name, (_, written) in as_text.items())


@pytest.mark.parametrize("format", ["avi", "safetensors"])
def test_other_clips_become_mp4_with_their_sound(tmp_path, format):
    folder = tmp_path / "set"
    frames = squares(0, 12)
    tone = 0.5 * np.sin(2 * np.pi * 440 * np.arange(48_000) / 48_000, dtype=np.float32)
    entry = done_entry(folder, 0, frames, format=format)
    replace_file(folder, entry, encode(frames, format, 12, audio=np.stack([tone, tone]), sample_rate=48_000))
    export(write_manifest(folder, [entry]), tmp_path / "out", splits=ALL_TRAIN)

    [row] = read_rows(tmp_path / "out").values()
    assert row["path"].suffix == ".mp4"
    with av.open(row["path"]) as container:
        assert container.streams.video[0].average_rate == 12
        decoded = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    assert np.abs(decoded.astype(int) - frames).mean() < 6
    with av.open(row["path"]) as container:
        sound = np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio=0)])
    assert np.abs(np.fft.rfft(sound[:48_000])).argmax() == 440


def test_stills_are_copied_and_a_tensor_still_becomes_a_png(tmp_path):
    folder = tmp_path / "set"
    entries = [done_entry(folder, row, format=format) for row, format in enumerate(["png", "jpeg", "webp"])]
    tensor = done_entry(folder, 3, squares(3, 1), format="safetensors", frame_rate=None)
    assert "as imagefolder" in export(write_manifest(folder, [*entries, tensor]), tmp_path / "out")
    rows = read_rows(tmp_path / "out")
    assert all(rows[entry.id]["path"].read_bytes() == (folder / entry.file).read_bytes() for entry in entries)
    assert np.array_equal(Image.open(rows[tensor.id]["path"], formats=["png"]), squares(3, 1)[0])


def test_it_says_which_rows_were_left_out_and_which_are_flagged(tmp_path):
    folder = tmp_path / "set"
    names = ["good", "flagged", "gone", "refused", "cut", "torch", "no-actions"]
    entries = {name: done_entry(folder, row, labels={"id": name}) for row, name in enumerate(names)}
    entries["still"] = done_entry(folder, 9, format="png", labels={"id": "still"})
    entries["flagged"].flags = ["frozen"]
    (folder / entries["gone"].file).unlink()
    entries["refused"] = without_result(entries["refused"]).model_copy(update={"status": "rejected"})
    replace_file(folder, entries["cut"], (folder / entries["cut"].file).read_bytes()[:-200])
    entries["cut"].shape = None  # as release 1 left it
    (folder / entries["torch"].file).rename(folder / "files/torch.pt")
    entries["torch"].file = "files/torch.pt"
    entries["no-actions"].actions_file = "manifest.jsonl"

    said = export(write_manifest(folder, entries.values()), tmp_path / "out", splits=ALL_TRAIN)
    assert said.splitlines()[:-1] == [
        "Warning: left out 1 row as not done (pending): 'gone'",
        "Warning: left out 1 row as rejected: 'refused'",
        "Warning: left out 2 rows as damaged: 'cut', 'no-actions'",
        "Warning: left out 1 row as stored as pt, which only torch reads: 'torch'",
        "Warning: left out 1 row as the wrong kind (videofolder takes no stills): 'still'",
        "Warning: the export holds 1 row with flags (1 frozen): see its column flags",
    ]
    assert {name: row["flags"] for name, row in read_rows(tmp_path / "out").items()} == {
        "good": [],
        "flagged": ["frozen"],
    }
    with pytest.raises(RequestError, match=r"nothing to export.* 2 rows as the wrong kind \(lerobot takes only"):
        export(folder, tmp_path / "none", format="lerobot")
    assert not (tmp_path / "none").exists()


def test_release_1s_folder_exports_as_it_is(tmp_path, datasets):
    folder = shutil.copytree(RELEASE_1 / "clips", tmp_path / "clips")
    said = export(folder, tmp_path / "out", splits=ALL_TRAIN)
    assert "1 row as not done (invalid): 'd'" in said
    assert re.search("lacks 1 input .*frame.png.*Run the batch once with its table", said)
    for loaded in load_both_ways(datasets, tmp_path / "out"):
        found = [(row["id"], row["site"], row["num_frames"], row["input_image"]) for row in loaded["train"]]
        assert found == [("b", "south", 17, None), ("c", "east", 17, None)]
    assert contents(folder) == contents(RELEASE_1 / "clips")
    assert "Exported 1 still" in export(folder, tmp_path / "out", format="imagefolder")

    manifest = folder / "manifest.jsonl"  # as on the machine that made it, where the first frame still is
    manifest.write_text(manifest.read_text().replace("/data/batch", str(RELEASE_1)))
    assert "lacks" not in export(folder, tmp_path / "out")
    first_frame = tmp_path / "out" / read_rows(tmp_path / "out")["b"]["input_image"]
    assert first_frame.read_bytes() == (RELEASE_1 / "frame.png").read_bytes()


def test_an_input_whose_copy_has_changed_is_left_behind(tmp_path):
    folder = tmp_path / "set"
    source = put_input(folder, b"frame", ".png")
    (folder / source.copied_to).write_bytes(b"another")
    said = export(write_manifest(folder, stills(folder, 1, inputs={"image": source})), tmp_path / "out")
    assert "lacks 1 input" in said
    assert read_rows(tmp_path / "out")["r0"]["input_image"] is None
    assert not (tmp_path / "out/inputs").exists()


def test_no_path_of_the_makers_machine_is_written(tmp_path):
    folder = tmp_path / "set"
    source = put_input(folder, b"frame", ".png").model_copy(update={"path": "/home/ada/frames/a.png"})
    model = ModelIdentity(name="/home/ada/my models/tuned", fingerprint=None)
    labels = {"id": "a", "start": source.path, "topic": "/camera/front"}
    entry = done_entry(folder, 0, format="png", prompt="/x/y", inputs={"image": source}, model=model, labels=labels)
    entry.receipt["runtime"] = RUNTIME | {"config": {"model": model.name, "recipe": r"C:\Users\ada\recipe.json"}}
    entry.receipt["warnings"] = ["could not read '/home/ada/lists/a.txt', see https://example.com/a/b and/or c"]
    said = export(write_manifest(folder, [entry]), tmp_path / "out", splits=ALL_TRAIN, group="start")
    assert "Warning" not in said

    [row] = read_rows(tmp_path / "out").values()
    assert (row["start"], row["topic"]) == (row["input_image"], "/camera/front")
    texts = [(tmp_path / "out" / name).read_text() for name in ("README.md", "receipts.jsonl")]
    assert not any(re.search(r"[/\\]ada|" + re.escape(str(tmp_path)), text) for text in texts)
    assert "/home" not in str(row | {"path": None})
    receipt = json.loads(texts[1])["receipt"]
    assert receipt["runtime"]["config"] == {"model": "tuned", "recipe": "recipe.json"}
    assert receipt["warnings"] == ["could not read 'a.txt', see https://example.com/a/b and/or c"]
    assert receipt["request"]["prompt"] == "/x/y"

    replace_file(folder, entry, encode(squares(0, 1), "png", None, note=json.dumps(entry.receipt)))
    assert "the receipt inside 1 file names a path" in export(write_manifest(folder, [entry]), tmp_path / "out")


def make_shards(tmp_path, count, rows=9):
    folders = [tmp_path / f"shard-{index}" for index in range(count)]
    for index, folder in enumerate(folders):
        write_manifest(folder, stills(folder, rows, shard=(index, count))[index::count])
    return folders


def test_shards_give_the_same_export_as_one_folder_in_any_order(tmp_path):
    whole = write_manifest(tmp_path / "whole", stills(tmp_path / "whole", 9))
    shards = make_shards(tmp_path, 3)
    export(whole, tmp_path / "one")
    assert "shard" not in export(shards[::-1], tmp_path / "three").replace(str(tmp_path), "")
    assert contents(tmp_path / "three") == contents(tmp_path / "one")

    said = export([shards[2], shards[0], shards[0]], tmp_path / "two", splits=ALL_TRAIN)
    assert "lacks 1 of the table's 3 shards: it has only 0/3, 2/3" in said
    assert list(read_rows(tmp_path / "two")) == ["r0", "r2", "r3", "r5", "r6", "r8"]
    assert "took one result each of 3 rows that several folders hold" in export([whole, shards[1]], tmp_path / "both")
    assert contents(tmp_path / "both") == contents(tmp_path / "one")


def test_folders_that_differ_in_model_or_setup_are_refused_unless_that_is_asked_for(tmp_path):
    first = write_manifest(tmp_path / "a", stills(tmp_path / "a", 1))
    other = stills(tmp_path / "b", 3)[1:]
    other[0].receipt["runtime"] = RUNTIME | {"dtype": "bfloat16"}
    second = write_manifest(tmp_path / "b", other[:1])
    with pytest.raises(RequestError, match=r"dtype is 'bfloat16', and was 'float32'.*--allow_mixed"):
        export([first, second], tmp_path / "out")
    assert "come from 2 set-ups" in export([first, second], tmp_path / "out", allow_mixed=True)

    write_manifest(second, other)  # its owner has mixed the two
    assert "come from 2 set-ups" in export([first, second], tmp_path / "out")
    rows = read_rows(tmp_path / "out")
    assert rows["r0"]["setup"] == rows["r2"]["setup"] != rows["r1"]["setup"]

    other[1].model = ModelIdentity(name=MODEL.name, fingerprint="another")
    write_manifest(second, other[1:])
    with pytest.raises(RequestError, match=r"fingerprint another.*fingerprint e0df1c5c.*--allow_mixed"):
        export([first, second], tmp_path / "out")
    assert "come from 2 models" in export([first, second], tmp_path / "out", allow_mixed=True)
    assert "fingerprint another" in read_rows(tmp_path / "out")["r2"]["model"]


def test_bad_arguments_are_named(tmp_path, monkeypatch):
    folder = write_manifest(tmp_path / "set", stills(tmp_path / "set", 1))
    with pytest.raises(RequestError, match="did you mean 'videofolder'"):
        export(folder, tmp_path / "out", format="video_folder")
    with pytest.raises(RequestError, match="is not a data set's folder"):
        export(tmp_path / "nowhere", tmp_path / "out")
    with pytest.raises(RequestError, match="at least one"):
        export([], tmp_path / "out")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(RequestError, match=r'without pyarrow: pip install "visualgen\[data\]"'):
        export(folder, tmp_path / "out")


def test_the_command(tmp_path):
    shards = make_shards(tmp_path, 2)

    def run(*flags):
        return CliRunner().invoke(app, ["export", *map(str, shards), "--out", str(tmp_path / "out"), *flags])

    result = run("--split", "test=0.5", "--split", "train=0.5", "--group", "id", "--allow-mixed")
    assert result.exit_code == 0 and "Exported 9 stills" in result.stdout
    export(shards, tmp_path / "same", splits={"train": 0.5, "test": 0.5}, group="id")
    assert contents(tmp_path / "out") == contents(tmp_path / "same")
    assert "takes no stills" in str(run("--format", "videofolder").exception)
    assert "a name and a share" in run("--split", "train").stderr
    assert "twice" in run("--split", "train=0.5,train=0.5").stderr
    assert "its own --split" in run("--split", "train=0.5", "test=0.5").stderr
