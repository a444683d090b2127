"""A Sphinx extension that lets the search page find an error in Troubleshooting by its text.

Sphinx's own search wants every word of a query on one page, so a pasted message, with its paths and numbers, finds
nothing. This gives each row of Troubleshooting an anchor, and hands the rows to static/message_search.js.
"""

import json
import re
from typing import Any

from docutils import nodes
from sphinx.application import Sphinx

PAGE = "docs/guides/troubleshooting"


def read_messages(cell: nodes.entry) -> list[str]:
    """The messages that a row's first cell quotes, or else the symptom that it describes."""
    quoted = [span.astext() for span in cell.findall(nodes.literal)]
    if cell.next_node(nodes.Text).parent.tagname == "literal":
        return quoted
    return re.findall(r'"([^"]+)"', cell.astext()) or [cell.astext()]


def body_rows(page: nodes.document) -> list[nodes.row]:
    return [row for body in page.findall(nodes.tbody) for row in body.children]


def add_anchors(app: Sphinx, page: nodes.document) -> None:
    if app.env.docname == PAGE:
        for number, row in enumerate(body_rows(page), start=1):
            row["ids"].append(f"message-{number}")


def add_search_script(app: Sphinx, name: str, template: str, context: dict[str, Any], page: object) -> None:
    if name != "search" or PAGE not in app.env.found_docs:
        return
    rows = [
        {"url": f"{PAGE}.html#{row['ids'][0]}", "messages": read_messages(row[0]), "advice": row[-1].astext()}
        for row in body_rows(app.env.get_doctree(PAGE))
    ]
    inline = json.dumps(rows).replace("<", r"\u003c")
    app.add_js_file(None, body=f"const TROUBLESHOOTING_ROWS = {inline};")
    app.add_js_file("message_search.js")


def setup(app: Sphinx) -> None:
    app.connect("doctree-read", add_anchors)
    app.connect("html-page-context", add_search_script)
