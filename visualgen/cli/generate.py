"""`visualgen generate`."""

import json
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer
from rich.progress import Progress

from visualgen.cli.common import check_writable, progress_bar, prompt_from, refuse_beside_url, request_from, warn
from visualgen.cli.options import (
    MODEL_HELP,
    Blocklist,
    Config,
    Device,
    Emulate,
    Guardrails,
    Networks,
    NoReceipt,
    NumFrames,
    Size,
    parse_size,
)
from visualgen.errors import RequestError

if TYPE_CHECKING:
    from visualgen.config.args import ConfigLike
    from visualgen.request.receipt import ReceiptJson
    from visualgen.request.replay import Original
    from visualgen.request.service import Service


@dataclass(frozen=True)
class Wanted:
    prompt: str
    fields: dict[str, Any]  # with extra_params.output_type
    image: Path | None
    format: str


def generate_here(
    bar: Progress, wanted: Wanted, service: "Service", embed_receipt: bool
) -> tuple[bytes, "ReceiptJson"]:
    from visualgen.request.params import MediaRef, VisualGenParams

    reference = MediaRef(str(wanted.image), "path") if wanted.image else None
    try:
        params = VisualGenParams(**wanted.fields, image_reference=reference)
    except ValueError as error:
        raise RequestError(str(error)) from None
    plan = service.admit(wanted.prompt, params)

    task = bar.add_task("Loading", total=None)
    from visualgen.engine.start import start_engine

    runner = start_engine(service, warm_up=False)  # it would cost more than the one request that it serves
    bar.update(task, description="Denoising", total=plan.num_inference_steps)
    with closing(runner):
        return runner.make_file(plan, wanted.format, embed_receipt, lambda step: bar.advance(task))


def generate_there(bar: Progress, wanted: Wanted, url: str) -> tuple[bytes, "ReceiptJson"]:
    from visualgen.client import Client

    client, fields = Client(url), dict(wanted.fields)
    fields["format"] = wanted.format
    bar.add_task("Waiting for the server", total=None)
    still = fields["extra_params"]["output_type"] == "image"
    result = (
        client.image(wanted.prompt, **fields) if still else client.video(wanted.prompt, image=wanted.image, **fields)
    )
    return result.data, result.receipt


def from_flags(prompt: str, fields: dict[str, Any], image: Path | None, format: str) -> Wanted:
    """The flags win over a request file's settings, and the output's suffix over its mode."""
    from visualgen.media.formats import CLIPS, STILLS
    from visualgen.request.prompt_files import unused_warning

    if format in STILLS and (image or fields["num_frames"] or fields["frame_rate"]):
        raise typer.BadParameter("--image, --num_frames and --fps make a clip, so the output must end in .mp4")
    request = request_from(prompt)
    if format in STILLS:
        output_type = "image"
    elif format in CLIPS:
        output_type = "video"
    else:
        output_type = request.output_type or "video"
    if request.output_type not in (None, output_type):
        warn([f"{prompt} asks for {request.output_type} output, but the suffix .{format} decides"])

    negative = fields["negative_prompt"]
    if negative:
        negative = prompt_from(negative, "negative_prompt")
    fields = request.under(fields | {"negative_prompt": negative, "extra_params": {"output_type": output_type}})
    if output_type == "image":
        if image or request.image or request.missing_image:
            raise typer.BadParameter(f"{prompt} is given an image, which starts a clip: the output must end in .mp4")
        for_clips = [name for name in ("num_frames", "frame_rate") if name in fields]
        warn(unused_warning(prompt, for_clips))
        fields = {name: value for name, value in fields.items() if name not in for_clips}
    return Wanted(request.prompt, fields, request.first_frame(image), format)


def from_original(original: "Original", image: Path | None, format: str) -> Wanted:
    from visualgen.media.formats import CLIPS, STILLS

    still = original.request["output_type"] == "image"
    if format in (CLIPS if still else STILLS):
        raise typer.BadParameter(f"the original is {'an image' if still else 'a clip'}, which a .{format} file is not")
    original.check_image(image)
    return Wanted(original.request_today()["prompt"], original.fields(), image, format)


def generate(
    output: Annotated[
        Path, typer.Option("--output", "-o", help="An image: .png, .jpg, .webp. A clip: .mp4, .avi, .safetensors, .pt.")
    ],
    prompt: Annotated[
        str | None, typer.Argument(help="The text, or a .json, .txt or .md file with it or a request.")
    ] = None,
    replay: Annotated[Path | None, typer.Option(help="Make this PNG, MP4 or receipt again.")] = None,
    model: Annotated[str | None, typer.Option(help=f"{MODEL_HELP} Default: pocket-4step, or --replay's.")] = None,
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
    no_receipt: NoReceipt = False,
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
    from visualgen.request.replay import read_original
    from visualgen.request.service import open_service

    if url:
        refuse_beside_url(model, config, device, emulate, blocklist, networks, no_receipt, guardrails != "on")
    fields: dict[str, Any] = {"seed": seed, "num_frames": num_frames, "frame_rate": fps, "num_inference_steps": steps}
    fields |= {"guidance_scale": guidance, "negative_prompt": negative} | parse_size(size)
    original, args = None, cast("ConfigLike", config)
    if replay:
        if prompt is not None or any(value is not None for value in fields.values()):
            raise typer.BadParameter("--replay takes the prompt and its settings from the file: drop them, or --replay")
        original = read_original(replay)
        wanted, model = from_original(original, image, format_of(output)), model or original.model.name
        if not config:
            args, emulate = original.runtime.config, emulate or original.runtime.emulate
    elif prompt is None:
        raise typer.BadParameter("give a PROMPT, or --replay")
    else:
        wanted = from_flags(prompt, fields, image, format_of(output))
    for path in filter(None, (output, receipt_path)):
        check_writable(path)

    with progress_bar() as bar:
        if url:
            data, receipt = generate_there(bar, wanted, url)
        else:
            policy = make_policy(guardrails, blocklist, networks)
            service = open_service(model or "pocket-4step", args, device, policy, emulate)
            data, receipt = generate_here(bar, wanted, service, not no_receipt)
    write_atomically(output, data)
    if receipt_path:
        write_atomically(receipt_path, json.dumps(receipt, indent=2).encode() + b"\n")
    warn(receipt["warnings"])
    if original:
        warn(original.differences(receipt))
    typer.echo(f"Wrote {output} (seed {receipt['request']['seed']})")
