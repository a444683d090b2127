"""A Sphinx extension that makes a book of the repository as it is, with no list of pages to keep."""

import os
import shutil
from pathlib import Path

import nbformat
from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx
from sphinx.errors import SphinxError

CONTENTS = """
```{toctree}
:caption: Notebooks
:hidden:
:glob:
cookbooks/README
cookbooks/*
```

```{toctree}
:caption: Manual
:hidden:
:glob:
docs/*
```
"""
WIDGET = "application/vnd.jupyter.widget-view+json"
IN_PLACE_OF_A_WIDGET = {
    "text/html": "<p><em>A widget stands here. It needs a kernel: run <code>make lab</code>.</em></p>"
}


def read_executed(path: Path) -> str:
    if not path.is_file():
        raise SphinxError(f"there is no {path}: run `make notebooks`")
    notebook = nbformat.read(path, 4)
    notebook.metadata.pop("widgets", None)
    for output in (output for cell in notebook.cells for output in cell.get("outputs", [])):
        if WIDGET in output.get("data", {}):
            output.data = IN_PLACE_OF_A_WIDGET
    return nbformat.writes(notebook)


def read_page(app: Sphinx, name: str, source: list[str]) -> None:
    path = app.env.doc2path(name)
    if name == app.config.root_doc:
        source[0] += CONTENTS
    elif path.suffix == ".ipynb":
        source[0] = read_executed(app.srcdir / app.config.executed_notebooks / path.name)


def link_folders(app: Sphinx, page: nodes.document) -> None:
    """A linked file becomes a download. A folder cannot, so it leads to GitHub, or is left as text."""
    repository = os.environ.get("GITHUB_REPOSITORY")
    for link in list(page.findall(addnodes.pending_xref)):
        relative, absolute = app.env.relfn2path(link["reftarget"])
        if link["reftarget"] and Path(absolute).is_dir():
            url = f"https://github.com/{repository}/tree/HEAD/{relative}"
            link.replace_self(nodes.reference("", "", *link.children, refuri=url) if repository else link.children)


def add_front_page(app: Sphinx, error: Exception | None) -> None:
    if not error:
        shutil.copy(app.outdir / f"{app.config.root_doc}.html", app.outdir / "index.html")


def setup(app: Sphinx) -> None:
    app.add_config_value("executed_notebooks", "outputs/notebooks", "env")
    app.connect("source-read", read_page)
    app.connect("doctree-read", link_folders)
    app.connect("build-finished", add_front_page)
