import dataclasses
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from tests.helpers import ROOT
from tests.scorers.scenes import as_mp4, drawn
from visualgen import scorers
from visualgen.client.results import Clip, Picture
from visualgen.errors import RequestError
from visualgen.media.formats import encode
from visualgen.scorers.inputs import open_footage


def test_importing_the_scorers_and_making_them_loads_no_torch():
    code = (
        "import sys, numpy, visualgen.scorers as s; s.Likeness(); s.Objects('subject');"
        "s.motion(numpy.zeros((2, 8, 8, 3), 'uint8')); s.Duplicates().compare(numpy.eye(2), [1, 2]);"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


def test_every_kind_of_clip_gives_the_same_frames(tmp_path):
    frames = drawn(5)
    data = encode(frames, "safetensors", 24)
    (tmp_path / "clip.safetensors").write_bytes(data)
    (tmp_path / "frames").mkdir()
    for number, frame in enumerate(frames):
        Image.fromarray(frame).save(tmp_path / "frames" / f"{number}.png")
    in_memory = [frames, list(frames), torch.from_numpy(frames)[None], data, Clip(data, "safetensors", {})]
    for clip in [*in_memory, tmp_path / "clip.safetensors", str(tmp_path / "frames")]:
        assert np.array_equal(open_footage(clip).sample(3), frames[[0, 2, 4]])


def test_every_kind_of_still_is_one_frame(tmp_path):
    frames = drawn(1)
    png = encode(frames, "png", None)
    (tmp_path / "still.png").write_bytes(png)
    results = [Picture(png, "png", {}), Clip(png, "png", {})]
    files = [png, tmp_path / "still.png", encode(frames, "safetensors", None)]
    for still in [frames[0], Image.fromarray(frames[0]).convert("RGBA"), *results, *files]:
        assert np.array_equal(open_footage(still).sample(8), frames)


def test_frames_far_apart_in_a_file_are_the_right_ones():
    levels = np.arange(200, dtype=np.uint8)
    clip = as_mp4(np.broadcast_to(levels[:, None, None, None], (200, 16, 16, 3)).copy())
    numbers = [199, 0, 1, 100, 100, 103]
    assert np.allclose(open_footage(clip.data).pick(numbers), clip.frames[numbers], atol=1)


def test_the_panels_that_a_transfer_shows_beside_its_result_are_not_scored():
    made = drawn(colour="blue")
    data = encode(np.concatenate([drawn(), made], axis=2), "safetensors", 24)
    clip = Clip(data, "safetensors", {"request": {"width": 96, "transfer": {"show_input": True}}})
    assert np.array_equal(open_footage(clip).sample(17), made)


@pytest.mark.parametrize(
    ("clip", "cause"),
    [
        ("no-such-clip.mp4", "cannot read no-such-clip.mp4"),
        (b"not a clip", "not a recognized"),
        (np.zeros((2, 8, 8, 3), np.float32), "scale it to 0..255"),
        (np.zeros((0, 8, 8, 3), np.uint8), "no frames"),
        ([np.zeros((8, 8, 3), np.uint8), np.zeros((4, 4, 3), np.uint8)], "of one size"),
        (None, "Give a path"),
    ],
)
def test_what_is_no_clip_is_refused_with_its_cause(clip, cause):
    with pytest.raises(RequestError, match=f"^clip: .*{cause}"):
        scorers.motion(clip)


@pytest.mark.parametrize("scorer", [scorers.Likeness(), scorers.Duplicates(), scorers.Objects("subject")])
def test_settings_are_plain_and_frozen(scorer):
    assert {field.type for field in dataclasses.fields(scorer)} <= {str, int, float}
    assert pickle.loads(pickle.dumps(scorer)) == scorer
    with pytest.raises(dataclasses.FrozenInstanceError):
        scorer.model = "another"


@pytest.mark.parametrize(
    ("kind", "settings", "cause"),
    [
        (scorers.Likeness, {"frames": 1}, "frames must be a whole number from 2"),
        (scorers.Likeness, {"model": ""}, "model must be"),
        (scorers.Duplicates, {"device": "tpu"}, "device must be one of auto, cpu, cuda"),
        (scorers.Objects, {"label": " "}, "label must be"),
        (scorers.Objects, {"label": "subject", "threshold": 70}, "threshold must be"),
    ],
)
def test_a_wrong_setting_is_refused_at_once(kind, settings, cause):
    with pytest.raises(RequestError, match=cause):
        kind(**settings)
