"""Limits and damage. A refusal is shown to be quick by showing that nothing was decoded."""

import io
import struct

import av
import numpy as np
import pytest
import safetensors.numpy

import visualgen as vg
from tests.media.test_clips import FRAMES, sample
from tests.media.test_video import mux_jpegs
from tests.media.videos import animate, numbers_in, read
from visualgen.media import clips
from visualgen.media.clips import array_as_clip, iter_frames, open_clip, read_clip_file
from visualgen.media.formats import decode, encode
from visualgen.media.readers import base, pictures, videos


@pytest.fixture
def no_decoding(monkeypatch):
    def fail(*arguments):
        pytest.fail("a frame was decoded")

    monkeypatch.setattr(videos, "make_decoder", fail)
    monkeypatch.setattr(pictures.AnimationReader, "read", fail)


def refusal(data):
    with pytest.raises(vg.RequestError, match=r"^extra_params\.depth: ") as raised:
        open_clip(data, "extra_params.depth")
    assert raised.value.status == 400
    return str(raised.value)


WHOLE = {
    "index last": lambda: sample("mp4"),
    "index first": lambda: sample("mp4, with sound"),
    "mov": lambda: sample("mov, HEVC"),
    "fragmented": lambda: sample("mp4, fragmented"),
    "avi": lambda: sample("avi, MPEG-4"),
    "piped avi": lambda: sample("avi, piped"),
    "webm": lambda: sample("webm, VP9"),
    "live webm": lambda: sample("webm, live"),
    "gif": lambda: animate(FRAMES[:8], "GIF", 40),
    "webp": lambda: animate(FRAMES[:8], "WEBP", 40),
    "safetensors": lambda: sample("safetensors"),
}


@pytest.mark.parametrize("kind", WHOLE)
def test_a_truncated_file_is_refused_without_decoding(kind, no_decoding):
    data = WHOLE[kind]()
    for share in (0.15, 0.3, 0.5, 0.7, 0.9, 0.98):
        assert "truncated" in refusal(data[: int(share * len(data))]), share


@pytest.mark.parametrize("kind", WHOLE)
def test_any_short_start_of_a_file_is_refused(kind):
    data = WHOLE[kind]()
    for length in range(0, 400, 7):
        refusal(data[:length])


def test_data_that_a_phone_appends_is_ignored():
    for kind in ("mp4", "mkv", "avi, MPEG-4"):
        assert numbers_in(read(sample(kind) + b"\0\0\x01\x0aSEFH" + bytes(range(200)))[1]) == list(range(45))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"<html>Not Found</html>", "not a recognized video: send MP4"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (safetensors.numpy.save({"weight": np.zeros(3)}), "no 'video' tensor"),
        (safetensors.numpy.save({"video": np.zeros((1, 2, 2, 3), np.float16)}), r"must be U8 \(got F16\)"),
        (safetensors.numpy.save({"video": FRAMES[:1], "frame_rate": np.array(np.nan)}), "positive number"),
    ],
    ids=range(6),
)
def test_what_is_no_clip_is_named(data, message):
    with pytest.raises(vg.RequestError, match=message):
        open_clip(data, "clip")


def test_a_playlist_is_not_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.mp4").write_bytes(sample("mp4"))
    for playlist in (
        b"ffconcat version 1.0\nfile own.mp4\n",
        b"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\nown.mp4\n",
    ):
        assert "not a recognized video" in refusal(playlist)
        with pytest.raises(vg.RequestError, match="could not be decoded"):
            decode(playlist, "mp4")


def test_sound_alone_and_an_unknown_codec_are_named():
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as container:
        stream = container.add_stream("aac", 48000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 4096), np.float32), "fltp", "mono")
        frame.sample_rate = 48000
        container.mux(stream.encode(frame) + stream.encode())
    assert "no video stream" in refusal(file.getvalue())
    assert "codec is unknown" in refusal(sample("mkv").replace(b"V_MPEG4/ISO/AVC", b"V_OTHER/ISO/XYZ"))


def test_too_many_bytes_are_a_413(monkeypatch, tmp_path, no_decoding):
    (tmp_path / "a.mp4").write_bytes(sample("mp4"))
    (tmp_path / "1.png").write_bytes(bytes(2000))
    monkeypatch.setattr(base, "MAX_CLIP_BYTES", 1000)
    for call in (
        lambda: open_clip(sample("mp4"), "clip"),
        lambda: read_clip_file(tmp_path / "a.mp4"),
        lambda: read_clip_file(tmp_path),
        lambda: array_as_clip(FRAMES),
    ):
        with pytest.raises(vg.RequestError, match="larger than the limit") as raised:
            call()
        assert raised.value.status == 413


@pytest.mark.parametrize("kind", WHOLE)
def test_too_many_frames_or_pixels_are_refused_without_decoding(kind, monkeypatch, no_decoding):
    data = WHOLE[kind]()
    monkeypatch.setattr(base, "MAX_CLIP_FRAMES", 7)
    assert "limit of 7 frames" in refusal(data)
    monkeypatch.setattr(base, "MAX_CLIP_FRAMES", 100)
    monkeypatch.setattr(base, "MAX_CLIP_PIXELS", 96 * 64 - 1)
    assert "96x64, which is more than the limit of 6,143 pixels" in refusal(data)


def test_a_header_that_claims_a_huge_frame_is_refused(no_decoding):
    gif = bytearray(animate(FRAMES[:2], "GIF", 40))
    struct.pack_into("<HH", gif, 6, 60000, 60000)
    assert "60000x60000" in refusal(bytes(gif))
    assert "8008x8008" in refusal(mux_jpegs([(8008, 8008)]))


def test_a_size_that_changes_is_refused():
    assert "at frame 30: its size changes to 96x64" in refusal(mux_jpegs([(16, 16)] * 30 + [(96, 64)]))


def overwrite(data, *, zeros):
    """Put zeros or noise over most of the keyframe that is frame 20."""
    with av.open(io.BytesIO(data)) as container:
        packet = max((bytes(packet) for packet in list(container.demux(video=0))[17:21]), key=len)
    length = len(packet) - 70
    return data.replace(
        packet, packet[:60] + (bytes(length) if zeros else np.random.default_rng(0).bytes(length)) + packet[-10:]
    )


@pytest.mark.parametrize("kind", ["mp4", "mkv", "avi, MPEG-4", "avi, MJPEG", "webm, VP9", "mov, HEVC"])
def test_damage_inside_a_frame_is_named_at_once_or_when_it_is_reached(kind, monkeypatch):
    _, whole = read(sample(kind))
    data = overwrite(sample(kind), zeros="HEVC" in kind)  # its decoder misses most noise
    assert "could not be decoded at frame" in refusal(data)

    monkeypatch.setattr(clips, "SMALL_CLIP_PIXELS", 0)
    clip = open_clip(data, "clip")
    frames = []
    with pytest.raises(vg.RequestError, match="could not be decoded at frame") as raised:
        for frame in iter_frames(clip):
            frames.append(frame)
    assert 14 <= len(frames) <= 20 and f"at frame {len(frames)}:" in str(raised.value)
    assert np.array_equal(frames, whole[: len(frames)])
    assert np.array_equal(list(iter_frames(clip, 30)), whole[30:])


def test_a_download_that_left_zeros_is_refused_without_decoding(no_decoding):
    for data in (encode(FRAMES, "mp4", 24), sample("mkv"), sample("webm, VP9"), sample("avi, MPEG-4")):
        start = len(data) * 2 // 3
        assert "damaged" in refusal(data[:start] + bytes(len(data) - start))


@pytest.mark.parametrize("kind", ["webm, VP9", "webm, live", "avi, MJPEG", "mp4, fragmented"])
def test_a_hole_does_not_pass_for_a_pause(kind, no_decoding):
    data = bytearray(sample(kind))
    data[len(data) // 2 : len(data) * 3 // 4] = bytes(len(data) * 3 // 4 - len(data) // 2)
    assert "damaged" in refusal(bytes(data))


@pytest.mark.parametrize("kind", WHOLE)
def test_changed_bytes_never_raise_anything_else(kind):
    rng = np.random.default_rng(0)
    original = WHOLE[kind]()
    for _ in range(10):
        data = bytearray(original)
        for position in rng.integers(-500, 500, 4):
            data[position] = rng.integers(256)
        try:
            read(bytes(data))
        except vg.RequestError as error:
            assert str(error).startswith(("video_reference: ", "the video"))
