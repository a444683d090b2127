"""A request as code to paste elsewhere. Users' text is quoted, so it stays text there."""

import json
import shlex
from typing import Any

KEY_HEADER = '-H "Authorization: Bearer $VISUALGEN_API_KEY"'
SAVE_IMAGE = """| grep -o '"b64_json": *"[^"]*' | cut -d '"' -f 4 | base64 -d > image.png"""


def as_python(url: str, prompt: str, image: str | None, fields: dict[str, Any], *, still: bool) -> str:
    options = ({"image": image} if image else {}) | fields
    arguments = ", ".join([repr(prompt), *(f"{name}={value!r}" for name, value in options.items())])
    call = f"image({arguments}).save('image.png')" if still else f"video({arguments}).save('clip.mp4')"
    return f"import visualgen as vg\n\nclient = vg.Client({url!r})\nclient.{call}\n"


def as_curl(url: str, prompt: str, image: str | None, fields: dict[str, Any], *, still: bool, keyed: bool) -> str:
    route, fields = "images/generations" if still else "videos/sync", {"prompt": prompt} | fields
    lines = [f"curl --fail-with-body {shlex.quote(f'{url}/v1/{route}')}", *[KEY_HEADER] * keyed]
    if still:
        body = json.dumps(
            fields | {"response_format": "b64_json", "extra_params": {"output_type": "image"}}, ensure_ascii=False
        )
        lines += ["-H 'Content-Type: application/json'", f"--data-raw {shlex.quote(body)}", SAVE_IMAGE]
    else:
        # -F would read a prompt that starts with @ or < as a file's name, and cut it at a semicolon.
        lines += [f"--form-string {shlex.quote(f'{name}={value}')}" for name, value in fields.items()]
        if image:
            name = image.replace("\\", "\\\\").replace('"', '\\"')
            lines.append("-F " + shlex.quote(f'image_reference=@"{name}"'))
        lines.append("-o clip.mp4")
    return " \\\n    ".join(lines) + "\n"
