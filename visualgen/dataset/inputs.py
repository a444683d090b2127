"""A row's input files: checked and hashed as the table is read, and copied into the set before the row is made.

With its own copies, a set can be moved, scored, exported and made again long after the originals have gone.
"""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from visualgen.client.bodies import image_bytes
from visualgen.client.sources import open_source
from visualgen.dataset.entries import InputFile
from visualgen.dataset.python_rows import as_json
from visualgen.dataset.stored import INPUTS, has_content, inside
from visualgen.errors import RequestError, quote
from visualgen.files import read_bytes, write_atomically
from visualgen.media.clips import open_clip, read_clip_file
from visualgen.media.images import MAX_IMAGE_BYTES, open_image
from visualgen.media.readers.containers import find_container
from visualgen.request.action_rows import MAX_ACTION_BYTES, read_action_table
from visualgen.request.action_stats import MAX_STATS_BYTES
from visualgen.request.modes import HINT_KINDS

CLIP_ROLES = ("video", *HINT_KINDS)
ROLES = ("image", *CLIP_ROLES, "actions", "stats")
LIMITS = {"image": MAX_IMAGE_BYTES, "actions": MAX_ACTION_BYTES, "stats": MAX_STATS_BYTES}


def read_input(role: str, path: Path) -> bytes:
    """Read an input's bytes. A folder of frames is packed into one file."""
    try:
        if role in CLIP_ROLES and path.exists():
            return read_clip_file(path)
        return read_bytes(path, LIMITS.get(role, 0))  # of a missing file, it suggests a similar name
    except ValueError as error:
        raise RequestError(f"{role}: {error}") from None


def describe_input(role: str, path: Path) -> InputFile:
    """Check that an input can be decoded, and name it by its content."""
    data = read_input(role, path)
    if role == "image":
        open_image(data)
    elif role in CLIP_ROLES:
        open_clip(data, role)
    elif role == "actions":
        read_action_table(path)
    sha256 = hashlib.sha256(data).hexdigest()
    suffix = ".safetensors" if path.is_dir() else path.suffix.lower()
    if not re.fullmatch(r"\.[a-z0-9]{1,12}", suffix):
        suffix = ""
    return InputFile(path=str(path), sha256=sha256, copied_to=f"{INPUTS}/{sha256[:16]}{suffix}")


def copy_input(folder: Path, role: str, source: InputFile) -> Path:
    """Put an input into the set's folder, unless it is there and whole, and return the copy's path."""
    copy = inside(folder, source.copied_to)
    if not has_content(copy, source.sha256):
        data = read_input(role, Path(source.path))
        if hashlib.sha256(data).hexdigest() != source.sha256:
            raise RequestError(f"{role}: {source.path} has changed since the table was read")
        write_atomically(copy, data)
    return copy


def save_object(folder: Path, role: str, value: Any) -> Path:
    """Write an input that a row holds itself, such as a picture, a result or an array, as a file in the set."""
    if role == "image":
        data = image_bytes(value)
        suffix = "png" if data.startswith(b"\x89PNG") else "jpeg"
    elif role in CLIP_ROLES:
        data = open_source(value, role).data
        suffix = str(find_container(data)).replace("matroska", "mkv")
    elif role == "actions" and hasattr(value, "to_csv"):
        data = value.to_csv(index=False).encode()  # the names and the times of its columns are checked, so they stay
        suffix = "csv"
    elif role == "stats" and not isinstance(value, Mapping):
        raise RequestError(f"stats: it must be a path or a JSON object (got {quote(value)})")
    else:
        data = json.dumps(as_json(value)).encode()
        suffix = "json"
    path = folder / INPUTS / f"{hashlib.sha256(data).hexdigest()[:16]}.{suffix}"
    return path if path.is_file() else write_atomically(path, data)
