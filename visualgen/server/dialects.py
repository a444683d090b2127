"""Other servers' and OpenAI's spellings of a request, put into trtllm-serve's."""

import contextlib
import re
from typing import Any

from visualgen.errors import RequestError, quote
from visualgen.files import parse_json

FIELDS = {"output_format": "format"}
INTO_EXTRAS = {"flow_shift": "flow_shift", "generate_sound": "enable_audio"}
EXTRAS = {"guardrails": "use_guardrails"}
# OpenAI's options, at the values that ask for nothing. At any other they stay unknown fields.
HARMLESS = {"stream": (False,), "background": ("auto", "opaque"), "moderation": ("auto",), "partial_images": (0,)}


def put(fields: dict[str, Any], name: str, value: Any) -> None:
    if fields.get(name) is None:
        fields[name] = value
    elif value is not None and value != fields[name]:
        both = f"{quote(fields[name])} and {quote(value)}"
        raise RequestError(f"{quote(name)} is given under two spellings, as {both}", status=422)


def from_text(value: Any) -> Any:
    """A multipart form has only text, but extra_params have strict types."""
    with contextlib.suppress(ValueError):
        return parse_json(value.lower()) if isinstance(value, str) else value
    return value


def as_reference(value: Any) -> Any:
    url = value.get("image_url") if isinstance(value, dict) and len(value) == 1 else None
    return {"content": url, "format": "base64" if url.startswith("data:") else "url"} if isinstance(url, str) else value


def translate(sent: dict[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    extras: dict[str, Any] = {}
    for name, value in sent.items():
        # The openai SDK flattens objects in a multipart form.
        outer, inner = found.groups() if (found := re.fullmatch(r"(\w+)\[(\w+)\]", name)) else (name, None)
        if outer in ("extra_params", "extra_args") and (inner or isinstance(value, dict)):
            for key, each in ({inner: from_text(value)} if inner else value).items():
                put(extras, EXTRAS.get(key, key), each)
        elif name in INTO_EXTRAS:
            put(extras, INTO_EXTRAS[name], from_text(value))
        elif outer in ("image_reference", "input_reference"):
            put(fields, outer, as_reference({inner: value} if inner else value))
        elif name == "extra_args":
            put(fields, "extra_params", value)
        elif name not in HARMLESS or value not in (None, *HARMLESS[name]):
            put(fields, FIELDS.get(name, name), value)
    put(fields, "extra_params", extras or None)
    return fields
