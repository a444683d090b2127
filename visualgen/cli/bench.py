"""`visualgen bench`."""

import json
import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from visualgen.cli.common import progress_bar, prompt_from
from visualgen.cli.options import Device, Json, NumFrames, Size, parse_size

if TYPE_CHECKING:
    from visualgen.bench.kernel import KernelResult
    from visualgen.bench.ladder import RungResult

DEFAULT_TOKENS = (256, 1024, 4096, 8192)
DEFAULT_HEAD_SIZES = (64, 128)
KERNEL_ROUNDS = 9
LADDER_ROUNDS = 3
SHORT_PROMPT = "a red car drives right at sunset"  # for a model of the user's


def kernel_table(rows: list["KernelResult"]) -> Iterator[str]:
    yield "tokens  head size   SDPA ms   INT8 ms  speed-up   cosine  relative L1"
    for row in rows:
        speed = f"{row.sdpa_ms:8.1f}  {row.int8_ms:8.1f}  {row.speed_up:7.2f}x"
        yield f"{row.tokens:6}  {row.head_size:9}  {speed}  {row.cosine:.5f}  {row.relative_l1:11.2%}"


def ladder_table(rungs: list["RungResult"], in_turns: bool) -> Iterator[str]:
    yield f"{'seconds':18}  prompt  denoise   decode  speed-up  {'its range':12}  against stock"
    for rung in rungs:
        stages = "{read_prompt:8.2f}{denoise:9.2f}{decode:9.2f}".format_map(rung.seconds)
        spread = f"{min(rung.speed_ups):.2f}-{max(rung.speed_ups):.2f}"
        quality = "the same"
        if rung.psnr is not None:
            quality = f"{rung.psnr:.1f} dB, {rung.largest_difference} levels at most"
        yield f"{rung.name:18}{stages}{rung.speed_up:9.2f}x  {spread:12}  {quality}"
    rounds = len(rungs[0].speed_ups)
    yield f"Medians of {rounds} round(s). The speed-up is of the prompt and denoising together, without decoding."
    if not in_turns:
        yield "The rungs do not fit in memory together, so each was loaded and timed alone."


def run_ladder(
    model: str | None, prompt: str | None, shape: dict[str, Any], device: str | None, compile: bool, rounds: int
) -> tuple[list["RungResult"], bool]:
    """Time the ladder under a progress bar. Also returns whether its rungs took turns."""
    from visualgen.bench import ladder
    from visualgen.request.params import VisualGenParams

    if prompt:
        text = prompt_from(prompt)
    elif model:
        text = SHORT_PROMPT
    else:
        text = ladder.PROMPT
    if not model:
        shape = ladder.SHAPE | shape
    params = VisualGenParams.model_validate(shape | {"seed": 0})

    with tempfile.TemporaryDirectory(prefix="visualgen-") as folder, progress_bar() as bar:
        task = bar.add_task("Loading and timing", total=None)
        model = model or str(ladder.save_default_model(Path(folder)))
        prepared = ladder.prepare(model, text, params, device, compile)
        bar.update(task, total=rounds * len(prepared.loaders))
        rungs = ladder.time_rungs(prepared, rounds, on_run=lambda: bar.advance(task))
    return rungs, prepared.in_turns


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
    has_ladder_flags = any((model, prompt, size, num_frames, compile, device))
    has_kernel_flags = any((tokens, head_size))
    if (only == "kernel" and has_ladder_flags) or (only == "ladder" and has_kernel_flags):
        raise typer.BadParameter(f"--only {only} leaves out the part that another flag is for")
    shape: dict[str, Any] = parse_size(size)
    if num_frames:
        shape["num_frames"] = num_frames

    import torch

    from visualgen.bench.kernel import HEADS, KV_HEADS, describe_machine, measure_kernel

    def show(*lines: str) -> None:
        if not as_json:
            typer.echo("\n".join(lines))

    torch.set_num_threads(threads or torch.get_num_threads())
    report: dict[str, Any] = {"machine": describe_machine()}
    show("{kernel} on {cpu}, {threads} thread(s), torch {torch}".format_map(report["machine"]))

    if only != "ladder":
        rows = [
            measure_kernel(length, width, repeats or KERNEL_ROUNDS)
            for width in head_size or DEFAULT_HEAD_SIZES
            for length in tokens or DEFAULT_TOKENS
        ]
        report["attention"] = [asdict(row) for row in rows]
        show("", f"Attention, with {HEADS} heads and {KV_HEADS} KV heads", *kernel_table(rows))
    if only != "kernel":
        rungs, in_turns = run_ladder(model, prompt, shape, device, compile, repeats or LADDER_ROUNDS)
        report["ladder"] = [asdict(rung) for rung in rungs]
        report["ladder_in_turns"] = in_turns
        show("", f"One clip from {model or 'a random model'}", *ladder_table(rungs, in_turns))
    if as_json:
        typer.echo(json.dumps(report, indent=2))
