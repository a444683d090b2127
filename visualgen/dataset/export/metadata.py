"""The table that describes an export's samples. Each column has one stated type, so no loader has to guess."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from visualgen.dataset.columns import own_columns
from visualgen.dataset.entries import ManifestEntry
from visualgen.dataset.export.provenance import CopiedInputs
from visualgen.dataset.export.samples import Sample
from visualgen.dataset.export.splits import DrawnSplits
from visualgen.dataset.export.words import as_text
from visualgen.errors import quote

if TYPE_CHECKING:
    import pyarrow as pa

# The writers add these columns, or the loaders do.
RESERVED = ("file_name", "file_names", "video", "image", "episode_index", "split")
FILE_ENDINGS = ("_file_name", "_file_names")  # Hugging Face's loaders open such a column's values as files
LARGEST_EXACT_FLOAT = 2**53


@dataclass(frozen=True)
class Metadata:
    table: pa.Table  # a row for each sample, split after split
    label_columns: dict[str, str]  # by the label's name
    score_columns: dict[str, str]  # by the score's name


def make_metadata(drawn: DrawnSplits, inputs: CopiedInputs, warn: Callable[[str], None]) -> Metadata:
    import pyarrow as pa

    entries = [with_relative_labels(sample.entry, inputs) for sample in drawn.samples]
    first = {
        "id": text_column([sample.entry.id for sample in drawn.samples]),
        "prompt": text_column([entry.prompt for entry in entries]),
        "seed": typed_column([entry.seed for entry in entries]),
        "mode": text_column([entry.mode for entry in entries]),
    }
    if first["seed"].type == pa.string():
        warn("loaders read no integer of 2**63 or more, and a seed is that large, so the column seed is text")
    last = result_columns(drawn.samples) | action_columns(drawn.samples) | input_columns(entries, inputs)
    last["key"] = text_column([entry.key for entry in entries])
    last["split_group"] = text_column([drawn.groups[sample] for sample in drawn.samples])

    taken = {*first, *last, *RESERVED}
    wanted = own_columns(entries, taken)
    own: dict[str, pa.Array] = {}
    for name, values in wanted.items():
        column = loadable_name(name, taken={*taken, *own, *wanted} - {name})
        own[column] = typed_column(values)
        kinds = {type(value) for value in values if value is not None}
        if own[column].type == pa.string() and kinds != {str}:
            warn(f"no one type holds the values of {quote(column)}, so those that are not text are written as JSON")

    # own_columns gives the labels and then the scores, each in the order in which they first appear.
    labels = list(dict.fromkeys(name for entry in entries for name in entry.labels if name != "id"))
    scores = list(dict.fromkeys(name for entry in entries for name in entry.scores))
    columns = list(own)
    return Metadata(
        table=pa.table(first | own | last),
        label_columns=dict(zip(labels, columns[: len(labels)], strict=True)),
        score_columns=dict(zip(scores, columns[len(labels) :], strict=True)),
    )


def with_relative_labels(entry: ManifestEntry, inputs: CopiedInputs) -> ManifestEntry:
    """Replace a label that is the path of one of the row's inputs, as a grid's axis can be, by the export's copy."""
    copies = {source.path: inputs.get(source.sha256, source.copied_to) for source in entry.inputs.values()}

    def relative(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: relative(item) for key, item in value.items()}
        return copies.get(value, value) if isinstance(value, str) else value

    return entry.model_copy(update={"labels": relative(entry.labels)}) if copies else entry


def loadable_name(name: str, taken: Collection[str]) -> str:
    """Change a column's name if a loader would give it a meaning."""
    column = as_text(name).replace("\0", "\\x00")
    if not column or column.startswith(("__", ".")):  # pyarrow has columns such as __filename, and reads .a as a path
        column = f"label_{column}"
    while column.endswith(FILE_ENDINGS) or column in taken:
        column += "_"
    return column


def text_column(values: Sequence[Any]) -> pa.Array:
    import pyarrow as pa

    return pa.array([None if value is None else as_text(value) for value in values], pa.string())


def typed_column(values: Sequence[Any]) -> pa.Array:
    """Give a column the type that holds all of its values exactly, or else make it text."""
    import pyarrow as pa

    present = [value for value in values if value is not None]
    kinds = {type(value) for value in present}
    if kinds == {bool}:
        return pa.array(values, pa.bool_())
    # Not uint64 for what is larger: Hugging Face's folder loaders pass every integer through int64.
    if kinds == {int} and all(-(2**63) <= value < 2**63 for value in present):
        return pa.array(values, pa.int64())
    if kinds <= {int, float} and all(abs(value) <= LARGEST_EXACT_FLOAT for value in present if type(value) is int):
        return pa.array(values, pa.float64())
    return text_column(values)


def result_columns(samples: Sequence[Sample]) -> dict[str, pa.Array]:
    import pyarrow as pa

    flags = [[as_text(flag) for flag in sample.entry.flags or []] for sample in samples]
    columns = {
        "flags": pa.array(flags, pa.list_(pa.string())),
        "width": pa.array([sample.shape.width for sample in samples], pa.int64()),
        "height": pa.array([sample.shape.height for sample in samples], pa.int64()),
    }
    if not samples[0].is_still:
        columns["num_frames"] = pa.array([sample.shape.num_frames for sample in samples], pa.int64())
        columns["frame_rate"] = pa.array([sample.shape.frame_rate for sample in samples], pa.float64())
    makers = {"model": [sample.model for sample in samples], "setup": [sample.setup_name for sample in samples]}
    return columns | {name: text_column(values) for name, values in makers.items() if len(set(values)) > 1}


def action_columns(samples: Sequence[Sample]) -> dict[str, pa.Array]:
    import pyarrow as pa

    found = [sample.actions for sample in samples]
    if not any(found):
        return {}
    rows = [list(actions.rows) if actions else None for actions in found]
    return {
        "actions": pa.array(rows, pa.list_(pa.list_(pa.float32()))),
        "action_units": text_column([actions.units if actions else None for actions in found]),
        "action_domain": text_column([actions.domain if actions else None for actions in found]),
    }


def input_columns(entries: Sequence[ManifestEntry], inputs: CopiedInputs) -> dict[str, pa.Array]:
    """Return a column such as `input_image` for each role, with paths from the export's top folder."""
    columns = {}
    for role in sorted({role for entry in entries for role in entry.inputs}):
        paths = [inputs.get(entry.inputs[role].sha256) if role in entry.inputs else None for entry in entries]
        columns[loadable_name(f"input_{role}", taken=())] = text_column(paths)
    return columns
