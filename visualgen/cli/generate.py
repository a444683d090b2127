"""`visualgen generate`."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from visualgen.cli.options import (
    MODEL_HELP,
    Blocklist,
    Config,
    Device,
    Emulate,
    Guardrails,
    Networks,
    NumFrames,
    Size,
    parse_size,
)
from visualgen.errors import RequestError

if TYPE_CHECKING:
    from visualgen.request.receipt import Receipt
    from visualgen.request.service import Service


def names_a_file(argument: str) -> bool:
    """Whether or not it exists: a mistyped file name must not turn into a prompt."""
    from visualgen.request.prompts import PROMPT_SUFFIXES

    return argument.lower().endswith(PROMPT_SUFFIXES) and "\n" not in argument


def prompt_from(argument: str) -> str:
    from visualgen.request.prompts import read_prompt

    return read_prompt(argument) if names_a_file(argument) else argument


def progress_bar() -> Progress:
    columns = (TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    return Progress(*columns, console=Console(stderr=True))


def check_writable(output: Path) -> None:
    folder = next(parent for parent in output.absolute().parents if parent.exists())
    if output.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise RequestError(f"cannot write {output}: it is a folder, or {folder} is not a writable one")


def generate_here(
    bar: Progress, prompt: str, fields: dict[str, Any], image: Path | None, output: Path, service: "Service"
) -> "Receipt":
    from visualgen.files import write_atomically
    from visualgen.media.formats import encode, format_of
    from visualgen.request.params import MediaRef, VisualGenParams

    format, reference = format_of(output), MediaRef(str(image), "path") if image else None
    extras = {"output_type": "video" if format == "mp4" else "image"}
    plan = service.admit(prompt, VisualGenParams(**fields, image_reference=reference, extra_params=extras))

    task = bar.add_task("Loading", total=None)
    from visualgen.engine.runner import Runner

    runner = Runner(service, warm_up=False)  # it would cost more than the one request that it serves
    bar.update(task, description="Denoising", total=plan.num_inference_steps)
    frames, receipt = runner.run(plan, lambda step: bar.advance(task))
    write_atomically(output, encode(frames.numpy(), format, plan.frame_rate))
    return receipt


def generate_there(
    bar: Progress, prompt: str, fields: dict[str, Any], image: Path | None, output: Path, url: str
) -> "Receipt":
    from visualgen.client import Client
    from visualgen.media.formats import format_of

    client, format = Client(url), format_of(output)
    bar.add_task("Waiting for the server", total=None)
    result = (
        client.video(prompt, image=image, **fields)
        if format == "mp4"
        else client.image(prompt, format=format, **fields)
    )
    result.save(output)
    return result.receipt


def generate(
    prompt: Annotated[str, typer.Argument(help="The text, or a .json, .txt or .md file that holds it.")],
    output: Annotated[Path, typer.Option("--output", "-o", help=".png, .jpg or .webp for an image; .mp4 for a clip.")],
    model: Annotated[str | None, typer.Option(help=f"{MODEL_HELP} Default: pocket-4step.")] = None,
    url: Annotated[str | None, typer.Option(help="Use this running server instead.")] = None,
    image: Annotated[Path | None, typer.Option(help="The clip's first frame.")] = None,
    seed: Annotated[int | None, typer.Option(min=0, max=2**64 - 1, metavar="N", help="Default: a random one.")] = None,
    size: Size = None,
    num_frames: NumFrames = None,
    fps: Annotated[float | None, typer.Option(min=0.1, max=120)] = None,
    steps: Annotated[int | None, typer.Option("--num_inference_steps", min=1)] = None,
    guidance: Annotated[float | None, typer.Option("--guidance_scale", min=0.001, max=1000)] = None,
    negative: Annotated[str | None, typer.Option("--negative_prompt", help="Text or a file, as for PROMPT.")] = None,
    receipt_path: Annotated[Path | None, typer.Option("--receipt", help="Also write the receipt here.")] = None,
    config: Config = None,
    device: Device = None,
    emulate: Emulate = False,
    guardrails: Guardrails = "on",
    blocklist: Blocklist = None,
    networks: Networks = False,
) -> None:
    """Make one image or clip."""
    from visualgen.files import write_atomically
    from visualgen.guardrail.policy import make_policy
    from visualgen.media.formats import format_of
    from visualgen.request.service import open_service

    if url and (model or config or device or emulate or blocklist or networks or guardrails != "on"):
        raise typer.BadParameter("the flags that choose and set up a model are the server's: drop them, or --url")
    if format_of(output) != "mp4" and (image or num_frames or fps):
        raise typer.BadParameter("--image, --num_frames and --fps make a clip, so the output must end in .mp4")
    fields: dict[str, Any] = {"seed": seed, "num_frames": num_frames, "frame_rate": fps, "num_inference_steps": steps}
    fields |= {"guidance_scale": guidance, "negative_prompt": negative and prompt_from(negative)}
    fields |= parse_size(size)
    prompt = prompt_from(prompt)
    for path in filter(None, (output, receipt_path)):
        check_writable(path)

    with progress_bar() as bar:
        if url:
            receipt = generate_there(bar, prompt, fields, image, output, url)
        else:
            policy = make_policy(guardrails, blocklist, networks)
            service = open_service(model or "pocket-4step", config, device, policy, emulate)
            receipt = generate_here(bar, prompt, fields, image, output, service)
    if receipt_path:
        write_atomically(receipt_path, json.dumps(receipt, indent=2).encode() + b"\n")
    for warning in receipt["warnings"]:
        typer.echo(f"warning: {warning}", err=True)
    typer.echo(f"Wrote {output} (seed {receipt['request']['seed']})")
