"""A data set's folder, with no server."""

import io
import json

import numpy as np
import pytest
import torch

import visualgen as vg
from tests.dataset.sets import done_entry, squares, write_manifest
from tests.helpers import ROOT
from visualgen.dataset import manifest as manifest_module
from visualgen.dataset.entries import ManifestEntry, ModelIdentity, to_json_lines
from visualgen.dataset.manifest import Manifest, RowResult, lock_folder
from visualgen.dataset.review import write_overview
from visualgen.dataset.rows import read_rows
from visualgen.dataset.table import read_table
from visualgen.dataset.whole import measure_whole
from visualgen.media.formats import STILLS, encode

MODEL = ModelIdentity(name="pocket", fingerprint=None)


def rows_of(folder, *documents):
    (folder / "table.jsonl").write_text("\n".join(map(json.dumps, documents)))
    return list(read_rows(read_table(folder / "table.jsonl"), folder, "mp4", []))


def prompts(*texts):
    return [{"prompt": text} for text in texts]


def finish(manifest, row):
    data = encode(np.zeros((1, 32, 48, 3), np.uint8), "png", None)
    manifest.finish(row, RowResult(data, "png", {"format": 1, "flags": []}, None), MODEL)


def statuses(manifest):
    return [entry.status for entry in manifest.entries]


def test_release_1s_lines_are_written_back_with_new_keys_after_their_own():
    stored = (ROOT / "tests/release_1/data/batch/clips/manifest.jsonl").read_bytes()
    entries = [ManifestEntry.model_validate(json.loads(line)) for line in stored.splitlines()]
    for old, new in zip(stored.splitlines(), to_json_lines(entries).splitlines(), strict=True):
        assert new.startswith(old.removesuffix(b"}"))


def test_a_manifest_of_format_1_resumes(tmp_path):
    """The key and the seed of a row must never change, or a finished data set would be made again."""
    (tmp_path / "table.csv").write_text("prompt,fps,use_guardrails\na car,8,false\n")
    (tmp_path / "clip.mp4").write_bytes(b"clip")
    stored = {"format": 1, "row": 1, "line": 2, "key": "bab2cc363068", "prompt": "a car", "seed": 251395645237853}
    stored |= {"image": None, "labels": {}, "status": "done", "error": None, "file": "clip.mp4", "bytes": 4}
    stored |= {"flags": [], "model": {"name": "pocket", "fingerprint": None}, "receipt": {"format": 1}}
    stored |= {"added_by_a_user": 0.5}
    (tmp_path / "manifest.jsonl").write_text(json.dumps(stored | {"scores": [3, 4], "revision": "b"}))
    for _ in range(2):
        Manifest(tmp_path, list(read_rows(read_table(tmp_path / "table.csv"), tmp_path, "mp4", []))).save()
        written = json.loads((tmp_path / "manifest.jsonl").read_text())
        assert stored.items() < written.items()
        assert (written["own_scores"], written["own_revision"], written["scores"]) == ([3, 4], "b", {})


def test_whatever_a_bad_row_holds_is_written_down(tmp_path):
    row = {"prompt": "half a pair \ud83d", "seed": [1], "id": {"\ud83d": 2**70}}
    manifest = Manifest(tmp_path, rows_of(tmp_path, row))
    manifest.save()
    write_overview(tmp_path, manifest.entries)
    entry = json.loads((tmp_path / "manifest.jsonl").read_text())
    assert (entry["status"], entry["prompt"], entry["seed"]) == ("invalid", row["prompt"], [1])
    assert entry["labels"] == {"id": row["id"]}


def test_after_a_kill_a_row_is_done_only_if_its_line_and_its_file_are_whole(tmp_path):
    rows = rows_of(tmp_path, *prompts("whole", "no file", "half a line"))
    killed = Manifest(tmp_path, rows)
    for row in rows:
        finish(killed, row)
    (tmp_path / killed.entries[1].file).rename(tmp_path / "files" / f".{'0' * 32}.partial")
    journal = tmp_path / ".journal.jsonl"
    journal.write_bytes(journal.read_bytes()[:-20])

    resumed = Manifest(tmp_path, rows)
    assert statuses(resumed) == ["done", "pending", "pending"]
    finish(resumed, rows[2])
    assert statuses(Manifest(tmp_path, rows)) == ["done", "pending", "done"]
    with lock_folder(tmp_path):
        resumed.save()
    assert not journal.exists()
    assert not list(tmp_path.glob("files/.*"))


@pytest.mark.parametrize("writes", range(3))
def test_a_crash_at_any_write_of_a_save_loses_no_result(tmp_path, monkeypatch, writes):
    both = rows_of(tmp_path, *prompts("a car", "a robot"))
    manifest = Manifest(tmp_path, both)
    for row in both:
        finish(manifest, row)
    Manifest(tmp_path, rows_of(tmp_path, *prompts("a car"))).save()
    swapped = Manifest(tmp_path, rows_of(tmp_path, *prompts("a robot")))
    allowed = [manifest_module.write_atomically] * writes

    def write_or_crash(path, data):
        if not allowed:
            raise KeyboardInterrupt
        allowed.pop()(path, data)

    monkeypatch.setattr(manifest_module, "write_atomically", write_or_crash)
    with pytest.raises(KeyboardInterrupt):
        swapped.save()
    assert statuses(Manifest(tmp_path, both)) == ["done", "done"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 1, "row"', '"format": 2, "row"', "has format 2, and this visualgen reads 1"),
        ('"flags": []', '"flags": 3', r"line 1 .* mend it.*flags: "),
        ('"key"', "key", "line 1 .* mend it"),
    ],
)
def test_a_manifest_that_cannot_be_trusted_is_refused(tmp_path, old, new, message):
    rows = rows_of(tmp_path, *prompts("a car"))
    manifest = Manifest(tmp_path, rows)
    finish(manifest, rows[0])
    manifest.save()
    path = tmp_path / "manifest.jsonl"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(vg.RequestError, match=message):
        Manifest(tmp_path, rows)


@pytest.mark.parametrize("format", ["mp4", "avi", "safetensors", "png", "jpeg", "webp", "pt"])
def test_a_file_that_is_cut_anywhere_is_not_whole(format):
    frames = squares(0, 1 if format in STILLS else 9)
    if format == "pt":
        torch.save({"video": torch.from_numpy(frames)}, buffer := io.BytesIO())
        data = buffer.getvalue()
        assert measure_whole(data, format) is None
    else:
        sound = {} if format in STILLS else {"audio": np.full((2, 36000), 0.1, np.float32), "sample_rate": 48000}
        data = encode(frames, format, None if format in STILLS else 12, **sound)
        shape = measure_whole(data, format)
        assert (shape.num_frames, shape.height, shape.width) == frames.shape[:3]
    for length in [*np.random.default_rng(0).integers(1, len(data), 40), *range(len(data) - 24, len(data))]:
        with pytest.raises(vg.RequestError):
            measure_whole(data[:length], format)


def test_a_manifest_cannot_name_a_file_outside_its_folder(tmp_path):
    (tmp_path / "mine.txt").write_text("keep")
    write_manifest(tmp_path / "set", [done_entry(tmp_path / "set", 1, file="files/../../mine.txt", bytes=4)])
    with pytest.raises(vg.RequestError, match="not in that folder"):
        vg.batch(out=tmp_path / "set").prune()
