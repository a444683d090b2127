"""A whole model makes one clip, compiled as a server would run it, and its peak is set beside `check`'s estimate."""

import time
from typing import Any

import torch

from benchmarks.gpu.part import Part
from benchmarks.gpu.random_model import load_model, plan_clip, write_model
from tests.gpu.stand_ins import compiler_on
from visualgen.execution.memory import memory_needed
from visualgen.models.outputs import Step


def make_clip(part: Part, model: str, *, fp8: bool, **params: Any) -> None:
    """Make three checks, each only if the one before got its result: the load, the clip and the peak of memory."""
    runner = None
    with part.check("load") as figures:
        started = time.perf_counter()
        service, runner = load_model(part, write_model(part, model, fp8=fp8), compiled=True)
        figures["seconds"] = round(time.perf_counter() - started, 1)
        assert "self-test" not in str(runner.pipeline.warnings), runner.pipeline.warnings
    if runner is None:
        return

    plan = plan_clip(part, service, **params)
    frames = None
    if part.device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    with part.check("clip") as figures, compiler_on(part.device):
        figures["shape"] = str(plan.shape)
        figures["step_seconds"] = []  # the first includes the prompt and compiling
        times = [part.clock()]

        def on_step(step: Step) -> None:
            times.append(part.clock())
            figures["step_seconds"].append(round(times[-1] - times[-2], 3))
            part.save("clip", "unfinished", figures)

        generation = runner.run(plan, on_step)
        frames = generation.outputs.video
        receipt = generation.receipt.to_json()
        figures.update({key: receipt[key] for key in ("seconds", "kernels", "warnings")})
        figures["prompt_tokens"] = receipt["prompt"]["tokens"]
        assert frames.shape == (plan.num_frames, plan.height, plan.width, 3), f"the frames are {frames.shape}"
        assert not {"black", "flat"} & set(receipt["flags"]), "random weights should give noise"
    if frames is None:
        return

    estimate = round(memory_needed(runner.execution, plan.shape).total)
    if part.device != "cuda":
        part.save("memory", "skipped", {"estimate_bytes": estimate, "reason": "only a GPU counts its peak"})
        return
    with part.check("memory") as figures:
        peak = torch.cuda.max_memory_allocated()
        figures["estimate_bytes"] = estimate
        figures["peak_bytes"] = peak
        figures["peak_reserved_bytes"] = torch.cuda.max_memory_reserved()
        assert peak <= estimate, f"the peak is {peak / 1e9:.1f} GB, and `check` says {estimate / 1e9:.1f}"
