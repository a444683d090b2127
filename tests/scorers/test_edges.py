import numpy as np
import pytest
from PIL import Image
from scipy.spatial import KDTree

import visualgen as vg
from tests.helpers import ROOT
from tests.scorers.scenes import as_mp4, drawn
from visualgen.client.results import Clip
from visualgen.media.formats import encode
from visualgen.scorers import edge_match, edges

cv2 = pytest.importorskip("cv2")
PERFECT = {"edge_match": 1, "edge_precision": 1, "edge_recall": 1}


def edge_maps(frames):
    return np.stack([cv2.Canny(frame, 100, 200) for frame in frames])[..., None].repeat(3, axis=-1)


def test_the_scores_are_those_of_a_search_for_each_edge_pixels_nearest():
    source = drawn(1)
    made = drawn(1, subject="truck", x=50)
    wanted = np.argwhere(edge_maps(source)[0, ..., 0])
    found = np.argwhere(edge_maps(made)[0, ..., 0])
    recall = np.mean(KDTree(found).query(wanted)[0] <= 1)
    precision = np.mean(KDTree(wanted).query(found)[0] <= 1)
    expected = {"edge_match": 2 / (1 / recall + 1 / precision), "edge_precision": precision, "edge_recall": recall}
    assert edges(made, {"video": source}) == pytest.approx(expected)
    assert recall < 0.9


def test_frames_are_compared_at_the_same_moment():
    assert edges(drawn(), {"video": drawn(), "mode": "transfer"}) == PERFECT
    assert edges(drawn()[::-1], {"video": drawn()})["edge_match"] < 0.85


def test_a_short_source_plays_backwards_from_its_end_and_a_long_one_is_cut():
    source = drawn()[::6]
    assert edges(source[[0, 1, 2, 2, 1]], {"video": source}) == PERFECT
    assert edges(source[:2], {"video": source}) == PERFECT


def test_a_source_of_another_shape_is_cropped_as_the_model_crops_it(tmp_path):
    frames = drawn(3)
    for number, frame in enumerate(np.pad(frames, ((0, 0), (0, 0), (20, 20), (0, 0)))):
        Image.fromarray(frame).resize((272, 128), Image.Resampling.LANCZOS).save(tmp_path / f"{number}.png")
    assert edges(frames, {"video": tmp_path})["edge_match"] > 0.9


def test_a_supplied_hint_counts_before_the_video_even_if_it_is_lossy_or_larger():
    hint = edge_maps(drawn())
    other = drawn(subject="robot", time="night")
    assert edges(drawn(), {"edge": as_mp4(hint).data, "video": other})["edge_match"] > 0.98
    thin_lines = np.zeros((17, 256, 384, 3), np.uint8)
    thin_lines[:, 2::4, 2::4] = hint
    thin_lines[:, 1::4, 2::4] = hint
    assert edges(drawn(), {"edge": thin_lines})["edge_match"] > 0.95


def test_faint_edges_count_if_the_transfer_was_given_them():
    faint = drawn() // 9
    receipt = {"request": {"transfer": {"hints": [{"kind": "edge", "preset": "very_low"}]}}}
    assert edges(Clip(encode(faint, "safetensors", 24), "safetensors", receipt), {"video": faint}) == PERFECT
    assert edges(faint, {"video": faint}) == {}


def test_a_clip_without_edges_scores_zero():
    assert edges(np.zeros_like(drawn()), {"video": drawn()}) == dict.fromkeys(PERFECT, 0)


@pytest.mark.parametrize("row", [None, {"mode": "transfer", "depth": "a.mp4"}, {"mode": "continuation", "video": "a"}])
def test_a_row_that_had_no_edges_to_keep_has_no_score(row):
    assert edges(drawn(1), row) == {}


def test_a_missing_source_or_a_missing_opencv_is_named(tmp_path, monkeypatch):
    with pytest.raises(vg.RequestError, match=r"^video: cannot read .*gone\.mp4"):
        edges(drawn(1), {"video": tmp_path / "gone.mp4"})
    monkeypatch.setattr(edge_match, "find_spec", lambda name: None)
    with pytest.raises(vg.RequestError, match=r"visualgen\[transfer\]"):
        edges(drawn(1), {"video": drawn(1)})


@pytest.mark.slow
def test_a_real_transfer_keeps_the_edges_and_an_unrelated_clip_does_not(pocket_omni):
    row = {"video": ROOT / "assets/clips/car.mp4", "mode": "transfer"}
    source = vg.MediaRef(row["video"].read_bytes(), "bytes")
    params = vg.VisualGenParams(seed=0, num_frames=17, video_reference=source, extra_params={"edge": True})
    transfer = pocket_omni.generate("a blue car by day", params).video
    assert edges(transfer, row)["edge_match"] > 0.7 > edges(drawn(motion="left"), row)["edge_match"]
