import io
import math
import struct
import wave
from fractions import Fraction
from types import SimpleNamespace

import av
import numpy as np
import psutil
import pytest
from PIL import Image

import visualgen as vg
from tests.helpers import file_bytes
from visualgen.checkpoint.families.cosmos3 import NANO_AND_SUPER
from visualgen.client.results import Clip
from visualgen.media import video
from visualgen.media.video import decode_video, encode_avi, encode_mp4, read_note

BARS = np.array([(200, 30, 30), (30, 200, 30), (30, 30, 200), (240, 240, 240), (10, 10, 10), (128, 128, 128)], np.uint8)
FRAME = np.broadcast_to(BARS.repeat(16, 0), (64, 96, 3))


@pytest.mark.parametrize(("frames", "rate"), [(1, 8), (17, 24), (5, 29.97), (5, 0.1), (5, 120)])
def test_a_browser_can_play_it(frames, rate):
    data = encode_mp4(np.stack([FRAME] * frames), rate)
    assert data[4:8] == b"ftyp" and data.index(b"moov") < data.index(b"mdat")
    with av.open(io.BytesIO(data)) as container:
        stream = container.streams.video[0]
        assert (stream.codec_context.name, stream.pix_fmt, stream.frames) == ("h264", "yuv420p", frames)
        assert float(stream.average_rate) == pytest.approx(rate)


def test_colours_are_bt709_and_say_so():
    data = encode_mp4(FRAME[None].copy(), 24)
    with av.open(io.BytesIO(data)) as container:
        frame = next(container.decode(video=0))
    assert (frame.colorspace, frame.color_range) == (1, 1)
    luma = 16 + 219 / 255 * (BARS @ (0.2126, 0.7152, 0.0722))
    assert abs(frame.to_ndarray()[32, 8::16] - luma).max() <= 1
    assert abs(decode_video(data)[0, 32, 8::16].astype(int) - BARS).max() <= 2


def test_the_same_frames_give_the_same_file():
    rng = np.random.default_rng(0)
    files = set()
    frames = np.stack([np.roll(FRAME, n, 1) + rng.integers(5, size=FRAME.shape, dtype=np.uint8) for n in range(17)])
    for _ in range(10):
        rng.random((100, rng.integers(1, 150)))  # leaves other bytes in the memory that the encoder gets next
        files.add(encode_mp4(frames, 12))
    assert len(files) == 1


def test_a_converted_clip_keeps_the_files_own_rate(tmp_path):
    clip = Clip(encode_avi(np.zeros((5, 16, 16, 3), np.uint8), 12), "avi", {"request": {}})
    with av.open(str(clip.save(tmp_path / "a.mp4"))) as container:
        assert container.streams.video[0].average_rate == 12


def test_an_mp4_carries_its_note():
    assert read_note(encode_mp4(FRAME[None].copy(), 24, "a receipt")) == "a receipt"
    with pytest.raises(ValueError, match="could not be decoded"):
        read_note(b"not a video")


def mux_jpegs(sizes, format="matroska"):
    """Write a black frame of each (width, height), under a header that gives the first size."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", format=format) as container:
        stream = container.add_stream("mjpeg", 24)
        stream.width, stream.height = sizes[0]
        stream.pix_fmt = "yuvj420p"
        for number, size in enumerate(sizes):
            packet = av.Packet(file_bytes(Image.new("RGB", size), "JPEG"))
            packet.stream = stream
            packet.time_base = Fraction(1, 24)
            packet.pts = number
            container.mux(packet)
    return buffer.getvalue()


def avi_claiming(frames):
    """Write five frames, under a header that gives another count."""
    data = bytearray(encode_avi(np.stack([FRAME] * 5), 24))
    struct.pack_into("<I", data, data.index(b"strh") + 40, frames)
    return bytes(data)


@pytest.fixture
def no_decoding(monkeypatch):
    """Fails the test if a file is opened a second time, which is when its frames are decoded."""
    opened = []

    def open_once(*arguments, real_open=av.open, **options):
        if arguments[1] == "r":
            assert not opened
            opened.append(arguments)
        return real_open(*arguments, **options)

    monkeypatch.setattr(av, "open", open_once)


def test_a_header_with_too_many_frames_is_refused_before_decoding(no_decoding):
    with pytest.raises(vg.RequestError, match="limit of 100,000 frames"):
        decode_video(avi_claiming(100_001))


def test_a_header_with_too_large_a_frame_is_refused_before_decoding(no_decoding):
    with pytest.raises(vg.RequestError, match=r"8008x8008.*64,000,000 pixels"):
        decode_video(mux_jpegs([(8008, 8008)]))


@pytest.mark.parametrize("make", [lambda: mux_jpegs([(96, 64)] * 5), lambda: avi_claiming(1)], ids=["none", "false"])
def test_frames_that_the_header_does_not_count_are_refused_before_decoding(no_decoding, monkeypatch, make):
    monkeypatch.setattr(video, "MAX_VIDEO_FRAMES", 4)
    with pytest.raises(vg.RequestError, match="limit of 4 frames"):
        decode_video(make())


def test_the_total_is_what_fits_twice_in_memory(monkeypatch):
    frames = np.stack([FRAME] * 5)
    data = encode_mp4(frames, 24)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=2 * frames.nbytes))
    assert decode_video(data).shape == frames.shape
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=2 * frames.nbytes - 1))
    with pytest.raises(vg.RequestError, match="5 frames of 96x64 are more than the limit of 30,719 pixels in all"):
        decode_video(data)


def test_a_frame_that_outgrows_the_header_is_refused(monkeypatch):
    data = mux_jpegs([(16, 16)] * 30 + [(96, 64)])
    with pytest.raises(vg.RequestError, match="size changes to 96x64 at frame 30"):
        decode_video(data)
    monkeypatch.setattr(video, "MAX_FRAME_PIXELS", 1000)
    with pytest.raises(vg.RequestError, match=r"96x64.*limit of 1,000 pixels"):
        decode_video(data)


def test_the_servers_largest_clip_is_within_the_fixed_limits_and_its_largest_frame_decodes():
    largest = NANO_AND_SUPER.largest
    video.refuse_oversized(largest.num_frames, largest.width, largest.height, max_pixels=math.inf)
    assert decode_video(mux_jpegs([(largest.width, largest.height)])).shape == (1, largest.height, largest.width, 3)


@pytest.mark.slow
def test_the_servers_longest_clip_decodes():
    shape = (NANO_AND_SUPER.largest.num_frames, 16, 16, 3)
    assert decode_video(encode_mp4(np.zeros(shape, np.uint8), 24)).shape == shape


def test_a_file_of_sound_alone_is_refused():
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(1600))
    with pytest.raises(vg.RequestError, match="no video stream"):
        decode_video(buffer.getvalue())
