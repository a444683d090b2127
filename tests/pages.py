"""The README, the docs and the notebooks' prose, read as Markdown."""

import json
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

from tests.helpers import ROOT

PATTERNS = ("*.md", "docs/**/*.md", "assets/**/*.md", "configs/*.md", "cookbooks/*.md", "cookbooks/*.ipynb")
PAGES = sorted(path for pattern in PATTERNS for path in ROOT.glob(pattern))


@dataclass
class Page:
    path: Path
    links: list[str]
    anchors: list[str]
    spans: list[str]  # code within a line
    blocks: list[tuple[str, str]]  # fenced code, and its language


def github_anchors(headings):
    slugs = [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return [f"{slug}-{earlier}" if (earlier := slugs[:n].count(slug)) else slug for n, slug in enumerate(slugs)]


def parse_page(path, text):
    tokens = MarkdownIt().enable("table").parse(text)
    inline = [child for token in tokens for child in token.children or []]
    html = "".join(token.content for token in tokens + inline if token.type.startswith("html"))
    titles = [tokens[n + 1] for n, token in enumerate(tokens) if token.type == "heading_open"]
    return Page(
        path,
        links=[token.attrs[key] for token in inline for key in ("href", "src") if key in token.attrs]
        + re.findall(r'(?:href|src)="([^"]*)"', html),
        anchors=github_anchors("".join(part.content for part in title.children) for title in titles),
        spans=[token.content for token in inline if token.type == "code_inline"],
        blocks=[(token.content, token.info) for token in tokens if token.type == "fence"],
    )


@cache
def read_page(path):
    text = path.read_text()
    if path.suffix == ".ipynb":
        cells = json.loads(text)["cells"]
        text = "\n\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")
    return parse_page(path, text)
