"""Writes clips as other programs do, with frames that show their own number."""

import io
from fractions import Fraction

import av
import numpy as np
from PIL import Image

from visualgen.media.clips import iter_frames, open_clip

BITS = 8
QUICK = {
    "libx264": {"crf": "20", "x264-params": "keyint=10:scenecut=0:bframes=3:b-adapt=0"},
    "libx265": {"preset": "ultrafast", "x265-params": "log-level=none:keyint=10:min-keyint=10:pools=none"},
    "libvpx": {"g": "10", "b": "400k"},
    "libvpx-vp9": {"g": "10", "crf": "20", "cpu-used": "8"},
    "libsvtav1": {"g": "10", "preset": "12", "svtav1-params": "lp=1"},
    "mpeg4": {"g": "10", "qmax": "4"},
}


def numbered(count, width=96, height=64):
    """Frames whose upper half spells their number in black and white bars, over a texture that moves."""
    texture = np.random.default_rng(0).integers(64, 192, (height // 4 + 1, width // 4 + 1, 3), np.uint8)
    texture = texture.repeat(4, 0).repeat(4, 1)[:height, :width]
    frames = np.stack([np.roll(texture, number, 1) for number in range(count)])
    for number, frame in enumerate(frames):
        frame[: height // 2] = (255 * (number >> (np.arange(width) * BITS // width) & 1))[:, None]
    return frames


def numbers_in(frames):
    numbers = []
    for frame in frames:
        height, width = frame.shape[:2]
        bars = frame[height // 4, (np.arange(BITS) * 2 + 1) * width // (2 * BITS), 1]
        numbers.append(int((bars > 127) @ (1 << np.arange(BITS))))
    return numbers


def write(frames, format="mp4", codec="libx264", *, layout="yuv420p", rate=24, times=None, options=None, muxer=None,
          prepare=None, file=None):  # fmt: skip
    """Encode RGB arrays or PyAV frames. `times` are in milliseconds, and `prepare` may change the stream."""
    pictures = [av.VideoFrame.from_ndarray(each, "rgb24") if isinstance(each, np.ndarray) else each for each in frames]
    file = file or io.BytesIO()
    with av.open(file, "w", format, muxer) as container:
        stream = container.add_stream(codec, rate, QUICK.get(codec, {}) | (options or {}))
        stream.width, stream.height, stream.pix_fmt = pictures[0].width, pictures[0].height, layout
        if times is not None:
            stream.codec_context.time_base = Fraction(1, 1000)
        if prepare:
            prepare(stream)
        for number, picture in enumerate(pictures):
            if times is not None:
                picture.pts, picture.time_base = times[number], Fraction(1, 1000)
            container.mux(stream.encode(picture))
        container.mux(stream.encode())
    return file.getvalue()


class Pipe:
    """A file that cannot seek, so that a muxer leaves lengths and the duration unknown, as browsers do."""

    def __init__(self):
        buffer = io.BytesIO()
        self.write, self.getvalue = buffer.write, buffer.getvalue


def remux(data, format="mp4", *, change=lambda packets: packets, prepare=None):
    """Copy the packets that `change` returns, as `ffmpeg -c copy` would."""
    file = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(file, "w", format) as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        extra = prepare(target) if prepare else []
        for packet in change([packet for packet in source.demux(video=0) if packet.size]):
            packet.stream = stream
            target.mux(packet)
        target.mux(extra)
    return file.getvalue()


def animate(frames, format, delays, **options):
    file = io.BytesIO()
    first, *others = [Image.fromarray(frame) for frame in frames]
    first.save(file, format, save_all=True, append_images=others, duration=delays, loop=0, **options)
    return file.getvalue()


def read(data):
    """Return the opened clip and all of its frames."""
    clip = open_clip(data, "video_reference")
    frames = np.stack(list(iter_frames(clip)))
    assert frames.shape == (clip.num_frames, clip.size[1], clip.size[0], 3) and frames.dtype == np.uint8
    return clip, frames
