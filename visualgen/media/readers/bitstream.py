"""Finds damage in H.264 and HEVC packets that their decoders would paint over.

In MP4 and Matroska, such a packet is a row of *units*, each after its length in 4 bytes.
"""

import av

LENGTH_SIZE_AT = {"h264": 4, "hevc": 21}  # the byte of the codec's set-up that says how long a length is, less one
HOLE = bytes(32)  # the formats forbid even three zeros in a row inside a unit


def has_lengths(stream: av.VideoStream) -> bool:
    """Tell whether a stream's packets are laid out in that way."""
    setup = stream.codec_context.extradata or b""
    position = LENGTH_SIZE_AT.get(stream.codec_context.name)
    return position is not None and len(setup) > position and setup[0] == 1 and setup[position] & 3 == 3


def starts_soundly(packet: av.Packet) -> bool:
    """Check the first length alone. That is quick, and shows most stretches of a file that were overwritten."""
    return 0 < int.from_bytes(memoryview(packet)[:4]) < packet.size


def has_hole(packet: av.Packet, codec: str) -> bool:
    """Tell whether a picture's data has a run of zeros in it, as a lost block of a disk or a download leaves."""
    data = bytes(packet)
    position = 0
    while position + 4 < len(data):
        start = position + 4
        position = start + int.from_bytes(data[position:start])
        is_picture = data[start] & 0x1F in (1, 5) if codec == "h264" else data[start] >> 1 < 32
        if is_picture and HOLE in data[start:position].rstrip(b"\0"):  # some encoders pad with zeros
            return True
    return False
