"""Puts the spellings of OpenAI, vLLM-Omni and SGLang into trtllm-serve's."""

import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from visualgen.errors import RequestError, quote
from visualgen.files import parse_json
from visualgen.request.modes import HINT_KINDS
from visualgen.request.params import MediaRef
from visualgen.server.allow_lists import MAX_PATH_LENGTH

FIELD_ALIASES = {"output_format": "format", "extra_args": "extra_params"}
EXTRA_PARAM_ALIASES = {"guardrails": "use_guardrails", "generate_sound": "enable_audio"}
TOP_LEVEL_EXTRA_PARAMS = {"flow_shift": "flow_shift", "generate_sound": "enable_audio"}
REFERENCE_FIELDS = ("image_reference", "video_reference", "input_reference")
MOST_READ_KEYS = 1000  # far more than all the fields and extra_params that there are, in every spelling
LONGEST_SPELLED_VALUE = 200  # characters. A form's longer lists and objects were parsed as it was read


class UnbuiltOption(NamedTuple):
    harmless: tuple[Any, ...]  # the values that ask for nothing
    reason: str  # for refusing any other


OPENAI_OPTIONS = {
    "stream": UnbuiltOption((None, False), "images are sent whole, once they are finished"),
    "partial_images": UnbuiltOption((None, 0), "images are sent whole, once they are finished"),
    "background": UnbuiltOption((None, "auto", "opaque"), "the models make opaque images"),
    "moderation": UnbuiltOption((None, "auto"), "the guardrail has no levels; see extra_params.use_guardrails"),
}


def translate_spellings(sent: dict[str, Any]) -> dict[str, Any]:
    """Return the fields as trtllm-serve names them, but for a hint's `control_path`, which becomes a reference."""
    fields: dict[str, Any] = {}
    extra_params: dict[str, Any] = {}
    for name, value in first_items(sent):
        if name in OPENAI_OPTIONS:
            check_openai_option(name, value)
            continue
        field, key = split_form_name(name)
        if not key and name.startswith(("extra_params[", "extra_args[")):
            raise RequestError(
                f"{quote(name)} cannot be read, as a form's names go one level deep: send extra_params as one JSON "
                'string. With the openai SDK, that is extra_body={"extra_params": json.dumps(...)}',
                status=422,
            )
        is_extra_params = field in ("extra_params", "extra_args")
        if is_extra_params and key:
            set_extra_param(extra_params, key, parse_form_value(value))
        elif is_extra_params and isinstance(value, dict):
            for extra_name, extra_value in first_items(value):
                set_extra_param(extra_params, extra_name, extra_value)
        elif name in TOP_LEVEL_EXTRA_PARAMS:
            set_once(extra_params, TOP_LEVEL_EXTRA_PARAMS[name], parse_form_value(value))
        elif field in REFERENCE_FIELDS:
            reference = {key: value} if key else value
            set_once(fields, field, translate_url(reference))
        else:
            set_once(fields, FIELD_ALIASES.get(name, name), value)
    for kind in HINT_KINDS:
        if kind in extra_params:
            extra_params[kind] = translate_hint(extra_params[kind])
    add_uploaded_hint(extra_params, fields.pop("control_type", None), fields.pop("control_reference", None))
    if extra_params:
        set_once(fields, "extra_params", extra_params)
    return fields


def first_items(mapping: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Pass over the rest of a mapping that is so long that its start must hold unknown keys, and will be refused."""
    return itertools.islice(mapping.items(), MOST_READ_KEYS)


def check_openai_option(name: str, value: Any) -> None:
    """Refuse one of OpenAI's options unless its value asks for nothing."""
    option = OPENAI_OPTIONS[name]
    if value not in option.harmless:
        raise RequestError(f"{name!r}: {quote(value)} is not supported, as {option.reason}", status=422)


def split_form_name(name: str) -> tuple[str, str]:
    """Split `field[key]`, which is how the openai SDK puts an object in a form. A plain name's key is ""."""
    match = re.fullmatch(r"(?P<field>\w{1,100})\[(?P<key>\w{1,100})\]", name)
    if match:
        return match["field"], match["key"]
    return name, ""


def set_once(fields: dict[str, Any], name: str, value: Any) -> None:
    """Set a field, and refuse it if another spelling has already given it another value."""
    if fields.get(name) is None:
        fields[name] = value
    elif value is not None and value != fields[name]:
        both = f"{quote(fields[name])} and {quote(value)}"
        raise RequestError(f"{quote(name)} is given under two spellings, as {both}", status=422)


def set_extra_param(extra_params: dict[str, Any], name: str, value: Any) -> None:
    """Set a key of `extra_params` under the name that trtllm-serve has for it."""
    set_once(extra_params, EXTRA_PARAM_ALIASES.get(name, name), value)


def parse_form_value(value: Any) -> Any:
    """Read text such as "True" or "3.0" as what it spells: a form has only text, but extra_params have types."""
    if not isinstance(value, str) or len(value) > LONGEST_SPELLED_VALUE:
        return value
    is_container = value.startswith(("{", "["))  # whose strings must keep their case
    try:
        return parse_json(value if is_container else value.lower())
    except ValueError:
        return value


def translate_url(reference: Any) -> Any:
    """Turn `{"image_url": ...}` or `{"video_url": ...}` into a reference, and leave anything else as it is."""
    if not isinstance(reference, dict) or len(reference) != 1:
        return reference
    if "file_id" in reference:
        raise RequestError("file_id: this server keeps no files to refer to: upload the image itself", status=422)
    url = reference.get("image_url", reference.get("video_url"))
    if not isinstance(url, str):
        return reference
    return {"content": url, "format": "base64" if url.startswith("data:") else "url"}


def translate_hint(hint: Any) -> Any:
    """Make a reference of the path in a hint of vLLM-Omni's, so that the allow-lists apply to it."""
    if isinstance(hint, str) and looks_like_path(hint):
        hint = {"control_path": hint}
    if not isinstance(hint, dict) or not isinstance(hint.get("control_path"), str):
        return hint
    path = hint["control_path"]
    format = "url" if path.startswith(("http://", "https://")) else "path"
    return hint | {"control_path": {"content": path, "format": format}}


def looks_like_path(text: str) -> bool:
    """Tell a path from a video in base64, which has no dot and never starts with a slash."""
    if len(text) > MAX_PATH_LENGTH or text.startswith("data:"):
        return False
    return "." in text or text.startswith(("/", "~"))


def add_uploaded_hint(extra_params: dict[str, Any], kind: Any, upload: Any) -> None:
    """Make the file `control_reference` the `control` of the hint that `control_type` names."""
    if kind is None and upload is None:
        return
    if not isinstance(upload, MediaRef):
        raise RequestError("control_reference must be a file in a form, sent together with control_type")
    if kind not in HINT_KINDS:
        raise RequestError(f"control_reference needs a control_type from {', '.join(HINT_KINDS)} (got {quote(kind)})")
    hint = extra_params.get(kind)
    if hint is None or hint is True:
        hint = {}
    if not isinstance(hint, dict) or hint.get("control") or hint.get("control_path"):
        raise RequestError(f"extra_params.{kind} conflicts with control_reference: it may hold only the hint's options")
    extra_params[kind] = hint | {"control": upload}
