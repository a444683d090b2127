"""A set's rows as plain columns, for `table()` and for an export's metadata."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from visualgen.dataset.entries import ManifestEntry
from visualgen.dataset.setups import setup_of
from visualgen.dataset.stored import find_input, inside
from visualgen.errors import RequestError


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


def as_data_frame(folder: Path, entries: Sequence[ManifestEntry]) -> Any:
    """Make the DataFrame of `DataSet.table`. Its paths are absolute, so that they open from anywhere."""
    try:
        import pandas as pd
    except ModuleNotFoundError:
        raise RequestError('table() needs pandas: pip install "visualgen[data]"') from None

    def path(name: str | None) -> str | None:
        return str(inside(folder, name)) if name else None

    def input_path(entry: ManifestEntry, role: str) -> str | None:
        source = entry.inputs.get(role)
        return str(find_input(folder, source) or source.path) if source else None

    setups = [setup_of(entry.receipt) for entry in entries]
    first = {
        "id": [entry.id for entry in entries],
        "status": [entry.status for entry in entries],
        "prompt": [entry.prompt for entry in entries],
        # Beside a gap, a plain column would turn the seeds into floats, and lose their last digits.
        "seed": pd.array([entry.seed if entry.key else None for entry in entries], "UInt64"),
    }
    last = {
        "flags": [", ".join(entry.flags or []) for entry in entries],
        "rejections": [len(entry.history) for entry in entries],
        "error": [entry.error or "; ".join(entry.score_errors.values()) or None for entry in entries],
        "warnings": ["\n".join(entry.warnings) for entry in entries],
        "mode": [entry.mode for entry in entries],
        "setup": [setup and setup.name for setup in setups],
        "line": [entry.line for entry in entries],
        "file": [path(entry.file) for entry in entries],
    }
    if any(entry.actions_file for entry in entries):
        last["actions_file"] = [path(entry.actions_file) for entry in entries]
    for role in dict.fromkeys(role for entry in entries for role in entry.inputs):
        last[role] = [input_path(entry, role) for entry in entries]
    columns = first | own_columns(entries, [*first, *last]) | last
    index = pd.Index([entry.row for entry in entries], name="row")
    with pd.option_context("mode.string_storage", "python"):  # Arrow's strings refuse half of an emoji
        return pd.DataFrame(columns, index)
