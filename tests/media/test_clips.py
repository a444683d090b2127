"""Every kind of clip gives each of its frames once, in order, from wherever reading starts."""

import dataclasses
import hashlib
import io
import pickle
import subprocess
import sys
import tracemalloc
from fractions import Fraction
from functools import cache

import av
import numpy as np
import pytest
from PIL import Image

import visualgen as vg
from tests.helpers import file_bytes
from tests.media.videos import Pipe, animate, numbered, numbers_in, read, remux, write
from visualgen.media.clips import (
    InputClip,
    array_as_clip,
    is_clip,
    iter_frames,
    open_clip,
    portable_clip,
    read_clip_file,
)
from visualgen.media.formats import encode
from visualgen.media.images import cover, cover_crop, load_image
from visualgen.media.readers.videos import VideoReader

FRAMES = numbered(45)
OPEN_GOP = {"x264-params": "keyint=10:scenecut=0:bframes=3:b-adapt=0:open-gop=1"}


def add_cover_art(container):
    stream = container.add_stream("mjpeg")
    stream.width, stream.height, stream.pix_fmt = 200, 200, "yuvj420p"
    stream.disposition = av.stream.Disposition.attached_pic
    return stream.encode(av.VideoFrame.from_ndarray(np.zeros((200, 200, 3), np.uint8))) + stream.encode()


def in_decoding_order(packets):
    for number, packet in enumerate(packets):
        packet.pts = packet.dts = number * packet.duration
    return packets


KINDS = {
    "mp4": lambda: write(FRAMES),
    "mp4, open GOP": lambda: write(FRAMES, options=OPEN_GOP),
    "mp4, intra refresh": lambda: write(FRAMES, options={"x264-params": "keyint=10:intra-refresh=1:bframes=0"}),
    "mp4, fragmented": lambda: write(FRAMES, muxer={"movflags": "frag_keyframe+empty_moov"}, file=Pipe()),
    "mp4, cover art": lambda: remux(write(FRAMES), prepare=add_cover_art),
    "mp4, from a raw stream": lambda: remux(write(FRAMES), change=in_decoding_order),
    "mp4, with sound": lambda: encode(FRAMES, "mp4", 24, audio=np.zeros((2, 96000), np.float32), sample_rate=48000),
    "mp4, AV1": lambda: write(FRAMES, codec="libsvtav1"),
    "mov, HEVC": lambda: write(FRAMES, "mov", "libx265"),
    "mov, ProRes": lambda: write(FRAMES, "mov", "prores", layout="yuv422p10le"),
    "avi, MJPEG": lambda: encode(FRAMES, "avi", 24),
    "avi, MPEG-4": lambda: write(FRAMES, "avi", "mpeg4"),
    "avi, MPEG-4 with B-frames": lambda: write(FRAMES, "avi", "mpeg4", options={"bf": "2"}),
    "avi, H.264": lambda: write(FRAMES, "avi"),
    "avi, uncompressed": lambda: write(FRAMES, "avi", "rawvideo", layout="bgr24"),
    "avi, piped": lambda: write(FRAMES, "avi", "mpeg4", file=Pipe()),
    "mkv": lambda: write(FRAMES, "matroska"),
    "mkv, HEVC": lambda: write(FRAMES, "matroska", "libx265"),
    "webm, VP9": lambda: write(FRAMES, "webm", "libvpx-vp9"),
    "webm, live": lambda: write(FRAMES, "webm", "libvpx", muxer={"live": "1"}, file=Pipe()),
    "safetensors": lambda: encode(FRAMES, "safetensors", 24),
    "array": lambda: array_as_clip(FRAMES, 24),
}


@cache
def sample(kind):
    return KINDS[kind]()


@pytest.mark.parametrize("kind", KINDS)
def test_each_frame_comes_once_and_any_slice_matches(kind):
    assert is_clip(sample(kind))
    clip, frames = read(sample(kind))
    assert numbers_in(frames) == list(range(45))
    assert (clip.frame_rate, clip.sha256) == (24, hashlib.sha256(sample(kind)).hexdigest())
    assert not any("frame" in phrase or "stream" in phrase for phrase in clip.conversions)
    for start in (1, 8, 9, 10, 11, 19, 20, 29, 41, 44):
        assert np.array_equal(list(iter_frames(clip, start, start + 3)), frames[start : start + 3]), start
    assert np.array_equal(list(iter_frames(clip, -5)), frames[-5:])
    assert list(iter_frames(clip, 45)) == []


SEEKABLE = [kind for kind in KINDS if kind not in ("safetensors", "array", "mp4, intra refresh", "mp4, with sound")]


@pytest.mark.parametrize("kind", SEEKABLE)
def test_reading_the_end_decodes_only_from_the_keyframe_before_it(kind, monkeypatch):
    clip = open_clip(sample(kind), "clip")
    decoded = []

    def counted(*arguments, real=VideoReader.packets_from):
        for number, packet in real(*arguments):
            decoded.append(number)
            yield number, packet

    monkeypatch.setattr(VideoReader, "packets_from", counted)
    assert numbers_in(iter_frames(clip, 43)) == [43, 44]
    assert 2 <= len(decoded) <= 12


def test_an_edit_list_trims_as_in_a_player():
    def start_at_frame_13(packets):
        for packet in packets:
            packet.pts -= 13 * packet.duration
            packet.dts -= 13 * packet.duration
        return packets

    clip, frames = read(remux(sample("mp4"), change=start_at_frame_13))
    assert numbers_in(frames) == list(range(13, 45))
    assert numbers_in(iter_frames(clip, 5, 9)) == [18, 19, 20, 21]
    assert numbers_in(read(portable_clip(clip, lossless=False))[1]) == list(range(13, 45))


@pytest.mark.parametrize("kind", ["mp4", "mp4, open GOP"])
def test_a_stream_cut_between_keyframes_starts_at_the_next(kind):
    clip, frames = read(remux(sample(kind), "matroska", change=lambda packets: packets[4:]))
    assert numbers_in(frames) == list(range(10, 45))
    assert "6 frames before its first keyframe left out" in clip.conversions


@pytest.mark.parametrize("rate", [Fraction(30000, 1001), Fraction(24000, 1001), 30, 60, 120, Fraction(25, 2), 7])
@pytest.mark.parametrize(("format", "muxer"), [("matroska", None), ("mov", {"video_track_timescale": "600"})])
def test_a_coarse_clock_neither_adds_nor_drops_a_frame(rate, format, muxer):
    clip, frames = read(write(numbered(200, 32, 16), format, rate=rate, muxer=muxer))
    assert numbers_in(frames) == list(range(200))
    assert clip.frame_rate == pytest.approx(float(rate), rel=3e-4)
    assert not any("frame" in phrase for phrase in clip.conversions)


@pytest.mark.parametrize(("format", "codec"), [("mp4", "libx264"), ("webm", "libvpx")])
def test_a_variable_rate_is_made_constant_by_its_times(format, codec):
    times = [0, 40, 80, 120, 200, 280, 320, 325, 360, 400, 440, 600, 640]
    clip, frames = read(write(FRAMES[:13], format, codec, times=times))
    assert numbers_in(frames) == [0, 1, 2, 3, 3, 4, 4, 5, 6, 8, 9, 10, 10, 10, 10, 11, 12]
    assert clip.frame_rate == 25
    assert "variable frame rate made a constant 25 fps (5 repeated, 1 dropped)" in clip.conversions
    assert all(np.array_equal(list(iter_frames(clip, start)), frames[start:]) for start in range(17))


def test_a_frame_that_an_avi_skipped_is_filled():
    def skip_one(packets):
        return packets[:20] + packets[21:]

    _, frames = read(remux(sample("avi, MJPEG"), "avi", change=skip_one))
    assert numbers_in(frames) == [*range(20), 19, *range(21, 45)]


@pytest.mark.parametrize(("format", "options"), [("GIF", {}), ("WEBP", {"lossless": True})])
def test_an_animation_keeps_its_delays(format, options):
    even, frames = read(animate(FRAMES[:6], format, 80, **options))
    assert (even.frame_rate, even.conversions, numbers_in(frames)) == (12.5, (), list(range(6)))
    uneven, frames = read(animate(FRAMES[:5], format, [100, 300, 100, 100, 200], **options))
    assert (uneven.frame_rate, numbers_in(frames)) == (10, [0, 1, 1, 1, 2, 3, 4, 4])
    assert np.array_equal(list(iter_frames(uneven, 3, 7)), frames[3:7])
    assert read(animate(FRAMES[:5], format, 0, **options))[0].frame_rate == 10  # as browsers play it
    thirty, frames = read(animate(FRAMES[:9], format, [30, 40, 30] * 3, **options))
    assert (thirty.frame_rate, numbers_in(frames)) == (30, list(range(9)))


@pytest.mark.parametrize("format", ["GIF", "WEBP", "PNG", "JPEG", "AVIF"])
def test_a_still_is_no_clip(format):
    data = file_bytes(Image.fromarray(FRAMES[0]), format)
    assert not is_clip(data)
    with pytest.raises(vg.RequestError, match=f"^video_reference: the file is an image \\({format}\\), not a video"):
        open_clip(data, "video_reference")


def save_frames(folder, names):
    for frame, name in zip(FRAMES, names, strict=False):
        Image.fromarray(frame).save(folder / name)


@pytest.mark.parametrize(
    "names",
    [
        [f"frame{number}.png" for number in range(12)],
        ["Kamera é 1.PNG", "kamera é 02.bmp", "kamera é 10.tif"],
        ["0.png", "0.25.png", "0.5.png", "1.125.png", "10.png"],
        ["a.png", "b.png", "c.png"],
    ],
)
def test_a_folder_is_read_in_natural_order_without_other_files(tmp_path, names):
    save_frames(tmp_path, names)
    for other in ("._frame1.png", ".DS_Store", "Thumbs.db", "poses.json"):
        (tmp_path / other).write_bytes(b"other")
    (tmp_path / "more.png").mkdir()
    clip, frames = read(read_clip_file(tmp_path))
    assert clip.frame_rate is None and np.array_equal(frames, FRAMES[: len(names)])
    assert np.array_equal(list(iter_frames(clip, 2)), frames[2:])
    assert read_clip_file(tmp_path) == clip.data


@pytest.mark.parametrize(
    ("numbers", "has_gap"),
    [([0, 1, 2, 3, 10, 11], True), ([1, 2, 4], True), ([5, 10, 15], False), ([1000, 1033, 1067, 1100], False)],
)
def test_a_gap_in_a_folders_numbers_is_reported(tmp_path, numbers, has_gap):
    save_frames(tmp_path, [f"cam2_{number}.png" for number in numbers])
    clip, _frames = read(read_clip_file(tmp_path))
    assert clip.conversions == (("gaps in the frames' numbers were closed",) if has_gap else ())


def test_what_is_wrong_with_a_folder_is_named(tmp_path):
    def refusal():
        with pytest.raises(vg.RequestError) as raised:
            open_clip(read_clip_file(tmp_path), "clip")
        return str(raised.value)

    assert "holds no frames" in refusal()
    save_frames(tmp_path, ["1.png", "2.png"])
    Image.new("RGB", (10, 20)).save(tmp_path / "3.png")
    assert "'1.png' is 96x64, and '3.png' is 10x20" in refusal()
    (tmp_path / "3.png").write_bytes(b"")
    assert "'3.png' is not a readable image" in refusal()
    (tmp_path / "3.png").write_bytes((tmp_path / "2.png").read_bytes()[:-200])
    assert "at frame 2" in refusal()
    save_frames(tmp_path, ["3.png", "depth_1.png"])
    assert "'1.png' and 'depth_1.png' have the same number" in refusal()
    with pytest.raises(vg.RequestError, match=r"cannot read .*gone.mp4: No such file"):
        read_clip_file(tmp_path / "gone.mp4")


def test_arrays_as_people_hold_them():
    for array in (FRAMES[None], list(FRAMES), [Image.fromarray(frame) for frame in FRAMES], np.asfortranarray(FRAMES)):
        clip, frames = read(array_as_clip(array))
        assert clip.frame_rate is None and np.array_equal(frames, FRAMES)
    assert np.array_equal(read(array_as_clip(FRAMES[::-2, :, ::-1]))[1], FRAMES[::-2, :, ::-1])
    assert read(encode(FRAMES, "safetensors", 29.97))[0].frame_rate == 29.97


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (FRAMES / 255, r"got float64 .*scale it to 0..255"),
        (FRAMES.astype(int), "got int64"),
        (FRAMES.transpose(0, 3, 1, 2), r"transpose\(0, 2, 3, 1\)"),
        (FRAMES.transpose(3, 0, 1, 2), r"transpose\(1, 2, 3, 0\)"),
        (FRAMES[0], "one picture"),
        (FRAMES[..., 0], "grey"),
        (FRAMES[:0], "no frames"),
        ([FRAMES[0], FRAMES[0, :8]], "one size"),
    ],
)
def test_another_array_is_refused_with_advice(array, message):
    with pytest.raises(vg.RequestError, match=message):
        array_as_clip(array)


def test_a_clip_works_from_its_fields_alone():
    clip = open_clip(sample("mkv"), "clip")
    fields = dataclasses.asdict(clip)
    pickled = pickle.dumps(clip)
    del clip  # and its reader with it
    assert len(pickled) < len(sample("mkv")) + 500
    assert numbers_in(iter_frames(InputClip(**fields), 30, 32)) == [30, 31]
    assert numbers_in(iter_frames(pickle.loads(pickled), 30, 32)) == [30, 31]


def test_a_caller_may_draw_on_a_frame():
    clip, frames = read(write(FRAMES, codec="libx264rgb", layout="rgb24"))
    for expected, frame in zip(frames, iter_frames(clip), strict=True):
        assert np.array_equal(frame, expected)
        frame[:] = 0


@pytest.mark.parametrize("kind", ["mp4", "array"])
def test_reading_holds_only_a_few_frames(kind):
    clip = InputClip(**dataclasses.asdict(open_clip(sample(kind), "clip")))
    tracemalloc.start()
    assert sum(1 for _ in iter_frames(clip)) == 45
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < FRAMES[:10].nbytes


def test_a_portable_clip_is_upright_and_constant_for_any_reader():
    data = write(FRAMES[:5, :63, :95], layout="yuv444p", times=[0, 40, 80, 160, 200],
                 prepare=lambda stream: stream.set_display_rotation(90))  # fmt: skip
    clip, frames = read(data)
    exact, same = read(portable_clip(clip, start=1, stop=5, frame_rate=10, lossless=True))
    assert np.array_equal(same, frames[1:5]) and (exact.frame_rate, exact.conversions) == (10, ())
    portable = portable_clip(clip, lossless=False)
    assert portable.index(b"moov") < portable.index(b"mdat")
    with av.open(io.BytesIO(portable)) as container:
        decoded = list(container.decode(video=0))
    assert [(frame.format.name, frame.width, frame.height, frame.rotation) for frame in decoded] == [
        ("yuv420p", 64, 96, 0)
    ] * 6
    luma = np.stack([frame.to_ndarray()[:95, :63] for frame in decoded])
    assert np.abs(luma - (16 + frames @ (0.2126, 0.7152, 0.0722) * 219 / 255)).mean() < 1.5
    with pytest.raises(vg.RequestError, match="has 6 frames"):
        portable_clip(clip, start=6, lossless=True)


def test_only_a_plain_mp4_travels_as_it_is():
    plain = encode(FRAMES, "mp4", 24)
    assert portable_clip(open_clip(plain, "clip"), lossless=False) == plain
    for kind in ("mp4", "mp4, AV1", "mkv"):  # the first has its index last
        assert portable_clip(open_clip(sample(kind), "clip"), lossless=False) != sample(kind)


def test_a_frame_is_covered_as_an_image_is():
    frame = numbered(1, 200, 90)[0]
    image = load_image(file_bytes(Image.fromarray(frame), "PNG"), 96, 64)
    assert np.array_equal(cover(frame, 96, 64), image.pixels)
    assert cover_crop((200, 90), 96, 64) == image.crop == (32, 0, 166, 90)
    assert cover(frame, 200, 90) is frame


def test_importing_loads_no_decoder():
    code = "import sys, visualgen.media.clips, visualgen.media.hints; print({'av', 'cv2', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
