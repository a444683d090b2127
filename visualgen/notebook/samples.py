"""The sample files that ship with the package, so that a cell finds them wherever it is pasted."""

from pathlib import Path

from visualgen.cookbook import cookbook_files, cookbook_root
from visualgen.errors import quote, suggest


def sample(name: str) -> Path:
    """The package's own copy of a file or folder of the cookbook, such as "assets/images/red_car.png"."""
    files = cookbook_files()
    folders = {file.parent for file in files} | {file.parent.parent for file in files}
    if Path(name) not in (*files, *folders):
        hint = suggest(name, [file.as_posix() for file in files])
        raise FileNotFoundError(
            f"no sample is called {quote(name)} (for a file of your own, give its plain path){hint}"
        )
    return cookbook_root() / name
