"""`Client.transfer`: turns `control` into hints, and asks for the whole clip at its own rate."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from visualgen.client.bodies import (
    Body,
    check_count,
    extras_of,
    refuse_fields,
    take_frame_rate,
    take_length,
    with_extras,
)
from visualgen.client.jobs import Job, Waiting, make_clip, start_job
from visualgen.client.receipts import Notes
from visualgen.client.results import Clip
from visualgen.client.sources import ASSUMED_RATE, ClipLike, open_source, own_frame_rate, with_own_size
from visualgen.client.transport import Transport
from visualgen.client.uploads import pack
from visualgen.errors import RequestError, quote, suggest
from visualgen.media.clips import FALLBACK_RATE, InputClip
from visualgen.media.hints import PRESETS
from visualgen.request.limits import MAX_FRAMES
from visualgen.request.modes import COMPUTED_HINTS, HINT_KINDS
from visualgen.request.setups.transfer import USUAL_MAX_FRAMES

Control = str | Sequence[str] | Mapping[str, bool | str | ClipLike]
ReadHint = InputClip | dict[str, str] | bool  # supplied, computed with a preset, or computed


def transfer_clip(
    transport: Transport, clip: ClipLike | None, control: Control, body: Body, waiting: Waiting
) -> Clip | Job:
    """Upload the source and the supplied hints, and have the transfer made."""
    refuse_fields(body, "transfer", "image", "sound", "image_reference", "video_reference", "input_reference")
    for kind in HINT_KINDS:
        if kind in extras_of(body):
            raise RequestError(f"extra_params.{kind} is set by this call: name the hint in control")
    hints = {kind: read_hint(kind, value) for kind, value in name_hints(control).items()}
    source = None if clip is None else open_source(clip)
    followed = [followed_clip(kind, hint, source) for kind, hint in hints.items()]
    leading = source or followed[0]

    timed = next((each for each in (leading, *followed) if each.frame_rate), leading)  # an array has no rate
    frame_rate = take_frame_rate(body) or own_frame_rate(timed) or transport.facts.frame_rate
    longest = max(each.num_frames for each in followed)
    has_seconds = "seconds" in body
    num_frames = take_length(body, frame_rate or FALLBACK_RATE) or longest
    body = with_length(transport, body, num_frames)
    num_frames = body["num_frames"]

    clips = {role: each for role, each in ({"video": source} | hints).items() if isinstance(each, InputClip)}
    uploads = pack(transport, clips, frame_rate, stop=num_frames)
    notes = Notes(source)
    is_labelled = any(not each.frame_rate and uploads.files[role] != each.data for role, each in clips.items())
    if not frame_rate and (has_seconds or (is_labelled and transport.facts.is_ours)):  # an MP4 must state a rate
        frame_rate = FALLBACK_RATE
        notes = notes.warning(ASSUMED_RATE)
    elif not frame_rate:
        notes = notes.warning("the clip has no frame rate, so the model's was assumed: set fps")

    body = with_own_size(transport, body, leading)
    if frame_rate:
        body["fps"] = frame_rate
    if source:
        body["video_reference"] = uploads.files["video"]
    for kind, hint in hints.items():
        body = with_extras(body, **{kind: {"control": uploads.files[kind]} if kind in clips else hint})

    if transport.facts.is_ours:
        return waiting.finish(start_job(transport, body, notes.sending(uploads)))
    notes = notes.warning(*length_warnings(dict(zip(hints, followed, strict=True)), num_frames)).sending(uploads)
    if waiting.wait and not waiting.on_progress:
        return make_clip(transport, body, notes)  # trtllm-serve's jobs turn a refusal into a bare failure
    return waiting.finish(start_job(transport, body, notes))


def with_length(transport: Transport, body: Body, num_frames: int) -> Body:
    """Ask for that many frames, or the caller's `max_frames`, and lift the limits that would cut them short."""
    if "max_frames" in extras_of(body):
        num_frames = min(num_frames, check_count("extra_params.max_frames", extras_of(body)["max_frames"]))
    elif num_frames > USUAL_MAX_FRAMES:
        body = with_extras(body, max_frames=num_frames)
    if transport.facts.is_ours:
        body = with_extras(body, chunked=True)
    elif num_frames > MAX_FRAMES:
        raise RequestError(
            f"that is {num_frames:,} frames, and trtllm-serve makes {MAX_FRAMES:,} at most: "
            "set num_frames, or cut the clip into parts"
        )
    return body | {"num_frames": num_frames}


def name_hints(control: Control) -> dict[str, Any]:
    """Return the hints as a dict, in the model's order."""
    if isinstance(control, str):
        control = [control]
    if isinstance(control, list | tuple) and all(isinstance(kind, str) for kind in control):
        control = dict.fromkeys(control, True)
    if not isinstance(control, Mapping) or not control:
        raise RequestError(
            f'control must be a hint\'s name, a list of them, or such as {{"depth": clip}} (got {quote(control)})'
        )
    for kind in control:
        if kind not in HINT_KINDS:
            raise RequestError(
                f"control: {quote(kind)} is no hint: choose from {', '.join(HINT_KINDS)}{suggest(kind, HINT_KINDS)}"
            )
    return {kind: control[kind] for kind in HINT_KINDS if kind in control}


def read_hint(kind: str, value: Any) -> ReadHint:
    """Tell a preset's name from a clip's path, and open a clip."""
    if value is None or value is False:
        raise RequestError(f"control: {kind} is {value}: leave out a hint that you do not want")
    is_preset = isinstance(value, str) and value in PRESETS
    if value is True or is_preset:
        if kind not in COMPUTED_HINTS:
            raise RequestError(
                f'control: only edge and blur are computed, so supply a clip: control={{"{kind}": clip}}'
            )
        return {COMPUTED_HINTS[kind]: value} if is_preset else True
    if kind in COMPUTED_HINTS and isinstance(value, str) and value.isidentifier() and not Path(value).exists():
        choices = f"{', '.join(PRESETS)}{suggest(value, PRESETS)}"
        raise RequestError(f"control: {quote(value)} is neither a file nor a preset: choose from {choices}")
    return open_source(value, f"control: {kind}")


def followed_clip(kind: str, hint: ReadHint, source: InputClip | None) -> InputClip:
    """Return the clip that a hint is, or is computed from."""
    if isinstance(hint, InputClip):
        return hint
    if source is None:
        raise RequestError(f"control: {kind} is computed from the clip, which is None: give one, or supply the hint")
    return source


def length_warnings(followed: dict[str, InputClip], num_frames: int) -> tuple[str, ...]:
    """Say what trtllm-serve does, in silence, with hints that are too short."""
    longest = max(clip.num_frames for clip in followed.values())
    warnings = []
    if num_frames > longest:
        warnings.append(f"num_frames was lowered from {num_frames} to {longest}, as the longest hint has no more")
    made = min(num_frames, longest)
    for kind, clip in followed.items():
        if clip.num_frames < made:
            warnings.append(f"the {kind} hint has {clip.num_frames} of {made} frames, so it plays backwards from there")
    return tuple(warnings)
