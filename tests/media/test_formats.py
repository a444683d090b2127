import math

import numpy as np
import pytest

import visualgen as vg
from tests.helpers import levels_apart
from visualgen.media.compare import psnr, sheet
from visualgen.media.formats import check_format, decode, encode, format_of

CLIP = np.stack([np.full((32, 48, 3), (40 * frame, 100, 200), np.uint8) for frame in range(5)])


@pytest.mark.parametrize(("format", "levels"), [("png", 0), ("safetensors", 0), ("jpeg", 3), ("webp", 3)])
def test_a_still_comes_back(format, levels):
    decoded = decode(encode(CLIP[:1], format, None), format)
    assert decoded.shape == CLIP[:1].shape
    assert levels_apart(decoded, CLIP[:1]) <= levels


@pytest.mark.parametrize(("format", "levels"), [("safetensors", 0), ("mp4", 4), ("avi", 4)])
def test_a_clip_comes_back(format, levels):
    decoded = decode(encode(CLIP, format, 24), format)
    assert decoded.shape == CLIP.shape
    assert levels_apart(decoded, CLIP) <= levels


def test_names_and_suffixes():
    assert [check_format("auto"), format_of("a.JPG")] == ["mp4", "jpeg"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: check_format("mov"), "'mov' is unknown"),
        (lambda: format_of("clip"), "needs a suffix"),
        (lambda: encode(CLIP, "png", 24), "5 frames cannot be saved as png"),
        (lambda: encode(CLIP, "pt", 24), "only the model's own process"),
        (lambda: decode(b"", "pt"), "takes torch"),
        (lambda: decode(b"junk", "mp4"), "the mp4 file could not be decoded"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(vg.RequestError, match=message):
        call()


def test_psnr_of_a_known_error():
    assert psnr(CLIP, CLIP) == math.inf
    assert psnr(CLIP, CLIP + 1) == pytest.approx(48.13, abs=0.01)


def test_a_sheet_puts_each_picture_in_its_place():
    bare = np.asarray(sheet({"": CLIP[:2]}))
    assert bare.shape == (128, 192 + 4 + 192, 3)
    assert np.array_equal(bare[0, [0, -1]], CLIP[:2, 0, 0])
    labelled = np.asarray(sheet({"a": CLIP[:1], "b\nc": CLIP[2:4]}, ["one", "two"]))
    assert labelled.shape[0] == 22 + 128 + 4 + 128
    assert labelled[22, -1].tolist() == [255, 255, 255]
    assert np.array_equal(labelled[-1, -1], CLIP[3, 0, 0])
    with pytest.raises(ValueError, match="no pictures"):
        sheet({"a": []})
