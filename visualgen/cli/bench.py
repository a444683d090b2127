"""`visualgen bench`."""

import json
import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from visualgen.cli.common import progress_bar, prompt_from
from visualgen.cli.options import Device, Json, NumFrames, Size, parse_size


def kernel_table(rows: list[dict[str, Any]]) -> Iterator[str]:
    yield "tokens  head size   SDPA ms   INT8 ms  speed-up   cosine  relative L1"
    line = (
        "{tokens:6}  {head_size:9}  {sdpa_ms:8.1f}  {int8_ms:8.1f}  {speed_up:7.2f}x  {cosine:.5f}  {relative_l1:11.2%}"
    )
    yield from map(line.format_map, rows)


def ladder_table(rungs: list[dict[str, Any]]) -> Iterator[str]:
    yield f"{'seconds':18}  prompt  denoise   decode  speed-up  {'its range':12}  against stock"
    for rung in rungs:
        stages = "{read_prompt:8.2f}{denoise:9.2f}{decode:9.2f}".format_map(rung["seconds"])
        quality = "{psnr:.1f} dB, {largest_difference} levels at most".format_map(rung) if rung["psnr"] else "the same"
        spread = f"{min(rung['speed_ups']):.2f}-{max(rung['speed_ups']):.2f}"
        yield f"{rung['name']:18}{stages}{rung['speed_up']:9.2f}x  {spread:12}  {quality}"
    rounds = len(rungs[0]["speed_ups"])
    yield f"Medians of {rounds} round(s). The speed-up is of the prompt and denoising together, without decoding."


@contextmanager
def quiet_guardrail() -> Iterator[None]:
    """The ladder keeps no picture, so it runs without the guardrail and needs no warning of that."""
    logger = logging.getLogger("visualgen.guardrail")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def run_ladder(
    model: str | None, prompt: str | None, shape: dict[str, Any], device: str | None, compile: bool, rounds: int
) -> dict[str, Any]:
    """The ladder's part of the report."""
    from visualgen.bench import ladder
    from visualgen.request.params import VisualGenParams

    params = VisualGenParams.model_validate(({} if model else ladder.SHAPE) | shape | {"seed": 0})
    text = prompt_from(prompt) if prompt else "a red car drives right at sunset" if model else ladder.PROMPT
    with tempfile.TemporaryDirectory(prefix="visualgen-") as folder, quiet_guardrail(), progress_bar() as bar:
        task = bar.add_task("Loading and timing", total=None)
        model = model or str(ladder.save_default_model(Path(folder)))
        prepared = ladder.prepare(model, text, params, device, compile)
        bar.update(task, total=rounds * len(prepared.loaders))
        rungs = ladder.climb(prepared, rounds, lambda: bar.advance(task))
    return {"ladder": [asdict(rung) for rung in rungs], "ladder_in_turns": prepared.in_turns}


def bench(
    only: Annotated[Literal["kernel", "ladder"] | None, typer.Option(help="Default: both.")] = None,
    tokens: Annotated[list[int] | None, typer.Option(min=1, help="Kernel: repeat it. Default: 256 to 8,192.")] = None,
    head_size: Annotated[
        list[int] | None, typer.Option("--head_size", min=1, max=256, help="Kernel. Default: 64 and 128.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="Ladder: a Cosmos3 model. Default: random, 1,024 wide.")] = None,
    prompt: Annotated[str | None, typer.Option(help="Ladder: text, or a file that holds it.")] = None,
    size: Size = None,
    num_frames: NumFrames = None,
    compile: Annotated[bool, typer.Option("--compile", help="Ladder: add a rung with torch.compile.")] = False,
    device: Device = None,
    threads: Annotated[int | None, typer.Option(min=1, help="For all sides. Default: torch's.")] = None,
    repeats: Annotated[int | None, typer.Option(min=1, help="Default: 9 for the kernel, 3 for the ladder.")] = None,
    as_json: Json = False,
) -> None:
    """Time the INT8 kernel against SDPA, and whole requests against stock diffusers. Use an idle machine."""
    for_ladder = model or prompt or size or num_frames or compile or device
    if (only == "kernel" and for_ladder) or (only == "ladder" and (tokens or head_size)):
        raise typer.BadParameter(f"--only {only} leaves out the part that another flag is for")
    shape = parse_size(size) | ({"num_frames": num_frames} if num_frames else {})
    os.environ |= {"TQDM_DISABLE": "1", "DIFFUSERS_VERBOSITY": "error"}  # stock diffusers would write over our bar
    import torch

    from visualgen.bench.kernel import HEADS, KV_HEADS, describe_machine, measure

    torch.set_num_threads(threads or torch.get_num_threads())
    report: dict[str, Any] = {"machine": describe_machine()}
    say = (lambda text: None) if as_json else typer.echo
    say("{kernel} on {cpu}, {threads} thread(s), torch {torch}".format_map(report["machine"]))
    if only != "ladder":
        shapes = [(n, each) for each in head_size or (64, 128) for n in tokens or (256, 1024, 4096, 8192)]
        report["attention"] = [asdict(measure(*each, repeats or 9)) for each in shapes]
        say("\n".join([f"\nAttention, with {HEADS} heads and {KV_HEADS} KV heads", *kernel_table(report["attention"])]))
    if only != "kernel":
        report |= run_ladder(model, prompt, shape, device, compile, repeats or 3)
        say("\n".join([f"\nOne clip from {model or 'a random model'}", *ladder_table(report["ladder"])]))
        if not report["ladder_in_turns"]:
            say("The rungs do not fit in memory together, so each was loaded and timed alone.")
    if as_json:
        typer.echo(json.dumps(report, indent=2))
