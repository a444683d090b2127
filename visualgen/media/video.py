"""H.264 in MP4 and Motion JPEG in AVI, through PyAV's own FFmpeg libraries."""

import io
import math
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from itertools import takewhile
from pathlib import Path

import av
import numpy as np
import psutil
from av.container import InputContainer, OutputContainer
from av.video.reformatter import ColorRange, Colorspace, Interpolation

from visualgen.errors import RequestError
from visualgen.media.frames import Frames, Waveform
from visualgen.media.sound import SoundTrack, read_sound_track

# Limits on what is decoded. The server's largest clip is 7,200 frames of 4096x4096.
MAX_VIDEO_FRAMES = 100_000
MAX_FRAME_PIXELS = 64_000_000

X264 = {
    "crf": "17",  # upstream's 23 visibly smears small frames
    "x264-params": "cpu-independent=1",  # on AVX-512 CPUs, the same frames otherwise give a new file each time
}
LOSSLESS_X264 = X264 | {"crf": "0", "preset": "veryfast"}
UPLOAD_X264 = X264 | {"crf": "8", "preset": "veryfast"}
INDEX_FIRST = {"movflags": "+faststart"}  # which needs a real file
BEST_JPEG = {"qmin": "2", "qmax": "2"}
BT709 = 1
# Without accurate rounding, swscale darkens every colour by a level or two.
CAREFUL = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT


def encode_mp4(
    frames: Frames,
    frame_rate: float,
    note: str | None = None,
    *,
    audio: Waveform | None = None,
    sample_rate: int | None = None,
) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "clip.mp4"
        write_mp4(path, frames, frame_rate, note, audio=audio, sample_rate=sample_rate)
        return path.read_bytes()


def write_mp4(
    path: Path,
    frames: Frames,
    frame_rate: float,
    note: str | None = None,
    *,
    audio: Waveform | None = None,
    sample_rate: int | None = None,
) -> None:
    """Encode as yuv420p tagged BT.709, with the index first, so that browsers play it in the right colours."""
    height, width = frames.shape[1:3]
    with av.open(str(path), "w", options=INDEX_FIRST) as container:
        if note:
            container.metadata["comment"] = note
        stream = add_h264(container, (width, height), frame_rate, X264)
        sound = None if audio is None else SoundTrack(container, "aac", audio, sample_rate)
        write_streams(container, stream, (to_yuv(pixels) for pixels in frames), frame_rate, sound)


def encode_for_upload(
    frames: Iterable[np.ndarray],
    size: tuple[int, int],
    frame_rate: float,
    *,
    lossless: bool,
    max_bytes: float = math.inf,
) -> bytes:
    """Encode an MP4 for a model to read: RGB if it is lossless, or else yuv420p, which needs an even size.

    A file that passes `max_bytes` is given up at once, with a RequestError of status 413.
    """
    width, height = size
    buffer = io.BytesIO()
    frames = takewhile(lambda _: buffer.tell() <= max_bytes, frames)
    with new_mp4(buffer) as container:
        if lossless:
            stream = container.add_stream("libx264rgb", as_fraction(frame_rate), LOSSLESS_X264)
            assert isinstance(stream, av.VideoStream)
            stream.width, stream.height = size
            stream.pix_fmt = "rgb24"
            pictures = (av.VideoFrame.from_ndarray(pixels, format="rgb24") for pixels in frames)
        else:
            stream = add_h264(container, (width + width % 2, height + height % 2), frame_rate, UPLOAD_X264)
            padding = ((0, height % 2), (0, width % 2), (0, 0))
            pictures = (to_yuv(np.pad(pixels, padding, "edge")) for pixels in frames)
        write_streams(container, stream, pictures, frame_rate, None)
    if buffer.getbuffer().nbytes > max_bytes:
        raise RequestError(f"the encoded clip takes more than {max_bytes:,.0f} bytes", status=413)
    return buffer.getvalue()


def encode_avi(
    frames: Frames, frame_rate: float, *, audio: Waveform | None = None, sample_rate: int | None = None
) -> bytes:
    """Encode as Motion JPEG, with any sound as 16-bit PCM."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", format="avi") as container:
        stream = container.add_stream("mjpeg", as_fraction(frame_rate), BEST_JPEG)
        assert isinstance(stream, av.VideoStream)
        stream.height, stream.width = frames.shape[1:3]
        stream.pix_fmt = "yuvj420p"
        sound = None if audio is None else SoundTrack(container, "pcm_s16le", audio, sample_rate)
        pictures = (
            av.VideoFrame.from_ndarray(pixels, format="rgb24").reformat(format="yuvj420p", interpolation=CAREFUL)
            for pixels in frames
        )
        write_streams(container, stream, pictures, frame_rate, sound)
    return buffer.getvalue()


def as_fraction(frame_rate: float) -> Fraction:
    return Fraction(frame_rate).limit_denominator(1001)


@contextmanager
def new_mp4(buffer: io.BytesIO) -> Iterator[OutputContainer]:
    """Open an MP4 for writing, and put it in `buffer` once it is closed."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "clip.mp4"
        with av.open(str(path), "w", options=INDEX_FIRST) as container:
            yield container
        with path.open("rb") as file:
            shutil.copyfileobj(file, buffer)


def add_h264(
    container: OutputContainer, size: tuple[int, int], frame_rate: float, options: dict[str, str]
) -> av.VideoStream:
    """Add an H.264 stream that is tagged as BT.709."""
    stream = container.add_stream("libx264", as_fraction(frame_rate), options)
    stream.width, stream.height = size
    stream.pix_fmt = "yuv420p"
    codec = stream.codec_context
    codec.colorspace = BT709
    codec.color_primaries = BT709
    codec.color_trc = BT709
    codec.color_range = ColorRange.MPEG
    return stream


def to_yuv(pixels: np.ndarray) -> av.VideoFrame:
    return av.VideoFrame.from_ndarray(pixels, format="rgb24").reformat(
        format="yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG, interpolation=CAREFUL
    )


def write_streams(
    container: OutputContainer,
    stream: av.VideoStream,
    pictures: Iterable[av.VideoFrame],
    frame_rate: float,
    sound: SoundTrack | None,
) -> None:
    """Encode each picture, and then the sound that goes with it."""
    for count, picture in enumerate(pictures, 1):
        container.mux(stream.encode(picture))
        if sound:
            sound.write_until(count / frame_rate)
    container.mux(stream.encode())
    if sound:
        sound.finish()


def open_bytes(data: bytes, format: str | None = None, **options: str) -> InputContainer:
    """Open a file in memory. FFmpeg may open nothing else, as it would for a playlist."""
    return av.open(io.BytesIO(data), "r", format, {"protocol_whitelist": "none", **options}, metadata_errors="replace")


def decode_sound(data: bytes) -> tuple[np.ndarray, int] | None:
    with open_bytes(data) as container:
        return read_sound_track(container)


def read_note(data: bytes) -> str | None:
    """Return the note that `encode_mp4` stored, if there is one."""
    try:
        with open_bytes(data) as container:
            return container.metadata.get("comment")
    except av.FFmpegError as error:
        raise ValueError(f"the video could not be decoded: {error.strerror}") from None


def read_frame_rate(data: bytes) -> float | None:
    with open_bytes(data) as container:
        rate = container.streams.video[0].guessed_rate
    return float(rate) if rate else None


def max_video_pixels() -> int:
    """Return the limit on the pixels of all frames together: as many as this machine's memory could decode.

    A fixed number would either refuse clips that a large server makes, or protect no small machine.
    """
    bytes_per_pixel = 2 * 3  # RGB, held twice while the frames are stacked
    return psutil.virtual_memory().total // bytes_per_pixel


def refuse_oversized(frames: int, width: int, height: int, max_pixels: int) -> None:
    if width * height > MAX_FRAME_PIXELS:
        raise RequestError(
            f"the video's frames are {width}x{height}, which is more than the limit of {MAX_FRAME_PIXELS:,} pixels"
        )
    if frames > MAX_VIDEO_FRAMES:
        raise RequestError(f"the video has more than the limit of {MAX_VIDEO_FRAMES:,} frames")
    if frames * width * height > max_pixels:
        raise RequestError(
            f"{frames:,} frames of {width}x{height} are more than the limit of {max_pixels:,} pixels in all, "
            "which is what this machine's memory can decode"
        )


def check_declared_size(data: bytes, max_pixels: int) -> None:
    """Refuse an oversized video by its header and its count of packets, which are quick to read."""
    with open_bytes(data) as container:
        if not container.streams.video:
            raise RequestError("the file has no video stream")
        stream = container.streams.video[0]
        refuse_oversized(stream.frames, stream.width, stream.height, max_pixels)
        packets = 0  # one holds a frame. Matroska's header, for one, does not count them
        for packet in container.demux(stream):
            if packet.size:
                packets += 1
                refuse_oversized(packets, stream.width, stream.height, max_pixels)


def decode_video(data: bytes) -> np.ndarray:
    """Decode to uint8 frames (T, H, W, 3). The limits are checked first, and again at each frame: headers can lie."""
    max_pixels = max_video_pixels()
    check_declared_size(data, max_pixels)
    frames: list[np.ndarray] = []
    with open_bytes(data) as container:
        for frame in container.decode(video=0):
            refuse_oversized(len(frames) + 1, frame.width, frame.height, max_pixels)
            pixels = frame.to_ndarray(format="rgb24", interpolation=CAREFUL)
            if frames and pixels.shape != frames[0].shape:
                raise RequestError(f"the video's size changes to {frame.width}x{frame.height} at frame {len(frames)}")
            frames.append(pixels)
    if not frames:
        raise RequestError("the video has no frames")
    return np.stack(frames)
