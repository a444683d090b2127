"""Reads MP4, MOV, AVI, Matroska and WebM files through PyAV.

A file stores *packets*, one for each frame, in the order in which they are decoded. With B-frames that is not the
order in which they are shown. A frame's *place* is its number in the order of showing, and the timeline then says which
place each frame of the clip takes.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain, dropwhile, islice
from typing import NamedTuple, cast

import av
import numpy as np
from av.container import InputContainer
from av.stream import Discard, Disposition
from av.video.reformatter import VideoReformatter

from visualgen.errors import RequestError
from visualgen.media.readers import base, bitstream
from visualgen.media.readers.base import check_frame_count, check_frame_size, damaged
from visualgen.media.readers.containers import check_avi, check_matroska, check_mp4, truncated
from visualgen.media.readers.pixels import FrameConverter, Orientation, read_orientation
from visualgen.media.readers.timing import make_timeline
from visualgen.media.video import open_bytes

STRUCTURE_CHECKS = {"mp4": check_mp4, "avi": check_avi, "matroska": check_matroska}
LONGEST_DELAY = 64  # a decoder that takes more packets than this and gives no frame is lost
NOT_SHOWN = -1  # the place of a packet that is only there for others to predict from


class PacketInfo(NamedTuple):
    """What the container says of one packet."""

    offset: int | None  # in the file
    time: int  # when it is shown, in the stream's ticks
    seek_time: int
    is_keyframe: bool
    is_shown: bool


class VideoReader:
    """Reads any stretch of a video, starting at the keyframe before it."""

    def __init__(self, data: bytes, container: str) -> None:
        self.data = data
        self.container = container
        self.conversions: list[str] = []
        STRUCTURE_CHECKS[container](data)
        if container == "matroska":
            self.count_packets()
        with self.open(may_decode=False) as (file, stream):
            check_frame_size(stream.width, stream.height)
            self.codec = stream.codec_context.name
            self.has_lengths = bitstream.has_lengths(stream)
            self.packets = self.list_packets(file, stream)
        with self.open() as (file, stream):
            self.layout = stream.codec_context.pix_fmt
            may_reorder = stream.codec_context.has_b_frames
            tick = float(stream.time_base or 1)
            declared_rate = float(stream.guessed_rate) if stream.guessed_rate else None
            pixel_aspect = stream.sample_aspect_ratio
            videos = len(video_streams(file))
        if videos > 1:
            self.conversions.append(f"one of its {videos} video streams was read")

        shown = self.shown_packets()
        self.places = [NOT_SHOWN] * len(self.packets)
        for place, number in enumerate(shown):
            self.places[number] = place
        # An AVI, or a raw stream that was put in an MP4, does not say in which order its B-frames are shown.
        self.knows_order = not (may_reorder and shown == sorted(shown))
        self.keyframes = self.find_keyframes(shown)

        timeline = make_timeline([self.packets[number].time for number in shown], tick, declared_rate=declared_rate)
        self.sources = timeline.sources
        self.num_frames = len(timeline.sources)
        self.frame_rate = timeline.frame_rate
        first = next(self.decoded_frames(0, 1))
        self.converter = FrameConverter(first, pixel_aspect, self.find_orientation(first))
        self.size = self.converter.size
        self.conversions += [*timeline.conversions, *self.converter.conversions]

    @contextmanager
    def open(self, *, may_decode: bool = True) -> Iterator[tuple[InputContainer, av.VideoStream]]:
        """Open the file as the container that it starts as, so that FFmpeg never takes it for a playlist.

        FFmpeg decodes a few frames to learn what the header leaves out, unless `may_decode` is false.
        """
        options = {"max_pixels": str(base.MAX_CLIP_PIXELS)} if may_decode else {"codec_whitelist": "none"}
        try:
            file = open_bytes(self.data, self.container, **options)
        except (av.FFmpegError, OSError) as error:
            raise RequestError(f"the video could not be decoded: its header is damaged ({error.strerror})") from None
        with file:
            streams = video_streams(file)
            if not streams:
                raise RequestError("the file has no video stream")
            stream = max(streams, key=lambda stream: bool(stream.disposition & Disposition.default))
            if stream.codec_context is None:
                raise RequestError("the video could not be decoded: its codec is unknown. Save it as H.264")
            for other in file.streams:
                if other is not stream:
                    other.discard = Discard.all
            yield file, stream

    def count_packets(self) -> None:
        """Refuse too many frames in a file whose header has no count. Counting is much quicker than listing."""
        with self.open(may_decode=False) as (file, stream), suppress(av.FFmpegError, OSError):  # listing names those
            packets = islice(file.demux(stream), base.MAX_CLIP_FRAMES + 1)
            check_frame_count(sum(1 for packet in packets if packet.size))

    def list_packets(self, file: InputContainer, stream: av.VideoStream) -> list[PacketInfo]:
        """Go through the file without decoding, and check that it holds what its index lists."""
        indexed = 0 if self.container == "matroska" else len(stream.index_entries)  # Matroska lists only keyframes
        check_frame_count(indexed)
        packets: list[PacketInfo] = []
        try:
            for packet in file.demux(stream):
                if packet.is_corrupt:
                    raise truncated(self.data)
                if packet.size and self.has_lengths and not bitstream.starts_soundly(packet):
                    raise damaged(len(packets), "its data is damaged or missing")
                if packet.size:
                    packets.append(self.describe(packet))
                    check_frame_count(len(packets))
        except (av.FFmpegError, OSError) as error:
            raise damaged(len(packets), error.strerror) from None
        if len(packets) < indexed:
            raise RequestError(f"the video is truncated or damaged: it holds {len(packets)} of its {indexed} frames")
        if not packets:
            raise RequestError("the video has no frames")
        return packets

    def time_of(self, packet: av.Packet) -> int:
        """Return when a packet is shown. An AVI gives only the order of decoding, and FFmpeg guesses the rest."""
        time = packet.dts if self.container == "avi" or packet.pts is None else packet.pts
        return time or 0

    def describe(self, packet: av.Packet) -> PacketInfo:
        time = self.time_of(packet)
        seek_time = time if packet.dts is None else min(time, packet.dts)
        is_hidden = self.codec == "vp8" and not memoryview(packet)[0] & 0x10  # its show_frame bit
        is_shown = not (packet.is_discard or is_hidden)  # an MP4's edit list marks what was trimmed as discarded
        return PacketInfo(packet.pos, time, seek_time, packet.is_keyframe, is_shown)

    def shown_packets(self) -> list[int]:
        """Return the numbers of the packets that are shown, in the order of their times."""
        first = next((number for number, packet in enumerate(self.packets) if packet.is_keyframe), None)
        if first is None:
            raise RequestError("the video could not be decoded: it has no keyframe")
        visible = [number for number, packet in enumerate(self.packets) if packet.is_shown]
        opening = self.packets[first].time
        shown = [number for number in visible if number >= first and self.packets[number].time >= opening]
        if not shown:
            raise RequestError("the video has no frames")
        if len(shown) < len(visible):  # it was cut from a longer stream, and these predict from frames that are gone
            self.conversions.append(f"{len(visible) - len(shown)} frames before its first keyframe left out")
        return sorted(shown, key=lambda number: self.packets[number].time)

    def find_keyframes(self, shown: list[int]) -> dict[int, int]:
        """Return the packets at which decoding can begin, by their place. If places are unknown, `decode` adds them."""
        keyframes = {0: next(number for number, packet in enumerate(self.packets) if packet.is_keyframe)}
        if self.knows_order:
            keyframes |= {self.places[number]: number for number in shown[1:] if self.packets[number].is_keyframe}
        return keyframes

    def find_orientation(self, first: av.VideoFrame) -> Orientation:
        """Read the display matrix, which PyAV shows only on frames from the stream's own decoder."""
        if self.codec not in ("vp8", "vp9"):
            return read_orientation(first)
        with self.open() as (file, stream):
            try:
                packets = self.packets_from(self.keyframes[0], file, stream)
                frames = (frame for _number, packet in packets for frame in stream.decode(packet))
                return read_orientation(next(frames, first))
            except av.FFmpegError as error:
                raise damaged(0, f"its data is damaged ({error.strerror})") from None

    def is_plain_mp4(self) -> bool:
        """Tell whether this is H.264 in yuv420p, untrimmed, in an MP4 that can be read without seeking."""
        is_mp4 = self.data[4:8] == b"ftyp" and self.data[8:12] != b"qt  "
        is_index_first = self.data.find(b"moov") < self.data.find(b"mdat")
        is_ordinary = self.codec == "h264" and self.layout == "yuv420p"
        return is_mp4 and is_index_first and is_ordinary and NOT_SHOWN not in self.places

    def frames(self, start: int, stop: int) -> Iterator[np.ndarray]:
        scaler = VideoReformatter()
        for number, frame in enumerate(self.checked_frames(start, stop), start):
            try:
                pixels = self.converter.convert(frame, scaler)
            except av.FFmpegError as error:
                raise damaged(number, f"its colours cannot be converted ({error.strerror})") from None
            yield pixels

    def check_frames(self, stop: int) -> None:
        if stop > 1:  # the first was decoded as the file was opened
            for _frame in self.checked_frames(0, stop):
                pass

    def checked_frames(self, start: int, stop: int) -> Iterator[av.VideoFrame]:
        for number, frame in enumerate(self.decoded_frames(start, stop), start):
            if (frame.width, frame.height) != self.converter.stored_size:
                raise damaged(number, f"its size changes to {frame.width}x{frame.height}")
            yield frame

    def decoded_frames(self, start: int, stop: int) -> Iterator[av.VideoFrame]:
        """Yield the decoder's frame for each of the clip's frames from `start` to `stop - 1`."""
        number = start
        try:
            for place, frame in self.decode_from(self.sources[start]):
                while self.sources[number] == place:
                    yield frame
                    number += 1
                    if number == stop:
                        return
        except (av.FFmpegError, OSError) as error:
            raise damaged(number, f"its data is damaged ({error.strerror})") from None
        raise damaged(number, "its data is damaged or missing")

    def decode_from(self, wanted: int) -> Iterator[tuple[int, av.VideoFrame]]:
        """Yield each place and its frame, from the last keyframe at or before the place `wanted`."""
        entry = max(place for place in list(self.keyframes) if place <= wanted)
        frames = self.decode(entry)
        try:
            first = next(frames, None)
        except av.FFmpegError:
            if entry == 0:
                raise
            first = None
        if first is not None:
            yield from chain([first], frames)
        elif entry > 0:  # low-latency streams mark frames as keyframes that are whole only with those before them
            yield from self.decode(0)

    def decode(self, entry: int) -> Iterator[tuple[int, av.VideoFrame]]:
        """Decode from the keyframe at the place `entry`, and stop short at a frame that is damaged or missing."""
        place = entry
        keyframe = self.keyframes[entry]
        for frame in self.run_decoder(keyframe):
            number = frame.pts
            if number is None or self.places[number] == NOT_SHOWN:
                continue
            if entry > 0 and place == entry and number != keyframe:
                continue  # it is shown before the keyframe
            if frame.is_corrupt or (self.knows_order and self.places[number] != place):
                return
            if not self.knows_order and place > 0 and self.packets[number].is_keyframe:
                self.keyframes[place] = number
            yield place, frame
            place += 1

    def run_decoder(self, keyframe: int) -> Iterator[av.VideoFrame]:
        """Decode from the packet `keyframe` on. Each frame's `pts` is the number of its packet."""
        with self.open() as (file, stream):
            decoder = make_decoder(stream)
            waiting = 0
            for number, packet in self.packets_from(keyframe, file, stream):
                if self.has_lengths and bitstream.has_hole(packet, self.codec):
                    return
                packet.pts = number
                packet.dts = None
                frames = decoder.decode(packet)
                if frames:
                    waiting = 0
                elif self.places[number] != NOT_SHOWN:
                    waiting += 1
                if waiting > LONGEST_DELAY:
                    return
                yield from frames
            yield from decoder.decode(None)

    def packets_from(
        self, keyframe: int, file: InputContainer, stream: av.VideoStream
    ) -> Iterator[tuple[int, av.Packet]]:
        """Yield the packets from `keyframe` on, with their numbers."""
        start = self.packets[keyframe]
        if keyframe > 0:
            file.seek(start.seek_time, stream=stream)
        packets = (packet for packet in file.demux(stream) if packet.size)
        from_start = dropwhile(lambda packet: (packet.pos, self.time_of(packet)) != (start.offset, start.time), packets)
        is_leading = True  # frames that are stored after a keyframe but shown before it need what was skipped
        for number, packet in zip(range(keyframe, len(self.packets)), from_start, strict=False):
            if number > keyframe and self.packets[number].time >= start.time:
                is_leading = False
            if number == keyframe or not is_leading:
                yield number, packet


def video_streams(file: InputContainer) -> list[av.VideoStream]:
    """List a file's videos, without its cover art and thumbnails."""
    pictures = Disposition.attached_pic | Disposition.timed_thumbnails
    return [stream for stream in file.streams.video if not stream.disposition & pictures]


def better_decoder(stream: av.VideoStream) -> str | None:
    """Name libvpx where it beats FFmpeg's own decoders, which ignore transparency and miss damage in VP9."""
    tags = {key.lower(): value for key, value in stream.metadata.items()}
    if stream.codec_context.name == "vp9":
        return "libvpx-vp9"
    if stream.codec_context.name == "vp8" and tags.get("alpha_mode") == "1":
        return "libvpx"
    return None


def make_decoder(stream: av.VideoStream) -> av.VideoCodecContext:
    """Set up a decoder that reports damage, where by default it would paint over it."""
    decoder = stream.codec_context
    if name := better_decoder(stream):
        decoder = cast(av.VideoCodecContext, av.CodecContext.create(name, "r"))
        decoder.color_primaries = stream.codec_context.color_primaries
        decoder.color_trc = stream.codec_context.color_trc
    # H.264's marks the frames that it patches. Told to stop at errors, it would also stop at some sound keyframes.
    checks = "crccheck" if decoder.name == "h264" else "crccheck+explode"
    decoder.options = {"err_detect": checks, "max_pixels": str(base.MAX_CLIP_PIXELS)}
    decoder.thread_count = 1  # with more, H.264's decoder does not mark the frames that it has patched
    return decoder
