"""What a step cache skipped, and whether that was better than taking fewer steps."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from matplotlib.axes import Axes

from visualgen.media.compare import psnr
from visualgen.notebook.charts import WIDTH
from visualgen.notebook.plots import plt

if TYPE_CHECKING:
    from visualgen.engine.output import VisualGenOutput


class Point(NamedTuple):
    work: int  # in steps' worth
    psnr: float


def steps_of(output: "VisualGenOutput") -> int:
    return int(output.receipt["request"]["num_inference_steps"])


def work_in_steps(output: "VisualGenOutput") -> int:
    """How many plain steps run as many transformer blocks as this request ran, rounded up."""
    skipped = output.receipt["skipped"]
    blocks_in_all: int = skipped["of_blocks"]
    blocks_run: int = blocks_in_all - skipped["blocks"]
    return math.ceil(steps_of(output) * blocks_run / blocks_in_all)


def draw_computed_steps(cached: Mapping[str, "VisualGenOutput"]) -> None:
    """Draw a row of squares for each output: which of its steps ran in full, in the pass with the prompt."""
    figure, axis = plt.subplots(figsize=(WIDTH, 1.3 + 0.35 * len(cached)))
    for row, output in enumerate(cached.values()):
        reused = output.receipt["skipped"]["steps"]["prompt"]
        computed = [step for step in range(1, steps_of(output) + 1) if step not in reused]
        dark = axis.scatter(computed, [row] * len(computed), marker="s", color="C0")
        light = axis.scatter(reused, [row] * len(reused), marker="s", color="0.85")
    axis.set_yticks(range(len(cached)), list(cached))
    axis.set(xlabel="step", ylim=(len(cached) - 0.5, -0.5), title="Which steps each cache computes")
    figure.legend([dark, light], ["computed in full", "reuses earlier work"], loc="outside lower center", ncols=2)


def label_points(axis: Axes, points: Mapping[str, Point]) -> None:
    """Write each name to the left of its point, raised where it would cover the name below."""
    bottom, top = axis.get_ylim()
    line_height = 0.06 * (top - bottom)
    height = -math.inf
    for name, point in sorted(points.items(), key=lambda item: item[1].psnr):
        height = max(point.psnr, height + line_height)
        leader = {"arrowstyle": "-", "color": "C0", "linewidth": 0.6, "relpos": (1, 0.5)}
        axis.annotate(name, point, (point.work - 1, height), color="C0", ha="right", va="center", arrowprops=leader)


def draw_against_fewer_steps(
    pairs: Mapping[str, tuple["VisualGenOutput", "VisualGenOutput"]], full: "VisualGenOutput"
) -> None:
    """Plot PSNR against `full` by work, for pairs of a picture made with a cache and one made in fewer steps."""
    caches = {}
    rivals = []
    for name, (output, rival) in pairs.items():
        point = Point(work_in_steps(output), psnr(output.image, full.image))
        if math.isinf(point.psnr):
            print(f"{name} is not drawn: it changed no pixel.")
            continue
        caches[name] = point
        rivals.append(Point(work_in_steps(rival), psnr(rival.image, full.image)))
    if not caches:
        return

    figure, axis = plt.subplots(figsize=(WIDTH, 4.4))
    axis.plot(*np.transpose(sorted(rivals)), "o-", color="0.5", label="no cache, in that many steps")
    axis.plot(*np.transpose(list(caches.values())), "D", color="C0", label="a cache")
    axis.margins(y=0.15)
    axis.set_xlim(left=0)
    label_points(axis, caches)
    axis.set_xticks([0, *(rival.work for rival in rivals)])
    axis.grid(axis="x", color="0.92")
    axis.set_xlabel("work: the transformer blocks that ran, in steps' worth")
    axis.set_ylabel(f"PSNR against all {steps_of(full)} steps, dB")
    axis.set_title("Above the grey line, a cache beats fewer steps")
    figure.legend(loc="outside lower center", ncols=2)
