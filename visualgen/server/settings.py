"""A server's settings."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from visualgen.client.transport import check_key
from visualgen.errors import ServerError, quote
from visualgen.server.prefixes import normalise_prefix

DISALLOW_PATHS_VARIABLE = "TRTLLM_DISALLOW_LOCAL_MEDIA_PATH"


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
        try:
            object.__setattr__(self, "root_path", normalise_prefix(self.root_path))  # the class is frozen
        except ValueError as error:
            raise ServerError(f"--root_path {error}") from None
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
