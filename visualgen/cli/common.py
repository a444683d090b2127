"""What several commands do alike."""

import os
from pathlib import Path

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, TaskProgressColumn, TextColumn, TimeElapsedColumn

from visualgen.errors import RequestError


def prompt_from(argument: str) -> str:
    from visualgen.request.prompts import names_a_file, read_prompt

    return read_prompt(argument) if names_a_file(argument) else argument


def progress_bar(*more: ProgressColumn) -> Progress:
    columns = (TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), *more)
    return Progress(*columns, console=Console(stderr=True))


def check_writable(output: Path) -> None:
    folder = next(parent for parent in output.absolute().parents if parent.exists())
    if output.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise RequestError(f"cannot write {output}: it is a folder, or {folder} is not a writable one")


def refuse_beside_url(*model_flags: object) -> None:
    if any(model_flags):
        raise typer.BadParameter("the flags that choose and set up a model are the server's: drop them, or --url")
