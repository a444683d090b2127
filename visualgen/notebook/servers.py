"""The kernel's one server, which a cell may ask for again and again."""

import hashlib
import os
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from visualgen.checkpoint.locate import BUNDLED
from visualgen.checkpoint.reader import open_checkpoint
from visualgen.client import Client
from visualgen.config.args import ConfigLike, changed_keys, load_config
from visualgen.files import MAX_TEXT_BYTES, PathLike
from visualgen.launch import serve
from visualgen.notebook.choice import find_replacement
from visualgen.notebook.samples import sample


def key_headers(api_key: str | None) -> dict[str, str]:
    key = api_key or os.environ.get("VISUALGEN_API_KEY")
    return {"Authorization": f"Bearer {key}"} if key else {}


def stamp_files(path: PathLike | None) -> dict[Path, object]:
    """A value that changes when this file, or a file in this folder, does. Large files go by their date."""
    if path is None:
        return {}
    top = Path(path).expanduser().absolute()
    stamps: dict[Path, object] = {}
    for file in filter(Path.is_file, [top, *top.rglob("*")]):
        status = file.stat()
        if status.st_size > MAX_TEXT_BYTES:
            stamps[file] = (status.st_size, status.st_mtime_ns)
        else:
            stamps[file] = hashlib.sha256(file.read_bytes()).digest()
    return stamps


def describe_setup(model: PathLike, config: ConfigLike, options: dict[str, Any]) -> dict[str, Any]:
    """All that a server reads as it starts. It raises for a wrong model or config."""
    args = load_config(config)
    if "compilation_config" not in changed_keys(args):
        # The default warm-up is a whole clip of the default size, which this notebook may never ask for.
        args.compilation_config.skip_warmup = True
    adapter = args.runtime_lora_config
    return {
        "model": model,
        "model's files": stamp_files(open_checkpoint(model, args.revision).location.folder),
        "config": args,
        "adapter": stamp_files(adapter.path if adapter else None),
        "word lists": stamp_files(options.get("blocklist")),
        "options": options,
        "variables": {name: value for name, value in os.environ.items() if name.startswith(("VISUALGEN_", "TRTLLM_"))},
    }


class OwnServer:
    """A server that this kernel started. It stops when the kernel does."""

    def __init__(self, setup: dict[str, Any]) -> None:
        self.setup = setup
        self._server = serve(setup["model"], config=setup["config"], **setup["options"])
        self.url = self._server.url
        self.headers = key_headers(setup["options"].get("api_key"))

    @property
    def logs(self) -> str:
        return self._server.logs

    def stop(self) -> None:
        self._server.stop()

    def restart(self) -> None:
        """Stop it, and start it again at the same URL."""
        self.stop()
        options = self.setup["options"] | {"port": urlsplit(self.url).port}
        self._server = serve(self.setup["model"], config=self.setup["config"], **options)

    def __repr__(self) -> str:
        return repr(self._server)


class OtherServer:
    """A server that someone else started, with the same attributes. It is never stopped from here."""

    def __init__(self, url: str, api_key: str | None) -> None:
        self.url = Client(url).url
        self.headers = key_headers(api_key)
        self.logs = f"The log of {self.url} is wherever that server was started."

    def stop(self) -> None:
        print(f"This notebook did not start {self.url}, so it leaves that server running.")

    restart = stop

    def __repr__(self) -> str:
        return f"<server at {self.url}, started elsewhere>"


_own: OwnServer | None = None


def stop_own_server() -> None:
    global _own
    if _own:
        _own.stop()
    _own = None


def start_server(
    model: PathLike, *, url: str | None = "", task: str = "", config: ConfigLike = None, **options: Any
) -> OwnServer | OtherServer:
    """`vg.serve` for a cell that may run many times. With a `url`, it uses that server and starts none.

    The kernel has one server. It is kept if nothing that it read has changed, and is otherwise replaced.
    It warms up only if the config has a `compilation_config`.
    """
    global _own
    if setting := find_replacement(model, url or "", task, ("URL", "MODEL")):
        if setting.variable.startswith("VISUALGEN_URL"):
            url = setting.value
        else:
            model = setting.value
            if model not in BUNDLED and config == sample("configs/int8-attention.yaml"):
                print("It runs without the sample config: `visualgen tune` can choose its attention recipe.")
                config = None
    if url:
        other = OtherServer(url, options.get("api_key"))
        if not _own or urlsplit(_own.url).port != urlsplit(other.url).port:  # or it may be that very server
            stop_own_server()
        print(f"Using the server at {other.url}, with the model and the settings that it was started with.")
        return other

    setup = describe_setup(model, config or None, options)  # first, so that a typing mistake does not cost a server
    if _own and _own.setup == setup and Client(_own.url).health():
        return _own
    stop_own_server()
    _own = OwnServer(setup)
    return _own
