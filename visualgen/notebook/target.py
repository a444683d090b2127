"""What readers' copies of release 1's notebooks import. Today's use `sample` and `start_server`."""

import os
from pathlib import Path
from typing import Any

from visualgen.errors import VisualGenError
from visualgen.launch import Server, serve
from visualgen.notebook.servers import key_headers


def find_repository() -> Path:
    """The clone that holds the working directory, or else the one that visualgen is installed from."""
    for folder in (Path.cwd(), *Path.cwd().parents, Path(__file__).parents[2]):
        if (folder / "assets/prompts").is_dir() and (folder / "cookbooks").is_dir():
            return folder
    raise VisualGenError("the notebooks need the assets/ and configs/ folders: run them inside a clone of visualgen")


class Target:
    """pocket-4step, unless VISUALGEN_URL or VISUALGEN_MODEL says otherwise. Their `task` forms (_T2I, _I2V) win."""

    def __init__(self, task: str) -> None:
        self.url, self.model = "", "pocket-4step"
        for suffix in (f"_{task}", ""):
            url, model = (os.environ.get(f"VISUALGEN_{name}{suffix}") for name in ("URL", "MODEL"))
            if url or model:
                self.url, self.model = (url or "").rstrip("/").removesuffix("/v1"), model or self.model
                break
        self.pocket = not self.url and self.model == "pocket-4step"
        self.headers = key_headers(None)
        # Any other model stays dense: its recipe is for `visualgen tune` to choose.
        self.config = find_repository() / "configs/int8-attention.yaml" if self.pocket else None
        self._server: Server | None = None

    def start(self, **options: Any) -> str:
        """The server's URL, after starting one if none was given."""
        if not self.url:
            self._server = serve(self.model, config=self.config, **options)
            self.url = self._server.url
        return self.url

    def stop(self) -> None:
        if self._server:
            self._server.stop()
            self.url, self._server = "", None
