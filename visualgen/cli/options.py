"""Flags that several commands share."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from visualgen.errors import quote

MODEL_HELP = "pocket, pocket-4step, pocket-omni, a folder or a Hub id."

Config = Annotated[
    Path | None,
    typer.Option(
        "--visual_gen_args", "--extra_visual_gen_options", readable=False, help="A YAML config, as trtllm-serve takes."
    ),
]
Device = Annotated[
    str | None, typer.Option(help="cpu or cuda. Default: cuda if there is one, but cpu for the pocket models.")
]
Dtype = Annotated[
    str | None,
    typer.Option(help="bfloat16 or float32. Default: bfloat16 on a GPU; on a CPU, the model's own if native."),
]
Emulate = Annotated[
    bool, typer.Option("--emulate", help="Run the attention recipe in plain PyTorch: its quality, not its speed.")
]
Fast = Annotated[
    bool, typer.Option("--fast", help="Choose kernels and formats by measuring them, within 35 dB of the exact result.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Blocklist = Annotated[Path | None, typer.Option(help="Word lists in NVIDIA's folder layout, in place of the default.")]
Guardrails = Annotated[Literal["on", "required", "off"], typer.Option(help="required: requests cannot turn them off.")]
Networks = Annotated[bool, typer.Option("--guardrail_networks", help="Add NVIDIA's text model and face blur.")]
NoReceipt = Annotated[
    bool, typer.Option("--no_embed_receipt", help="Leave the receipt, and so the prompt, out of PNG and MP4 files.")
]
Size = Annotated[str | None, typer.Option(metavar="WxH", help="Default: the model's.")]
NumFrames = Annotated[int | None, typer.Option("--num_frames", min=1, help="Default: the model's.")]


def parse_size(size: str | None) -> dict[str, Any]:
    """Turn --size into the `width` and `height` of a request. Without it there are none."""
    if size is None:
        return {}
    if not re.fullmatch(r"[1-9][0-9]{0,8}x[1-9][0-9]{0,8}", size):
        raise typer.BadParameter(f"--size must be WIDTHxHEIGHT, such as 96x64 (got {quote(size)})")
    width, height = size.split("x")
    return {"width": int(width), "height": int(height)}
