"""Finds the cookbook's own files (notebooks, configs, samples and manual), and names what its notebooks need."""

from collections.abc import Sequence
from pathlib import Path

FOLDERS = ("cookbooks", "configs", "assets", "docs")
LEFT_BY_RUNS = ("outputs", ".ipynb_checkpoints", "__pycache__")
NOTEBOOK_MODULES = ("IPython", "anywidget", "cache_dit", "ipykernel", "ipywidgets", "matplotlib", "nbconvert")


def cookbook_root() -> Path:
    """Return the folder that holds FOLDERS: inside an installed package, or beside the package in a clone."""
    package = Path(__file__).parent
    in_wheel = package / "cookbook_files"  # setup.py copies them there
    return in_wheel if in_wheel.is_dir() else package.parent


def cookbook_files() -> list[Path]:
    """List the cookbook's files, relative to `cookbook_root()`."""
    root = cookbook_root()
    found = []
    for folder in FOLDERS:
        found += [path.relative_to(root) for path in (root / folder).rglob("*") if path.is_file()]
    return sorted(path for path in found if set(path.parts).isdisjoint(LEFT_BY_RUNS))


def missing_extra(user: str, modules: Sequence[str]) -> str:
    """Say how to install those NOTEBOOK_MODULES that `user`, a command or a module, has found missing."""
    return f'{user} cannot run without {", ".join(modules)}: pip install "visualgen[notebooks]"'
