"""Shows what the upsampler wrote, and what its decoder did in each forward pass.

A leaf is one piece of prose in a JSON prompt. A draft is a guess at a leaf's next token, which the language model then
accepts or rejects. Recording drafts needs no matplotlib, so only the functions that draw import it.
"""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from html import escape
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np

from visualgen.cookbook import missing_extra

if TYPE_CHECKING:
    from IPython.display import HTML

    from visualgen.upsample.api import Upsampler
    from visualgen.upsample.decoder import DecodeStep

WIDTH = 5.6  # inches
LINE_CHARACTERS = 52
LINE_INCHES = 0.24
MOST_NODES = 10  # in a tree that is legible on a phone
MOST_DEPTH = 6


def import_pyplot(aid: str) -> Any:
    """Import pyplot in the cookbook's style, or say which extra the aid needs."""
    if find_spec("matplotlib") is None:
        raise ModuleNotFoundError(missing_extra(aid, ["matplotlib"]))
    from visualgen.notebook.charts import plt

    return plt


def list_leaves(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """Yield the path, such as "subjects.0.pose", and the text of each string that is not empty."""
    if isinstance(value, str) and value:
        yield path, value
    elif isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for key, item in items:
            yield from list_leaves(item, f"{path}.{key}" if path else str(key))


def draw_leaves(title: str, prompt: dict[str, Any], paths: Sequence[str]) -> None:
    """Draw some of a prompt's leaves, as the branches of a tree whose root is `title`."""
    plt = import_pyplot("draw_leaves")
    leaves = dict(list_leaves(prompt))
    wrapped = [textwrap.wrap(leaves[path], LINE_CHARACTERS) for path in paths]
    height_in_lines = sum(len(lines) + 1.5 for lines in wrapped) + 2
    _, axis = plt.subplots(figsize=(WIDTH, height_in_lines * LINE_INCHES))
    root_box = {"boxstyle": "round,pad=0.4", "facecolor": "C0", "edgecolor": "none"}
    axis.text(0, 0, title, color="white", size=14, weight="bold", va="center", bbox=root_box, parse_math=False)
    row = 2.0
    for path, lines in zip(paths, wrapped, strict=True):
        axis.plot([0.02, 0.02, 0.06], [0, row, row], color="C0")
        axis.text(0.07, row, path, color="C0", size=11, family="monospace", va="center", parse_math=False)
        axis.text(0.07, row + 0.55, "\n".join(lines), size=12, va="top", parse_math=False)
        row += len(lines) + 1.5
    axis.set(xlim=(0, 1), ylim=(row - 0.5, -0.8))
    axis.axis("off")
    plt.show()


def compare_leaves(prompts: Mapping[str, dict[str, Any]]) -> "HTML":
    """Make a table with a column for each prompt. Each path has a row of its own, so that the text fits a phone."""
    from IPython.display import HTML

    columns = [dict(list_leaves(prompt)) for prompt in prompts.values()]
    paths = dict.fromkeys(path for column in columns for path in column)
    style = 'style="text-align: left; vertical-align: top; white-space: normal"'
    rows = ["".join(f"<th {style}>{escape(name)}</th>" for name in prompts)]
    for path in paths:
        rows.append(f'<td colspan="{len(columns)}" {style}><code>{escape(path)}</code></td>')
        rows.append("".join(f"<td {style}>{escape(column.get(path, ''))}</td>" for column in columns))
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    return HTML(f'<table style="table-layout: fixed; width: 100%">{body}</table>')


@dataclass(frozen=True)
class DraftTree:
    """The drafts that one forward pass verified for one leaf. A node is an index into `words`."""

    words: list[str]  # the root, which is the last accepted token; path 0; then what is new in each other path
    paths: list[list[int]]  # the nodes from the root to the end of each path
    mask: np.ndarray  # [i, j]: node i attends to node j
    packed_mask: np.ndarray
    accepted: list[int]  # the root, and the drafts that were right. Each gave one token


Passes = list[list[DraftTree]]


@contextmanager
def record_drafts(upsampler: "Upsampler") -> Iterator[Passes]:
    """Record the trees of each forward pass. The list that this gives is filled when the block ends."""
    passes: Passes = []
    steps: list[DecodeStep] = []
    upsampler._steps = steps
    try:
        yield passes
    finally:
        upsampler._steps = None
    for step in steps:
        passes.append(unpack_trees(step, upsampler))


def unpack_trees(step: "DecodeStep", upsampler: "Upsampler") -> list[DraftTree]:
    """Read the trees back from the batch of one forward pass, with their tokens as text."""
    batch = step.batch
    tree_tokens = batch.tokens_by_sequence()[batch.num_prefills :]
    masks = batch.masks()[batch.num_prefills :]
    packed_masks = batch.packed_masks_by_tree()
    trees = []
    for index, accepted in enumerate(step.accepted):
        words = [upsampler._model.decode([token]) for token in tree_tokens[index]]
        paths = []
        for padded_path in batch.draft_indices[index]:
            drafts = padded_path[padded_path > 0].tolist()  # the root is node 0, and so is the padding
            if drafts:
                paths.append([0, *drafts])
        trees.append(DraftTree(words, paths, masks[index], packed_masks[index], accepted.tolist()))
    return trees


def pick_tree(passes: Passes) -> DraftTree:
    """Pick a tree that is worth a look: small enough to read, and if possible with accepted drafts and branches."""

    def merit(tree: DraftTree) -> tuple[bool, bool, int, int]:
        depth = tree.mask.sum(axis=1).max()
        is_legible = len(tree.words) <= MOST_NODES and bool(depth <= MOST_DEPTH)
        return is_legible, len(tree.accepted) > 2, len(tree.paths), len(tree.words)

    return max((tree for trees in passes for tree in trees), key=merit)


def tokens_per_step(passes: Passes) -> list[int]:
    """Count the tokens that each leaf gained in each pass."""
    return [len(tree.accepted) for trees in passes for tree in trees]


def label_token(word: str) -> str:
    """Give a token a label that shows, and that matplotlib does not read as mathematics."""
    if not word:
        return "(end)"
    if word.isspace():
        return "(space)"
    return word.strip().replace("$", r"\$")


def draw_tree(tree: DraftTree) -> None:
    """Draw the tree, with its accepted path in green, above the mask under which the model reads it."""
    plt = import_pyplot("draw_tree")
    rows = max(len(tree.paths), 1)
    heights = [0.4 + 0.65 * rows, 0.8 + 0.22 * len(tree.words)]
    figure = plt.figure(figsize=(WIDTH, sum(heights)))
    upper_half, lower_half = figure.subfigures(2, height_ratios=heights)
    labels = [label_token(word) for word in tree.words]

    tree_axis = upper_half.subplots()
    places = {0: (0, 0)}  # a node stands at its depth, in the row of the first path that has it
    for row, path in enumerate(tree.paths):
        for depth, node in enumerate(path):
            places.setdefault(node, (depth, -row))
        xs, ys = zip(*(places[node] for node in path), strict=True)
        tree_axis.plot(xs, ys, color="grey")
    for node, (x, y) in places.items():
        box = {"boxstyle": "round", "facecolor": "palegreen" if node in tree.accepted else "white"}
        tree_axis.text(x, y, f"{node}\n{labels[node]}", ha="center", va="center", bbox=box)
    tree_axis.set(title="Token 0 and the drafts after it; green was kept", ylim=(0.5 - rows, 0.5), xmargin=0.1)
    tree_axis.axis("off")

    mask_axis = lower_half.subplots()
    mask_axis.imshow(tree.mask, cmap="Blues", vmin=0, vmax=1.3)
    mask_axis.set(title="The mask", xticks=range(len(labels)), xlabel="sees these tokens", ylabel="this token")
    mask_axis.set_yticks(range(len(labels)), [f"{label} {node}" for node, label in enumerate(labels)])
    plt.show()


def draw_accepted(runs: Mapping[str, Sequence[int]]) -> None:
    """Draw, for each run, how often a leaf gained 1, 2, 3... tokens in a step."""
    plt = import_pyplot("draw_accepted")
    _, axes = plt.subplots(len(runs), figsize=(WIDTH, 2 * len(runs)), sharex=True, squeeze=False)
    for axis, (name, gains) in zip(axes.flat, runs.items(), strict=True):
        distinct_gains, steps = np.unique(gains, return_counts=True)
        axis.bar(distinct_gains, steps)
        axis.set(title=f"{name}: {np.mean(gains):.1f} tokens a step", ylabel="steps")
        axis.locator_params(integer=True)
    axes[-1, 0].set(xlabel="tokens that a leaf gained in a step")
    plt.show()
