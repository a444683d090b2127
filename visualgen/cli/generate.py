"""`visualgen generate`: make one image or clip, in this process or on a server, from flags or from a receipt."""

import json
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.progress import Progress

from visualgen.cli.common import check_writable, progress_bar, prompt_from, refuse_beside_url, request_from, warn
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
    NumFrames,
    Size,
    parse_size,
)
from visualgen.errors import RequestError

if TYPE_CHECKING:
    from visualgen.request.receipt import ReceiptJson
    from visualgen.request.replay import Original
    from visualgen.request.service import Service


DEFAULT_MODEL = "pocket-4step"


@dataclass(frozen=True)
class FileRequest:
    """The one file to make, whether flags or a receipt describe it."""

    prompt: str
    fields: dict[str, Any]  # of VisualGenParams, always with extra_params.output_type
    image: Path | None
    format: str


def request_from_flags(prompt: str, flags: dict[str, Any], image: Path | None, format: str) -> FileRequest:
    """Merge the flags with the prompt's file, if it names one. Flags win, and the output's suffix sets the mode."""
    from visualgen.media.formats import CLIPS, STILLS
    from visualgen.request.prompt_files import unused_warning

    if format in STILLS and (image or flags["num_frames"] or flags["frame_rate"]):
        raise typer.BadParameter("--image, --num_frames and --fps make a clip, so the output must end in .mp4")
    prompt_file = request_from(prompt)
    if format in STILLS:
        output_type = "image"
    elif format in CLIPS:
        output_type = "video"
    else:
        output_type = prompt_file.output_type or "video"
    if prompt_file.output_type not in (None, output_type):
        warn([f"{prompt} asks for {prompt_file.output_type} output, but the suffix .{format} decides"])

    negative = flags["negative_prompt"]
    if negative:
        negative = prompt_from(negative, "negative_prompt")
    fields = prompt_file.under(flags | {"negative_prompt": negative, "extra_params": {"output_type": output_type}})
    if output_type == "image":
        if image or prompt_file.image or prompt_file.missing_image:
            raise typer.BadParameter(f"{prompt} is given an image, which starts a clip: the output must end in .mp4")
        for_clips = [name for name in ("num_frames", "frame_rate") if name in fields]
        warn(unused_warning(prompt, for_clips))
        for name in for_clips:
            del fields[name]
    return FileRequest(prompt_file.prompt, fields, prompt_file.first_frame(image), format)


def request_from_original(original: "Original", image: Path | None, format: str) -> FileRequest:
    from visualgen.media.formats import CLIPS, STILLS

    is_image = original.request.output_type == "image"
    if is_image and format in CLIPS:
        raise typer.BadParameter(f"the original is an image, which a .{format} file is not")
    if not is_image and format in STILLS:
        raise typer.BadParameter(f"the original is a clip, which a .{format} file is not")
    original.check_image(image)
    return FileRequest(original.request_today().prompt, original.fields(), image, format)


def generate_here(
    bar: Progress, request: FileRequest, service: "Service", embed_receipt: bool
) -> tuple[bytes, "ReceiptJson"]:
    """Load the model in this process and make the file. A bad request is refused before torch is imported."""
    from visualgen.request.params import MediaRef, VisualGenParams

    reference = MediaRef(str(request.image), "path") if request.image else None
    try:
        params = VisualGenParams(**request.fields, image_reference=reference)
    except ValueError as error:
        raise RequestError(str(error)) from None
    plan = service.admit(request.prompt, params)

    task = bar.add_task("Choosing kernels, and loading" if service.fast else "Loading", total=None)
    from visualgen.engine.start import start_engine

    engine = start_engine(service, warm_up=False)  # it would cost more than the one request that it serves
    bar.update(task, description="Denoising", total=plan.num_inference_steps)
    with closing(engine):
        generation = engine.generate(plan, lambda step: bar.advance(task))
        return engine.encode(generation, request.format, embed_receipt)


def generate_on_server(bar: Progress, request: FileRequest, url: str) -> tuple[bytes, "ReceiptJson"]:
    from visualgen.client import Client

    client = Client(url)
    bar.add_task("Waiting for the server", total=None)
    if request.fields["extra_params"]["output_type"] == "image":
        picture = client.image(request.prompt, format=request.format, **request.fields)
        return picture.data, picture.receipt
    clip = client.video(request.prompt, image=request.image, format=request.format, **request.fields)
    return clip.data, clip.receipt


def generate(
    output: Annotated[
        Path, typer.Option("--output", "-o", help="An image: .png, .jpg, .webp. A clip: .mp4, .avi, .safetensors, .pt.")
    ],
    prompt: Annotated[
        str | None, typer.Argument(help="The text, or a .json, .txt or .md file with it or a request.")
    ] = None,
    replay: Annotated[Path | None, typer.Option(help="Make this PNG, MP4 or receipt again.")] = None,
    model: Annotated[str | None, typer.Option(help=f"{MODEL_HELP} Default: {DEFAULT_MODEL}, or --replay's.")] = None,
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
    dtype: Dtype = None,
    fast: Fast = False,
    emulate: Emulate = False,
    guardrails: Guardrails = "on",
    blocklist: Blocklist = None,
    networks: Networks = False,
) -> None:
    """Make one image or clip."""
    from visualgen.execution.fast import FastChoice
    from visualgen.files import write_atomically
    from visualgen.guardrail.policy import make_policy
    from visualgen.media.formats import format_of
    from visualgen.request.replay import read_original
    from visualgen.request.service import open_service

    if url:
        refuse_beside_url(
            model, config, device, dtype, fast, emulate, blocklist, networks, no_receipt, guardrails != "on"
        )
    flags: dict[str, Any] = {
        "seed": seed,
        "num_frames": num_frames,
        "frame_rate": fps,
        "num_inference_steps": steps,
        "guidance_scale": guidance,
        "negative_prompt": negative,
        **parse_size(size),
    }
    original = None
    revision = None
    if replay:
        if prompt is not None or any(value is not None for value in flags.values()):
            raise typer.BadParameter("--replay takes the prompt and its settings from the file: drop them, or --replay")
        original = read_original(replay)
        request = request_from_original(original, image, format_of(output))
        if not model:
            model = original.model.name
            revision = original.model.revision  # a Hub model's branch may have moved on
    elif prompt is None:
        raise typer.BadParameter("give a PROMPT, or --replay")
    else:
        request = request_from_flags(prompt, flags, image, format_of(output))
        model = model or DEFAULT_MODEL
    check_writable(output)
    if receipt_path:
        check_writable(receipt_path)

    with progress_bar() as bar:
        if url:
            data, receipt = generate_on_server(bar, request, url)
        else:
            policy = make_policy(guardrails, blocklist, networks)
            if original:
                dtype = dtype or original.runtime.dtype
            if original and not config:
                runtime = original.runtime
                service = open_service(
                    model,
                    runtime.config,
                    device,
                    policy,
                    emulate or runtime.emulate,
                    dtype=dtype,
                    fast=fast,
                    compiled=runtime.compiled,  # the config's default for it depends on the device and the release
                    revision=revision,
                    fast_choice=None if fast else runtime.fast,
                )
            else:
                service = open_service(model, config, device, policy, emulate, dtype=dtype, fast=fast)
            data, receipt = generate_here(bar, request, service, embed_receipt=not no_receipt)
    write_atomically(output, data)
    if receipt_path:
        write_atomically(receipt_path, json.dumps(receipt, indent=2).encode() + b"\n")
    warn(receipt["warnings"])
    if original:
        warn(original.differences(receipt))
    if fast:
        typer.echo(f"fast chose {FastChoice.model_validate(receipt['runtime']['fast'])}", err=True)
    typer.echo(f"Wrote {output} (seed {receipt['request']['seed']})")
