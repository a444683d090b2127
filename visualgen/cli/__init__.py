"""The `visualgen` command. Each subcommand imports what it needs only when it runs."""

import sys

import typer

from visualgen.cli.batch import batch
from visualgen.cli.bench import bench
from visualgen.cli.check import check
from visualgen.cli.generate import generate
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
for command in (serve, generate, upsample, batch, check, tune, bench):
    app.command()(command)


def main() -> None:
    try:
        app()
    except (VisualGenError, OSError) as error:
        sys.exit(f"error: {error}")
