"""Whole requests: stock diffusers, and then ours with one more speed-up on each rung. They run in turns."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
import torch
from torch import Tensor

from visualgen.config.attention import HOPPER_RECIPE
from visualgen.engine.runner import Runner
from visualgen.errors import CheckpointError
from visualgen.guardrail.policy import make_policy
from visualgen.kernels.measure import speed_up
from visualgen.media.compare import psnr
from visualgen.models.cosmos3.pipeline import Cosmos3Pipeline
from visualgen.pocket.random_model import save_random_model
from visualgen.request.params import VisualGenParams
from visualgen.request.plan import Plan
from visualgen.request.resolve import resolve
from visualgen.request.service import open_service

# The default model, with 7 x 30 x 39 = 8,190 video tokens, and 1,500 of text with the four that frame it.
MODEL: dict[str, Any] = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 2}
HEADS: dict[str, Any] = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128}
SHAPE, PROMPT = {"width": 1248, "height": 960, "num_frames": 25}, "red car " * 748

ATTENTION = {"backend": "TRTLLM", "quant_attention_config": HOPPER_RECIPE._asdict() | {"smooth_k": True}}
RUNGS: dict[str, dict[str, Any]] = {
    "visualgen, dense": {"torch_compile_config": {"enable": False}},
    "+ INT8 attention": {"attention_config": ATTENTION},
    "+ INT8 linears": {"quant_config": {"quant_algo": "INT8"}},
    "+ compile": {"torch_compile_config": {"enable": True}},
}
STOCK = "stock diffusers"
Run = Callable[[], tuple[Tensor, dict[str, float]]]  # frames, and seconds by stage


@dataclass(frozen=True)
class Rung:
    name: str
    seconds: dict[str, float]  # medians. Stock diffusers reads the prompt again in every step, as part of denoising
    speed_up: float  # of reading the prompt and denoising: the median of the rounds' ratios
    psnr: float | None  # against stock; None if the pixels are the same
    largest_difference: int


def save_default_model(folder: Path) -> Path:
    return save_random_model(folder, distilled=True, **MODEL, **HEADS)


def stock_run(runner: Runner, plan: Plan) -> Run:
    folder, checkpoint = runner.pipeline.folder, runner.checkpoint
    options = {name: getattr(plan, name) for name in ("width", "height", "num_frames")}
    options |= {"prompt": plan.prompt_text, "add_resolution_template": False, "add_duration_template": False}
    options |= {"fps": plan.frame_rate, "output_type": "pt"}
    if checkpoint.distilled:
        stock = diffusers.Cosmos3DistilledModularPipeline.from_pretrained(str(folder))
        stock.load_components(dtype=runner.dtype)
        options["output"] = "videos"
    else:
        stock = diffusers.Cosmos3OmniPipeline.from_pretrained(folder, dtype=runner.dtype, enable_safety_checker=False)
        options |= {name: getattr(plan, name) for name in ("num_inference_steps", "guidance_scale")}
        options["negative_prompt"] = plan.negative_text
    stock.to(runner.device).set_progress_bar_config(disable=True)

    def run() -> tuple[Tensor, dict[str, float]]:
        first: dict[object, float] = {}

        def note(module: object, inputs: object) -> None:
            first.setdefault(module, runner.pipeline.clock())

        with ExitStack() as hooks:
            for module in (stock.transformer, stock.vae.post_quant_conv):
                hooks.enter_context(module.register_forward_pre_hook(note))
            out = stock(**options, generator=torch.Generator().manual_seed(plan.seed))
        frames = (255 * (out if checkpoint.distilled else out.video).float()).round().byte().movedim(1, 3).cpu()
        denoising, decoding = first.values()
        return frames, {"read_prompt": 0.0, "denoise": decoding - denoising, "decode": time.perf_counter() - decoding}

    return run


def our_run(runner: Runner, plan: Plan) -> Run:
    def run() -> tuple[Tensor, dict[str, float]]:
        assert isinstance(runner.pipeline, Cosmos3Pipeline)
        runner.pipeline.prompts.clear()  # a kept prompt would flatter us
        frames, receipt = runner.run(plan)
        return frames, {stage: receipt["seconds"][stage] for stage in ("read_prompt", "denoise", "decode")}

    if runner.pipeline.setup.compiled:
        run()
    return run


def prepare(
    model: str, prompt: str, params: VisualGenParams, device: str | None, compile: bool
) -> Iterator[tuple[str, Run]]:
    config: dict[str, Any] = {}
    for name, keys in list(RUNGS.items())[: None if compile else -1]:
        service = open_service(model, config := config | keys, device, make_policy("off", None, False))
        if not service.checkpoint.is_cosmos3:
            raise CheckpointError(f"the ladder is built for Cosmos3, and {model} is {service.checkpoint.family.name}")
        runner, plan = Runner(service, warm_up=False), resolve(prompt, params, service.checkpoint)
        if config == keys:
            yield STOCK, stock_run(runner, plan)
        yield name, our_run(runner, plan)


def climb(runs: dict[str, Run], rounds: int, progress: Callable[[], object]) -> list[Rung]:
    frames, taken = dict[str, Tensor](), {name: list[dict[str, float]]() for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            frames[name], seconds = run()
            taken[name].append(seconds)
            progress()
    denoising = {name: [each["read_prompt"] + each["denoise"] for each in rows] for name, rows in taken.items()}
    rungs = []
    for name, rows in taken.items():
        largest = int((frames[name].short() - frames[STOCK]).abs().max())
        medians = {stage: statistics.median(row[stage] for row in rows) for stage in rows[0]}
        quality = psnr(frames[name], frames[STOCK]) if largest else None
        rungs.append(Rung(name, medians, speed_up(denoising[STOCK], denoising[name]), quality, largest))
    return rungs
