"""What the notebooks need beyond the package itself, and how to say that it is missing."""

from collections.abc import Sequence

NOTEBOOK_MODULES = ("IPython", "anywidget", "cache_dit", "ipykernel", "ipywidgets", "matplotlib", "nbconvert")


def missing_extra(user: str, modules: Sequence[str]) -> str:
    return f'{user} cannot run without {", ".join(modules)}: pip install "visualgen[notebooks]"'
