"""The probe: one small fixed request on the real model, made exactly and then with what `fast` would choose."""

import gc
import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from visualgen.checkpoint.profile import Shape
from visualgen.checkpoint.reader import Checkpoint
from visualgen.errors import GenerationError, NoRoomError, WorkerLostError
from visualgen.execution.fast import FastChoice
from visualgen.execution.plan import ExecutionPlan
from visualgen.media.compare import psnr
from visualgen.models.pipeline import Pipeline
from visualgen.models.state import RequestState
from visualgen.parallel.mesh import Mesh
from visualgen.request.params import VisualGenParams
from visualgen.request.plan import Plan
from visualgen.request.refusals import split_problems
from visualgen.request.resolve import defaults_for, resolve
from visualgen.request.warm_up import with_stand_in_image

log = logging.getLogger(__name__)

LoadPipeline = Callable[[ExecutionPlan, Mesh], Pipeline]
Parts = Mapping[str, str]  # what is chosen, by part

PROMPT = "a red car moves right on a road by day"  # in words that the pocket models know too
PROBE_PIXELS = {"cpu": 110_000, "cuda": 2_100_000}  # over all its frames, by type of device
MOST_STEPS = 12


def shrink(shape: Shape, checkpoint: Checkpoint, most_pixels: int) -> Shape:
    """Bring a shape within so many pixels: first to two latent frames, and then to smaller sides."""
    if shape.width * shape.height * shape.num_frames <= most_pixels:
        return shape
    frames = min(shape.num_frames, checkpoint.frames_per_latent + 1)
    scale = min(math.sqrt(most_pixels / (shape.width * shape.height * frames)), 1)
    step = checkpoint.size_step
    width, height = (max(int(side * scale / step), 1) * step for side in (shape.width, shape.height))
    return Shape(width=width, height=height, num_frames=frames)


def plan_probe(execution: ExecutionPlan, shape: Shape) -> Plan:
    """Plan the probe's request: a small copy of the shape, but large enough to share among the ranks."""
    checkpoint = execution.checkpoint
    parallel = execution.args.parallel_config
    most_pixels = PROBE_PIXELS[execution.device.type]
    small = shrink(shape, checkpoint, most_pixels)
    while small != shape and any(split_problems(small, checkpoint, parallel)):
        most_pixels *= 2
        small = shrink(shape, checkpoint, most_pixels)

    steps = defaults_for(checkpoint, "video").num_inference_steps
    params = VisualGenParams(
        **dict(small),
        num_inference_steps=steps if checkpoint.distilled else min(steps, MOST_STEPS),
        seed=0,
        extra_params={"use_guardrails": False},
    )
    return resolve(PROMPT, with_stand_in_image(params, checkpoint), checkpoint, parallel)


class Probe:
    """Compares set-ups with the exact one, and holds one copy of the weights at most. All ranks use it together."""

    def __init__(self, execution: ExecutionPlan, shape: Shape, mesh: Mesh, load: LoadPipeline) -> None:
        self.execution = replace(execution, compiled=False, cuda_graphs=False)  # for one request, both only cost time
        self.plan = plan_probe(execution, shape)
        self.mesh = mesh
        self.load = load
        self.pipeline: Pipeline | None = None
        self.reference = torch.empty(0)
        self.reference_parts: Parts = {}
        self.results: dict[frozenset[tuple[str, str]], float] = {}

    def generate(self, parts: Parts) -> Tensor:
        """Make the request with these parts. Their kernels run even though it is below any break-even."""
        execution = replace(self.execution.with_fast(FastChoice.model_validate(parts)), cuda_graphs=False)
        if self.pipeline is None or self.pipeline.load_plan.how_it_loads() != execution.how_it_loads():
            self.unload()
            self.pipeline = self.load(execution, self.mesh)
        pipeline = self.pipeline
        return pipeline.generate(
            RequestState(self.plan, execution, self.mesh, pipeline.offload, pipeline.quantized)
        ).video

    def make_reference(self, parts: Parts) -> None:
        """Make the result that the others are compared with. It has no parts, unless the model needs them to fit."""
        log.info("fast: probing with %s in %d steps", self.plan.shape, self.plan.num_inference_steps)
        try:
            self.reference = self.generate(parts)
        except GenerationError as error:
            raise GenerationError(
                f"fast has nothing to compare with, as its probe failed without it: {error}"
            ) from None
        except torch.OutOfMemoryError as error:
            if self.mesh.config.ranks > 1:  # the others may be waiting for this one
                raise
            raise NoRoomError(f"the weights leave no room on the GPU for even a small request: {error}") from None
        self.reference_parts = parts

    def psnr(self, parts: Parts) -> float:
        """Measure how near the reference these parts stay, in dB. It is 0 if they fail."""
        key = frozenset(parts.items())
        if key not in self.results:
            self.results[key] = self.mesh.from_leader(self.compare(parts) if parts else math.inf)
        return self.results[key]

    def compare(self, parts: Parts) -> float:
        """Make the request with these parts, and compare it with the reference. Only rank 0's answer counts."""
        choice = FastChoice.model_validate(parts)
        try:
            video = self.generate({**self.reference_parts, **parts})
        except Exception as error:  # a vendor's kernel may raise anything
            if not self.can_go_on_after(error):
                raise
            log.warning("fast: the probe failed with %s: %s", choice, error)
            return 0.0
        if self.mesh.rank > 0:  # it may have no frames
            return math.nan
        level = psnr(video, self.reference)
        log.info("fast: the probe gives %.1f dB with %s", level, choice)
        return level

    def can_go_on_after(self, error: Exception) -> bool:
        """Say whether this error leaves no rank waiting for another in the middle of a request."""
        if self.mesh.config.ranks == 1:
            return True
        return isinstance(error, GenerationError | NoRoomError) and not isinstance(error, WorkerLostError)

    def unload(self) -> None:
        self.pipeline = None
        gc.collect()  # the pipelines' hooks make cycles
        torch.cuda.empty_cache()
