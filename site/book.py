"""A Sphinx extension that makes a book of the repository as it is, with no list of pages to keep."""

import os
import re
import shutil
from pathlib import Path

import nbformat
from docutils import nodes
from notebook_pages import read_executed
from pygments.lexers.special import TextLexer
from sphinx import addnodes
from sphinx.application import Sphinx

DOC_GROUPS = ("guides", "reference", "internals")


def toctree(caption: str, entries: list[str]) -> str:
    if not entries:
        return ""
    lines = "\n".join(entries)
    return f"\n```{{toctree}}\n:caption: {caption}\n:hidden:\n{lines}\n```\n"


def numbered_entry(path: Path) -> str:
    """A notebook's line in the sidebar: its number, which the prose refers to, and then its title."""
    title = nbformat.read(path, 4).cells[0].source.splitlines()[0].removeprefix("# ")
    return f"{path.name[:2]} {title} <cookbooks/{path.stem}>"


def write_sidebar(root: Path) -> str:
    """The notebooks in order, and then each folder of docs/ in the order of docs/README.md.

    A page that the index leaves out is in no toctree, and Sphinx warns of it.
    """
    notebooks = [numbered_entry(path) for path in sorted(root.glob("cookbooks/*.ipynb"))]
    sidebar = toctree("Notebooks", ["cookbooks/README", *notebooks])
    loose = [f"docs/{path.stem}" for path in sorted(root.glob("docs/*.md"))]
    sidebar += toctree("Manual", loose)
    listed = re.findall(r"\]\(([\w/-]+)\.md\)", (root / "docs/README.md").read_text())
    for group in DOC_GROUPS:
        names = [name for name in dict.fromkeys(listed) if name.startswith(f"{group}/")]
        sidebar += toctree(group.capitalize(), [f"docs/{name}" for name in names])
    return sidebar


def read_page(app: Sphinx, name: str, source: list[str]) -> None:
    path = app.env.doc2path(name)
    if name == app.config.root_doc:
        source[0] += write_sidebar(app.srcdir)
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
    app.add_lexer("csv", TextLexer)  # GitHub knows it, and Pygments does not
    app.connect("source-read", read_page)
    app.connect("doctree-read", link_folders)
    app.connect("build-finished", add_front_page)
