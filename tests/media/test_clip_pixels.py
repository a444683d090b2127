"""Orientation and colour. The expected values come from the standards' formulas, in float64."""

from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

import visualgen as vg
from tests.media.videos import animate, numbered, read, write
from visualgen.media.clips import read_clip_file

PICTURE = numbered(6)[5]
COLOURS = np.array([(200, 30, 30), (30, 200, 30), (30, 30, 200), (240, 240, 240), (10, 10, 10), (128, 128, 128)]) / 255
LUMA = {601: (0.299, 0.587, 0.114), 709: (0.2126, 0.7152, 0.0722), 2020: (0.2627, 0.678, 0.0593)}
LOSSLESS = {"x264-params": "qp=0", "crf": "0"}


def exact_rgb(prepare, picture=PICTURE, format="mov"):
    return write([picture], format, "libx264rgb", layout="rgb24", options=LOSSLESS, prepare=prepare)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("quarters", range(4))
def test_the_display_matrix_is_applied(quarters, mirrored):
    clip, frames = read(exact_rgb(lambda stream: stream.set_display_rotation(90 * quarters, hflip=mirrored)))
    turned = np.rot90(PICTURE, quarters)  # both count anticlockwise
    assert np.array_equal(frames[0], turned[:, ::-1] if mirrored else turned)
    assert len(clip.conversions) == (1 if quarters or mirrored else 0)


def test_an_iphones_portrait_matrix_turns_clockwise():
    matrix = [0, 1 << 16, 0, -1 << 16, 0, 0, 64 << 16, 0, 1 << 30]
    clip, frames = read(exact_rgb(lambda stream: stream.set_display_matrix(matrix)))
    assert np.array_equal(frames[0], np.rot90(PICTURE, -1))
    assert clip.conversions == ("turned 90 degrees clockwise, as its display matrix asks",)


def test_vp9_keeps_the_containers_tags():
    def tag(stream):
        stream.set_display_rotation(90)
        stream.codec_context.color_trc = 18

    clip, _ = read(write([PICTURE], "mp4", "libvpx-vp9", prepare=tag, muxer={"movflags": "write_colr"}))
    assert clip.size == (64, 96) and "HDR (HLG) tone-mapped to standard range" in clip.conversions


def test_another_angle_is_refused():
    with pytest.raises(vg.RequestError, match="only right angles"):
        read(exact_rgb(lambda stream: stream.set_display_rotation(30)))


@pytest.mark.parametrize("format", ["mp4", "matroska"])
@pytest.mark.parametrize(("aspect", "size"), [(Fraction(4, 3), (128, 64)), (Fraction(8, 9), (96, 72))])
def test_pixels_are_made_square(aspect, size, format):
    clip, frames = read(
        exact_rgb(lambda stream: setattr(stream.codec_context, "sample_aspect_ratio", aspect), format=format)
    )
    assert clip.size == size and "non-square" in clip.conversions[0]
    assert np.abs(frames[0] - np.array(Image.fromarray(PICTURE).resize(size), int)).mean() < 2


@pytest.mark.parametrize("size", [(97, 63), (33, 17), (1, 1)])
def test_an_odd_size_is_kept(size):
    clip, frames = read(write(np.full((3, size[1], size[0], 3), (200, 60, 30), np.uint8), "webm", "libvpx-vp9"))
    assert clip.size == size and np.abs(frames - np.array((200, 60, 30))).max() <= 5


def yuv_bars(rgb, standard, *, bits=8, full=False, **tags):
    """Write bars of colours within 0..1 as lossless YUV, and return the clip and the colours that it reads as."""
    weights = LUMA[standard]
    luma = rgb @ weights
    chroma = [(rgb[:, channel] - luma) / (2 - 2 * weights[channel]) for channel in (2, 0)]
    step = 1 << bits - 8
    if full:
        planes = [luma * (256 * step - 1), *(128 * step + each * (256 * step - 1) for each in chroma)]
    else:
        planes = [(16 + 219 * luma) * step, *((128 + 224 * each) * step for each in chroma)]
    layout = "yuv420p" if bits == 8 else "yuv420p10le"
    frame = av.VideoFrame(16 * len(rgb), 16, layout)
    for plane, values in zip(frame.planes, planes, strict=True):
        rows = np.frombuffer(plane, np.uint8 if bits == 8 else "<u2").reshape(plane.height, -1)
        rows[:, : plane.width] = np.rint(values).repeat(plane.width // len(rgb))

    def tag(stream):
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
            setattr(frame, name, value)

    clip, frames = read(write([frame], "mov", layout=layout, options=LOSSLESS, prepare=tag))
    return clip, frames[0, 8, 8::16].astype(int)


@pytest.mark.parametrize("bits", [8, 10])
@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize(("standard", "tag"), [(601, 5), (601, 6), (709, 1), (2020, 9)])
def test_tagged_colours(standard, tag, full, bits):
    clip, colours = yuv_bars(COLOURS, standard, bits=bits, full=full, colorspace=tag, color_range=2 if full else 1)
    assert np.abs(colours - 255 * COLOURS).max() <= 1.5
    assert ("read as full range" in clip.conversions) == full
    assert ("scaled from 10 bits to 8" in clip.conversions) == (bits == 10)


def test_a_rare_colour_matrix_is_refused_at_once():
    with pytest.raises(vg.RequestError, match=r"^video_reference: .* colour matrix \(14\)"):
        yuv_bars(COLOURS, 2020, colorspace=14)


@pytest.mark.parametrize("tag", [2, 3])
def test_untagged_colours_are_read_as_ffmpeg_and_opencv_write_them(tag):
    clip, colours = yuv_bars(COLOURS, 601, colorspace=tag)
    assert np.abs(colours - 255 * COLOURS).max() <= 1.5
    assert clip.conversions == ("its colours are untagged, so they were read as BT.601",)


def from_bt709(light, primaries):
    """Express linear BT.709 light in other primaries, by way of XYZ."""

    def to_xyz(points):
        xyz = np.array([(x / y, 1, (1 - x - y) / y) for x, y in [*points, (0.3127, 0.329)]]).T
        return xyz[:, :3] * np.linalg.solve(xyz[:, :3], xyz[:, 3])

    return light @ (np.linalg.inv(to_xyz(primaries)) @ to_xyz([(0.64, 0.33), (0.3, 0.6), (0.15, 0.06)])).T


BT2020 = [(0.708, 0.292), (0.17, 0.797), (0.131, 0.046)]
P3 = [(0.68, 0.32), (0.265, 0.69), (0.15, 0.06)]
MIDTONES = np.array([(180, 70, 70), (70, 180, 70), (70, 70, 180), (190, 140, 110), (20, 20, 20), (128, 128, 128)]) / 255


def pq(nits):
    power = (nits / 10000) ** (2610 / 16384)
    return ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)


def hlg(nits):
    scene = nits / 1000 * ((nits / 1000 @ LUMA[2020]) ** (-0.2 / 1.2))[:, None]
    a = 0.17883277
    upper = a * np.log(np.maximum(12 * scene - (1 - 4 * a), 1e-9)) + 0.5 - a * np.log(4 * a)
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), upper)


@pytest.mark.parametrize(("name", "curve", "tag"), [("PQ", pq, 16), ("HLG", hlg, 18)])
def test_hdr_keeps_its_midtones_and_tells_highlights_apart(name, curve, tag):
    tags = {"bits": 10, "colorspace": 9, "color_primaries": 9, "color_trc": tag, "color_range": 1}
    clip, colours = yuv_bars(curve(203 * from_bt709(MIDTONES**2.4, BT2020)), 2020, **tags)
    assert np.abs(colours - 255 * MIDTONES).max() <= 3
    assert f"HDR ({name}) tone-mapped to standard range" in clip.conversions
    _, highlights = yuv_bars(curve(np.array([[203.0] * 3, [400] * 3, [1000] * 3])), 2020, **tags)
    assert highlights.min() > 220 and (np.diff(highlights[:, 1]) > 3).all()


@pytest.mark.parametrize(("name", "primaries", "tag"), [("BT.2020", BT2020, 9), ("Display P3", P3, 12)])
def test_a_wide_gamut_is_converted(name, primaries, tag):
    signal = from_bt709(MIDTONES**2.4, primaries) ** (1 / 2.4)
    clip, colours = yuv_bars(signal, 709, bits=10, colorspace=1, color_primaries=tag, color_trc=1, color_range=1)
    assert np.abs(colours - 255 * MIDTONES).max() <= 2
    assert f"colours converted from {name} to BT.709" in clip.conversions


RAMP = np.tile(np.arange(256, dtype=np.uint8), (16, 1))


@pytest.mark.parametrize(("layout", "levels"), [("gray", RAMP), ("gray16le", RAMP.astype(np.uint16) * 257)])
def test_grey_keeps_every_level(layout, levels):
    clip, frames = read(write([av.VideoFrame.from_ndarray(levels, layout)], "matroska", "ffv1", layout=layout))
    assert np.array_equal(frames[0], np.dstack([RAMP] * 3))
    assert "converted from grey to RGB" in clip.conversions and "little" not in str(clip.conversions)


def test_depth_in_millimetres_is_said_to_be_dark(tmp_path):
    depth = RAMP.astype(np.uint16) * 20
    Image.fromarray(depth).save(tmp_path / "0.png")
    video = write([av.VideoFrame.from_ndarray(depth, "gray16le")], "matroska", "ffv1", layout="gray16le")
    for data in (video, read_clip_file(tmp_path)):
        assert "reaches only level 20 of 255" in read(data)[0].conversions[-1]


@pytest.mark.parametrize(
    ("format", "codec", "layout"),
    [
        ("mov", "qtrle", "argb"),
        ("mov", "prores_ks", "yuva444p10le"),
        ("webm", "libvpx-vp9", "yuva420p"),
        ("WEBP", "", ""),
    ],
)
def test_transparent_parts_are_laid_on_white(format, codec, layout):
    rgba = np.zeros((2, 32, 48, 4), np.uint8)
    rgba[..., 3] = np.repeat([0, 128, 255], 16)
    rgba[1, 0, -1] = 255  # or WebP would merge the frames
    if codec:
        data = write([av.VideoFrame.from_ndarray(frame, "rgba") for frame in rgba], format, codec, layout=layout)
    else:
        data = animate(rgba, format, 100, lossless=True)
    clip, frames = read(data)
    assert np.abs(frames[:, 16, 8::16, 1] - np.array([255, 127, 0])).max() <= 3
    assert "transparent parts laid on white" in clip.conversions[-1]


def test_interlaced_frames_lose_their_combs():
    woven = np.empty((3, 64, 96, 3), np.uint8)
    woven[:, 0::2] = 200
    woven[:, 1::2] = 40
    clip, frames = read(write(woven, options={"x264-params": "tff=1"}))
    assert clip.size == (96, 64) and np.abs(frames - 200.0).max() <= 3
    assert "deinterlaced, by keeping each frame's top field" in clip.conversions
