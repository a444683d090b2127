"""Cuts the ending off a video file of any size, without decoding it or reading the rest."""

import io
import re
from pathlib import Path

import av
from av.container import InputContainer, OutputContainer

from visualgen.errors import RequestError
from visualgen.media.clips import array_as_clip, iter_frames, open_clip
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
                hidden = copy_last_packets(source, copy, frames)
        except (av.FFmpegError, ValueError) as error:
            cause = error.strerror if isinstance(error, av.FFmpegError) else error
            raise RequestError(f"clip: the ending of {path} cannot be read: {cause}") from None
    if not hidden:
        return buffer.getvalue()
    copied = open_clip(buffer.getvalue(), "clip")
    return array_as_clip(list(iter_frames(copied, -frames - hidden, -hidden)), copied.frame_rate)


def stated_seconds(source: InputContainer, stream: av.VideoStream) -> float:
    """Return the picture's length, which the sound may outlast. Matroska has it only in a tag."""
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    if tag := re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", stream.metadata.get("DURATION", "")):
        hours, minutes, seconds = map(float, tag.groups())
        return 3600 * hours + 60 * minutes + seconds
    if not source.duration:
        raise ValueError("it does not say how long it is. Cut off its last seconds yourself")
    return source.duration / av.time_base


def copy_last_packets(source: InputContainer, copy: OutputContainer, frames: int) -> int:
    """Copy the video's packets from a keyframe near its end. Raises ValueError if it ends before it should.

    Returns how many of the last frames an edit list hides. They are copied too, as others may predict from them.
    """
    stream = source.streams.best("video")
    if not isinstance(stream, av.VideoStream) or not stream.time_base or not stream.guessed_rate:
        raise ValueError("it has no video stream")
    tick = float(stream.time_base)
    length = stated_seconds(source, stream) / tick
    end = (stream.start_time or 0) + length
    margin = (SPARE_SECONDS + frames / stream.guessed_rate) / tick
    source.seek(max(int(end - margin), 0), stream=stream)

    copied = copy.add_stream_from_template(stream, opaque=True)
    origin = None
    latest = -1.0
    hidden = 0
    for packet in source.demux(stream):
        time = packet.dts if packet.pts is None else packet.pts
        if packet.is_corrupt or time is None:  # the second is the empty packet that ends a stream
            break
        if packet.is_discard and time > end - length / 2:  # and not trimmed off the start
            hidden += 1
        if origin is None:
            origin = time
        latest = max(latest, time + (packet.duration or 0))
        packet.pts = time - origin
        packet.dts = None if packet.dts is None else packet.dts - origin
        packet.stream = copied
        copy.mux(packet)
    if (end - latest) * tick > SPARE_SECONDS / 2:
        raise ValueError(f"it is truncated, as its picture ends before the {length * tick:.1f} s that it states")
    return hidden
