"""Flags that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

MODEL_HELP = "pocket, pocket-4step, a folder or a Hub id."

Config = Annotated[
    Path | None,
    typer.Option(
        "--visual_gen_args", "--extra_visual_gen_options", readable=False, help="A YAML config, as trtllm-serve takes."
    ),
]
Device = Annotated[
    str | None, typer.Option(help="cpu or cuda. Default: cuda if there is one, but cpu for the pocket models.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
