"""Two of Super's blocks on a whole clip, in bfloat16 and FP8, eager and compiled: their time, and their agreement."""

import statistics
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

from torch import Tensor

from benchmarks.gpu.part import Part
from benchmarks.gpu.random_model import load_model, plan_clip, write_model
from tests.gpu.stand_ins import compiler_on
from visualgen.kernels.measure import find_error
from visualgen.models.outputs import Step
from visualgen.models.state import Observer

LAYERS = 2
STEPS = 4  # the first compiles, and the rest are timed
MOST_ERROR = {"bf16": 0.03, "fp8": 0.15}  # the relative L1 of the first velocity, from eager bfloat16's


class StepsDone(Exception):
    """Ends the request before the decoder."""


def run_steps(part: Part, folder: Path, compiled: bool, figures: dict[str, Any]) -> Tensor:
    """Time the steps, and return the first one's velocity."""
    service, runner = load_model(part, folder, compiled=compiled)
    plan = plan_clip(part, service, num_inference_steps=STEPS, guidance_scale=1)
    velocities: list[Tensor] = []
    times = [part.clock()]

    def on_outputs(denoiser: str, branch: str, time_embedding: Tensor, outputs: list[Tensor]) -> None:
        velocities.extend(outputs)

    def on_step(step: Step) -> None:
        times.append(part.clock())
        if step.number == STEPS:
            raise StepsDone

    with suppress(StepsDone):
        runner.variant(observer=Observer(on_outputs=on_outputs)).generate(plan, on_step)
    first, *later = [end - start for start, end in pairwise(times)]
    figures["first_step_seconds"] = round(first, 2)
    figures["ms_per_block"] = round(1000 * statistics.median(later) / LAYERS, 2)
    figures["kernels"] = runner.execution.name_kernels(STEPS, {layer.kernel for layer in runner.pipeline.quantized})
    figures["warnings"] = [*runner.execution.warnings, *runner.pipeline.warnings]
    assert runner.execution.compiled == compiled, figures["warnings"]
    return velocities[0]


def run(part: Part) -> None:
    """Run each format eager and compiled, and compare each with the first: eager bfloat16."""
    wanted = None
    for format in ("bf16", "fp8"):
        folder = write_model(part, "super", fp8=format == "fp8", num_hidden_layers=LAYERS)
        for compiled in (False, True):
            with part.check(f"{format}, {'compiled' if compiled else 'eager'}") as figures, compiler_on(part.device):
                got = run_steps(part, folder, compiled, figures)
                assert got.std() > 0.1, "the velocity is flat"
                if format == "bf16" and not compiled:
                    wanted = got
                    continue
                assert wanted is not None, "eager bfloat16 failed, so there is nothing to compare with"
                error = find_error(got, wanted)
                figures.update(error._asdict())
                assert error.relative_l1 <= MOST_ERROR[format], f"against eager bfloat16 it has {error}"
                assert "self-test" not in str(figures["warnings"]), "a kernel failed its self-test"
