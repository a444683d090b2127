"""`vg.serve`: a server in a child process, for notebooks, scripts and tests."""

import json
import os
import re
import shutil
import signal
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

STOP_TIMEOUT_SECONDS = 10
POLL_SECONDS = 0.05
SHOWN_LOG_CHARACTERS = 2000

_running: set["Server"] = set()  # so that `vg.Client(vg.serve(...).url)` does not lose its server


def _stop_process(process: subprocess.Popen[bytes], scratch: str) -> None:
    """Ask a server to stop at once, kill it if it does not, and remove its temporary folder."""
    assert process.stdin
    process.stdin.close()
    # A fork of this process may hold stdin open too. One signal would only drain, and two alike can merge.
    process.terminate()
    process.send_signal(signal.SIGINT)
    try:
        process.wait(STOP_TIMEOUT_SECONDS)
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
        command = [
            sys.executable,
            "-P",  # a visualgen.py or a torch.py in the working directory must not shadow the real one
            "-m",
            "visualgen",
            "serve",
            "--tied_to_stdin",
            f"--visual_gen_args={config_path}",
            f"--delete_on_exit={scratch}",
            f"--storage={scratch}",  # a later --storage wins
        ]
        environment = dict(os.environ)
        if api_key:
            environment["VISUALGEN_API_KEY"] = api_key  # on the command line it would show in `ps`
        # In its own session, interrupting a notebook cell does not stop it.
        self._process = subprocess.Popen(
            [*command, *arguments],
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            env=environment,
            start_new_session=True,
        )
        self._finalizer = weakref.finalize(self, _stop_process, self._process, scratch)
        _running.add(self)

    @property
    def logs(self) -> str:
        """All that the server has logged so far."""
        log = self._log.fileno()  # the server shares its position in the file, which pread leaves alone
        return os.pread(log, os.fstat(log).st_size, 0).decode(errors="replace")

    def stop(self) -> None:
        self._finalizer()
        _running.discard(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        state = "stopped" if self._has_ended() else "running"
        return f"<visualgen server at {self.url}, {state}>"

    def _has_ended(self) -> bool:
        return self._process.poll() is not None

    def _wait_until_ready(self, timeout: float | None) -> None:
        """Find the server's URL in its log, and wait until its model is loaded."""
        started = time.monotonic()
        while not (self.url and Client(self.url).health()):
            if self._has_ended():
                raise self._start_error("the server stopped while starting")
            if timeout is not None and time.monotonic() - started > timeout:
                raise self._start_error(f"the server was not ready in {timeout:g} s")
            time.sleep(POLL_SECONDS)
            listening = re.search(r"Listening on (?P<url>\S+)\n", self.logs)
            if listening:
                self.url = listening["url"]

    def _start_error(self, cause: str) -> ServerError:
        return ServerError(f"{cause}. Its log ends:\n{self.logs[-SHOWN_LOG_CHARACTERS:]}")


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
    dtype: str | None = None,
    fast: bool = False,
    timeout: float | None = None,
) -> Server:
    """Start a server on loopback, and return once it is ready. Port 0 takes a free one.

    `config` is a path, a dict or a VisualGenArgs; the other options are those of `VisualGen`. All
    are checked here first, so a mistake raises at once. Jobs outlive the server only in a `storage` folder.
    """
    if api_key is not None:
        check_key(api_key)
    policy = make_policy(guardrails, blocklist, guardrail_networks)
    service = open_service(model, config, device, policy, emulate, dtype=dtype, fast=fast)

    options = {
        "port": port,
        "device": device,
        "dtype": service.dtype,
        "guardrails": guardrails,
        "blocklist": blocklist,
        "storage": storage,
    }
    flags = [f"--{name}={value}" for name, value in options.items() if value is not None]
    if guardrail_networks:
        flags.append("--guardrail_networks")
    if emulate:
        flags.append("--emulate")
    if fast:
        flags.append("--fast")
    if not embed_receipt:
        flags.append("--no_embed_receipt")
    if not isinstance(model, str):  # as text, Path("pocket") would name the bundled model and not the folder
        model = str(service.checkpoint.location.folder)

    server = Server([*flags, "--", model], changed_keys(service.args), api_key)
    try:
        server._wait_until_ready(timeout)
    except BaseException:
        server.stop()
        raise
    return server
