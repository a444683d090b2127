"""What a step cache skipped, and whether that was better than taking fewer steps."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

from matplotlib.ticker import MaxNLocator

from visualgen.media.compare import psnr
from visualgen.notebook.charts import WIDTH
from visualgen.notebook.plots import plt

if TYPE_CHECKING:
    from visualgen.engine.output import VisualGenOutput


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


def draw_against_fewer_steps(
    cached: Mapping[str, "VisualGenOutput"], shorter: Mapping[int, "VisualGenOutput"], full: "VisualGenOutput"
) -> None:
    """Plot each picture's PSNR against `full`, by the work that it took. `shorter` has plain runs, by their steps."""
    figure, axis = plt.subplots(figsize=(WIDTH, 4.4))
    curve = {steps: psnr(shorter[steps].image, full.image) for steps in sorted(shorter)}
    axis.plot(list(curve), list(curve.values()), "o-", color="0.5", label="no cache, fewer steps")
    below = {"xytext": (5, -11), "textcoords": "offset points", "color": "0.35", "fontsize": 9}
    for steps, level in curve.items():
        if math.isfinite(level):
            axis.annotate(f"{steps} steps", (steps, level), **below)

    legend: str | None = "a cache"
    for name, output in cached.items():
        level = psnr(output.image, full.image)
        if math.isinf(level):
            print(f"{name} is not drawn: it changed no pixel.")
            continue
        work = work_in_steps(output)
        axis.plot(work, level, "D", color="C0", label=legend)
        axis.annotate(name, (work, level), xytext=(-5, 5), textcoords="offset points", color="C0", ha="right")
        legend = None

    axis.margins(x=0.12, y=0.12)
    axis.set_xlim(left=0)
    axis.xaxis.set_major_locator(MaxNLocator(integer=True))
    axis.set_xlabel("work: the transformer blocks that ran, in steps' worth")
    axis.set_ylabel(f"PSNR against all {steps_of(full)} steps, dB")
    axis.set_title("Above the grey line, a cache beats fewer steps")
    figure.legend(loc="outside lower center", ncols=2)
