"""`visualgen doctor`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from visualgen.cli.common import check_writable
from visualgen.doctor import PICTURE, print_report


def doctor(
    output: Annotated[Path, typer.Option("--output", "-o", help="Where to write the test picture.")] = PICTURE,
    device: Annotated[Literal["cpu", "cuda"] | None, typer.Option(help="Default: cuda if there is one.")] = None,
) -> None:
    """Test this installation, and print a report to paste into a bug report. Exit 1 if anything failed."""
    if output.suffix.lower() != ".png":
        raise typer.BadParameter(f"--output must end in .png (got {output})")
    check_writable(output)
    raise typer.Exit(print_report(device, output))
