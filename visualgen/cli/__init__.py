"""The `visualgen` command. Each subcommand imports what it needs only when it runs."""

import sys
from typing import Annotated

import typer

from visualgen import __version__
from visualgen.cli.batch import batch
from visualgen.cli.bench import bench
from visualgen.cli.check import check
from visualgen.cli.compare import compare
from visualgen.cli.doctor import doctor
from visualgen.cli.export import export
from visualgen.cli.generate import generate
from visualgen.cli.init import init
from visualgen.cli.serve import serve
from visualgen.cli.tune import tune
from visualgen.cli.upsample import upsample
from visualgen.errors import VisualGenError

app = typer.Typer(
    help="Fast image and video generation. Flags take _ or -.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={
        "token_normalize_func": lambda flag: flag.replace("-", "_"),
        "help_option_names": ["-h", "--help"],
    },
)
for command in (init, serve, generate, upsample, batch, export, check, compare, tune, bench, doctor):
    app.command()(command)


def print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"visualgen {__version__}")
        raise typer.Exit


@app.callback()
def common_options(
    version: Annotated[
        bool, typer.Option("--version", callback=print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass  # it exists to declare the flag, whose callback does the work


def main() -> None:
    """Run the command line. An error that a user can cause is printed without a traceback."""
    try:
        app()
    except (VisualGenError, OSError) as error:
        sys.exit(f"error: {error}")
