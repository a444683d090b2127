"""`visualgen bench`."""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from visualgen.cli.options import Json


def bench(
    tokens: Annotated[
        list[int] | None, typer.Option(min=1, help="Repeat it for several. Default: 256 to 8,192.")
    ] = None,
    head_size: Annotated[
        list[int] | None, typer.Option("--head_size", min=1, max=256, help="Default: 64 and 128.")
    ] = None,
    threads: Annotated[int | None, typer.Option(min=1, help="For both sides. Default: torch's.")] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Timed pairs per row.")] = 9,
    as_json: Json = False,
) -> None:
    """Time the INT8 attention kernel against float32 SDPA, quantization included. Use an idle machine."""
    import torch

    from visualgen.bench import HEADS, KV_HEADS, describe_machine, measure

    torch.set_num_threads(threads or torch.get_num_threads())
    machine = describe_machine()
    rows = (
        measure(length, size, repeats)
        for size in head_size or (64, 128)
        for length in tokens or (256, 1024, 4096, 8192)
    )
    if as_json:
        typer.echo(json.dumps({"machine": machine, "attention": [asdict(row) for row in rows]}, indent=2))
        return
    typer.echo(
        "{kernel} on {cpu}, {threads} thread(s), torch {torch}".format_map(machine)
        + f"; {HEADS} heads, {KV_HEADS} KV heads"
    )
    typer.echo("tokens  head size   SDPA ms   INT8 ms  speed-up   cosine  relative L1")
    for row in rows:
        typer.echo(
            f"{row.tokens:6}  {row.head_size:9}  {row.sdpa_ms:8.1f}  {row.int8_ms:8.1f}  {row.speed_up:7.2f}x  "
            f"{row.cosine:.5f}  {row.relative_l1:11.2%}"
        )
