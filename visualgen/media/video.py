"""H.264 in MP4 and Motion JPEG in AVI, through PyAV's own FFmpeg libraries."""

import io
import tempfile
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, Interpolation

X264 = {
    "crf": "17",  # upstream's 23 visibly smears small frames
    "x264-params": "cpu-independent=1",  # on AVX-512 CPUs, the same frames otherwise give a new file each time
}
BEST_JPEG = {"qmin": "2", "qmax": "2"}
BT709 = 1
# Without accurate rounding, swscale darkens every colour by a level or two.
CAREFUL = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT


def encode_mp4(frames: np.ndarray, frame_rate: float, note: str | None = None) -> bytes:
    """yuv420p tagged as BT.709, with its index first, so that browsers play it in the right colours."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "clip.mp4"  # moving the index to the front needs a real file
        with av.open(str(path), "w", options={"movflags": "+faststart"}) as container:
            if note:
                container.metadata["comment"] = note
            stream = container.add_stream("libx264", Fraction(frame_rate).limit_denominator(1001), X264)
            stream.height, stream.width = frames.shape[1:3]
            stream.pix_fmt = "yuv420p"
            codec = stream.codec_context
            codec.colorspace = codec.color_primaries = codec.color_trc = BT709
            codec.color_range = ColorRange.MPEG
            for pixels in frames:
                frame = av.VideoFrame.from_ndarray(pixels, format="rgb24").reformat(
                    format="yuv420p",
                    dst_colorspace=Colorspace.ITU709,
                    dst_color_range=ColorRange.MPEG,
                    interpolation=CAREFUL,
                )
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
        return path.read_bytes()


def encode_avi(frames: np.ndarray, frame_rate: float) -> bytes:
    buffer = io.BytesIO()
    with av.open(buffer, "w", format="avi") as container:
        stream = container.add_stream("mjpeg", Fraction(frame_rate).limit_denominator(1001), BEST_JPEG)
        assert isinstance(stream, av.VideoStream)
        stream.height, stream.width = frames.shape[1:3]
        stream.pix_fmt = "yuvj420p"
        for pixels in frames:
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            container.mux(stream.encode(frame.reformat(format="yuvj420p", interpolation=CAREFUL)))
        container.mux(stream.encode())
    return buffer.getvalue()


def read_note(data: bytes) -> str | None:
    try:
        with av.open(io.BytesIO(data), "r", metadata_errors="replace") as container:
            return container.metadata.get("comment")
    except av.FFmpegError as error:
        raise ValueError(f"the video could not be decoded: {error.strerror}") from None


def read_frame_rate(data: bytes) -> float | None:
    with av.open(io.BytesIO(data), "r") as container:
        return float(rate) if (rate := container.streams.video[0].guessed_rate) else None


def decode_video(data: bytes) -> np.ndarray:
    with av.open(io.BytesIO(data), "r") as container:
        return np.stack(
            [frame.to_ndarray(format="rgb24", interpolation=CAREFUL) for frame in container.decode(video=0)]
        )
