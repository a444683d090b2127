"""Shows the leaves of JSON prompts: the pieces of prose at the ends of their keys."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from typing import Any

from IPython.display import HTML

from visualgen.notebook.plots import plt

LINE_CHARACTERS = 52
LINE_INCHES = 0.24


def list_leaves(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """Each string that is not empty, after its path, such as "subjects.0.pose"."""
    if isinstance(value, str) and value:
        yield path, value
    elif isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for key, item in items:
            yield from list_leaves(item, f"{path}.{key}" if path else str(key))


def draw_leaves(title: str, prompt: dict[str, Any], paths: Sequence[str]) -> None:
    """Some of a prompt's leaves, as the branches of a tree whose root is `title`."""
    leaves = dict(list_leaves(prompt))
    wrapped = [textwrap.wrap(leaves[path], LINE_CHARACTERS) for path in paths]
    height = sum(len(lines) + 1.5 for lines in wrapped) + 2  # in lines
    _, axis = plt.subplots(figsize=(5.6, height * LINE_INCHES))
    root = {"boxstyle": "round,pad=0.4", "facecolor": "C0", "edgecolor": "none"}
    axis.text(0, 0, title, color="white", size=14, weight="bold", va="center", bbox=root, parse_math=False)
    row = 2.0
    for path, lines in zip(paths, wrapped, strict=True):
        axis.plot([0.02, 0.02, 0.06], [0, row, row], color="C0")
        axis.text(0.07, row, path, color="C0", size=11, family="monospace", va="center", parse_math=False)
        axis.text(0.07, row + 0.55, "\n".join(lines), size=12, va="top", parse_math=False)
        row += len(lines) + 1.5
    axis.set(xlim=(0, 1), ylim=(row - 0.5, -0.8))
    axis.axis("off")
    plt.show()


def compare_leaves(prompts: Mapping[str, dict[str, Any]]) -> HTML:
    """A table with a column for each prompt. A leaf's path has a row of its own, which leaves a phone room for text."""
    columns = [dict(list_leaves(prompt)) for prompt in prompts.values()]
    paths = dict.fromkeys(path for column in columns for path in column)
    style = 'style="text-align: left; vertical-align: top; white-space: normal"'
    rows = ["".join(f"<th {style}>{escape(name)}</th>" for name in prompts)]
    for path in paths:
        rows.append(f'<td colspan="{len(columns)}" {style}><code>{escape(path)}</code></td>')
        rows.append("".join(f"<td {style}>{escape(column.get(path, ''))}</td>" for column in columns))
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    return HTML(f'<table style="table-layout: fixed; width: 100%">{body}</table>')
