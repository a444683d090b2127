"""A server's settings, and the allow-lists among them, which say what paths and URLs a request may name."""

import dataclasses
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from pydantic import BaseModel

from visualgen.client.transport import check_key
from visualgen.errors import RequestError, ServerError, printable, quote
from visualgen.request.params import MediaRef

DISALLOW_PATHS_VARIABLE = "TRTLLM_DISALLOW_LOCAL_MEDIA_PATH"
MAX_PATH_LENGTH = 4096
MAX_SHOWN_FIELD_LENGTH = 120


@dataclass(frozen=True)
class Settings:
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    storage: Path | None = None
    retention_hours: float = 168
    max_queue: int = 256
    allowed_paths: tuple[Path, ...] = ()
    allowed_urls: tuple[str, ...] = ()
    embed_receipt: bool = True
    root_path: str = ""
    drain_seconds: float = 600
    stall_seconds: float = 900

    def __post_init__(self) -> None:
        if self.api_key is not None:  # an unset shell variable must not leave the server open
            check_key(self.api_key)
        if not 0 < self.retention_hours <= 1e6:
            raise ServerError(f"--retention_hours must be above 0, and a million at most (got {self.retention_hours})")
        if not 0 <= self.drain_seconds <= 1e6:
            raise ServerError(f"--drain_seconds must be from 0 to a million (got {self.drain_seconds})")
        if not 1 <= self.stall_seconds <= 1e6:
            raise ServerError(f"--stall_seconds must be from 1 to a million (got {self.stall_seconds})")
        if self.allowed_paths and os.environ.get(DISALLOW_PATHS_VARIABLE) == "1":
            raise ServerError(f"{DISALLOW_PATHS_VARIABLE} is 1, which conflicts with --allow_path")
        for folder in self.allowed_paths:
            if not folder.is_dir():
                raise ServerError(f"--allow_path: there is no folder {folder.absolute()}")
        for url in self.allowed_urls:
            if not url.startswith(("http://", "https://")) or not urlsplit(url).hostname:
                raise ServerError(f"--allow_url must look like https://host/folder/ (got {quote(url)})")

    @property
    def retention_seconds(self) -> float:
        return 3600 * self.retention_hours

    def storage_folder(self) -> Path | None:
        """Return where jobs are kept, or None for a temporary folder.

        By default each port has a folder, so that the same command finds its jobs again. Port 0 has none.
        """
        if self.storage:
            return self.storage
        if self.port == 0:
            return None
        state_home = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state"
        parent = os.environ.get("TRTLLM_MEDIA_STORAGE_PATH") or Path(state_home, "visualgen")
        return Path(parent, f"port-{self.port}")


def check_references(request: BaseModel, settings: Settings) -> None:
    """Refuse a request that names a path or a URL outside the allow-lists, in any field and at any depth."""
    for location, reference in find_references(request):
        target = reference.content if isinstance(reference.content, str) else ""  # no list allows ""
        if reference.format == "path" and not is_allowed_path(target, settings.allowed_paths):
            rule = "no local paths without --allow_path"
            if settings.allowed_paths:
                rule = "only files in its --allow_path folders"
        elif reference.format == "url" and not is_allowed_url(target, settings.allowed_urls):
            rule = "no URLs without --allow_url"
            if settings.allowed_urls:
                rule = "only URLs under its --allow_url prefixes"
        else:
            continue
        name = printable(".".join(location)[:MAX_SHOWN_FIELD_LENGTH])  # the keys of extra_params are a user's text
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
            yield from find_references(child, (*location, str(key)))
    elif isinstance(value, list | tuple | set):
        for child in value:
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
