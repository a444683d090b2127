"""Packs as much of a caller's clips as a server needs, in a form that it reads, and without loss if that fits."""

from collections.abc import Mapping
from typing import NamedTuple

from visualgen.client.transport import Transport
from visualgen.errors import RequestError
from visualgen.media.clips import InputClip, portable_clip
from visualgen.media.readers.containers import find_container
from visualgen.request.limits import MAX_FORM_BYTES, MAX_TEXT_BYTES

LARGEST_RAW = 48 << 20  # bytes; a larger array is compressed
SPARE_BYTES = 8 << 20  # for the prompts and the other fields
FORM_ROOM = MAX_FORM_BYTES - SPARE_BYTES
TEXT_ROOM = MAX_TEXT_BYTES - SPARE_BYTES
LOSSY = "sent as lossy H.264 (yuv420p)"


class Uploads(NamedTuple):
    """A request's files by their role, "video" or a hint's kind, and what its receipt must say of them."""

    files: dict[str, bytes]
    warnings: tuple[str, ...]
    conversions: tuple[str, ...]  # of the video


def pack(
    transport: Transport,
    clips: Mapping[str, InputClip],
    frame_rate: float | None,
    *,
    start: int = 0,
    stop: int | None = None,
) -> Uploads:
    """Make a file of each clip's frames `[start:stop]`. `frame_rate` is for a clip that has none.

    Our server gets them exactly. Only if they do not fit in one request are they made lossy, the largest first.
    """
    is_ours = transport.facts.is_ours

    def lossy_copy(role: str) -> bytes:
        rate = clips[role].frame_rate or frame_rate
        return portable_clip(clips[role], start=start, stop=stop, frame_rate=rate, lossless=False)

    exact = {}
    for role, clip in clips.items():
        if is_ours and (data := exact_copy(clip, frame_rate, start, stop)):
            exact[role] = data
    lossy = {role: lossy_copy(role) for role in clips if role not in exact}
    while exact and not fits_request(exact | lossy):
        role = choose_lossy(exact, lossy)
        del exact[role]
        lossy[role] = lossy_copy(role)

    changed = [role for role, data in lossy.items() if data != clips[role].data]
    reason = "an exact copy would not fit in the request" if is_ours else "trtllm-serve reads nothing better"
    warnings = tuple(
        f"the {role if role == 'video' else f'{role} hint'} was {LOSSY}, which blurs colour at edges, as {reason}"
        for role in changed
        if is_ours or role != "video"
    )
    return Uploads(exact | lossy, warnings, (LOSSY,) if "video" in changed else ())


def exact_copy(clip: InputClip, frame_rate: float | None, start: int, stop: int | None) -> bytes | None:
    """Return the caller's own file if all of it is needed, or else lossless H.264. None if no form holds that."""
    is_whole = len(range(clip.num_frames)[start:stop]) == clip.num_frames
    is_bulky = find_container(clip.data) == "safetensors" and len(clip.data) > LARGEST_RAW
    if is_whole and not is_bulky:
        return clip.data
    rate = clip.frame_rate or frame_rate
    try:
        return portable_clip(clip, start=start, stop=stop, frame_rate=rate, lossless=True, max_bytes=FORM_ROOM)
    except RequestError as error:
        if error.status != 413:
            raise
        return None


def text_bytes(files: Mapping[str, bytes]) -> int:
    """Count the base64 in a form. Only the video and the largest hint go as files."""
    hints = sorted(len(data) for role, data in files.items() if role != "video")
    return sum(hints[:-1]) * 4 // 3


def fits_request(files: Mapping[str, bytes]) -> bool:
    text = text_bytes(files)
    return text <= TEXT_ROOM and sum(map(len, files.values())) + text // 4 <= FORM_ROOM


def choose_lossy(exact: dict[str, bytes], lossy: dict[str, bytes]) -> str:
    """Name the largest exact file, among the hints if it is their base64 that does not fit."""
    hints = [role for role in exact if role != "video"]
    roles = hints if hints and text_bytes(exact | lossy) > TEXT_ROOM else list(exact)
    return max(roles, key=lambda role: len(exact[role]))
