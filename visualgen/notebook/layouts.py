"""Drawings of the ways in which ranks share a clip, and of what each way costs."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch

from visualgen.check.layouts import Layout
from visualgen.notebook.plots import plt

RANK_COLOURS = ["C0", "C1"]
FITS = "C2"
TOO_LARGE = "0.7"


def draw_shares() -> None:
    """For each scheme, which of two ranks computes which attention scores, in a model with two heads."""
    branch, query, head, key = np.indices((2, 2, 2, 2)).reshape(4, 4, 4)
    ranks = {"cfg": branch, "ulysses": head, "tp": head, "ring": query, "attn2d [1, 2]": key}
    figure, axes = plt.subplots(2, 3, figsize=(5.6, 4.2), sharey=True)
    for axis, (scheme, rank) in zip(axes.flat, ranks.items(), strict=False):
        axis.imshow(rank, cmap=ListedColormap(RANK_COLOURS))
        axis.axhline(1.5, color="white", linewidth=5)
        axis.axvline(1.5, color="white", linewidth=5)
        axis.set_title(scheme, size=13, weight="bold")
        axis.set_xticks([0.5, 2.5], ["head 0", "head 1"])
        axis.set_yticks([0.5, 2.5], ["prompt", "negative"], rotation=90, va="center")
        axis.tick_params(length=0)
        axis.spines[:].set_visible(False)
    legend = [Patch(color=colour, label=f"rank {rank}") for rank, colour in enumerate(RANK_COLOURS)]
    axes[-1, -1].legend(handles=legend, loc="center", fontsize=13)
    axes[-1, -1].axis("off")
    figure.supxlabel("in each square: keys across, queries down", size=11)
    plt.show()


def draw_megabytes(sizes: Mapping[str, float], label: str) -> None:
    """A bar for each scheme. `sizes` are in bytes."""
    _, axis = plt.subplots(figsize=(5.6, 0.8 + 0.3 * len(sizes)))
    bars = axis.barh(list(sizes), [size / 1e6 for size in sizes.values()])
    axis.bar_label(bars, fmt="%.2f", padding=3)
    axis.set(xlabel=label, ylabel="scheme", xmargin=0.12)
    axis.invert_yaxis()
    plt.show()


def short_name(layout: Layout) -> str:
    """Such as "tp 2, ring 4"."""
    return ", ".join(f"{key.removesuffix('_size')} {value}" for key, value in layout.keys.items())


def draw_plan(layouts: Sequence[Layout], gpu_gb: float) -> None:
    """Each layout's estimated memory and traffic, in green if it fits a GPU of `gpu_gb`."""
    if not layouts:
        print("No layout of that many ranks suits this model.")
        return
    names = [short_name(layout).replace("tp_layout ", "") or "one rank" for layout in layouts]
    colours = [FITS if layout.memory < gpu_gb * 1e9 else TOO_LARGE for layout in layouts]
    figure, (memory, traffic) = plt.subplots(1, 2, figsize=(5.6, 1.4 + 0.25 * len(layouts)), sharey=True)
    memory.barh(names, [layout.memory / 1e9 for layout in layouts], color=colours)
    memory.axvline(gpu_gb, color="black", linestyle=":")
    memory.set(xlabel="estimated GB\nheld on each GPU", ylim=(len(layouts) - 0.4, -0.6))
    traffic.barh(names, [layout.traffic / 1e9 for layout in layouts], color=colours)
    traffic.set(xlabel="estimated GB\nsent in a step")
    legend = [Patch(color=FITS, label=f"fits {gpu_gb:g} GB"), Patch(color=TOO_LARGE, label="does not fit")]
    figure.legend(handles=legend, loc="outside upper right", ncols=2)
    plt.show()
