"""What the upsampler's decoder did in each forward pass, and drawings of it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from visualgen.upsample.api import Upsampler

MOST_NODES = 10  # in a tree that is legible on a phone
MOST_DEPTH = 6


@dataclass(frozen=True)
class DraftTree:
    """One leaf in one pass."""

    words: list[str]  # in the order of the batch: the root, path 0, then what is new in each other path
    paths: list[list[int]]  # as places in `words`
    mask: np.ndarray
    packed_mask: np.ndarray
    accepted: list[int]  # the root, and the drafts that were right. Each gave one token


Passes = list[list[DraftTree]]


@contextmanager
def record_drafts(upsampler: "Upsampler") -> Iterator[Passes]:
    """The trees of each forward pass. The list is filled when the block ends."""
    passes: Passes = []
    steps = upsampler._steps = []
    try:
        yield passes
    finally:
        upsampler._steps = None
    for step in steps:
        batch = step.batch
        trees = []
        tokens = np.split(batch.tokens, batch.lengths.cumsum())[batch.contexts : -1]
        packed = np.split(batch.packed_masks, batch.generation_lengths.cumsum())
        for number, mask in enumerate(batch.masks()[batch.contexts :]):
            words = [upsampler._model.decode([token]) for token in tokens[number]]
            paths = [[0, *row[row > 0].tolist()] for row in batch.draft_indices[number] if row.any()]
            trees.append(DraftTree(words, paths, mask, packed[number], step.accepted[number].tolist()))
        passes.append(trees)


def pick_tree(passes: Passes) -> DraftTree:
    """A tree that is worth a look: small enough to read, and if possible with branches and with accepted drafts."""
    trees = [tree for trees in passes for tree in trees]
    small = [tree for tree in trees if len(tree.words) <= MOST_NODES and tree.mask.sum(axis=1).max() <= MOST_DEPTH]
    return max(small or trees, key=lambda tree: (len(tree.accepted) > 2, len(tree.paths), len(tree.words)))


def tokens_per_step(passes: Passes) -> list[int]:
    """How many tokens each leaf gained in each pass."""
    return [len(tree.accepted) for trees in passes for tree in trees]


def draw_tree(tree: DraftTree) -> None:
    """The tree, with its accepted path in green, above the mask under which the model reads it."""
    from visualgen.notebook.plots import plt

    rows = max(len(tree.paths), 1)
    heights = [0.4 + 0.65 * rows, 0.8 + 0.22 * len(tree.words)]
    figure = plt.figure(figsize=(5.6, sum(heights)))
    top, bottom = (part.subplots() for part in figure.subfigures(2, height_ratios=heights))
    labels = [word.strip().replace("$", r"\$") or ("(space)" if word else "(end)") for word in tree.words]
    places = {0: (0, 0)}
    for row, path in enumerate(tree.paths):
        for depth, node in enumerate(path):
            places.setdefault(node, (depth, -row))
        top.plot(*zip(*(places[node] for node in path), strict=True), color="grey")
    for node, place in places.items():
        box = {"boxstyle": "round", "facecolor": "palegreen" if node in tree.accepted else "white"}
        top.text(*place, f"{node}\n{labels[node]}", ha="center", va="center", bbox=box)
    top.set(title="Token 0 and the drafts after it; green was kept", ylim=(0.5 - rows, 0.5), xmargin=0.1)
    top.axis("off")
    bottom.imshow(tree.mask, cmap="Blues", vmin=0, vmax=1.3)
    bottom.set(title="The mask", xticks=range(len(labels)), xlabel="sees these tokens", ylabel="this token")
    bottom.set_yticks(range(len(labels)), [f"{label} {node}" for node, label in enumerate(labels)])
    plt.show()


def draw_accepted(runs: Mapping[str, Sequence[int]]) -> None:
    """For each run, how often a leaf gained 1, 2, 3... tokens in a step."""
    from visualgen.notebook.plots import plt

    _, axes = plt.subplots(len(runs), figsize=(5.6, 2 * len(runs)), sharex=True, squeeze=False)
    for axis, (name, counts) in zip(axes.flat, runs.items(), strict=True):
        axis.bar(*np.unique(counts, return_counts=True))
        axis.set(title=f"{name}: {np.mean(counts):.1f} tokens a step", ylabel="steps")
        axis.locator_params(integer=True)
    axes[-1, 0].set(xlabel="tokens that a leaf gained in a step")
    plt.show()
