"""Builds the bodies of requests. A clip in a body stays bytes until `to_wire`."""

import base64
import json
import math
import numbers
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import PIL.Image

from visualgen.client.results import Clip, Picture
from visualgen.client.transport import Form
from visualgen.errors import RequestError, quote
from visualgen.files import PathLike, compact, read_bytes
from visualgen.media.images import MAX_IMAGE_BYTES, portable_image
from visualgen.request.params import draw_seed

LARGEST_JSON_VIDEO = 32 << 20  # bytes; larger clips go as files in a form

Body = dict[str, Any]
Prompt = str | dict[str, Any]
ImageLike = Picture | PathLike | bytes | PIL.Image.Image | np.ndarray


def image_bytes(image: ImageLike) -> bytes:
    """Turn any kind of image into a PNG or a JPEG, the only kinds that trtllm-serve reads."""
    if isinstance(image, Clip):
        raise RequestError("image: this is a clip: pass one of its frames, such as clip.frames[-1]")
    if isinstance(image, Picture):
        image = image.pixels if image.format == "safetensors" else image.data
    elif isinstance(image, str | os.PathLike):
        try:
            image = read_bytes(image, MAX_IMAGE_BYTES)
        except ValueError as error:
            raise RequestError(f"image: {error}") from None
    return portable_image(image)


def make_body(prompt: Prompt, seed: int | None, fields: dict[str, Any], **fixed: Any) -> Body:
    """Build a JSON body from the caller's `fields`, and from the `fixed` ones that the client decides."""
    if "response_format" in fields:
        raise RequestError("the client sets response_format itself, as it always fetches the file")
    if seed is None:
        seed = draw_seed()  # drawn here, since trtllm-serve does not say which one it drew
    given = {"prompt": prompt, "seed": seed, **fields, **fixed}
    body = {}
    for name, value in given.items():
        if isinstance(value, np.generic):  # seeds often come from numpy, which json cannot write
            value = value.item()
        elif name in ("prompt", "negative_prompt") and isinstance(value, dict):
            value = compact(value)
        if value is not None:
            body[name] = value
    return body


def image_body(prompt: Prompt, seed: int | None, fields: dict[str, Any]) -> Body:
    if fields.get("n") not in (None, 1):
        raise RequestError("the client makes one image at a time: call it once for each seed")
    extras = {"output_type": "image", **(fields.get("extra_params") or {})}
    return make_body(prompt, seed, fields, extra_params=extras, response_format="b64_json")


def video_body(
    prompt: Prompt, image: ImageLike | None, seed: int | None, fields: dict[str, Any], *, sound: bool = False
) -> Body:
    """Build a clip's body. It travels as JSON, because multipart cannot tell an empty negative prompt from none."""
    body = make_body(prompt, seed, fields, response_format="file")
    if image is not None:
        body["image_reference"] = as_reference(image_bytes(image))
    if not isinstance(sound, bool | np.bool_):
        raise RequestError(f"sound must be True or False (got {quote(sound)}): describe the sound in the prompt")
    return with_extras(body, enable_audio=True) if sound else body


def extras_of(body: Body) -> dict[str, Any]:
    """Return a copy of a body's `extra_params`, without the nulls, which ask for the default."""
    extras = body.get("extra_params", {})
    if not isinstance(extras, Mapping):
        raise RequestError(f"extra_params must be a dict (got {quote(extras)})")
    return {key: value for key, value in extras.items() if value is not None}


def with_extras(body: Body, **settings: Any) -> Body:
    """Add to a body's `extra_params` those that a call decides, but for any None. Refuses a caller's other value."""
    extras = extras_of(body)
    for key, value in settings.items():
        if value is None:
            continue
        if key in extras and (type(extras[key]) is not type(value) or extras[key] != value):
            raise RequestError(f"extra_params.{key} is set by this call: leave it out (got {quote(extras[key])})")
        extras[key] = value
    return body | {"extra_params": extras}


def without_output_type(body: Body, kind: str) -> Body:
    """Leave `extra_params.output_type` out of a body, if it is `kind`. Any other is for the server to refuse."""
    extras = body.get("extra_params")
    if not isinstance(extras, Mapping) or extras.get("output_type") != kind:
        return body
    others = {key: value for key, value in extras.items() if key != "output_type"}
    fields = {name: value for name, value in body.items() if name != "extra_params"}
    return fields | {"extra_params": others} if others else fields


def refuse_fields(body: Body, call: str, *names: str) -> None:
    for name in names:
        if name in body:
            raise RequestError(f"{call} does not take {name}, as its own arguments decide that")


def take_frame_rate(body: Body) -> float | None:
    """Remove the frame rate from a body, under either of its names, and return it."""
    rates = {check_positive(name, body.pop(name)) for name in ("fps", "frame_rate") if name in body}
    if len(rates) > 1:
        raise RequestError(f"fps and frame_rate are one field, but they differ (got {sorted(rates)})")
    return rates.pop() if rates else None


def take_length(body: Body, frame_rate: float, opening: int = 0) -> int | None:
    """Remove `num_frames` or `seconds` from a body, and return the frames in all. Seconds count after `opening`."""
    if "num_frames" in body and "seconds" in body:
        raise RequestError("give seconds or num_frames, not both")
    if "num_frames" in body:
        frames = check_count("num_frames", body.pop("num_frames"))
    elif "seconds" in body:
        frames = opening + round(check_positive("seconds", body.pop("seconds")) * frame_rate)
    else:
        return None
    if frames <= opening:
        given = f", as the first {opening} are given" if opening else ""
        raise RequestError(f"that length has no new frame at {frame_rate:g} frames a second{given}")
    return frames


def check_positive(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise RequestError(f"{name} must be a positive number (got {quote(value)})")
    return float(value)


def check_count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise RequestError(f"{name} must be a whole number of at least {least} (got {quote(value)})")
    return int(value)


def as_reference(data: bytes) -> dict[str, str]:
    return {"content": base64.b64encode(data).decode(), "format": "base64"}


def to_wire(body: Body, *, takes_hint_file: bool = False) -> Body | Form:
    """Put a body's clips into base64. If they are large, make a form, with the video and the largest hint as files."""
    body = without_output_type(body, "video")  # the default, which trtllm-serve refuses for all but Cosmos3
    wire = dict(body)
    extras = dict(body["extra_params"]) if isinstance(body.get("extra_params"), Mapping) else {}
    hints = supplied_hints(body) if takes_hint_file else {}
    files = {}
    if isinstance(body.get("video_reference"), bytes):
        files["video_reference"] = wire.pop("video_reference")
    is_large = sum(map(len, [*files.values(), *hints.values()])) > LARGEST_JSON_VIDEO
    if is_large and hints:
        kind = max(hints, key=lambda kind: len(hints[kind]))
        files["control_reference"] = hints[kind]
        wire["control_type"] = kind
        extras[kind] = {key: value for key, value in extras[kind].items() if key != "control"}
    if extras:
        wire["extra_params"] = {key: extra_to_wire(value) for key, value in extras.items()}
    if not is_large:
        return wire | {name: as_reference(data) for name, data in files.items()}
    try:
        texts = {name: value if isinstance(value, str) else json.dumps(value) for name, value in wire.items()}
    except TypeError as error:
        raise RequestError(f"the request cannot be written as JSON: {error}") from None
    # An empty part counts as absent, which would refuse an empty prompt and replace an empty negative one.
    return Form({name: text or " " for name, text in texts.items()}, files)


def supplied_hints(body: Body) -> dict[str, bytes]:
    """Return the files of a body's hints, by their kind."""
    extras = body.get("extra_params")
    if not isinstance(extras, Mapping):
        return {}
    controls = {kind: hint.get("control") for kind, hint in extras.items() if isinstance(hint, Mapping)}
    return {kind: control for kind, control in controls.items() if isinstance(control, bytes)}


def extra_to_wire(value: Any) -> Any:
    """Write a supplied hint's clip in base64, and numpy's values as plain ones."""
    if isinstance(value, Mapping) and isinstance(value.get("control"), bytes):
        return {**value, "control": base64.b64encode(value["control"]).decode()}
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value
