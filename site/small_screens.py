"""A Sphinx extension that marks up tables and pictures, so that book.css can keep them legible on a phone."""

import html
import re

from docutils import nodes
from PIL import Image
from sphinx.application import Sphinx

LONG_CELL = 30  # characters: a longer cell is prose, and may wrap
SENTENCE = 60  # characters
FEW_COLUMNS = 3
PIXELS_PER_INCH = 100  # at which Jupyter shows a plot
WIDEST_FITTED = 900  # pixels: a wider picture would be illegible at a phone's width, so it scrolls in its own box
SCROLLED_SCALE = 0.6


def raw_html(text: str) -> nodes.raw:
    return nodes.raw("", text, format="html")


def mark_table(table: nodes.table) -> None:
    """A table of prose is stacked on a phone, each cell with its column's name. One of figures scrolls."""
    heading, *rows = table.findall(nodes.row)
    long_cells = [cell for row in rows for cell in row.children if len(cell.astext()) > LONG_CELL]
    for cell in long_cells:
        cell["classes"].append("prose")
    longest_allowed = LONG_CELL if len(heading.children) <= FEW_COLUMNS else SENTENCE
    if all(len(cell.astext()) <= longest_allowed for cell in long_cells):
        return
    table["classes"].append("stacked")
    for row in rows:
        for name, cell in zip(heading.children, row.children, strict=True):
            if name.astext() and cell.astext():
                cell.insert(0, raw_html(f'<span class="column-name" data-name="{html.escape(name.astext())}"></span>'))


def mark_picture(app: Sphinx, image: nodes.image) -> None:
    """Keep a cell's picture from shrinking too far. Sphinx links any image that has a width to its full-size file."""
    with Image.open(app.srcdir / image["uri"]) as file:
        dots_per_inch = file.info.get("dpi", [PIXELS_PER_INCH])[0]
        natural_width = round(file.width * PIXELS_PER_INCH / dots_per_inch)
    width = int(image.get("width", "").removesuffix("px") or natural_width)  # the cell may have asked for one
    image["width"] = f"{width}px"
    image.attributes.pop("height", None)
    opening = '<div class="picture"><div>'
    if width > WIDEST_FITTED:
        opening = f'<div class="picture wide"><div style="--scrolled-width: {round(width * SCROLLED_SCALE)}px">'
    place = image.parent.index(image)
    image.parent.insert(place + 1, raw_html("</div></div>"))
    image.parent.insert(place, raw_html(opening))


def mark_printed_table(block: nodes.literal_block) -> None:
    """Text whose columns are lined up with spaces or rules would be jumbled by wrapping."""
    lined_up = [line for line in block.astext().splitlines() if re.search(r"\S {2,}\S|[│┃]", line)]
    if len(lined_up) > 1:
        block["classes"].append("tabular")


def mark_page(app: Sphinx, page: nodes.document, name: str) -> None:
    for table in page.findall(nodes.table):
        mark_table(table)
    for block in page.findall(nodes.literal_block):
        mark_printed_table(block)
    for image in list(page.findall(nodes.image)):
        if "cell_output" in image.parent["classes"]:
            mark_picture(app, image)


def setup(app: Sphinx) -> None:
    app.connect("doctree-resolved", mark_page)
