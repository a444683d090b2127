"""Finds the cookbook's sample files, wherever a cell is pasted."""

from pathlib import Path

from visualgen.cookbook import cookbook_files, cookbook_root
from visualgen.errors import VisualGenError, quote, suggest


def sample(name: str) -> Path:
    """Find the package's own copy of a file or folder of the cookbook, such as "assets/images/red_car.png"."""
    files = cookbook_files()
    folders = {file.parent for file in files} | {file.parent.parent for file in files}
    if Path(name) not in (*files, *folders):
        hint = suggest(name, [file.as_posix() for file in files])
        raise FileNotFoundError(
            f"no sample is called {quote(name)} (for a file of your own, give its plain path){hint}"
        )
    return cookbook_root() / name


def find_repository() -> Path:
    """Find the clone that holds the working directory, or else the one that visualgen is installed from.

    Readers' copies of release 1's notebooks call this. Today's call `sample`.
    """
    for folder in (Path.cwd(), *Path.cwd().parents, Path(__file__).parents[2]):
        if (folder / "assets/prompts").is_dir() and (folder / "cookbooks").is_dir():
            return folder
    raise VisualGenError("the notebooks need the assets/ and configs/ folders: run them inside a clone of visualgen")
