"""A request as code to paste elsewhere. Users' text is quoted, so it stays text there."""

import json
import shlex
from dataclasses import dataclass
from pathlib import Path

KEY_HEADER = '-H "Authorization: Bearer $VISUALGEN_API_KEY"'

# The reply goes to a side file, and replaces the output only once it is known to be good. Otherwise grep prints it,
# unless it is missing or binary. `false` sets the status: `exit` would close the shell that this is pasted into.
SAVE_CLIP = """\
if {curl} \\
    -o clip.part
then mv clip.part clip.mp4
else grep -sI . clip.part >&2; rm -f clip.part; false
fi
"""
SAVE_IMAGE = """\
if {curl} \\
    -o reply.part &&
    grep -o '"b64_json": *"[^"]*' reply.part | cut -d '"' -f 4 | base64 -d > image.part &&
    test -s image.part
then rm reply.part; mv image.part image.png
else grep -sI . reply.part >&2; rm -f reply.part image.part; false
fi
"""


@dataclass(frozen=True)
class FormRequest:
    """What the playground's fields ask for."""

    prompt: str
    seed: int
    still: bool  # an image, and not a clip
    first_frame: Path | None


def as_python(url: str, request: FormRequest, *, keyed: bool) -> str:
    """A script that writes image.png or clip.mp4. With `keyed`, it says where the key comes from."""
    arguments = [repr(request.prompt)]
    if request.first_frame:
        arguments.append(f"image={str(request.first_frame)!r}")
    arguments.append(f"seed={request.seed}")

    connect = f"client = vg.Client({url!r})"
    if keyed:
        connect += "  # it reads the key from VISUALGEN_API_KEY"
    if request.still:
        generate = f"picture = client.image({', '.join(arguments)})\npicture.save('image.png')"
    else:
        generate = f"clip = client.video({', '.join(arguments)})\nclip.save('clip.mp4')"
    return f"import visualgen as vg\n\n{connect}\n{generate}\n"


def as_curl(url: str, request: FormRequest, *, keyed: bool) -> str:
    """A shell command that writes image.png or clip.mp4, or else prints the server's message and fails."""
    route = "images/generations" if request.still else "videos/sync"
    lines = [f"curl -sS --fail-with-body {shlex.quote(f'{url}/v1/{route}')}"]
    if keyed:
        lines.append(KEY_HEADER)
    lines += image_options(request) if request.still else clip_options(request)
    template = SAVE_IMAGE if request.still else SAVE_CLIP
    return template.format(curl=" \\\n    ".join(lines))


def image_options(request: FormRequest) -> list[str]:
    body = {
        "prompt": request.prompt,
        "seed": request.seed,
        "response_format": "b64_json",
        "extra_params": {"output_type": "image"},
    }
    return ["-H 'Content-Type: application/json'", f"--data-raw {shlex.quote(json.dumps(body, ensure_ascii=False))}"]


def clip_options(request: FormRequest) -> list[str]:
    # -F would read a prompt that starts with @ or < as a file's name, and cut it at a semicolon.
    options = [f"--form-string {shlex.quote(f'prompt={request.prompt}')}", f"--form-string seed={request.seed}"]
    if request.first_frame:
        path = str(request.first_frame).replace("\\", "\\\\").replace('"', '\\"')
        options.append("-F " + shlex.quote(f'image_reference=@"{path}"'))
    return options
