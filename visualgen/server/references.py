"""Which paths and URLs a request may name: none, unless the server was started to allow them."""

import os
from pathlib import Path
from urllib.parse import unquote

from visualgen.errors import RequestError, quote
from visualgen.request.params import MediaRef
from visualgen.server.settings import Settings

LONGEST_PATH = 4096


def is_allowed_path(text: str, folders: tuple[Path, ...]) -> bool:
    if len(text) > LONGEST_PATH or not text.isprintable():
        return False
    path = Path(os.path.realpath(os.path.expanduser(text.removeprefix("file://"))))  # noqa: PTH111  # never raises
    inside = any(path.is_relative_to(folder.resolve()) for folder in folders)
    return inside and (os.path.isfile(path) or not os.path.exists(path))  # noqa: PTH110, PTH113  # a pipe would never end


def is_allowed_url(url: str, prefixes: tuple[str, ...]) -> bool:
    """A prefix ends at a slash, so no longer host name or folder name passes for it."""
    climbs = ".." in unquote(url.partition("?")[0]).replace("\\", "/").split("/")
    return not climbs and url.startswith(tuple(f"{prefix.rstrip('/')}/" for prefix in prefixes))


def check_reference(reference: MediaRef, settings: Settings) -> None:
    text = reference.content if isinstance(reference.content, str) else ""
    if reference.format == "path" and not is_allowed_path(text, settings.allowed_paths):
        rule = (
            "only files in its --allow_path folders"
            if settings.allowed_paths
            else "no local paths without --allow_path"
        )
    elif reference.format == "url" and not is_allowed_url(text, settings.allowed_urls):
        rule = "only URLs under its --allow_url prefixes" if settings.allowed_urls else "no URLs without --allow_url"
    else:
        return
    raise RequestError(f"image_reference {quote(text)}: this server reads {rule}. Upload the file, or send base64")
