"""Chooses the model or server that a notebook uses, and keeps the kernel's one server.

A notebook's first cell names a model or a URL. The VISUALGEN_MODEL and VISUALGEN_URL variables may take the place of a
bundled model, so that the same notebook runs elsewhere with no edit.
"""

import hashlib
import os
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from visualgen.checkpoint.locate import BUNDLED
from visualgen.checkpoint.reader import open_checkpoint
from visualgen.client import Client
from visualgen.client.addresses import exempt_from_proxy
from visualgen.config.args import ConfigLike, changed_keys, load_config
from visualgen.files import MAX_TEXT_BYTES, PathLike
from visualgen.launch import Server, serve
from visualgen.notebook.samples import find_repository, sample


class EnvironmentVariable(NamedTuple):
    name: str
    value: str


def find_variable(task: str, kinds: tuple[str, ...]) -> EnvironmentVariable | None:
    """Find the first VISUALGEN_<kind> that is set. A task's own form, such as VISUALGEN_MODEL_T2I, comes first."""
    suffixes = [f"_{task}", ""] if task else [""]
    for suffix in suffixes:
        for kind in kinds:
            name = f"VISUALGEN_{kind}{suffix}"
            if os.environ.get(name):
                return EnvironmentVariable(name, os.environ[name])
    return None


def find_replacement(model: PathLike, url: str, task: str, kinds: tuple[str, ...]) -> EnvironmentVariable | None:
    """Find the variable that takes the place of a bundled model, and print which of the two is used.

    A URL, or a model that is not bundled, is the reader's own edit, and no variable replaces it.
    """
    variable = find_variable(task, kinds)
    named = url or model
    if variable is None or variable.value == named:
        return None
    if url or model not in BUNDLED:
        print(f"{variable.name} is set, but this notebook names {named}, and that wins.")
        return None
    print(f"{variable.name} is set, so {variable.value} takes the place of {model}.")
    return variable


def choose_model(model: PathLike, *, task: str = "") -> PathLike:
    """Choose the model to open in this process: `model`, unless it is bundled and VISUALGEN_MODEL names another."""
    variable = find_replacement(model, "", task, ("MODEL",))
    return variable.value if variable else model


def key_headers(api_key: str | None) -> dict[str, str]:
    key = api_key or os.environ.get("VISUALGEN_API_KEY")
    return {"Authorization": f"Bearer {key}"} if key else {}


def stamp_files(path: PathLike | None) -> dict[Path, object]:
    """Fingerprint a file, or each file in a folder, so that an edit shows. Large files go by size and date."""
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
    """Gather all that a server reads as it starts, to compare with the last call. A wrong model or config raises."""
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


class KernelServer:
    """A server that this kernel started. It stops when the kernel does."""

    def __init__(self, setup: dict[str, Any]) -> None:
        self.setup = setup
        self._server = serve(setup["model"], config=setup["config"], **setup["options"])
        self.url = self._server.url
        exempt_from_proxy(self.url)  # cells call `requests` on it, with the key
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


class ExternalServer:
    """A server that someone else started, with the attributes of KernelServer. It is never stopped from here."""

    def __init__(self, url: str, api_key: str | None) -> None:
        self.url = Client(url).url
        exempt_from_proxy(self.url)
        self.headers = key_headers(api_key)
        self.logs = f"The log of {self.url} is wherever that server was started."

    def stop(self) -> None:
        print(f"This notebook did not start {self.url}, so it leaves that server running.")

    restart = stop

    def __repr__(self) -> str:
        return f"<server at {self.url}, started elsewhere>"


_kernel_server: KernelServer | None = None


def stop_kernel_server() -> None:
    global _kernel_server
    if _kernel_server:
        _kernel_server.stop()
    _kernel_server = None


def start_server(
    model: PathLike, *, url: str | None = "", task: str = "", config: ConfigLike = None, **options: Any
) -> KernelServer | ExternalServer:
    """Start a server as `vg.serve` does, from a cell that may run many times. With a `url`, use that one instead.

    The kernel has one server. It is kept if nothing that it read has changed, and is otherwise replaced.
    It warms up only if the config has a `compilation_config`.
    """
    global _kernel_server
    variable = find_replacement(model, url or "", task, ("URL", "MODEL"))
    if variable and variable.name.startswith("VISUALGEN_URL"):
        url = variable.value
    elif variable:
        model = variable.value
        if model not in BUNDLED and config == sample("configs/int8-attention.yaml"):
            print("It runs without the sample config: `visualgen tune` can choose its attention recipe.")
            config = None

    if url:
        external = ExternalServer(url, options.get("api_key"))
        # On the same port, the URL may name the kernel's own server.
        if _kernel_server and urlsplit(_kernel_server.url).port != urlsplit(external.url).port:
            stop_kernel_server()
        print(f"Using the server at {external.url}, with the model and the settings that it was started with.")
        return external

    setup = describe_setup(model, config or None, options)  # first, so that a typing mistake does not cost a server
    if _kernel_server and _kernel_server.setup == setup and Client(_kernel_server.url).health():
        return _kernel_server
    stop_kernel_server()
    _kernel_server = KernelServer(setup)
    return _kernel_server


class Target:
    """The server of release 1's notebooks, which readers' copies still import. Today's call `start_server`.

    It runs pocket-4step, unless VISUALGEN_URL or VISUALGEN_MODEL says otherwise. Their `task` forms (_T2I, _I2V) win.
    """

    def __init__(self, task: str) -> None:
        self.url = ""
        self.model = "pocket-4step"
        for suffix in (f"_{task}", ""):
            url = os.environ.get(f"VISUALGEN_URL{suffix}", "")
            model = os.environ.get(f"VISUALGEN_MODEL{suffix}", "")
            if url:
                self.url = url.rstrip("/").removesuffix("/v1")
            if model:
                self.model = model
            if url or model:
                break
        self.pocket = not self.url and self.model == "pocket-4step"
        self.headers = key_headers(None)
        # Any other model stays dense: its recipe is for `visualgen tune` to choose.
        self.config = find_repository() / "configs/int8-attention.yaml" if self.pocket else None
        self._server: Server | None = None

    def start(self, **options: Any) -> str:
        """Start a server, unless a URL was given, and return the URL."""
        if not self.url:
            self._server = serve(self.model, config=self.config, **options)
            self.url = self._server.url
        exempt_from_proxy(self.url)
        return self.url

    def stop(self) -> None:
        if self._server:
            self._server.stop()
            self._server = None
            self.url = ""
