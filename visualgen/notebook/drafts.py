"""What the upsampler's decoder did in each forward pass, and drawings of it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from visualgen.upsample.api import Upsampler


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
        batch, trees = step.batch, []
        tokens = np.split(batch.tokens, batch.lengths.cumsum())[batch.contexts : -1]
        packed = np.split(batch.packed_masks, batch.generation_lengths.cumsum())
        for number, mask in enumerate(batch.masks()[batch.contexts :]):
            words = [upsampler._model.decode([token]) for token in tokens[number]]
            paths = [[0, *row[row > 0].tolist()] for row in batch.draft_indices[number] if row.any()]
            trees.append(DraftTree(words, paths, mask, packed[number], step.accepted[number].tolist()))
        passes.append(trees)


def draw_tree(tree: DraftTree) -> None:
    """The tree, with its accepted path in green, beside the mask under which the model reads it."""
    import matplotlib.pyplot as plt

    _, (left, right) = plt.subplots(1, 2, figsize=(11, 3.8), width_ratios=[2, 1])
    labels = [word.strip().replace("$", r"\$") or ("(space)" if word else "(end)") for word in tree.words]
    places = {0: (0, 0)}
    for row, path in enumerate(tree.paths):
        for depth, node in enumerate(path):
            places.setdefault(node, (depth, -row))
        left.plot(*zip(*(places[node] for node in path), strict=True), color="grey")
    for node, place in places.items():
        box = {"boxstyle": "round", "facecolor": "palegreen" if node in tree.accepted else "white"}
        left.text(*place, f"{node}\n{labels[node]}", ha="center", va="center", fontsize=9, bbox=box)
    left.set(title="The drafts; green was accepted", ylim=(0.5 - max(len(tree.paths), 1), 0.5))
    left.axis("off")
    right.imshow(tree.mask, cmap="Blues", vmin=0, vmax=1.3)
    right.set(title="Each row sees its ancestors", xticks=range(len(labels)))
    right.set_yticks(range(len(labels)), [f"{label} {node}" for node, label in enumerate(labels)])
    plt.show()


def draw_accepted(runs: Mapping[str, Sequence[int]]) -> None:
    """For each run, how often a leaf gained 1, 2, 3... tokens in a step."""
    import matplotlib.pyplot as plt

    _, axes = plt.subplots(1, len(runs), figsize=(11, 2.6), sharex=True, squeeze=False)
    for axis, (name, counts) in zip(axes[0], runs.items(), strict=True):
        axis.bar(*np.unique(counts, return_counts=True))
        axis.set(title=f"{name}: {np.mean(counts):.1f} a step", xlabel="tokens accepted in a step", ylabel="steps")
        axis.locator_params(integer=True)
    plt.show()
