"""Where the cookbook's own files are: its notebooks, configs, samples and manual."""

from collections.abc import Sequence
from pathlib import Path

FOLDERS = ("cookbooks", "configs", "assets", "docs")
LEFT_BY_RUNS = ("outputs", ".ipynb_checkpoints", "__pycache__")


def cookbook_root() -> Path:
    """The folder that holds FOLDERS. setup.py copies them into a wheel; in a clone they lie beside the package."""
    package = Path(__file__).parent
    in_wheel = package / "cookbook_files"
    return in_wheel if in_wheel.is_dir() else package.parent


def cookbook_files() -> list[Path]:
    """Each of its files, relative to `cookbook_root()`."""
    root = cookbook_root()
    found = [path.relative_to(root) for folder in FOLDERS for path in (root / folder).rglob("*") if path.is_file()]
    return sorted(path for path in found if set(path.parts).isdisjoint(LEFT_BY_RUNS))


NOTEBOOK_MODULES = ("IPython", "anywidget", "cache_dit", "ipykernel", "ipywidgets", "matplotlib", "nbconvert")


def missing_extra(user: str, modules: Sequence[str]) -> str:
    return f'{user} cannot run without {", ".join(modules)}: pip install "visualgen[notebooks]"'
