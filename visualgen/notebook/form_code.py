"""Writes the playground's request as Python and as curl. The user's text is quoted, so it stays text there."""

import json
import shlex
from pathlib import Path
from typing import Any

from visualgen.client.addresses import is_this_machine
from visualgen.client.extend import OPENING_FRAMES
from visualgen.client.sources import fits_any_model
from visualgen.client.transport import ServerFacts
from visualgen.media.clips import FALLBACK_RATE
from visualgen.notebook.form_requests import FormRequest, client_call
from visualgen.request.modes import COMPUTED_HINTS

KEY_HEADER = '-H "Authorization: Bearer $VISUALGEN_API_KEY"'
ACTION_MODES = {"simulate": "forward_dynamics", "infer_actions": "inverse_dynamics", "act": "policy"}

# The reply goes to a side file, and replaces the output only once it is known to be good. Otherwise grep prints it,
# unless it is missing or binary. `false` sets the status: `exit` would close the shell that this is pasted into.
SAVE_CLIP = """\
if {curl} \\
    -o clip.part
then mv clip.part {name}
else grep -sI . clip.part >&2; rm -f clip.part; false
fi
"""
SAVE_IMAGE = """\
if {curl} \\
    -o reply.part &&
    grep -o '"b64_json": *"[^"]*' reply.part | cut -d '"' -f 4 | base64 -d > image.part &&
    test -s image.part
then rm reply.part; mv image.part {name}
else grep -sI . reply.part >&2; rm -f reply.part image.part; false
fi
"""


def output_name(request: FormRequest) -> str:
    if request.method == "image":
        return "image.png"
    return "clip.safetensors" if request.method in ACTION_MODES else "clip.mp4"  # an MP4 has no place for actions


def as_python(url: str, request: FormRequest, *, keyed: bool) -> str:
    """Write a script that saves the result. With `keyed`, it says where the key comes from."""
    call = client_call(request)
    arguments = [*map(repr, call.arguments), *(f"{name}={value!r}" for name, value in call.keywords.items())]
    connect = f"client = vg.Client({url!r})"
    if keyed:
        connect += "  # it reads the key from VISUALGEN_API_KEY"
    result = "picture" if request.method == "image" else "clip"
    generate = f"{result} = client.{call.method}({', '.join(arguments)})\n{result}.save({output_name(request)!r})"
    return f"import visualgen as vg\n\n{connect}\n{generate}\n"


def as_curl(
    url: str, request: FormRequest, *, keyed: bool, facts: ServerFacts | None = None, output_type: bool = True
) -> str:
    """Write a shell command that saves the result, or else prints the server's message and fails.

    `output_type` is False for a server that has refused that key.
    """
    is_still = request.method == "image"
    route = "images/generations" if is_still else "videos/sync"
    lines = [f"curl -sS --fail-with-body {shlex.quote(f'{url}/v1/{route}')}"]
    if is_this_machine(url):
        lines[0] += " --noproxy '*'"
    if keyed:
        lines.append(KEY_HEADER)
    if is_still:
        lines += image_options(request, output_type=output_type)
        return SAVE_IMAGE.format(curl=" \\\n    ".join(lines), name=output_name(request))

    fields, extras = wire_fields(request, facts or ServerFacts())
    # -F would read a prompt that starts with @ or < as a file's name, and cut it at a semicolon.
    lines += [f"--form-string {shlex.quote(f'{name}={value}')}" for name, value in fields.items()]
    if request.first_frame:
        lines.append(file_option("image_reference", request.first_frame))
    if request.source and request.hint and request.hint not in COMPUTED_HINTS:
        lines.insert(0, print_with_hint(extras, request.hint, request.source) + " |")
        lines.append("-F 'extra_params=<-'")
    else:
        if request.source:
            lines.append(file_option("video_reference", request.source))
        if extras:
            lines.append(f"--form-string {shlex.quote(f'extra_params={json.dumps(extras)}')}")
    return SAVE_CLIP.format(curl=" \\\n    ".join(lines), name=output_name(request))


def image_options(request: FormRequest, *, output_type: bool) -> list[str]:
    body: dict[str, Any] = {"prompt": request.prompt, "seed": request.seed, "response_format": "b64_json"}
    if output_type:
        body["extra_params"] = {"output_type": "image"}
    return ["-H 'Content-Type: application/json'", f"--data-raw {shlex.quote(json.dumps(body, ensure_ascii=False))}"]


def file_option(field: str, path: Path) -> str:
    escaped = str(path).replace("\\", "\\\\").replace('"', '\\"')
    return "-F " + shlex.quote(f'{field}=@"{escaped}"')


def print_with_hint(extras: dict[str, Any], hint: str, clip: Path) -> str:
    """Write commands that print `extra_params` with the clip in base64. It is too long to be an argument."""
    before, after = json.dumps(extras | {hint: {"control": "CLIP"}}).split("CLIP")
    encode = f"base64 < {shlex.quote(str(clip))} | tr -d '\\n'"
    return f"{{ printf %s {shlex.quote(before)}; {encode}; printf %s {shlex.quote(after)}; }}"


def wire_fields(request: FormRequest, facts: ServerFacts) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the video route's text fields and its `extra_params`. Only our server goes on past one chunk."""
    fields: dict[str, Any] = {"prompt": request.prompt, "seed": request.seed}
    extras: dict[str, Any] = {}
    source = request.source_facts
    if request.sound:
        extras["enable_audio"] = True
    if request.method in ACTION_MODES:
        fields["format"] = "safetensors"
        extras |= {"action_mode": ACTION_MODES[request.method], "domain_name": request.domain}
        if request.rows:
            extras["action"] = request.rows
        if request.rows and request.method == "act":
            extras["use_state"] = True
    elif source:
        fields["fps"] = source.frame_rate or facts.frame_rate or FALLBACK_RATE
        width, height = source.size
        if fits_any_model(source.size) and not facts.frame_rate:  # a model with one rate has one size too
            fields["size"] = f"{width}x{height}"
        if request.seconds:
            fields["num_frames"] = OPENING_FRAMES + round(request.seconds * fields["fps"])
            extras["condition_video_keep"] = "last"
        elif request.hint:
            fields["num_frames"] = source.num_frames
            extras[request.hint] = True
    if source and facts.is_ours:
        extras["chunked"] = True
    return fields, extras
