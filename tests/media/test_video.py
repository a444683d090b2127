import io

import av
import numpy as np
import pytest

from visualgen.client.results import Clip
from visualgen.media.video import decode_video, encode_avi, encode_mp4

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
    rng, files = np.random.default_rng(0), set()
    frames = np.stack([np.roll(FRAME, n, 1) + rng.integers(5, size=FRAME.shape, dtype=np.uint8) for n in range(17)])
    for _ in range(10):
        rng.random((100, rng.integers(1, 150)))  # leaves other bytes in the memory that the encoder gets next
        files.add(encode_mp4(frames, 12))
    assert len(files) == 1


def test_a_converted_clip_keeps_the_files_own_rate(tmp_path):
    clip = Clip(encode_avi(np.zeros((5, 16, 16, 3), np.uint8), 12), "avi", {"request": {}})
    with av.open(str(clip.save(tmp_path / "a.mp4"))) as container:
        assert container.streams.video[0].average_rate == 12
