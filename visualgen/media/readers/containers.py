"""Recognises a clip's container, and checks from its structure that the file is whole.

FFmpeg and Pillow read as much of a broken file as they can, so a download that stopped halfway would pass for a
shorter clip. Each container states the length of its parts, and following those takes no decoding.
"""

from collections.abc import Iterator
from itertools import islice

from visualgen.errors import RequestError
from visualgen.media.images import is_video
from visualgen.media.readers.base import MAX_CLIP_FRAMES

MATROSKA_MAGIC = b"\x1a\x45\xdf\xa3"
MATROSKA_SEGMENT = 0x18538067
MATROSKA_CLUSTER = 0x1F43B675
OLD_QUICKTIME_BOXES = (b"moov", b"mdat", b"wide", b"free", b"skip")  # such a file has no `ftyp`
UNKNOWN_RIFF_SIZES = (0, 0xFFFFFFFF)  # written to a pipe
MOST_PARTS = 4 * MAX_CLIP_FRAMES  # a walk ends here, so that it is quick on any file


def find_container(data: bytes) -> str | None:
    """Return "mp4" (or MOV), "avi", "matroska" (or WebM), "gif", "webp" or "safetensors", by the first bytes."""
    if data.startswith(MATROSKA_MAGIC):
        return "matroska"
    if data.startswith(b"RIFF"):
        return {b"AVI ": "avi", b"WEBP": "webp"}.get(data[8:12])
    if is_video(data) or (data[4:8] in OLD_QUICKTIME_BOXES and not data[:4].isalpha()):
        return "mp4"
    if data.startswith((b"GIF87a", b"GIF89a")):
        return "gif"
    if data[4:10] == b'\0\0\0\0{"':  # the header's length in 8 bytes, then its JSON
        return "safetensors"
    return None


def truncated(data: bytes, needed: int | None = None) -> RequestError:
    if needed is None:
        return RequestError(f"the video is truncated: it breaks off after {len(data):,} bytes")
    return RequestError(f"the video is truncated: it has {len(data):,} bytes, and should have at least {needed:,}")


def broken_at(position: int) -> RequestError:
    return RequestError(f"the video is damaged: its structure breaks at byte {position:,}")


def check_mp4(data: bytes) -> None:
    """Follow the top-level boxes of an MP4 or a MOV."""
    kinds: list[bytes] = []
    position = 0
    while position + 8 <= len(data) and len(kinds) < MOST_PARTS:
        size = int.from_bytes(data[position : position + 4])
        kind = data[position + 4 : position + 8]
        if size == 1:
            size = int.from_bytes(data[position + 8 : position + 16])
        elif size == 0:
            size = len(data) - position
        if size < 8 or not kind.isalnum():
            if data.find(b"moof", position) > 0 and b"moof" in kinds:
                raise broken_at(position)
            break  # some phones append data of their own
        if position + size > len(data):
            if kind not in (b"ftyp", b"moov", b"moof", b"mdat"):
                break
            raise truncated(data, position + size)
        kinds.append(kind)
        position += size
    if b"moov" not in kinds:
        raise RequestError("the video is truncated, or its recording was never finished: it has no index (moov box)")
    if kinds[-1] == b"moof" or b"mdat" not in kinds:
        raise truncated(data)


def check_riff(data: bytes) -> None:
    """Check the length of a WebP or an AVI. A large AVI is several RIFF parts."""
    position = 0
    while data.startswith(b"RIFF", position):
        size = int.from_bytes(data[position + 4 : position + 8], "little")
        if size in UNKNOWN_RIFF_SIZES:
            return
        position += 8 + size
        if position > len(data):
            raise truncated(data, position)


def check_avi(data: bytes) -> None:
    """Check an AVI's length, and follow its top-level chunks: the header, the frames and the index."""
    check_riff(data)
    size = int.from_bytes(data[4:8], "little")
    if size in UNKNOWN_RIFF_SIZES:
        return
    position = 12
    for _ in range(MOST_PARTS):
        if position >= size:
            return
        if not data[position : position + 3].isalnum():
            raise broken_at(position)
        length = int.from_bytes(data[position + 4 : position + 8], "little")
        position += 8 + length + length % 2


def check_matroska(data: bytes) -> None:
    """Follow the elements of a Matroska or WebM file, down to each frame's block.

    A browser's recording leaves the lengths of its segment and clusters unknown, so the walk steps into those.
    """
    position = 0
    end = len(data)
    is_whole = False  # known once the segment has stated a length that the file has
    for _ in range(MOST_PARTS):
        if position >= end:
            return
        # An element is an id, a length and its content. The leading zeros of the first two say how long each is.
        length_at = position + 9 - data[position].bit_length()
        if length_at - position > 4:
            raise broken_at(position)
        if length_at >= len(data):
            raise truncated(data)
        width = 9 - data[length_at].bit_length()
        if width > 8:
            raise broken_at(position)
        content = length_at + width
        unknown = (1 << 7 * width) - 1
        length = int.from_bytes(data[length_at:content]) & unknown
        element = int.from_bytes(data[position:length_at])
        if length != unknown and content + length > len(data):
            if is_whole:
                raise broken_at(position)
            raise truncated(data, content + length)
        if element == MATROSKA_SEGMENT and length != unknown:
            end = content + length
            is_whole = True
        position = content if element in (MATROSKA_SEGMENT, MATROSKA_CLUSTER) else content + length


def gif_delays(data: bytes) -> Iterator[int]:
    """Yield how long a GIF shows each frame, in milliseconds."""
    delay = 0
    try:
        position = 13 + palette_bytes(data[10])
        while position != len(data) and data[position] != ord(";"):
            if data[position] == ord(","):  # a frame: its place, its palette, a code size, and its data
                position = skip_sub_blocks(data, position + 11 + palette_bytes(data[position + 9]))
                yield delay
                delay = 0
            elif data[position] == ord("!"):  # an extension
                if data[position + 1] == 0xF9:
                    delay = 10 * int.from_bytes(data[position + 4 : position + 6], "little")
                position = skip_sub_blocks(data, position + 2)
            elif data[position] == 0:  # some writers pad
                position += 1
            else:
                raise broken_at(position)
    except IndexError:
        raise truncated(data) from None
    if position == len(data):  # the closing semicolon is missing
        raise truncated(data)


def palette_bytes(flags: int) -> int:
    return 3 * (2 << (flags & 7)) if flags & 0x80 else 0


def skip_sub_blocks(data: bytes, position: int) -> int:
    while length := data[position]:
        position += 1 + length
    return position + 1


def webp_delays(data: bytes) -> Iterator[int]:
    """Yield how long an animated WebP shows each frame, in milliseconds."""
    check_riff(data)
    position = 12
    while position + 8 <= len(data):
        size = int.from_bytes(data[position + 4 : position + 8], "little")
        if data.startswith(b"ANMF", position):
            yield int.from_bytes(data[position + 20 : position + 23], "little")
        position += 8 + size + size % 2


def is_animated(data: bytes, container: str) -> bool:
    """Tell whether a GIF or a WebP has several frames, or was meant to before it broke."""
    if container == "webp":
        return data[12:16] == b"VP8X" and bool(int.from_bytes(data[20:21]) & 2)
    try:
        return len(list(islice(gif_delays(data), 2))) == 2
    except RequestError:
        return b"NETSCAPE2.0" in data[:1024]  # the extension that makes it loop
