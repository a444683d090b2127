"""Turns an executed notebook into a page: with a download, its widgets as they last stood, and its alt texts."""

import html
import re
from pathlib import Path
from typing import Any

import nbformat
from sphinx.errors import SphinxError

WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
WIDGET_STATE = "application/vnd.jupyter.widget-state+json"
DOWNLOAD = (
    """{{download}}`Download this notebook <{name}>`, without its outputs, or get them all with `visualgen init`."""
)
NOT_LIVE = (
    '<p class="widget-note">This is the form as the notebook left it. Open the notebook in Jupyter to use it.</p>'
)

Models = dict[str, dict[str, Any]]  # the saved widgets, by id


def draw_control(kind: str, state: dict[str, Any]) -> str:
    """A plain HTML control with the widget's value."""
    value = html.escape(str(state.get("value", "")))
    hint = html.escape(state.get("placeholder", ""))
    match kind:
        case "Textarea":  # a real one would hide long text on a phone
            return f'<span class="widget-text" data-hint="{hint}">{value}</span>'
        case "Text" | "IntText" | "BoundedIntText":
            return f'<input disabled value="{value}" placeholder="{hint}">'
        case "Dropdown":
            return f"<select disabled><option>{html.escape(state['_options_labels'][state['index']])}</option></select>"
        case "Checkbox":
            return f'<input disabled type="checkbox" {"checked" if state["value"] else ""}>'
        case "IntProgress" | "FloatProgress":
            return f'<progress value="{value}" max="{state["max"]}"></progress>'
    raise SphinxError(f"site/notebook_pages.py cannot draw a {kind} widget yet")


def draw_widget(reference: str, models: Models) -> str:
    """Static HTML for one widget and its children."""
    model = models[reference.removeprefix("IPY_MODEL_")]
    kind = model["model_name"].removesuffix("Model")
    state = model["state"]
    if models[state["layout"].removeprefix("IPY_MODEL_")]["state"].get("display") == "none":
        return ""
    label = html.escape(state.get("description", ""))
    if kind in ("VBox", "HBox"):
        children = "".join(draw_widget(child, models) for child in state["children"])
        return f'<div class="widget-{kind.lower()}">{children}</div>'
    if kind == "HTML":
        return f"<div>{state['value']}</div>" if state["value"] else ""
    if kind in ("Button", "Any"):  # our own widgets are all buttons
        return f'<button disabled class="{state.get("button_style", "")}">{label}</button>'
    return f"<label><span>{label}</span>{draw_control(kind, state)}</label>"


def describe_media(page: str, alt: str) -> str:
    """Give a result's picture or clip the cell's alt text. Its own is the prompt, which may be a page of JSON."""
    if len(re.findall("<(?:img|video) ", page)) != 1:
        return page
    return re.sub(r'(<(?:img|video) [^>]*?\b(?:alt|title)=)"[^"]*"', lambda tag: f'{tag[1]}"{html.escape(alt)}"', page)


def read_executed(path: Path) -> str:
    """The notebook's JSON, as myst-nb should see it."""
    if not path.is_file():
        raise SphinxError(f"there is no {path}: run `make notebooks`")
    notebook = nbformat.read(path, 4)
    models = notebook.metadata.pop("widgets", {}).get(WIDGET_STATE, {}).get("state", {})
    for cell in notebook.cells:
        alt = cell.metadata.get("mystnb", {}).get("image", {}).get("alt")
        for output in cell.get("outputs", []):
            data = output.get("data", {})
            if WIDGET_VIEW in data:
                form = draw_widget(data[WIDGET_VIEW]["model_id"], models)
                output.data = {"text/html": f'<div class="widget">{form}</div>{NOT_LIVE if "<button" in form else ""}'}
            elif alt and "text/html" in data:
                data["text/html"] = describe_media(data["text/html"], alt)
    title, _, opening = notebook.cells[0].source.partition("\n")
    notebook.cells[0].source = f"{title}\n\n{DOWNLOAD.format(name=path.name)}\n{opening}"
    return nbformat.writes(notebook)
