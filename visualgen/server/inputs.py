"""Turns the references in a body into bytes. The caller has checked them against the allow-lists."""

from collections.abc import Iterator
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError

from visualgen.media.clips import is_clip
from visualgen.request.modes import HINT_KINDS
from visualgen.request.params import MediaRef, read_clip_reference, read_reference
from visualgen.server.wire import VideoBody

REFERENCE = TypeAdapter(MediaRef)


class BodyInput(NamedTuple):
    field: str  # of the body, or the kind of a hint
    reference: MediaRef


def find_inputs(body: VideoBody) -> Iterator[BodyInput]:
    """Yield the references that a plan could use. `resolve` refuses any others, such as a second image, unread."""
    if len(body.image_reference) == 1:
        yield BodyInput("image_reference", body.image_reference[0])
    if len(body.video_reference) == 1:
        yield BodyInput("video_reference", body.video_reference[0])
    if reference := body.untyped_reference():
        yield BodyInput("input_reference", reference)
    for kind in HINT_KINDS:
        if reference := control_of(body.extra_params.get(kind)):
            yield BodyInput(kind, reference)


def control_of(hint: object) -> MediaRef | None:
    """Find the clip of a hint. If the hint is malformed, there is none, and `resolve` says what is wrong."""
    control = hint
    if isinstance(hint, dict):
        if hint.get("control") and hint.get("control_path"):
            return None
        control = hint.get("control") or hint.get("control_path")
    if isinstance(control, str):
        return MediaRef(control, "base64")
    try:
        return REFERENCE.validate_python(control)
    except ValidationError:
        return None


def read_input(body: VideoBody, found: BodyInput) -> int:
    """Put a reference's bytes in its place in the body, and return how many there are."""
    field, reference = found
    if field == "image_reference":
        data = read_reference(reference)
    else:
        data = read_clip_reference(reference, f"extra_params.{field}" if field in HINT_KINDS else field)
    loaded = MediaRef(data, "bytes", reference.role)

    if field in HINT_KINDS:
        hint = body.extra_params[field]
        options = hint if isinstance(hint, dict) else {}
        options.pop("control_path", None)
        body.extra_params[field] = options | {"control": loaded}
    elif field == "input_reference":
        body.input_reference = None
        setattr(body, "video_reference" if is_clip(data) else "image_reference", [loaded])
    else:
        setattr(body, field, [loaded])
    return len(data)
