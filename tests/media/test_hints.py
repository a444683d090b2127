"""The hints against Canny and the blur written out in SciPy and torch, which share no code with OpenCV."""

import sys

import numpy as np
import pytest
import torch
from scipy import ndimage

import visualgen as vg
from visualgen.doctor.trials import check_opencv
from visualgen.media.hints import PRESETS, compute_hint, require_opencv


def scene(width, height):
    """Coloured patches with soft edges of every strength and direction, under a little grain."""
    rng = np.random.default_rng(0)
    patches = ndimage.gaussian_filter(rng.normal(size=(height, width, 3)), (5, 5, 0)) > 0
    contrast = np.linspace(10, 230, width)[:, None]
    soft = ndimage.gaussian_filter(128 + (patches - 0.5) * contrast, (0.7, 0.7, 0))
    return (soft + rng.normal(0, 3, soft.shape)).clip(0, 255).astype(np.uint8)


def canny(frame, low, high):
    channels = frame.astype(float).transpose(2, 0, 1)
    dy, dx = (np.stack([ndimage.sobel(each, axis, mode="nearest") for each in channels]) for axis in (0, 1))
    strongest = (abs(dx) + abs(dy)).argmax(0)[None]
    dx, dy = (np.take_along_axis(each, strongest, 0)[0] for each in (dx, dy))
    strength = abs(dx) + abs(dy)
    padded = np.pad(strength, 1)

    def neighbour(down, right):
        return np.roll(padded, (-down, -right), (0, 1))[1:-1, 1:-1]

    angle = np.degrees(np.arctan2(abs(dy), abs(dx)))
    is_peak = np.select(
        [angle < 22.5, angle > 67.5, dx * dy > 0],
        [
            (strength > neighbour(0, -1)) & (strength >= neighbour(0, 1)),
            (strength > neighbour(-1, 0)) & (strength >= neighbour(1, 0)),
            (strength > neighbour(-1, -1)) & (strength > neighbour(1, 1)),
        ],
        (strength > neighbour(-1, 1)) & (strength > neighbour(1, -1)),
    )
    return ndimage.binary_propagation(is_peak & (strength > high), np.ones((3, 3)), is_peak & (strength > low))


@pytest.mark.parametrize(
    ("preset", "low", "high"),
    list(zip(PRESETS, (20, 20, 50, 100, 200, 300), (50, 50, 100, 200, 300, 400), strict=True)),
)
def test_edges(preset, low, high):
    frame = scene(160, 96)
    expected = canny(frame, low, high)
    assert 0.02 < expected.mean() < 0.5
    assert np.array_equal(compute_hint("edge", frame, preset), np.dstack([255 * expected] * 3))


def resize(picture, height, width, mode):
    tensor = torch.from_numpy(picture).permute(2, 0, 1)[None]
    return torch.nn.functional.interpolate(tensor, (height, width), mode=mode)[0].permute(1, 2, 0).numpy().clip(0, 255)


def bilateral(picture, radius, colour_sigma, space_sigma):
    padded = np.pad(picture, ((radius, radius), (radius, radius), (0, 0)), "reflect")
    total = weights = 0
    for down, right in np.ndindex(2 * radius + 1, 2 * radius + 1):
        distance = np.hypot(down - radius, right - radius)
        if distance <= radius:
            other = padded[down : down + picture.shape[0], right : right + picture.shape[1]]
            change = abs(other - picture).sum(2, keepdims=True)
            weight = np.exp(-((change / colour_sigma) ** 2 + (distance / space_sigma) ** 2) / 2)
            total, weights = total + weight * other, weights + weight
    return total / weights


@pytest.mark.parametrize(
    ("preset", "a", "b", "diameter"),
    [("very_low", 1, 4, 17), ("low", 4, 4, 5), ("medium", 2, 10, 9), ("high", 1, 16, 17), ("very_high", 4, 16, 5)],
)
def test_blur(preset, a, b, diameter):
    frame = scene(384, 48)
    small = resize(frame.astype(float), 48 // a, 384 // a, "area")
    scale = 384 / a / 720
    smooth = resize(bilateral(small, diameter // 2, 150 * scale, 100 * scale), 48, 384, "bilinear")
    expected = resize(resize(smooth, 48 // b, 384 // b, "bicubic"), 48, 384, "bicubic")
    error = abs(compute_hint("blur", frame, preset) - expected)
    assert error.max() < 3 and error.mean() < 0.5


def test_no_blur_changes_nothing_and_any_frame_will_do():
    frame = scene(33, 7)
    assert np.array_equal(compute_hint("blur", frame, "none"), frame)
    frame.flags.writeable = False
    for kind in ("edge", "blur"):
        assert compute_hint(kind, frame[:, ::-1], "very_high").shape == frame.shape


def test_refusals():
    with pytest.raises(vg.RequestError, match="'strong' is unknown: choose from none, very_low"):
        compute_hint("blur", scene(8, 8), "strong")
    with pytest.raises(vg.RequestError, match="depth hint cannot be computed"):
        compute_hint("depth", scene(8, 8), "medium")


def test_without_opencv_the_extra_is_named(monkeypatch):
    assert [line.status for line in check_opencv()] == ["ok"]
    monkeypatch.setitem(sys.modules, "cv2", None)
    with pytest.raises(vg.RequestError, match=r"edge hint needs OpenCV.*visualgen\[transfer\]"):
        require_opencv("edge")
    (line,) = check_opencv()
    assert line.status == "skip" and "transfer extra" in line.text
