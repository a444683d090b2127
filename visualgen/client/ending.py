"""Cuts the ending off a video file of any size, without decoding it or reading the rest."""

import io
from pathlib import Path

import av
from av.container import InputContainer, OutputContainer

from visualgen.errors import RequestError
from visualgen.media.readers.containers import find_container

SPARE_SECONDS = 2.0  # copied beyond the frames that are needed, since a rate may vary


def copy_ending(path: Path, frames: int) -> bytes | None:
    """Return a small file that ends as this one does, with at least `frames`. None if this is no video file."""
    buffer = io.BytesIO()
    with path.open("rb") as file:
        start = file.read(64)
        container = find_container(start)
        if container not in ("mp4", "avi", "matroska"):
            return None
        file.seek(0)
        muxer = "mov" if start[8:12] == b"qt  " else container
        try:
            with (
                av.open(file, "r", container, {"protocol_whitelist": "none"}, metadata_errors="replace") as source,
                av.open(buffer, "w", muxer) as copy,
            ):
                copy_last_packets(source, copy, frames)
        except (av.FFmpegError, ValueError) as error:
            cause = error.strerror if isinstance(error, av.FFmpegError) else error
            raise RequestError(f"clip: the ending of {path} cannot be read: {cause}") from None
    return buffer.getvalue()


def copy_last_packets(source: InputContainer, copy: OutputContainer, frames: int) -> None:
    """Copy the video's packets from a keyframe near its end. Raises ValueError if it ends before it should."""
    stream = source.streams.best("video")
    if not isinstance(stream, av.VideoStream) or not stream.time_base or not stream.guessed_rate:
        raise ValueError("it has no video stream")
    if not (stream.duration or source.duration):
        raise ValueError("it does not say how long it is. Cut off its last seconds yourself")
    tick = float(stream.time_base)
    length = stream.duration or (source.duration or 0) / av.time_base / tick
    end = (stream.start_time or 0) + length
    margin = (SPARE_SECONDS + frames / stream.guessed_rate) / tick
    source.seek(max(int(end - margin), 0), stream=stream)

    copied = copy.add_stream_from_template(stream, opaque=True)
    origin = None
    latest = -1.0
    for packet in source.demux(stream):
        time = packet.dts if packet.pts is None else packet.pts
        if packet.is_corrupt or time is None:  # the second is the empty packet that ends a stream
            break
        if packet.is_discard and origin is not None and time >= end:  # an edit list has trimmed off the rest
            break
        if origin is None:
            origin = time
        latest = max(latest, time + (packet.duration or 0))
        packet.pts = time - origin
        packet.dts = None if packet.dts is None else packet.dts - origin
        packet.stream = copied
        copy.mux(packet)
    if (end - latest) * tick > SPARE_SECONDS / 2:
        raise ValueError(f"it is truncated, as its picture ends before the {length * tick:.1f} s that it states")
