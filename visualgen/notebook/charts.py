"""Plots of rounding, speed and memory. Each opens a new figure, which Jupyter shows when the cell ends."""

import statistics
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from visualgen.notebook.plots import plt

if TYPE_CHECKING:
    from visualgen.execution.memory import Estimate

WIDTH = 6.4  # inches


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
    signed = any(values.min() < 0 for values in arrays.values())
    scale: dict[str, Any] = {"cmap": "RdBu_r", "vmin": -largest} if signed else {"cmap": "viridis", "vmin": 0}

    figure, axes = plt.subplots(len(arrays), figsize=(WIDTH, 0.4 + 2 * len(arrays)), sharex=True, squeeze=False)
    for axis, (title, values) in zip(axes.flat, arrays.items(), strict=True):
        rows, columns = values.shape
        extent = (-0.5, columns - 0.5, first_row + rows - 0.5, first_row - 0.5)
        image = axis.imshow(values, vmax=largest, aspect="auto", extent=extent, **scale)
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
