"""`vg.serve`: a server in a child process, for notebooks, scripts and tests."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import weakref
from pathlib import Path
from typing import Any, Self

from visualgen.client import Client
from visualgen.client.transport import check_key
from visualgen.config.args import ConfigLike, changed_keys
from visualgen.errors import ServerError
from visualgen.files import PathLike
from visualgen.guardrail.policy import Mode, make_policy
from visualgen.request.service import open_service

_running: set["Server"] = set()  # so that `vg.Client(vg.serve(...).url)` does not lose its server


def _end(process: subprocess.Popen[bytes], scratch: str) -> None:
    assert process.stdin
    process.stdin.close()
    process.terminate()
    try:
        process.wait(10)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
    shutil.rmtree(scratch, ignore_errors=True)  # whichever process lives longer removes it


class Server:
    """A running server. It stops with `stop`, at the end of a `with` block, or when this process ends."""

    def __init__(self, arguments: list[str], config: dict[str, Any], api_key: str | None) -> None:
        self.url = ""
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it has no name, and is read after the server stops)
        weakref.finalize(self, self._log.close)
        scratch = tempfile.mkdtemp(prefix="visualgen-")
        config_path = Path(scratch, "config.yaml")
        config_path.write_text(json.dumps(config, default=dict))
        # -P: a visualgen.py or a torch.py in the working directory must not shadow the real one.
        command = [
            sys.executable,
            "-P",
            "-m",
            "visualgen",
            "serve",
            "--tied_to_stdin",
            f"--visual_gen_args={config_path}",
            f"--delete_on_exit={scratch}",
            f"--storage={scratch}",  # a later --storage wins
        ]
        # A key on the command line would show in `ps`.
        environment = os.environ | ({"VISUALGEN_API_KEY": api_key} if api_key else {})
        # In its own session, interrupting a notebook cell does not stop it.
        self._process = subprocess.Popen(
            [*command, *arguments],
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            env=environment,
            start_new_session=True,
        )
        self._end = weakref.finalize(self, _end, self._process, scratch)
        _running.add(self)

    @property
    def logs(self) -> str:
        """All that the server has logged so far."""
        log = self._log.fileno()  # the server shares its position in the file, which pread leaves alone
        return os.pread(log, os.fstat(log).st_size, 0).decode(errors="replace")

    def stop(self) -> None:
        self._end()
        _running.discard(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"<visualgen server at {self.url}, {'stopped' if self._has_ended() else 'running'}>"

    def _has_ended(self) -> bool:
        return self._process.poll() is not None

    def _wait_until_ready(self, timeout: float | None) -> None:
        started = time.monotonic()
        while not (self.url and Client(self.url).health()):
            if self._has_ended():
                raise ServerError(f"the server stopped while starting. Its log ends:\n{self.logs[-2000:]}")
            if timeout is not None and time.monotonic() - started > timeout:
                raise ServerError(f"the server was not ready in {timeout:g} s. Its log ends:\n{self.logs[-2000:]}")
            time.sleep(0.05)
            if found := re.search(r"Listening on (\S+)\n", self.logs):
                self.url = found[1]


def serve(
    model: PathLike,
    *,
    config: ConfigLike = None,
    port: int = 0,
    api_key: str | None = None,
    storage: PathLike | None = None,
    embed_receipt: bool = True,
    device: str | None = None,
    guardrails: Mode = "on",
    blocklist: PathLike | None = None,
    guardrail_networks: bool = False,
    emulate: bool = False,
    timeout: float | None = None,
) -> Server:
    """Start a server on loopback, and return once it is ready. Port 0 takes a free one.

    `config` is a path, a dict or a VisualGenArgs; the other options are those of `VisualGen`. All
    are checked here first, so a mistake raises at once. Jobs outlive the server only in a `storage` folder.
    """
    if api_key is not None:
        check_key(api_key)
    service = open_service(model, config, device, make_policy(guardrails, blocklist, guardrail_networks))
    location = service.checkpoint.location
    options = {"port": port, "device": device, "guardrails": guardrails, "blocklist": blocklist, "storage": storage}
    flags = [f"--{name}={value}" for name, value in options.items() if value is not None]
    flags += ["--guardrail_networks"] * guardrail_networks + ["--emulate"] * emulate
    flags += ["--no_embed_receipt"] * (not embed_receipt)
    server = Server(
        [*flags, "--", model if isinstance(model, str) else str(location.folder)], changed_keys(service.args), api_key
    )
    try:
        server._wait_until_ready(timeout)
    except BaseException:
        server.stop()
        raise
    return server
