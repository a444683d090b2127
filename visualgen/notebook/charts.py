"""The cookbook's matplotlib charts. Each opens a new figure, which Jupyter shows when the cell ends.

Importing this gives pyplot the cookbook's style.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

if TYPE_CHECKING:
    from visualgen.check.layouts import Layout
    from visualgen.engine.output import VisualGenOutput
    from visualgen.execution.memory import Estimate

plt.style.use("visualgen.notebook.book")

WIDTH = 6.4  # inches
NARROW_WIDTH = 5.6
RANK_COLOURS = ["C0", "C1"]
FITS_COLOUR = "C2"
TOO_LARGE_COLOUR = "0.7"


def draw_formats(formats: Mapping[str, Any]) -> None:
    """Draw a tick at each positive value of each number format, as a share of its largest."""
    shares = [np.asarray(values / values.max()) for values in formats.values()]
    _, axis = plt.subplots(figsize=(WIDTH, 0.9 + 0.5 * len(formats)))
    axis.eventplot(shares, linelengths=0.7, linewidths=0.8, colors=[f"C{row}" for row in range(len(shares))])
    axis.set_yticks(range(len(formats)), list(formats))
    axis.set(xlabel="value, as a share of the largest", title="The values that each format can hold")
    axis.invert_yaxis()


def draw_heat_maps(maps: Mapping[str, Any], *, x: str, y: str, colour: str, first_row: int = 0) -> None:
    """Draw 2D arrays one below another, all on one colour scale. `x`, `y` and `colour` are the labels."""
    arrays = {title: np.asarray(values) for title, values in maps.items()}
    largest = max(np.abs(values).max() for values in arrays.values())
    if any(values.min() < 0 for values in arrays.values()):
        colour_map = "RdBu_r"
        smallest = -largest
    else:
        colour_map = "viridis"
        smallest = 0

    figure, axes = plt.subplots(len(arrays), figsize=(WIDTH, 0.4 + 2 * len(arrays)), sharex=True, squeeze=False)
    for axis, (title, values) in zip(axes.flat, arrays.items(), strict=True):
        rows, columns = values.shape
        extent = (-0.5, columns - 0.5, first_row + rows - 0.5, first_row - 0.5)
        image = axis.imshow(values, cmap=colour_map, vmin=smallest, vmax=largest, aspect="auto", extent=extent)
        axis.set(title=title, ylabel=y)
        axis.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
        axis.yaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    axes[-1, 0].set_xlabel(x)
    figure.colorbar(image, ax=axes, label=colour)


def draw_layer_errors(report: Mapping[str, Any]) -> None:
    """From the report of `visualgen tune`, draw the recipes with the least and the most attention error."""
    measured = [result for result in report["results"] if result["layer_errors"]]
    if not measured:
        print("There is nothing to draw: the report has no recipe that ran.")
        return
    measured.sort(key=lambda result: np.mean(result["layer_errors"]))
    maps = {}
    for result in (measured[0], measured[-1]):
        percent = 100 * np.array(result["layer_errors"])
        maps[f"{result['recipe']}: {percent.mean():.1f}% on average"] = percent
    draw_heat_maps(maps, x="layer", y="step", colour="attention error, %", first_row=1)


def draw_spread(rows: Mapping[str, Sequence[float]], *, number_format: str, no_gain: float, dot: str) -> Axes:
    """Draw each row's values as dots, and their median as a bar that is labelled with its own length."""
    figure, axis = plt.subplots(figsize=(WIDTH, 1.4 + 0.45 * len(rows)))
    medians = {name: statistics.median(values) for name, values in rows.items()}
    labels = [f"{name}: {number_format.format(median)}" for name, median in medians.items()]
    bars = axis.barh(labels, list(medians.values()), color="C5")
    for row, values in enumerate(rows.values()):
        (dots,) = axis.plot(values, [row] * len(values), "o", color="black", markersize=4, alpha=0.6)
    line = axis.axvline(no_gain, color="black", linestyle=":", linewidth=1)
    axis.invert_yaxis()
    figure.legend([bars, dots, line], ["median", dot, "no gain"], loc="outside lower center", ncols=3)
    return axis


def draw_speed_ups(speed_ups: Mapping[str, Sequence[float]], *, against: str, title: str) -> None:
    """Draw each row's speed-up in every repeat, and the median."""
    axis = draw_spread(speed_ups, number_format="{:.2f}x", no_gain=1, dot="one repeat")
    axis.set(xlabel=f"times as fast as {against}", title=title)


def draw_memory(needs: Mapping[str, "Estimate"], gpu_gb: float) -> None:
    """Draw each estimate as a bar of its three parts, labelled with their total, against a GPU's memory."""
    _, axis = plt.subplots(figsize=(WIDTH, 1.4 + 0.45 * len(needs)))
    labels = [f"{name}: {need.total / 1e9:.0f} GB" for name, need in needs.items()]
    drawn = np.zeros(len(needs))
    for part in ("weights", "prompts", "activations"):
        sizes = [getattr(need, part) / 1e9 for need in needs.values()]
        axis.barh(labels, sizes, left=drawn, label=part)
        drawn = drawn + sizes
    axis.axvline(gpu_gb, color="black", linestyle=":", linewidth=1, label=f"a GPU of {gpu_gb:g} GB")
    axis.set(xlabel="estimated GPU memory, GB", title="What one clip needs")
    axis.invert_yaxis()
    axis.figure.legend(loc="outside lower center", ncols=4)


def receipt_of(output: "VisualGenOutput") -> dict[str, Any]:
    if output.receipt is None:
        raise ValueError(f"there is nothing to measure, as this request failed: {output.error}")
    return output.receipt


def steps_of(output: "VisualGenOutput") -> int:
    return int(receipt_of(output)["request"]["num_inference_steps"])


def work_in_steps(output: "VisualGenOutput") -> int:
    """Count the uncached steps that would run as many transformer blocks as this request ran, rounded up."""
    skipped = receipt_of(output)["skipped"]
    blocks_in_all: int = skipped["of_blocks"]
    blocks_run: int = blocks_in_all - skipped["blocks"]
    return math.ceil(steps_of(output) * blocks_run / blocks_in_all)


def draw_computed_steps(cached: Mapping[str, "VisualGenOutput"]) -> None:
    """Draw a row of squares for each output: which of its steps ran in full, in the pass with the prompt."""
    figure, axis = plt.subplots(figsize=(WIDTH, 1.3 + 0.35 * len(cached)))
    for row, output in enumerate(cached.values()):
        reused = receipt_of(output)["skipped"]["steps"]["prompt"]
        computed = [step for step in range(1, steps_of(output) + 1) if step not in reused]
        computed_squares = axis.scatter(computed, [row] * len(computed), marker="s", color="C0")
        reused_squares = axis.scatter(reused, [row] * len(reused), marker="s", color="0.85")
    axis.set_yticks(range(len(cached)), list(cached))
    axis.set(xlabel="step", ylim=(len(cached) - 0.5, -0.5), title="Which steps each cache computes")
    labels = ["computed in full", "reuses earlier work"]
    figure.legend([computed_squares, reused_squares], labels, loc="outside lower center", ncols=2)


def draw_gains(gains: Mapping[str, Sequence[float]]) -> None:
    """Draw, for each cache and seed, by how many dB it beat a plain run of the same work."""
    finite = {}
    for name, levels in gains.items():
        if all(map(math.isfinite, levels)):
            finite[name] = levels
        else:  # its rival is the full run itself, whose PSNR is infinite
            print(f"{name} is not drawn: it saved less than one step's work.")
    if finite:
        axis = draw_spread(finite, number_format="{:+.1f} dB", no_gain=0, dot="one seed")
        axis.set(
            xlabel="PSNR with the cache minus PSNR with fewer steps, dB", title="Right of the line, the cache wins"
        )


def draw_shares() -> None:
    """Draw, for each scheme, which of two ranks computes which attention scores, in a model with two heads."""
    # Each is a 4 x 4 picture of 0s and 1s. Its rows are (branch, query), and its columns (head, key).
    branch, query, head, key = np.indices((2, 2, 2, 2)).reshape(4, 4, 4)
    ranks = {"cfg": branch, "ulysses": head, "tp": head, "ring": query, "attn2d [1, 2]": key}
    figure, axes = plt.subplots(2, 3, figsize=(NARROW_WIDTH, 4.2), sharey=True)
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
    """Draw a bar for each scheme. `sizes` are in bytes."""
    _, axis = plt.subplots(figsize=(NARROW_WIDTH, 0.8 + 0.3 * len(sizes)))
    bars = axis.barh(list(sizes), [size / 1e6 for size in sizes.values()])
    axis.bar_label(bars, fmt="%.2f", padding=3)
    axis.set(xlabel=label, ylabel="scheme", xmargin=0.12)
    axis.invert_yaxis()
    plt.show()


def name_layout(layout: "Layout") -> str:
    """Name a layout briefly, such as "tp 2, ring 4"."""
    if not layout.keys:
        return "one rank"
    name = ", ".join(f"{key.removesuffix('_size')} {value}" for key, value in layout.keys.items())
    return name.replace("tp_layout ", "")


def draw_plan(layouts: Sequence["Layout"], gpu_gb: float) -> None:
    """Draw each layout's estimated memory and traffic, in green if it fits a GPU of `gpu_gb`."""
    if not layouts:
        print("No layout of that many ranks suits this model.")
        return
    names = [name_layout(layout) for layout in layouts]
    colours = [FITS_COLOUR if layout.memory < gpu_gb * 1e9 else TOO_LARGE_COLOUR for layout in layouts]
    figure, (memory, traffic) = plt.subplots(1, 2, figsize=(NARROW_WIDTH, 1.4 + 0.25 * len(layouts)), sharey=True)
    memory.barh(names, [layout.memory / 1e9 for layout in layouts], color=colours)
    memory.axvline(gpu_gb, color="black", linestyle=":")
    memory.set(xlabel="estimated GB\nheld on each GPU", ylim=(len(layouts) - 0.4, -0.6))
    traffic.barh(names, [layout.traffic / 1e9 for layout in layouts], color=colours)
    traffic.set(xlabel="estimated GB\nsent in a step")
    fits = Patch(color=FITS_COLOUR, label=f"fits {gpu_gb:g} GB")
    too_large = Patch(color=TOO_LARGE_COLOUR, label="does not fit")
    figure.legend(handles=[fits, too_large], loc="outside upper right", ncols=2)
    plt.show()
