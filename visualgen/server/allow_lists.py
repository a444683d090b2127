"""Checks the paths and URLs that a request names against --allow_path and --allow_url."""

import dataclasses
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from urllib.parse import unquote

from pydantic import BaseModel

from visualgen.errors import RequestError, excerpt, quote
from visualgen.request.params import MediaRef
from visualgen.server.settings import Settings

MAX_PATH_LENGTH = 4096
MAX_URL_LENGTH = 16_384  # signed ones run to thousands
MAX_SHOWN_FIELD_LENGTH = 120
PLAIN = (str, int, float, type(None))  # passed over without a call, since a body may hold 250,000 of them


def check_references(request: BaseModel, settings: Settings) -> None:
    """Refuse a request that names a path or a URL outside the allow-lists, in any field and at any depth."""
    for location, reference in find_references(request):
        target = reference.content if isinstance(reference.content, str) else ""  # no list allows ""
        if reference.format == "path" and not is_allowed_path(target, settings.allowed_paths):
            rule = "no local paths without --allow_path"
            if settings.allowed_paths:
                rule = "only files in its --allow_path folders"
        elif reference.format == "url" and len(target) > MAX_URL_LENGTH:  # decoding megabytes of one takes seconds
            rule = f"no URL of more than {MAX_URL_LENGTH:,} characters"
        elif reference.format == "url" and not is_allowed_url(target, settings.allowed_urls):
            rule = "no URLs without --allow_url"
            if settings.allowed_urls:
                rule = "only URLs under its --allow_url prefixes"
        else:
            continue
        name = excerpt(".".join(location), MAX_SHOWN_FIELD_LENGTH)  # the keys of extra_params are a user's text
        raise RequestError(f"{name} {quote(target)}: this server reads {rule}. Upload the file, or send base64")


def find_references(value: object, location: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], MediaRef]]:
    """Yield every MediaRef within a value, each with the names of the fields that lead to it.

    `extra_params` is still plain JSON here, so an object that could be parsed as a reference counts as one.
    """
    if isinstance(value, MediaRef):
        yield location, value
    elif isinstance(value, BaseModel):
        yield from find_references(dict(value), location)
    elif isinstance(value, Mapping):
        if value.get("format") in ("path", "url") and isinstance(value.get("content"), str | bytes):
            yield location, MediaRef(value["content"], value["format"])
        for key, child in value.items():
            if not isinstance(child, PLAIN):
                yield from find_references(child, (*location, str(key)))
    elif isinstance(value, list | tuple | set):
        for child in value:
            if not isinstance(child, PLAIN):
                yield from find_references(child, location)
    elif dataclasses.is_dataclass(value):
        fields = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
        yield from find_references(fields, location)


def is_allowed_path(text: str, folders: tuple[Path, ...]) -> bool:
    """Say whether a path, once its links are followed, is in one of the folders."""
    if len(text) > MAX_PATH_LENGTH or not text.isprintable():
        return False
    # os.path, since pathlib raises for an unknown ~user, a loop of links or an overlong name.
    expanded = os.path.expanduser(text.removeprefix("file://"))  # noqa: PTH111
    path = Path(os.path.realpath(expanded))
    if not any(path.is_relative_to(folder.resolve()) for folder in folders):
        return False
    # Reading a pipe would never end. A missing file passes, so that the reader can say that it is missing.
    return os.path.isfile(path) or not os.path.exists(path)  # noqa: PTH110, PTH113


def is_allowed_url(url: str, prefixes: tuple[str, ...]) -> bool:
    """Say whether a URL is under one of the prefixes, and does not climb out of it with `..`."""
    address, _, _ = url.partition("?")
    segments = unquote(address).replace("\\", "/").split("/")
    if ".." in segments:
        return False
    # A prefix ends at a slash, so that no longer host name or folder name passes for it.
    return any(url.startswith(prefix.rstrip("/") + "/") for prefix in prefixes)
