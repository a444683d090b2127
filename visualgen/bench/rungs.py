"""The two kinds of rung on the ladder: stock diffusers, and one of our set-ups.

Each runs a request as far as its latents, and decodes apart from that, so that the ladder can decode a part of them.
"""

import time
from typing import Any, NamedTuple, Protocol

import diffusers
import torch
from einops import rearrange
from torch import Tensor

from visualgen.checkpoint.weight_files import choose_set
from visualgen.engine.room import check_room
from visualgen.engine.runner import ModelRunner
from visualgen.errors import VisualGenError
from visualgen.execution.plan import ExecutionPlan
from visualgen.models.cosmos3.pipeline import Cosmos3Pipeline
from visualgen.models.state import Observer
from visualgen.request.plan import Plan
from visualgen.request.service import Service


class Denoised(NamedTuple):
    latents: Tensor  # (1, channels, frames, height, width), as the rung's own `decode` takes them
    read_prompt: float  # seconds
    denoise: float


class StoppedAtDecoder(BaseException):
    """Ends a request once its latents are finished. It is no Exception, which diffusers would log as a fault."""

    def __init__(self, denoised: Denoised) -> None:
        super().__init__("the request was stopped before its decoding")
        self.denoised = denoised


class Rung(Protocol):
    setup: dict[str, str]  # its dtype and kernels
    warnings: list[str]

    def denoise(self) -> Denoised: ...

    def decode(self, latents: Tensor) -> Tensor:
        """Return uint8 (frames, height, width, 3), on the CPU."""


def hide_progress_bars(block: Any) -> None:
    """Silence a modular pipeline's blocks at any depth. Its own `set_progress_bar_config` reaches only the first."""
    if hasattr(block, "set_progress_bar_config"):
        block.set_progress_bar_config(disable=True)
    for inner in block.sub_blocks.values():
        hide_progress_bars(inner)


def load_stock_pipeline(execution: ExecutionPlan) -> Any:
    """Load diffusers' own pipeline, on the planned device and in the planned dtype."""
    check_room(execution)
    folder = execution.checkpoint.location.with_weights()
    saved = choose_set(folder / "transformer", "diffusers")
    loading = {"dtype": getattr(torch, execution.dtype), "variant": saved.variant if saved else None}
    if execution.checkpoint.distilled:
        stock = diffusers.Cosmos3DistilledModularPipeline.from_pretrained(str(folder))
        stock.load_components(**loading)
        hide_progress_bars(stock._blocks)  # the public `blocks` is a copy
    else:
        stock = diffusers.Cosmos3OmniPipeline.from_pretrained(folder, **loading, enable_safety_checker=False)
        stock.set_progress_bar_config(disable=True)
    stock.to(execution.device.type)
    return stock


def stock_arguments(plan: Plan, distilled: bool) -> dict[str, Any]:
    """Put a request in the words of diffusers' pipeline. The plan's texts already have their templates."""
    arguments = {
        "prompt": plan.prompt_text,
        "add_resolution_template": False,
        "add_duration_template": False,
        "width": plan.width,
        "height": plan.height,
        "num_frames": plan.num_frames,
        "fps": plan.frame_rate,
        "output_type": "pt",
        "generator": torch.Generator().manual_seed(plan.seed),
    }
    if distilled:
        return arguments | {"output": "videos"}
    return arguments | {
        "negative_prompt": plan.negative_text,
        "num_inference_steps": plan.num_inference_steps,
        "guidance_scale": plan.guidance_scale,
    }


class StockRung:
    def __init__(self, execution: ExecutionPlan, plan: Plan) -> None:
        self.pipeline = load_stock_pipeline(execution)
        self.execution = execution
        self.plan = plan
        self.setup = {"dtype": execution.dtype}
        self.warnings: list[str] = []

    def now(self) -> float:
        if self.execution.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def denoise(self) -> Denoised:
        """Time the pipeline from its first forward pass to its decoder. It reads the prompt again in every pass."""
        passes: list[float] = []

        def stop(module: object, inputs: tuple[Tensor]) -> None:
            raise StoppedAtDecoder(Denoised(inputs[0], 0.0, self.now() - passes[0]))

        with (
            self.pipeline.transformer.register_forward_pre_hook(lambda *_: passes.append(self.now())),
            self.pipeline.vae.post_quant_conv.register_forward_pre_hook(stop),
        ):
            try:
                self.pipeline(**stock_arguments(self.plan, self.execution.checkpoint.distilled))
            except StoppedAtDecoder as stopped:
                return stopped.denoised
        raise VisualGenError("stock diffusers never came to its decoder")

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        pixels = self.pipeline.vae.decode(latents).sample
        video = self.pipeline.video_processor.postprocess_video(pixels, output_type="pt")[0]
        return rearrange((255 * video.float()).round().byte(), "t c h w -> t h w c").cpu()


def stop_at_decoder(latents: Tensor, seconds: dict[str, float]) -> None:
    raise StoppedAtDecoder(Denoised(latents, seconds["read_prompt"], seconds["denoise"]))


class OurRung:
    def __init__(self, service: Service, plan: Plan) -> None:
        self.runner = ModelRunner(service, warm_up=False).variant(observer=Observer(on_latents=stop_at_decoder))
        assert isinstance(self.runner.pipeline, Cosmos3Pipeline)
        self.pipeline = self.runner.pipeline
        self.plan = plan
        execution = self.runner.execution.for_shape(plan.shape)
        self.setup = {"dtype": execution.dtype} | self.runner.name_kernels(execution, plan.num_inference_steps)
        self.warnings = [*execution.warnings, *self.pipeline.warnings]
        if execution.uses_compiler:
            self.denoise()  # so that no round includes the compiling

    def denoise(self) -> Denoised:
        self.pipeline.forget_prompts()  # a kept prompt would flatter us
        try:
            self.runner.generate(self.plan, None)
        except StoppedAtDecoder as stopped:
            return stopped.denoised
        raise VisualGenError("the request never came to its decoder")

    def decode(self, latents: Tensor) -> Tensor:
        return self.pipeline.preview(latents)
