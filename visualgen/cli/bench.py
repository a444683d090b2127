"""`visualgen bench`."""

import json
import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from visualgen.cli.common import progress_bar, prompt_from, say
from visualgen.cli.options import Config, Device, Dtype, Json, NumFrames, Size, parse_size
from visualgen.config.args import load_config

if TYPE_CHECKING:
    from visualgen.bench.kernel import KernelResult, LinearResult, Race
    from visualgen.bench.ladder import Ladder, RungResult

DEFAULT_TOKENS = (256, 1024, 4096, 8192)
DEFAULT_HEAD_SIZES = (64, 128)
MOST_LINEAR_TOKENS = 4096
KERNEL_ROUNDS = 9
LADDER_ROUNDS = 3
SHORT_PROMPT = "a red car drives right at sunset"  # for a model of the user's
RACE_HEADING = f"{'fastest peer':17}  {'its ms':>8}  {'INT8 ms':>8}  speed-up  of peak"


def race_cells(row: "Race") -> str:
    times = f"{row.peers_ms[row.peer]:8.1f}  {row.int8_ms:8.1f}"
    return f"{row.peer:17}  {times}  {row.speed_up:7.2f}x  {row.share_of_peak:7.0%}"


def kernel_table(rows: list["KernelResult"]) -> Iterator[str]:
    yield f"tokens  head size  {RACE_HEADING}   cosine  relative L1"
    for row in rows:
        yield f"{row.tokens:6}  {row.head_size:9}  {race_cells(row)}  {row.cosine:.5f}  {row.relative_l1:11.2%}"


def linear_table(rows: list["LinearResult"]) -> Iterator[str]:
    yield f"inputs    outputs  {RACE_HEADING}  relative L1"
    for row in rows:
        yield f"{row.inputs:6}  {row.outputs:9}  {race_cells(row)}  {row.relative_l1:11.2%}"


def describe_quality(psnr: float | None, largest_difference: int) -> str:
    return "the same" if psnr is None else f"{psnr:.1f} dB, {largest_difference} levels"


def ladder_table(rungs: list["RungResult"], in_turns: bool) -> Iterator[str]:
    """Yield two tables, of seconds and of speed-ups, and the notes that go under them."""
    width = max(18, *(len(rung.name) for rung in rungs))
    yield f"{'seconds':{width}}  prompt  denoise   decode    still  {'clip against stock':22}still against stock"
    for rung in rungs:
        stages = "{read_prompt:8.2f}{denoise:9.2f}{decode:9.2f}{decode_still:9.2f}".format_map(rung.seconds)
        clip = describe_quality(rung.psnr, rung.largest_difference)
        still = describe_quality(rung.still_psnr, rung.still_largest_difference)
        yield f"{rung.name:{width}}{stages}  {clip:22}{still}"
    yield ""
    yield f"{'speed-up':{width}} denoise  {'its range':11}  decode    still     clip  set-up"
    for rung in rungs:
        denoising = f"{rung.speed_up:7.2f}x  {min(rung.speed_ups):.2f}-{max(rung.speed_ups):.2f}"
        others = "{decode:7.2f}x{decode_still:8.2f}x{clip:8.2f}x".format_map(rung.speed_up_of)
        yield f"{rung.name:{width}}{denoising:21}{others}  {', '.join(rung.setup.values())}"
    yield ""
    for rung in rungs:
        yield from (f"{rung.name}: {warning}" for warning in rung.warnings)
    rounds = len(rungs[0].speed_ups)
    yield f"Medians of {rounds} round(s). Denoising includes the prompt. A clip is denoising and decoding together."
    if not in_turns:
        yield "The rungs do not fit in memory together, so each was loaded and timed alone."


def describe_corners(ladder: "Ladder") -> Iterator[str]:
    if ladder.clip.rows:
        clip, still = ("x".join(map(str, corner)) for corner in (ladder.clip, ladder.still))
        yield f"Only a corner of the latents is decoded: up to {clip} for the clip, and {still} for the still."


def run_ladder(
    model: str | None, prompt: str | None, shape: dict[str, Any], rounds: int, **options: Any
) -> tuple[list["RungResult"], "Ladder"]:
    """Time the ladder under a progress bar. `options` are those of `prepare`."""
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
        timed_model = model or str(ladder.save_default_model(Path(folder)))
        prepared = ladder.prepare(timed_model, text, params, corners=not model, **options)
        bar.update(task, total=rounds * len(prepared.loaders))
        rungs = ladder.time_rungs(prepared, rounds, on_run=lambda: bar.advance(task))
    return rungs, prepared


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
    config: Config = None,
    dtype: Dtype = None,
    device: Device = None,
    threads: Annotated[int | None, typer.Option(min=1, help="For all sides. Default: torch's.")] = None,
    repeats: Annotated[int | None, typer.Option(min=1, help="Default: 9 for the kernel, 3 for the ladder.")] = None,
    as_json: Json = False,
) -> None:
    """Time the INT8 kernels and whole requests against their fastest peers. Use an idle machine."""
    has_ladder_flags = any((model, prompt, size, num_frames, compile, config, dtype, device))
    has_kernel_flags = any((tokens, head_size))
    if (only == "kernel" and has_ladder_flags) or (only == "ladder" and has_kernel_flags):
        raise typer.BadParameter(f"--only {only} leaves out the part that another flag is for")
    if compile and config:
        raise typer.BadParameter("--compile adds to rungs that a config replaces: set torch_compile_config in the file")
    if config:
        load_config(config)  # a fault in it should not wait for the kernels' timing
    shape: dict[str, Any] = parse_size(size)
    if num_frames:
        shape["num_frames"] = num_frames

    import torch

    from visualgen.bench import kernel

    def show(*lines: str) -> None:
        if lines and not as_json:
            say(*"\n".join(lines).split("\n"))

    torch.set_num_threads(threads or torch.get_num_threads())
    report: dict[str, Any] = {"machine": kernel.describe_machine()}
    show("{kernel} on {cpu}, {threads} thread(s), torch {torch}".format_map(report["machine"]))

    if only != "ladder":
        peak = kernel.measure_peak()
        report["peak"] = peak._asdict()
        show(
            f"Its peak is {peak.float32 / 1e9:.0f} G operations a second in float32, and {peak.int8 / 1e9:.0f} in INT8"
        )
        rounds = repeats or KERNEL_ROUNDS
        lengths = tokens or DEFAULT_TOKENS

        length = min(max(lengths), MOST_LINEAR_TOKENS)
        layers = [kernel.measure_linear(length, *sizes, rounds, peak) for sizes in kernel.LINEAR_SIZES]
        report["linear"] = [asdict(row) for row in layers]
        show("", f"Linear layers, on {length} tokens", *linear_table(layers))

        widths = head_size or DEFAULT_HEAD_SIZES
        rows = [kernel.measure_kernel(length, width, rounds, peak) for width in widths for length in lengths]
        report["attention"] = [asdict(row) for row in rows]
        show("", f"Attention, with {kernel.HEADS} heads and {kernel.KV_HEADS} KV heads")
        if not any(peer.startswith("OpenVINO") for peer in rows[0].peers_ms):
            show("OpenVINO may be a faster peer: pip install 'visualgen[bench]' adds it")
        show(*kernel_table(rows))
    if only != "kernel":
        options = {"device_type": device, "compile": compile, "dtype": dtype, "config": config}
        rungs, ladder = run_ladder(model, prompt, shape, repeats or LADDER_ROUNDS, **options)
        report["ladder"] = [asdict(rung) for rung in rungs]
        report["ladder_in_turns"] = ladder.in_turns
        report["ladder_decodes"] = {"clip": ladder.clip._asdict(), "still": ladder.still._asdict()}
        show("", f"One clip from {model or 'a random model'}", *ladder_table(rungs, ladder.in_turns))
        show(*describe_corners(ladder))
    if as_json:
        typer.echo(json.dumps(report, indent=2))
