"""`visualgen init`."""

import os
import shlex
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from visualgen.cookbook import NOTEBOOK_MODULES, cookbook_files, cookbook_root, missing_extra
from visualgen.errors import printable
from visualgen.files import write_atomically


def check_folders(folder: Path, names: list[Path]) -> None:
    """Refuse before anything is written, if a file stands where a folder must go."""
    parents: set[Path] = set()
    for name in names:
        parents.update((folder / name).parents)
    for parent in sorted(parents):
        if os.path.lexists(parent) and not parent.is_dir():
            raise NotADirectoryError(f"{parent} is not a folder, so nothing was written: move it, or name another DIR")


def print_next_steps(folder: Path) -> None:
    missing = [module for module in NOTEBOOK_MODULES if find_spec(module) is None]
    if missing:
        typer.echo(missing_extra("Some of the notebooks", missing))
    if find_spec("jupyterlab") is None:
        typer.echo('For JupyterLab, and all that the notebooks need: pip install "visualgen[lab]"')
    lab = "jupyter lab --allow-root" if os.geteuid() == 0 else "jupyter lab"
    typer.echo(f"Open them with: cd {printable(shlex.quote(str(folder.absolute())))} && {lab}")
    typer.echo("Start with cookbooks/01_start_a_server.ipynb.")


def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="It is made if it does not exist.")] = Path(),
) -> None:
    """Write the notebooks, configs, samples and manual into a folder. A file that is there is never overwritten."""
    folder = folder.expanduser()
    names = cookbook_files()
    check_folders(folder, names)
    written = 0
    for name in names:
        ours = (cookbook_root() / name).read_bytes()
        target = folder / name
        if not os.path.lexists(target):  # a link that leads nowhere is the user's too
            write_atomically(target, ours)
            written += 1
        elif not target.is_file() or target.read_bytes() != ours:
            typer.echo(f"Kept your {name}, which differs from ours.")
    typer.echo(f"Wrote {written} of {len(names)} files in {printable(str(folder.absolute()))}.")
    if written < len(names):
        typer.echo("The others were there already.")
    print_next_steps(folder)
