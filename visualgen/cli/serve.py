"""`visualgen serve`."""

import atexit
import logging
import os
import shutil
from pathlib import Path
from typing import Annotated, Literal

import typer

from visualgen.cli.options import (
    MODEL_HELP,
    Blocklist,
    Config,
    Device,
    Dtype,
    Emulate,
    Fast,
    Guardrails,
    Networks,
    NoReceipt,
)
from visualgen.errors import VisualGenError
from visualgen.logs import LogFormat, log_to_stderr


def serve(
    model: Annotated[str, typer.Argument(help=MODEL_HELP)],
    config: Config = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option("--api_key", help="All but the probes and pages need it. Default: VISUALGEN_API_KEY.")
    ] = None,
    storage: Annotated[
        Path | None, typer.Option(help="Where jobs and results are kept. Default: ~/.local/state/visualgen/port-PORT.")
    ] = None,
    retention: Annotated[float, typer.Option("--retention_hours", help="How long finished results are kept.")] = 168,
    max_queue: Annotated[int, typer.Option("--max_queue", min=1, help="Unfinished requests and jobs; then 429.")] = 256,
    paths: Annotated[
        list[Path] | None, typer.Option("--allow_path", help="Allow path replies, and references in this folder.")
    ] = None,
    urls: Annotated[list[str] | None, typer.Option("--allow_url", help="Allow references under this URL.")] = None,
    root_path: Annotated[
        str, typer.Option("--root_path", help="The path at which a reverse proxy shows the server, such as /video.")
    ] = "",
    drain_seconds: Annotated[
        float, typer.Option("--drain_seconds", help="How long requests may take to finish after SIGTERM or Ctrl-C.")
    ] = 600,
    stall_seconds: Annotated[
        float, typer.Option("--stall_seconds", help="Replace a worker that makes no progress for this long.")
    ] = 900,
    no_receipt: NoReceipt = False,
    device: Device = None,
    dtype: Dtype = None,
    fast: Fast = False,
    emulate: Emulate = False,
    guardrails: Guardrails = "on",
    blocklist: Blocklist = None,
    networks: Networks = False,
    log_level: Annotated[Literal["debug", "info", "warning", "error"], typer.Option("--log_level")] = "info",
    log_format: Annotated[LogFormat, typer.Option("--log_format", help="With json, each line is an object.")] = "text",
    # trtllm-serve needs this to pick VisualGen over its LLM server; here there is nothing else to pick.
    enable_visual_gen: Annotated[bool, typer.Option("--enable_visual_gen", hidden=True)] = False,
    tied_to_stdin: Annotated[bool, typer.Option("--tied_to_stdin", hidden=True)] = False,
    # vg.serve's temporary folder, which would stay for good if that process were killed.
    scratch: Annotated[Path | None, typer.Option("--delete_on_exit", hidden=True)] = None,
) -> None:
    """Serve a model over trtllm-serve's HTTP API."""
    from visualgen.guardrail.policy import make_policy
    from visualgen.request.service import open_service
    from visualgen.server.run import run_server
    from visualgen.server.settings import Settings

    if scratch:
        atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    log_to_stderr(log_level.upper(), log_format)
    if api_key is None:
        api_key = os.environ.get("VISUALGEN_API_KEY")
    settings = Settings(
        host=host,
        port=port,
        api_key=api_key,
        storage=storage,
        retention_hours=retention,
        max_queue=max_queue,
        allowed_paths=tuple(paths or ()),
        allowed_urls=tuple(urls or ()),
        embed_receipt=not no_receipt,
        root_path=root_path,
        drain_seconds=drain_seconds,
        stall_seconds=stall_seconds,
    )
    policy = make_policy(guardrails, blocklist, networks)
    service = open_service(model, config, device, policy, emulate, dtype=dtype, fast=fast)
    if service.torchrun_rank not in (None, 0):  # rank 0 serves; this one only works for it
        from visualgen.engine.start import follow_server

        follow_server(service)
    try:
        run_server(service, settings, tied_to_stdin=tied_to_stdin)
    except VisualGenError as error:
        if log_format != "json":
            raise
        logging.getLogger(__name__).error("%s", error)
        raise typer.Exit(1) from None
