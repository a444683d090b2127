"""A data set's folder, with no server."""

import json
import re

import numpy as np
import pytest
from PIL import Image

import visualgen as vg
from tests.helpers import ROOT
from visualgen.client.results import MediaResult
from visualgen.dataset import dataset
from visualgen.dataset.dataset import Manifest, ModelIdentity, write_overview
from visualgen.dataset.rows import read_rows
from visualgen.dataset.table import read_table
from visualgen.media.formats import encode

MODEL = ModelIdentity(name="pocket", fingerprint=None)
RED = (200, 0, 0)
BLUE = (0, 0, 200)


def rows_of(folder, *documents):
    (folder / "table.jsonl").write_text("\n".join(map(json.dumps, documents)))
    return list(read_rows(read_table(folder / "table.jsonl"), folder, "mp4", []))


def prompts(*texts):
    return [{"prompt": text} for text in texts]


def finish(manifest, row, format="png", colour=RED, flags=()):
    frames = np.full((1 if format == "png" else 5, 32, 48, 3), colour, np.uint8)
    data = b"tensors" if format == "pt" else encode(frames, format, 24)
    manifest.finish(row, MediaResult(data, format, {"format": 1}), list(flags), MODEL)


def statuses(manifest):
    return [entry.status for entry in manifest.entries]


def test_release_1s_lines_are_written_back_byte_for_byte():
    stored = (ROOT / "tests/release_1/data/batch/clips/manifest.jsonl").read_bytes()
    entries = [dataset.ManifestEntry.model_validate(json.loads(line)) for line in stored.splitlines()]
    assert dataset.to_json_lines(entries) == stored


def test_a_manifest_of_format_1_resumes(tmp_path):
    """The key and the seed of a row must never change, or a finished data set would be made again."""
    (tmp_path / "table.csv").write_text("prompt,fps,use_guardrails\na car,8,false\n")
    (tmp_path / "clip.mp4").write_bytes(b"clip")
    stored = {"format": 1, "row": 1, "line": 2, "key": "bab2cc363068", "prompt": "a car", "seed": 251395645237853}
    stored |= {"image": None, "labels": {}, "status": "done", "error": None, "file": "clip.mp4", "bytes": 4}
    stored |= {"flags": [], "model": {"name": "pocket", "fingerprint": None}, "receipt": {"format": 1}}
    stored |= {"added_by_a_user": 0.5}
    line = json.dumps(stored) + "\n"
    (tmp_path / "manifest.jsonl").write_text(line)
    Manifest(tmp_path, list(read_rows(read_table(tmp_path / "table.csv"), tmp_path, "mp4", []))).save()
    assert (tmp_path / "manifest.jsonl").read_text() == line


def test_whatever_a_bad_row_holds_is_written_down(tmp_path):
    row = {"prompt": "half a pair \ud83d", "seed": [1], "id": {"\ud83d": 2**70}}
    manifest = Manifest(tmp_path, rows_of(tmp_path, row))
    manifest.save()
    write_overview(manifest)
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
    allowed = [dataset.write_atomically] * writes

    def write_or_crash(path, data):
        if not allowed:
            raise KeyboardInterrupt
        allowed.pop()(path, data)

    monkeypatch.setattr(dataset, "write_atomically", write_or_crash)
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


def test_the_page_shows_each_row_in_its_own_way_and_prompts_stay_text(tmp_path):
    rows = rows_of(tmp_path, *prompts("a still", "<script>", "tensors", "refused"))
    manifest = Manifest(tmp_path, rows)
    finish(manifest, rows[0], "png")
    finish(manifest, rows[1], "mp4", flags=["frozen"])
    finish(manifest, rows[2], "pt")
    manifest.mark(rows[3], "blocked", "a <word>")
    write_overview(manifest)
    still, clip, tensors, refused = re.findall("<figure>.*", (tmp_path / "index.html").read_text())
    assert f'<img src="{manifest.entries[0].file}"' in still
    assert "<video" in clip and "<mark>frozen</mark>" in clip and "&lt;script&gt;" in clip
    assert ">pt</a>" in tensors
    assert "<mark>blocked</mark>" in refused and "a &lt;word&gt;" in refused


def test_flagged_rows_get_half_of_the_contact_sheet(tmp_path):
    rows = rows_of(tmp_path, *prompts(*["a car"] * 60))
    manifest = Manifest(tmp_path, rows)
    for row in rows[:15]:
        finish(manifest, row, colour=RED, flags=["flat"])
    for row in rows[15:]:
        finish(manifest, row, colour=BLUE)
    write_overview(manifest)
    pixels = np.asarray(Image.open(tmp_path / "contact_sheet.png"))
    for colour in (RED, BLUE):
        assert (pixels == colour).all(axis=2).sum() == 12 * 192 * 128

    write_overview(Manifest(tmp_path, rows_of(tmp_path, *prompts("a robot"))))
    assert not (tmp_path / "contact_sheet.png").exists()
