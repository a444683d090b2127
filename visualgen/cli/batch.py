"""`visualgen batch`."""

import contextlib
import signal
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from visualgen.cli.common import refuse_beside_url, say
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
from visualgen.errors import RequestError

MAX_LIST_BYTES = 64 << 20


def review_option(help: str, *names: str, **options: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Scoring and rejecting", **options)


def cluster_option(help: str, *names: str, **options: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Several machines", **options)


Scorers = Annotated[
    list[str] | None,
    review_option("motion, likeness, duplicates, objects:label=COLUMN, edges, judge, or FILE.py:FUNCTION.", "--score"),
]
Afresh = Annotated[bool, review_option("Compute the scores again, though they are cached.", "--score_afresh")]
RejectIf = Annotated[list[str] | None, review_option("A threshold, such as 'match < 1'. Repeat it.", "--reject_if")]
Reject = Annotated[list[str] | None, review_option("A row's id, or a result's file. Repeat it.", "--reject")]
RejectList = Annotated[Path | None, review_option("A file of those, as the review page downloads.", "--reject_list")]
Retries = Annotated[int, review_option("How many times a rejected row is made again, with a new seed.", min=0)]
Prune = Annotated[bool, review_option("At the end, delete the files of rejected and retired results.", "--prune")]
Urls = Annotated[list[str] | None, cluster_option("A running server. Repeat it for several.", "--url")]
Ray = Annotated[str | None, cluster_option("Make the rows on this Ray cluster, or on 'auto'.", metavar="ADDRESS")]
Actors = Annotated[int | None, cluster_option("How many hold a model on Ray. Default: as many as fit.", min=1)]
ShardFlag = Annotated[str | None, cluster_option("Make one part of the table, for a job array.", metavar="I/N")]


def read_names(path: Path) -> list[str]:
    """Read a list of ids or files, one on a line."""
    from visualgen.files import decode, read_bytes

    try:
        lines = decode(read_bytes(path, MAX_LIST_BYTES)).splitlines()
    except ValueError as error:
        raise RequestError(f"--reject_list: {error}") from None
    return [line.strip() for line in lines if line.strip()]


def batch(
    out: Annotated[Path, typer.Option(help="The data set's folder. Run again with the same one to resume.")],
    table: Annotated[
        Path | None, typer.Argument(help="CSV or JSON Lines of requests. Leave it out to work on a finished set.")
    ] = None,
    model: Annotated[str | None, typer.Option(help=f"Start a server: {MODEL_HELP} Default: pocket-4step.")] = None,
    format: Annotated[str, typer.Option(help="For rows that name none. png, jpeg and webp make stills.")] = "mp4",
    labels: Annotated[list[str] | None, typer.Option("--label", help="A column to copy into the manifest.")] = None,
    encoding: Annotated[str | None, typer.Option(help="The table's, such as cp1251 or shift_jis.")] = None,
    only_check: Annotated[bool, typer.Option("--check", help="Check the rows, and make nothing.")] = False,
    scorers: Scorers = None,
    afresh: Afresh = False,
    reject_if: RejectIf = None,
    reject: Reject = None,
    reject_list: RejectList = None,
    retries: Retries = 2,
    prune: Prune = False,
    urls: Urls = None,
    ray: Ray = None,
    actors: Actors = None,
    shard: ShardFlag = None,
    patience: Annotated[
        float, typer.Option(min=1, help="Seconds to wait if every server goes down after the start.")
    ] = 900,
    timeout: Annotated[
        float | None, typer.Option(min=1, help="Seconds to wait for one row. Default: no limit.")
    ] = None,
    api_key: Annotated[str | None, typer.Option("--api_key", help="For --url. Default: VISUALGEN_API_KEY.")] = None,
    allow_config_change: Annotated[
        bool, typer.Option("--allow_config_change", help="Go on with another config than the set's, and record that.")
    ] = False,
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
    """Make a data set from a table of requests, score it, and make rejected rows again. Exits with 1 for a bad row."""
    from visualgen.dataset import pruning
    from visualgen.dataset.api import BY_NAME, DataSet, load_rows
    from visualgen.dataset.pools import PoolSettings
    from visualgen.dataset.rejecting import find_named, parse_thresholds
    from visualgen.dataset.scorer_names import read_scorers
    from visualgen.dataset.shards import parse_shard
    from visualgen.dataset.stored import PAGE

    if urls:
        refuse_beside_url(
            model, config, device, dtype, fast, emulate, blocklist, networks, no_receipt, guardrails != "on"
        )
    if only_check and table is None:
        raise typer.BadParameter("--check needs the table")
    if afresh and not scorers:
        raise typer.BadParameter("--score_afresh needs a --score")
    serve_options = {
        "config": config,
        "device": device,
        "dtype": dtype,
        "fast": fast,
        "emulate": emulate,
        "guardrails": guardrails,
        "blocklist": blocklist,
        "guardrail_networks": networks,
        "embed_receipt": not no_receipt,
    }
    settings = PoolSettings(
        model=model,
        serve_options=serve_options,
        urls=urls or [],
        ray=ray,
        actors=actors,
        api_key=api_key,
        timeout=timeout,
        patience=patience,
        allow_config_change=allow_config_change,
    )
    thresholds = parse_thresholds(reject_if)
    data = DataSet(out, settings, read_scorers(scorers or []), thresholds, retries)
    names = [*(reject or []), *(read_names(reject_list) if reject_list else [])]
    part = None if shard is None else parse_shard(shard)

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a scheduler's notice ends the run as Ctrl-C does
    with contextlib.ExitStack() as stack:
        keep_in = Path(stack.enter_context(tempfile.TemporaryDirectory())) if only_check else data.folder
        rows = load_rows(table, keep_in, format, labels or [], encoding, part)
        run = stack.enter_context(data._open_run(rows, part, afresh=afresh, only_to_check=only_check))
        reasons = find_named(run.manifest, names, BY_NAME)
        has_ended = False
        try:
            if not only_check:
                with run.writing():
                    run.reject(reasons, retries)
                    run.make(thresholds, retries)
                    if prune:
                        pruning.prune(run.manifest)
            has_ended = True
        finally:
            say(run.manifest.summary())
            if not only_check:
                say(f"Review them in {data.folder / PAGE}")
            if not has_ended:
                typer.echo(f"Run the same command again{', without what it rejects by id,' if names else ''} to go on.")
    has_bad_rows = table is not None and run.manifest.with_status("invalid", "blocked", "failed")
    if has_bad_rows or run.has_failures:
        raise typer.Exit(1)
