"""What several commands do alike."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, TaskProgressColumn, TextColumn, TimeElapsedColumn

from visualgen.errors import LONGEST_LINE, RequestError, excerpt

if TYPE_CHECKING:
    from visualgen.request.prompt_files import PromptFile


def say(*lines: str, err: bool = False) -> None:
    """Print lines that may hold a user's text, such as a file's name: escaped, and cut if they are very long."""
    for line in lines:
        typer.echo(excerpt(line, LONGEST_LINE), err=err)


def warn(warnings: Iterable[str]) -> None:
    say(*(f"warning: {warning}" for warning in warnings), err=True)


def prompt_from(argument: str, role: str = "prompt") -> str:
    """Return the argument, or the text in the file that it names. A request file's other keys get a warning."""
    from visualgen.request.prompt_files import read_text_only
    from visualgen.request.prompts import names_a_file

    if not names_a_file(argument):
        return argument
    text, warnings = read_text_only(argument, role)
    warn(warnings)
    return text


def request_from(argument: str) -> "PromptFile":
    """Read a prompt as `prompt_from` does, but keep a request file's settings. Only unknown keys get a warning."""
    from visualgen.request.prompt_files import PromptFile, read_prompt_file, unused_warning
    from visualgen.request.prompts import names_a_file

    if not names_a_file(argument):
        return PromptFile(argument)
    request = read_prompt_file(argument)
    warn(unused_warning(argument, request.unused))
    return request


def progress_bar(*more: ProgressColumn) -> Progress:
    """Make a progress bar on the standard error, with `more` columns after the usual ones."""
    columns = (TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), *more)
    # Rich would take FORCE_COLOR, which Jupyter sets for every child, to mean a terminal, and animate into a pipe.
    return Progress(*columns, console=Console(stderr=True, force_terminal=sys.stderr.isatty()))


def check_writable(output: Path) -> None:
    """Refuse an output that could not be written, before the work of making it. Its folder need not exist yet."""
    folder = next(parent for parent in output.absolute().parents if parent.exists())
    if output.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise RequestError(
            f"cannot write {excerpt(output)}: it is a folder, or {excerpt(folder)} is not a writable one"
        )


def refuse_beside_url(*model_flags: object) -> None:
    """Refuse the flags that set up a model, if any was given, for a command that uses a running server."""
    if any(model_flags):
        raise typer.BadParameter("the flags that choose and set up a model are the server's: drop them, or --url")
