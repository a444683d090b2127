"""Writes an export's data card, README.md.

Whatever comes from a user or a manifest goes through `code`, and stands in a list: renderers disagree on how a
table's cell escapes a `|`. None of it is in the front matter.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from visualgen import __version__
from visualgen.dataset.export.lerobot import CAMERA, ROWS_PATH, actions_of
from visualgen.dataset.export.merge import StoredRow
from visualgen.dataset.export.metadata import Metadata
from visualgen.dataset.export.provenance import INPUTS, RECEIPTS
from visualgen.dataset.export.samples import FORMATS, UNKNOWN, Sample, Selection
from visualgen.dataset.export.splits import DrawnSplits
from visualgen.dataset.export.swap import CARD
from visualgen.dataset.export.words import as_text, counted, without_folders
from visualgen.dataset.setups import Setup
from visualgen.errors import printable

MOST_VALUES = 8
LONGEST_TEXT = 200  # characters
SIZE_CATEGORIES = {10**3: "n<1K", 10**4: "1K<n<10K", 10**5: "10K<n<100K", 10**6: "100K<n<1M"}  # by the upper end
TASKS = {"videofolder": "text-to-video", "imagefolder": "text-to-image", "lerobot": "robotics"}

LOAD_STILLS = """\
```python
from datasets import load_dataset

data = load_dataset("imagefolder", data_dir="path/to/this/folder")
picture = data["{split}"][0]["image"]
```"""
LOAD_CLIPS = """\
```python
from datasets import Video, load_dataset

data = load_dataset("videofolder", data_dir="path/to/this/folder")
data = data.cast_column("video", Video(decode=False))
path = data["{split}"][0]["video"]["path"]
```

With torchcodec and FFmpeg's libraries installed, leave out `cast_column`, and `video` is a decoder of frames."""
LOAD_EPISODES = """\
```python
from lerobot.datasets.lerobot_dataset import LeRobotDataset

data = LeRobotDataset("local/synthetic", root="path/to/this/folder", episodes=list(range({count})))  # {split}
frame = data[0]  # with "{camera}", "action" and "task"
```

Each frame comes with the action that leads to the next. A clip's last frame has none, so it is in the episode's video
but not in the episode. `meta/info.json` gives each split's range of episodes, and `{rows}` each
episode's id, seed, labels and scores."""


def write_card(
    selection: Selection, drawn: DrawnSplits, metadata: Metadata, rows: Sequence[StoredRow], stage: Path
) -> None:
    samples = selection.samples
    noun = FORMATS[selection.format]
    sections = {
        "Loading": describe_loading(selection.format, drawn),
        "How it was made": describe_making(samples),
        "Contents": describe_contents(selection),
        "Splits": describe_splits(drawn),
        "Labels": describe_labels(metadata),
        "Scores": describe_scores(samples, metadata),
        "What was rejected or left out": describe_losses(selection, rows),
    }
    lines = [
        f"---\n{front_matter(selection)}---\n",
        f"# {counted(len(samples), f'synthetic {noun}')}\n",
        f"**Every {noun} here is synthetic.** A generative model made it, and it is not a camera's recording.",
        "It may show things that cannot happen. Test whatever you train on it against real data.",
    ]
    for title, section in sections.items():
        lines += [f"\n## {title}\n", *section]
    (stage / CARD).write_text("\n".join(lines) + "\n", encoding="utf-8")


def code(value: Any) -> str:
    """Show a value as a code span of one line, in which neither Markdown nor HTML has any effect."""
    text = as_text(value)
    if len(text) > LONGEST_TEXT:
        text = text[:LONGEST_TEXT] + "…"
    text = printable(text)
    if not text.strip():
        return "(blank)"
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if text[0] in "` " or text[-1] in "` " else ""  # a renderer takes one space off each end
    return f"{fence}{padding}{text}{padding}{fence}"


def commonest(values: Iterable[Any]) -> list[str]:
    """Show the commonest values with their counts, and say how many others there are."""
    counts = Counter(as_text(value) for value in values if value is not None)
    shown = [f"{code(value)} ({count:,})" for value, count in counts.most_common(MOST_VALUES)]
    if len(counts) > MOST_VALUES:
        shown.append(f"and {counted(len(counts) - MOST_VALUES, 'other')}")
    return shown or ["none"]


def listed(title: str, values: Iterable[Any]) -> str:
    return f"- {title}: {', '.join(commonest(values))}"


def front_matter(selection: Selection) -> str:
    count = len(selection.samples)
    header: dict[str, Any] = {
        "pretty_name": f"Synthetic {FORMATS[selection.format]}s",
        "task_categories": [TASKS[selection.format]],
        "tags": ["synthetic", "visualgen"],
        "size_categories": [next((name for end, name in SIZE_CATEGORIES.items() if count < end), "1M<n<10M")],
    }
    # The other formats name no `configs`: their folders' names give the splits.
    if selection.format == "lerobot":
        header["tags"].append("LeRobot")
        header["configs"] = [{"config_name": "default", "data_files": "data/*/*.parquet"}]
    return yaml.safe_dump(header, sort_keys=False)


def describe_loading(format: str, drawn: DrawnSplits) -> Iterator[str]:
    split, samples = next((split, samples) for split, samples in drawn.by_split.items() if samples)
    template = {"videofolder": LOAD_CLIPS, "imagefolder": LOAD_STILLS, "lerobot": LOAD_EPISODES}[format]
    yield template.format(split=split, count=len(samples), camera=CAMERA, rows=ROWS_PATH)


def describe_making(samples: Sequence[Sample]) -> Iterator[str]:
    yield listed("Model", (sample.model for sample in samples))
    yield "- Set-up, which is how the model was run:"
    setups = {sample.setup_name: sample.setup for sample in samples}
    for name, count in Counter(sample.setup_name for sample in samples).most_common():
        yield f"  - {code(name)} ({count:,}): {describe_setup(setups[name])}"
    yield listed("Made with visualgen", ((sample.entry.receipt or {}).get("visualgen", UNKNOWN) for sample in samples))
    yield f"- Exported with visualgen {code(__version__)}"
    yield ""
    yield f"Numbers in brackets count rows. `{RECEIPTS}` has each row's whole request, and how it ran."
    if any(sample.entry.inputs for sample in samples):
        yield f"`{INPUTS}/` has the files that rows were made from, **which may be real recordings**. Columns such as"
        yield "`input_image` give their paths from this folder."
    if any(sample.entry.mode == "inverse_dynamics" for sample in samples):
        yield "A row of the mode `inverse_dynamics` shows its source video again: the model supplied its actions."
    yield "No licence is stated here: those of the model and of any inputs may limit what you can do with this data."


def describe_setup(setup: Setup | None) -> str:
    if setup is None:
        return "the server did not say"
    settings = {"dtype": setup.dtype, "fast": setup.fast, "emulate": setup.emulate} | without_folders(setup.config)
    shown = [code(f"{key}: {as_text(value)}") for key, value in settings.items()]
    return f"{', '.join(shown)}, and otherwise the defaults"


def describe_contents(selection: Selection) -> Iterator[str]:
    samples = selection.samples
    yield listed("Modes", (sample.entry.mode for sample in samples))
    yield listed("Sizes", (f"{sample.shape.width}x{sample.shape.height}" for sample in samples))
    if selection.format != "imagefolder":
        yield listed("Frames in a clip", (sample.shape.num_frames for sample in samples))
        yield listed("Frames a second", (f"{sample.shape.frame_rate or 0:g}" for sample in samples))
    actions = [actions_of(sample) for sample in samples if sample.actions]
    if actions:
        kinds = (f"{each.domain or UNKNOWN}, {each.rows.shape[1]} values, {each.units} units" for each in actions)
        yield listed("Actions, of which number i leads from frame i to frame i + 1", kinds)
    converted = [sample for sample in samples if sample.stored_format != sample.exported_format]
    if converted:
        yield listed("Encoded anew", (f"{each.stored_format} to {each.exported_format}" for each in converted))
    flags = (flag for sample in samples for flag in sample.entry.flags or [])
    yield listed("Flags from the automatic check of each result", flags)
    yield "- The commonest prompts:"
    for prompt in commonest(sample.entry.prompt for sample in samples):
        yield f"  - {prompt}"


def describe_splits(drawn: DrawnSplits) -> Iterator[str]:
    if drawn.are_named:
        yield f"The label {code(drawn.label)} names each row's split.\n"
        yield from (f"- {split}: {counted(len(samples), 'row')}" for split, samples in drawn.by_split.items())
        return
    yield "| Split | Share asked for | Rows | Groups |"
    yield "|---|---|---|---|"
    for split, samples in drawn.by_split.items():
        groups = {drawn.groups[sample] for sample in samples}
        yield f"| {split} | {100 * drawn.shares[split]:g}% | {len(samples):,} | {len(groups):,} |"
    yield ""
    yield "A row's split follows a hash of its group, which the column `split_group` names. So a group is never parted,"
    yield "and a row keeps its split when the set grows."
    if drawn.label is not None:
        yield f"A group is the rows with one value of the label {code(drawn.label)}. The rest is for rows without it."
    yield "Rows with the same source video, or else first frame, or else hint, are one group. A row that was made from"
    yield "another row's result joins that row's group. Any other row is a group of its own."


def name_with_column(name: str, column: str) -> str:
    return code(name) if name == column else f"{code(name)}, in the column {code(column)}"


def describe_labels(metadata: Metadata) -> Iterator[str]:
    yield "Prompts and labels say what the model was asked for. **People have not checked that the results show it.**"
    yield ""
    if not metadata.label_columns:
        yield "The rows have no labels."
    for name, column in metadata.label_columns.items():
        yield listed(name_with_column(name, column), metadata.table[column].to_pylist())


def describe_scores(samples: Sequence[Sample], metadata: Metadata) -> Iterator[str]:
    if not metadata.score_columns:
        yield "The rows were not scored."
        return
    scorers: dict[str, set[str]] = {name: set() for name in metadata.score_columns}
    for sample in samples:
        for scorer, run in sample.entry.scorers.items():
            for name in scorers.keys() & run.names:
                scorers[name].add(scorer)
    yield "Programs gave these scores, and can be wrong."
    yield ""
    for name, column in metadata.score_columns.items():
        values = metadata.table[column].drop_null().to_pylist()
        extent = f"{min(values):.4g} to {max(values):.4g} in {counted(len(values), 'row')}" if values else "no values"
        by = ", ".join(code(without_folders(scorer)) for scorer in sorted(scorers[name])) or "an unnamed scorer"
        yield f"- {name_with_column(name, column)}: {extent}, by {by}"


def describe_losses(selection: Selection, rows: Sequence[StoredRow]) -> Iterator[str]:
    reasons = [without_folders(attempt.reason) for _, entry in rows for attempt in entry.history]
    if reasons:
        affected = sum(bool(entry.history) for _, entry in rows)
        remade = sum(bool(sample.entry.history) for sample in selection.samples)
        yield f"- Rejected: {counted(len(reasons), 'result')} of {counted(affected, 'row')}, for these reasons:"
        for reason in commonest(reasons):
            yield f"  - {reason}"
        yield f"- Made again with another seed, and included: {counted(remade, 'row')}"
    else:
        yield "- No result was rejected."
    for reason, ids in selection.left_out.items():
        yield f"- Left out as {reason}: {counted(len(ids), 'row')}"
    if not selection.left_out:
        yield "- No row was left out."
