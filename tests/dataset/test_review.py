"""The files that show a set, and its view in a notebook. test_review_in_browser.py uses the page itself."""

import base64
import io
import json
import os
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from tests.dataset.sets import RUNTIME, done_entry, put_input, squares
from visualgen.dataset.entries import Attempt
from visualgen.dataset.review import notebook_html, previews, write_overview
from visualgen.dataset.setups import setup_of
from visualgen.dataset.stored import read_set, without_result
from visualgen.media.compare import psnr
from visualgen.media.formats import encode
from visualgen.media.video import encode_for_upload

RELEASE_1 = Path(__file__).parents[1] / "release_1/data/batch/clips"
RED = (255, 0, 0)
BLUE = (0, 0, 255)
HOSTILE = "</script><!--<script>\"'><img src=x onerror=alert(1)>&amp;{{ 7 }}"


class Parsed(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags = []
        self.texts = []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)

    def pictures(self):
        sources = [attributes["src"] for tag, attributes in self.tags if tag == "img"]
        return [Image.open(io.BytesIO(base64.b64decode(source.split(",")[1]))) for source in sources]


def rows_in_page(folder):
    return json.loads(re.search('id="rows">(.*?)</script>', (folder / "index.html").read_text()).group(1))


def changed(entry, **fields):
    return entry.model_copy(update=fields)


def plain(colour):
    return np.full((3, 64, 96, 3), colour, np.uint8)


def frames_in(path):
    with av.open(str(path)) as file:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])


def test_flagged_rows_get_half_of_the_contact_sheet(tmp_path):
    red = done_entry(tmp_path, 1, plain(RED), format="safetensors", flags=["flat"])
    blue = done_entry(tmp_path, 2, plain(BLUE), format="safetensors")
    write_overview(tmp_path, [changed(red if row <= 15 else blue, row=row) for row in range(1, 61)])
    pixels = np.asarray(Image.open(tmp_path / "contact_sheet.png"))
    for colour in (RED, BLUE):
        assert (pixels == colour).all(axis=2).sum() == 12 * 3 * 192 * 128

    write_overview(tmp_path, [without_result(red)])
    assert not (tmp_path / "contact_sheet.png").exists()


def test_the_sheet_is_drawn_again_only_when_it_would_differ(tmp_path):
    entry = done_entry(tmp_path, 1)
    sheet = tmp_path / "contact_sheet.png"
    write_overview(tmp_path, [entry])
    before = sheet.read_bytes()
    os.utime(sheet, (1, 1))
    write_overview(tmp_path, [changed(entry, scores={"motion": 1})])
    assert sheet.stat().st_mtime == 1
    write_overview(tmp_path, [changed(entry, flags=["frozen"])])
    assert sheet.read_bytes() != before


@pytest.mark.parametrize("format", ["avi", "safetensors"])
def test_a_preview_has_the_frames_rate_and_sound_of_its_file(tmp_path, format):
    frames = squares(1)[:, :63, :95]  # H.264 for browsers takes no odd size
    tone = np.sin(np.arange(24_000, dtype=np.float32) / 20)[None] / 2
    entry = done_entry(tmp_path, 1, format=format)
    (tmp_path / entry.file).write_bytes(encode(frames, format, 10, audio=tone, sample_rate=48_000))
    write_overview(tmp_path, [entry])
    preview = f"previews/{Path(entry.file).name}.mp4"
    assert rows_in_page(tmp_path)[0]["result"] == {"url": entry.file, "tag": "video", "preview": preview}
    assert psnr(frames_in(tmp_path / preview)[:, :63, :95], frames) > 22
    with av.open(str(tmp_path / preview)) as file:
        assert file.streams.video[0].average_rate == 10
        heard = np.concatenate([block.to_ndarray()[0] for block in file.decode(audio=0)])
    assert np.corrcoef(heard[:24_000], tone[0])[0, 1] > 0.95


def test_a_still_in_safetensors_gets_a_png(tmp_path):
    entry = done_entry(tmp_path, 1, format="safetensors")
    (tmp_path / entry.file).write_bytes(encode(squares(7, 1), "safetensors", None))
    write_overview(tmp_path, [entry])
    assert np.array_equal(Image.open(tmp_path / f"previews/{Path(entry.file).name}.png"), squares(7, 1)[0])


def test_a_preview_lasts_as_long_as_its_file(tmp_path):
    entry = done_entry(tmp_path, 1, format="avi")
    preview = tmp_path / f"previews/{Path(entry.file).name}.mp4"
    write_overview(tmp_path, [entry])
    (tmp_path / "previews/mine.mp4").write_text("a user's own")
    made = preview.stat().st_mtime_ns
    write_overview(tmp_path, [entry])
    write_overview(tmp_path, [])  # the row is retired, and may come back
    assert preview.stat().st_mtime_ns == made

    os.utime(preview, (1, 1))
    write_overview(tmp_path, [done_entry(tmp_path, 1, plain(BLUE), format="avi")])
    assert psnr(frames_in(preview), plain(BLUE)) > 30

    (tmp_path / entry.file).unlink()
    write_overview(tmp_path, [])
    assert [path.name for path in preview.parent.iterdir()] == ["mine.mp4"]


def test_attempts_and_inputs_get_previews_too(tmp_path):
    kept, pruned = (done_entry(tmp_path, row, format="avi") for row in (1, 2))
    history = [
        Attempt(seed=1, reason="dark", file=kept.file),
        Attempt(seed=2, reason="dim", file=pruned.file, pruned=True),
    ]
    source = put_input(tmp_path, encode(squares(5), "avi", 12), ".avi")
    inputs = {"video": source, "depth": changed(source, copied_to="inputs/not-copied.mp4")}
    write_overview(tmp_path, [done_entry(tmp_path, 3, history=history, inputs=inputs)])
    [row] = rows_in_page(tmp_path)
    [(role, media)] = row["inputs"]
    assert role == "video"
    assert psnr(frames_in(tmp_path / media["preview"]), squares(5)) > 22
    assert psnr(frames_in(tmp_path / row["history"][0]["result"]["preview"]), squares(1)) > 22
    assert row["history"][1] == {"seed": "2", "reason": "dim"}


def test_an_input_gets_a_preview_only_if_a_browser_would_not_show_it_rightly(tmp_path):
    in_rgb = put_input(tmp_path, encode_for_upload(squares(5), (96, 64), 12, lossless=True), ".mp4")
    plain = put_input(tmp_path, encode(squares(6), "mp4", 12), ".mp4")
    write_overview(tmp_path, [done_entry(tmp_path, 1, inputs={"video": in_rgb, "depth": plain})])
    inputs = dict(rows_in_page(tmp_path)[0]["inputs"])
    assert psnr(frames_in(tmp_path / inputs["video"]["preview"]), squares(5)) > 22 and "preview" not in inputs["depth"]


def test_ctrl_c_among_the_previews_still_leaves_a_page(tmp_path, monkeypatch):
    def interrupt(path):
        raise KeyboardInterrupt

    entry = done_entry(tmp_path, 1, format="avi")
    monkeypatch.setattr(previews, "open_frames", interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_overview(tmp_path, [entry])
    assert rows_in_page(tmp_path)[0]["result"] == {"url": entry.file}


@pytest.mark.parametrize("format", ["mp4", "avi", "safetensors", "png"])
def test_results_that_cannot_be_read_stop_nothing(tmp_path, format):
    good, cut, empty, missing = (done_entry(tmp_path, row, format=format) for row in range(1, 5))
    os.truncate(tmp_path / cut.file, cut.bytes // 2)
    os.truncate(tmp_path / empty.file, 0)
    (tmp_path / missing.file).unlink()
    (tmp_path / "files/tensors.pt").write_bytes(b"PK\x03\x04")
    entries = [good, cut, empty, missing, changed(good, row=5, file="files/tensors.pt")]
    write_overview(tmp_path, entries)
    rows = rows_in_page(tmp_path)
    assert [row["row"] for row in rows] == [1, 2, 3, 4, 5]
    assert rows[4]["result"] == {"url": "files/tensors.pt"}
    assert Image.open(tmp_path / "contact_sheet.png").height < 2 * 128
    assert len(Parsed(notebook_html(tmp_path, entries)).pictures()) == 1


@pytest.mark.parametrize("frame_rate", [1e-9, 1e12])
def test_a_frame_rate_that_no_encoder_takes_stops_nothing(tmp_path, frame_rate):
    entry = done_entry(tmp_path, 1, format="safetensors", frame_rate=frame_rate)
    write_overview(tmp_path, [entry])
    assert rows_in_page(tmp_path)[0]["result"]["url"] == entry.file
    assert "a car" in notebook_html(tmp_path, [entry])


def test_a_file_outside_the_folder_is_neither_read_nor_linked(tmp_path):
    outside = done_entry(tmp_path, 1, format="avi")
    folder = tmp_path / "set"
    entries = [changed(outside, file=f"../{outside.file}"), changed(outside, file=str(tmp_path / outside.file))]
    write_overview(folder, entries)
    assert [path.name for path in folder.iterdir()] == ["index.html"]
    assert not any("result" in row for row in rows_in_page(folder))
    assert not Parsed(notebook_html(folder, entries)).pictures()


def test_the_set_up_is_named_only_if_there_are_several(tmp_path):
    first = done_entry(tmp_path, 1)
    other = changed(first, row=2, receipt={"runtime": RUNTIME | {"dtype": "bfloat16"}})
    write_overview(tmp_path, [first, without_result(other)])
    assert not any("setup" in row for row in rows_in_page(tmp_path))
    write_overview(tmp_path, [first, other])
    assert [row["setup"] for row in rows_in_page(tmp_path)] == [setup_of(one.receipt).name for one in (first, other)]


def test_long_texts_keep_their_ends_and_receipts_stay_out(tmp_path):
    long = "start " + "x" * 1_000_000 + " what to do"
    entry = done_entry(tmp_path, 1, prompt=long, error=long, labels={"note": long}, scores={"odd": float("inf")})
    write_overview(tmp_path, [entry])
    [row] = rows_in_page(tmp_path)
    assert row["error"].startswith("start") and row["error"].endswith("what to do")
    assert row["scores"] == [["odd", None]]
    assert len(json.dumps(row)) < 10_000
    assert len(notebook_html(tmp_path, [entry])) < 30_000


def test_a_folder_of_release_1_is_shown(tmp_path):
    folder = shutil.copytree(RELEASE_1, tmp_path / "clips")
    entries = read_set(folder)
    write_overview(folder, entries)
    shown = [(row["id"], row["result"]["tag"]) for row in rows_in_page(folder) if row["status"] == "done"]
    assert shown == [("a", "img"), ("b", "video"), ("c", "video")]
    assert len(Parsed(notebook_html(folder, entries)).pictures()) == 3


def test_a_notebook_shows_counts_errors_and_results_from_all_over_the_table(tmp_path):
    blue = done_entry(tmp_path, 1, plain(BLUE), scores={"motion": 0.123456})
    entries = [changed(blue, row=row, labels={"id": f"clip-{row}"}) for row in range(1, 1201)]
    entries[432] = done_entry(tmp_path, 433, plain(RED), flags=["frozen"], labels={"id": "clip-433"})
    entries.append(changed(without_result(blue), status="failed", error="the server went away"))
    parsed = Parsed(notebook_html(tmp_path, entries))
    expected = {"1,201 rows", "1,200 done", "1 failed", "1 flagged", "clip-1", "clip-433", "clip-1200", "frozen"}
    expected |= {"a car", "0.123", "the server went away", str(tmp_path / "index.html")}
    assert expected <= set(parsed.texts)
    is_red = [picture.convert("RGB").getpixel((9, 9))[0] > 200 for picture in parsed.pictures()]
    assert is_red == [False, False, True, False, False, False]


def test_a_notebook_shows_a_bounded_start_of_a_long_noisy_clip(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(120, 160, 256, 3), dtype=np.uint8)
    source = notebook_html(tmp_path, [done_entry(tmp_path, 1, noise, format="safetensors", frame_rate=24)])
    [picture] = Parsed(source).pictures()
    assert picture.size == (240, 150) and picture.n_frames > 1
    assert len(source) < 140_000
    assert "the first 2 s of 5" in source


def test_text_stays_text_in_a_notebook(tmp_path):
    text = "<img src=x onerror=a()>"
    fields = {"labels": {"id": text}, "scores": {text: 1}, "flags": [text], "error": "\ud800"}
    source = notebook_html(tmp_path / "<u>", [done_entry(tmp_path / "<u>", 1, prompt=HOSTILE, **fields)])
    parsed = Parsed(source.encode().decode())
    assert parsed.texts.count(text) == 3 and HOSTILE in parsed.texts
    assert {tag for tag, _ in parsed.tags} == {"div", "span", "b", "bdi", "img", "code"}
    assert len(parsed.pictures()) == 1


def test_an_empty_set_has_a_page_and_a_view(tmp_path):
    write_overview(tmp_path, [])
    assert rows_in_page(tmp_path) == []
    assert "0 rows" in notebook_html(tmp_path, [])
