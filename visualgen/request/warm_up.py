"""The requests that `compilation_config` asks to run before the first real one."""

import itertools

from visualgen.checkpoint.cosmos3 import Checkpoint
from visualgen.config import CompilationConfig
from visualgen.errors import RequestError
from visualgen.request.params import VisualGenParams
from visualgen.request.plan import Plan
from visualgen.request.resolve import resolve


def plan_warm_up(config: CompilationConfig, checkpoint: Checkpoint) -> tuple[list[Plan], list[str]]:
    """Each resolution at each length; and for each shape that the model refuses, why."""
    default = checkpoint.profile.video.shape
    resolutions = [(default.height, default.width)] if config.resolutions is None else config.resolutions
    lengths = [default.num_frames] if config.num_frames is None else config.num_frames
    quick = {"num_inference_steps": None if checkpoint.distilled else 2, "extra_params": {"use_guardrails": False}}
    plans, problems = [], []
    for (height, width), frames in [] if config.skip_warmup else itertools.product(resolutions, lengths):
        try:
            if min(width, height, frames) < 1:
                raise RequestError("sizes must be positive")
            params = VisualGenParams(width=width, height=height, num_frames=frames, seed=0)
            plans.append(resolve("warm-up", params.model_copy(update=quick), checkpoint))
        except RequestError as error:
            problems.append(f"[{height}, {width}] x {frames} frames: " + str(error).rpartition("\n  - ")[2])
    return plans, problems
