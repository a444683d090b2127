"""`visualgen serve`."""

from typing import Annotated, Literal

import typer

from visualgen.cli.options import MODEL_HELP, Blocklist, Config, Device, Emulate, Guardrails, Networks
from visualgen.logs import log_to_stderr


def serve(
    model: Annotated[str, typer.Argument(help=MODEL_HELP)],
    config: Config = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    device: Device = None,
    emulate: Emulate = False,
    guardrails: Guardrails = "on",
    blocklist: Blocklist = None,
    networks: Networks = False,
    log_level: Annotated[Literal["debug", "info", "warning", "error"], typer.Option("--log_level")] = "info",
    # trtllm-serve needs this to pick VisualGen over its LLM server; here there is nothing else to pick.
    enable_visual_gen: Annotated[bool, typer.Option("--enable_visual_gen", hidden=True)] = False,
    tied_to_stdin: Annotated[bool, typer.Option("--tied_to_stdin", hidden=True)] = False,
) -> None:
    """Serve a model over trtllm-serve's HTTP API."""
    from visualgen.guardrail.policy import make_policy
    from visualgen.request.service import open_service
    from visualgen.server.run import run_server

    log_to_stderr(log_level.upper())
    service = open_service(model, config, device, make_policy(guardrails, blocklist, networks), emulate)
    run_server(service, host, port, tied_to_stdin=tied_to_stdin)
