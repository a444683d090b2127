"""How a server is reached, what it may read, and what it keeps."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from visualgen.client.transport import check_key
from visualgen.errors import ServerError, quote

NO_PATHS = "TRTLLM_DISALLOW_LOCAL_MEDIA_PATH"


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

    def __post_init__(self) -> None:
        if self.api_key is not None:  # an unset shell variable must not leave the server open
            check_key(self.api_key)
        if not 0 < self.retention_hours <= 1e6:
            raise ServerError(f"--retention_hours must be above 0, and a million at most (got {self.retention_hours})")
        if self.allowed_paths and os.environ.get(NO_PATHS) == "1":
            raise ServerError(f"{NO_PATHS} is 1, which conflicts with --allow_path")
        for folder in self.allowed_paths:
            if not folder.is_dir():
                raise ServerError(f"--allow_path: there is no folder {folder.absolute()}")
        for url in self.allowed_urls:
            if not url.startswith(("http://", "https://")) or not urlsplit(url).hostname:
                raise ServerError(f"--allow_url must look like https://host/folder/ (got {quote(url)})")

    def storage_folder(self) -> Path | None:
        """By default one for each port, so that the same command finds its jobs again. A free port has none."""
        if self.storage or not self.port:
            return self.storage
        state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "visualgen")
        return Path(os.environ.get("TRTLLM_MEDIA_STORAGE_PATH") or state, f"port-{self.port}")
