"""What a step cache skipped, and whether that was better than taking fewer steps."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from visualgen.notebook.charts import WIDTH, draw_spread
from visualgen.notebook.plots import plt

if TYPE_CHECKING:
    from visualgen.engine.output import VisualGenOutput


def receipt_of(output: "VisualGenOutput") -> dict[str, Any]:
    if output.receipt is None:
        raise ValueError(f"there is nothing to measure, as this request failed: {output.error}")
    return output.receipt


def steps_of(output: "VisualGenOutput") -> int:
    return int(receipt_of(output)["request"]["num_inference_steps"])


def work_in_steps(output: "VisualGenOutput") -> int:
    """How many plain steps run as many transformer blocks as this request ran, rounded up."""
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
        dark = axis.scatter(computed, [row] * len(computed), marker="s", color="C0")
        light = axis.scatter(reused, [row] * len(reused), marker="s", color="0.85")
    axis.set_yticks(range(len(cached)), list(cached))
    axis.set(xlabel="step", ylim=(len(cached) - 0.5, -0.5), title="Which steps each cache computes")
    figure.legend([dark, light], ["computed in full", "reuses earlier work"], loc="outside lower center", ncols=2)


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
