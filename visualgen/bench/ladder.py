"""Times whole requests on a ladder of set-ups.

Each set-up is a *rung*. The first is stock diffusers, the second is visualgen with nothing turned on, and each further
one adds a speed-up to the one before.
"""

import gc
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import torch
from einops import rearrange
from torch import Tensor

from visualgen.checkpoint.weight_files import choose_set
from visualgen.config.attention import HOPPER_RECIPE
from visualgen.device import choose_device, probe_device
from visualgen.engine.room import check_room, free_device_memory
from visualgen.engine.runner import ModelRunner
from visualgen.errors import CheckpointError
from visualgen.execution.devices import Device
from visualgen.execution.kernels import has_fast_linear
from visualgen.execution.memory import memory_needed
from visualgen.execution.plan import ExecutionPlan
from visualgen.guardrail.policy import Policy
from visualgen.media.compare import psnr
from visualgen.models.cosmos3.pipeline import Cosmos3Pipeline
from visualgen.pocket.random_model import save_random_model
from visualgen.request.params import VisualGenParams
from visualgen.request.plan import Plan
from visualgen.request.resolve import resolve
from visualgen.request.service import Service, open_service

# The default model and request: 7 x 30 x 39 = 8,190 video tokens, and 1,500 of text with the four that frame it.
MODEL: dict[str, Any] = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 2}
HEADS: dict[str, Any] = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128}
SHAPE = {"width": 1248, "height": 960, "num_frames": 25}
PROMPT = "red car " * 748

STOCK = "stock diffusers"
INT8_ATTENTION = {"backend": "TRTLLM", "quant_attention_config": HOPPER_RECIPE._asdict() | {"smooth_k": True}}
STAGES = ("read_prompt", "denoise", "decode")
MARGIN = 1.25  # over our own estimate: stock diffusers also loads the text head, and its activations are larger


class TimedRun(NamedTuple):
    frames: Tensor
    seconds: dict[str, float]  # by stage


Run = Callable[[], TimedRun]
Load = Callable[[], Run]


class Ladder(NamedTuple):
    loaders: dict[str, Load]  # by the rung's name
    in_turns: bool  # all are loaded at once, so that they share any noise. Otherwise, one at a time


class RungTimings(NamedTuple):
    frames: Tensor  # of the last round
    rounds: list[dict[str, float]]  # seconds by stage

    def denoising(self) -> list[float]:
        """Add up each round's seconds for reading the prompt and denoising."""
        return [seconds["read_prompt"] + seconds["denoise"] for seconds in self.rounds]


@dataclass(frozen=True)
class RungResult:
    """One row of the table. `bench --json` prints these fields."""

    name: str
    seconds: dict[str, float]  # medians. Stock diffusers reads the prompt again in every step, as part of denoising
    speed_up: float  # of reading the prompt and denoising: the median of the rounds' ratios
    psnr: float | None  # against stock; None if the pixels are the same
    largest_difference: int
    speed_ups: list[float]  # each round's ratio, which shows the spread


class LadderPolicy(Policy):
    """The ladder keeps no picture, so it runs without the guardrail, and its runners need not warn of that."""

    def __init__(self) -> None:
        super().__init__(guardrail=None, required=False, networks=False)

    def announce(self, *, toy_model: bool) -> None:
        pass


def save_default_model(folder: Path) -> Path:
    return save_random_model(folder, distilled=True, **MODEL, **HEADS)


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


def load_stock_rung(execution: ExecutionPlan, plan: Plan) -> Run:
    """Load stock diffusers, and return the call that times it."""
    stock = load_stock_pipeline(execution)
    distilled = execution.checkpoint.distilled
    first_modules = {"denoise": stock.transformer, "decode": stock.vae.post_quant_conv}  # by stage

    def run() -> TimedRun:
        """Make the clip. Hooks tell the stages apart, as diffusers does not time them."""
        started: dict[str, float] = {}

        def note_start(stage: str, module: object, inputs: object) -> None:
            if execution.device.type == "cuda":
                torch.cuda.synchronize()
            started.setdefault(stage, time.perf_counter())

        with ExitStack() as hooks:
            for stage, module in first_modules.items():
                hooks.enter_context(module.register_forward_pre_hook(partial(note_start, stage)))
            out = stock(**stock_arguments(plan, distilled))
        video = out if distilled else out.video
        frames = rearrange((255 * video.float()).round().byte(), "t c h w -> t h w c").cpu()
        seconds = {
            "read_prompt": 0.0,
            "denoise": started["decode"] - started["denoise"],
            "decode": time.perf_counter() - started["decode"],
        }
        return TimedRun(frames, seconds)

    return run


def load_our_rung(service: Service, plan: Plan) -> Run:
    """Load one of our rungs, and return the call that times it."""
    runner = ModelRunner(service, warm_up=False)
    pipeline = runner.pipeline
    assert isinstance(pipeline, Cosmos3Pipeline)

    def run() -> TimedRun:
        pipeline.forget_prompts()  # a kept prompt would flatter us
        outputs, receipt = runner.run(plan)
        return TimedRun(outputs.video, {stage: receipt.seconds[stage] for stage in STAGES})

    if runner.execution.uses_compiler:
        run()  # so that no round includes the compiling
    return run


def rung_configs(device: Device, compile: bool) -> dict[str, dict[str, Any]]:
    """Write the config of each of our rungs, by name."""
    # On a GPU, INT8's product goes through memory as int32, so FP8 is the better format where there is one.
    algo = "FP8" if has_fast_linear("FP8", device) else "INT8"
    dense: dict[str, Any] = {"torch_compile_config": {"enable": False}}
    attention = dense | {"attention_config": INT8_ATTENTION}
    linears = attention | {"quant_config": {"quant_algo": algo}}
    configs = {"visualgen, dense": dense, "+ INT8 attention": attention, f"+ {algo} linears": linears}
    if compile:
        configs["+ compile"] = linears | {"torch_compile_config": {"enable": True}}
    return configs


def fit_together(executions: Sequence[ExecutionPlan], plan: Plan) -> bool:
    """Say whether the device can hold all of these models while one of them runs."""
    estimates = [memory_needed(each, plan.shape) for each in executions]
    resident = sum(estimate.most_weights + estimate.prompts for estimate in estimates)
    activations = max(estimate.activations for estimate in estimates)
    free, _ = free_device_memory(executions[0].device, local_ranks=1)
    return MARGIN * (resident + activations) <= free


def prepare(model: str, prompt: str, params: VisualGenParams, device_type: str | None, compile: bool) -> Ladder:
    """Check the request and choose how to time it. No weights are loaded yet."""
    policy = LadderPolicy()
    plain = open_service(model, {}, device_type, policy)
    checkpoint = plain.checkpoint
    if not checkpoint.is_cosmos3:
        raise CheckpointError(f"the ladder is built for Cosmos3, and {model} is {checkpoint.family.name}")
    plan = resolve(prompt, params, checkpoint)
    device = probe_device(choose_device(plain.device))

    stock_execution = plain.plan_execution(device)
    executions = [stock_execution]
    loaders: dict[str, Load] = {STOCK: partial(load_stock_rung, stock_execution, plan)}
    for name, config in rung_configs(device, compile).items():
        service = open_service(model, config, device.type, policy)
        executions.append(service.plan_execution(device))
        loaders[name] = partial(load_our_rung, service, plan)
    return Ladder(loaders, in_turns=fit_together(executions, plan))


def take_turns(loaders: dict[str, Load], rounds: int, on_run: Callable[[], object]) -> dict[str, RungTimings]:
    """Load these rungs and run each once a round. They are let go on return."""
    runs = {name: load() for name, load in loaders.items()}
    frames: dict[str, Tensor] = {}
    seconds: dict[str, list[dict[str, float]]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            timed = run()
            frames[name] = timed.frames
            seconds[name].append(timed.seconds)
            on_run()
    return {name: RungTimings(frames[name], seconds[name]) for name in runs}


def compare_with_stock(name: str, ours: RungTimings, stock: RungTimings) -> RungResult:
    largest_difference = int((ours.frames.short() - stock.frames).abs().max())
    ratios = [theirs / mine for theirs, mine in zip(stock.denoising(), ours.denoising(), strict=True)]
    return RungResult(
        name=name,
        seconds={stage: statistics.median(seconds[stage] for seconds in ours.rounds) for stage in STAGES},
        speed_up=statistics.median(ratios),
        psnr=psnr(ours.frames, stock.frames) if largest_difference else None,
        largest_difference=largest_difference,
        speed_ups=ratios,
    )


def time_rungs(ladder: Ladder, rounds: int, on_run: Callable[[], object]) -> list[RungResult]:
    """Time every rung, and compare it with stock diffusers."""
    groups = [ladder.loaders]
    if not ladder.in_turns:
        groups = [{name: load} for name, load in ladder.loaders.items()]
    timings: dict[str, RungTimings] = {}
    for loaders in groups:
        timings |= take_turns(loaders, rounds, on_run)
        gc.collect()  # a model's hooks refer back to it, so nothing else frees it before the next load
    return [compare_with_stock(name, ours, timings[STOCK]) for name, ours in timings.items()]
