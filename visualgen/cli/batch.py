"""`visualgen batch`."""

import contextlib
import signal
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from rich.progress import MofNCompleteColumn, TimeRemainingColumn

from visualgen.cli.common import progress_bar, refuse_beside_url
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


def batch(
    table: Annotated[Path, typer.Argument(help="CSV or JSON Lines: prompt, image, seed and any request field.")],
    out: Annotated[Path, typer.Option(help="The data set's folder. Run again with the same one to resume.")],
    urls: Annotated[list[str] | None, typer.Option("--url", help="A running server. Repeat it for several.")] = None,
    model: Annotated[str | None, typer.Option(help=f"Start a server: {MODEL_HELP} Default: pocket-4step.")] = None,
    format: Annotated[str, typer.Option(help="For rows that name none. png, jpeg and webp make stills.")] = "mp4",
    labels: Annotated[list[str] | None, typer.Option("--label", help="A column to copy into the manifest.")] = None,
    encoding: Annotated[str | None, typer.Option(help="The table's, such as cp1251 or shift_jis.")] = None,
    only_check: Annotated[bool, typer.Option("--check", help="Check the rows, and make nothing.")] = False,
    patience: Annotated[float, typer.Option(min=1, help="Seconds to wait while every server is down.")] = 900,
    timeout: Annotated[
        float | None, typer.Option(min=1, help="Seconds to wait for one row. Default: no limit.")
    ] = None,
    api_key: Annotated[str | None, typer.Option("--api_key", help="For --url. Default: VISUALGEN_API_KEY.")] = None,
    no_receipt: NoReceipt = False,
    config: Config = None,
    device: Device = None,
    dtype: Dtype = None,
    fast: Fast = False,
    emulate: Emulate = False,
    guardrails: Guardrails = "on",
    blocklist: Blocklist = None,
    networks: Networks = False,
) -> None:
    """Make a data set from a table of requests. Exits with 1 unless every row is done."""
    from visualgen.dataset.dataset import lock_folder
    from visualgen.dataset.dispatch import ChildEndpoint, Endpoint
    from visualgen.dataset.rows import read_rows
    from visualgen.dataset.run import BatchRun, own_server, running_servers
    from visualgen.dataset.table import read_table
    from visualgen.guardrail.policy import make_policy
    from visualgen.launch import serve
    from visualgen.media.formats import check_format
    from visualgen.request.service import open_service

    if urls:
        refuse_beside_url(
            model, config, device, dtype, fast, emulate, blocklist, networks, no_receipt, guardrails != "on"
        )
    model = model or "pocket-4step"

    start_server = partial(
        serve,
        model,
        config=config,
        api_key=api_key,
        embed_receipt=not no_receipt,
        device=device,
        guardrails=guardrails,
        blocklist=blocklist,
        guardrail_networks=networks,
        emulate=emulate,
        dtype=dtype,
        fast=fast,
    )
    table = table.expanduser().absolute()
    out = out.expanduser()
    parsed = read_table(table, encoding)
    unread_rows = read_rows(parsed, table.parent, check_format(format), labels or [])
    if urls:
        pool = running_servers([Endpoint(url, api_key, timeout) for url in urls])
    else:
        policy = make_policy(guardrails, blocklist, networks)
        service = open_service(model, config, device, policy, emulate, dtype=dtype, fast=fast)
        pool = own_server(service, partial(ChildEndpoint, start_server, api_key, timeout))
    with progress_bar() as bar:
        rows = list(bar.track(unread_rows, len(parsed.records), description="Reading"))

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a scheduler's notice ends the run as Ctrl-C does
    lock = contextlib.nullcontext() if only_check else lock_folder(out)
    with lock:
        bar = progress_bar(MofNCompleteColumn(), TimeRemainingColumn())
        run = BatchRun(rows, out, pool, bar)
        try:
            with bar:
                for warning in parsed.warnings:
                    run.say(f"Warning: {warning}")
                run.check()
                if not only_check:
                    run.make(patience)
        finally:
            typer.echo(run.summary())
            if run.pending() and not only_check:
                typer.echo("Run the same command again to go on.")
    if run.manifest.with_status("invalid", "blocked", "failed"):
        raise typer.Exit(1)
