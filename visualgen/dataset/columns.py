"""A set's rows as plain columns, for `table()` and for an export's metadata."""

from collections.abc import Collection, Sequence
from typing import Any

from visualgen.dataset.entries import ManifestEntry


def own_columns(entries: Sequence[ManifestEntry], taken: Collection[str]) -> dict[str, list[Any]]:
    """Return a column for each label, and then for each score, with None where a row has no such value.

    A name that is `taken`, or that a label and a score share, gets `label_` or `score_` before it. `id` is left out.
    """
    columns: dict[str, list[Any]] = {}
    parts: dict[str, list[dict[str, Any]]] = {
        "label": [entry.labels for entry in entries],
        "score": [entry.scores for entry in entries],
    }
    for kind, rows in parts.items():
        for name in dict.fromkeys(name for row in rows for name in row):
            if (kind, name) == ("label", "id"):
                continue
            column = name
            while column in taken or column in columns:
                column = f"{kind}_{column}"
            columns[column] = [row.get(name) for row in rows]
    return columns
