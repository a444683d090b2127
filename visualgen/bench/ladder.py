"""Whole requests: stock diffusers, and then ours with one more speed-up on each rung."""

import gc
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import torch
from torch import Tensor

from visualgen.checkpoint.weight_files import choose_set
from visualgen.config.attention import HOPPER_RECIPE
from visualgen.config.quantization import has_fast_product
from visualgen.engine.room import check_room, free_device_memory
from visualgen.engine.runner import Runner
from visualgen.errors import CheckpointError
from visualgen.execution.memory import estimate_memory
from visualgen.guardrail.policy import make_policy
from visualgen.kernels.measure import sm_of
from visualgen.media.compare import psnr
from visualgen.models.cosmos3.pipeline import Cosmos3Pipeline
from visualgen.models.device import choose_device, dtype_on
from visualgen.models.pipeline import Setup
from visualgen.pocket.random_model import save_random_model
from visualgen.request.params import VisualGenParams
from visualgen.request.plan import Plan
from visualgen.request.resolve import resolve
from visualgen.request.service import Service, open_service

# The default model, with 7 x 30 x 39 = 8,190 video tokens, and 1,500 of text with the four that frame it.
MODEL: dict[str, Any] = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 2}
HEADS: dict[str, Any] = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128}
SHAPE, PROMPT = {"width": 1248, "height": 960, "num_frames": 25}, "red car " * 748

ATTENTION = {"backend": "TRTLLM", "quant_attention_config": HOPPER_RECIPE._asdict() | {"smooth_k": True}}
STOCK = "stock diffusers"
Run = Callable[[], tuple[Tensor, dict[str, float]]]  # frames, and seconds by stage
MARGIN = 1.25  # over our own estimate: stock diffusers also loads the text head, and its activations are larger


class Ladder(NamedTuple):
    loaders: dict[str, Callable[[], Run]]  # by the rung's name
    in_turns: bool  # all are loaded at once, so that they share any noise. Otherwise, one at a time


class Timings(NamedTuple):
    frames: Tensor
    rounds: list[dict[str, float]]  # seconds by stage

    def denoising(self) -> list[float]:
        """Each round's seconds for reading the prompt and denoising."""
        return [each["read_prompt"] + each["denoise"] for each in self.rounds]


@dataclass(frozen=True)
class Rung:
    name: str
    seconds: dict[str, float]  # medians. Stock diffusers reads the prompt again in every step, as part of denoising
    speed_up: float  # of reading the prompt and denoising: the median of the rounds' ratios
    psnr: float | None  # against stock; None if the pixels are the same
    largest_difference: int
    speed_ups: list[float]  # each round's ratio, which shows the spread


def save_default_model(folder: Path) -> Path:
    return save_random_model(folder, distilled=True, **MODEL, **HEADS)


def stock_run(setup: Setup, plan: Plan) -> Run:
    """Load stock diffusers' pipeline, and return the call that times it."""
    check_room(setup)
    checkpoint = setup.checkpoint
    folder = checkpoint.location.with_weights()
    options = {name: getattr(plan, name) for name in ("width", "height", "num_frames")}
    options |= {"prompt": plan.prompt_text, "add_resolution_template": False, "add_duration_template": False}
    options |= {"fps": plan.frame_rate, "output_type": "pt"}
    saved = choose_set(folder / "transformer", "diffusers")
    loading = {"dtype": setup.dtype, "variant": saved.variant if saved else None}
    if checkpoint.distilled:
        stock = diffusers.Cosmos3DistilledModularPipeline.from_pretrained(str(folder))
        stock.load_components(**loading)
        options["output"] = "videos"
    else:
        stock = diffusers.Cosmos3OmniPipeline.from_pretrained(folder, **loading, enable_safety_checker=False)
        options |= {name: getattr(plan, name) for name in ("num_inference_steps", "guidance_scale")}
        options["negative_prompt"] = plan.negative_text
    stock.to(setup.device).set_progress_bar_config(disable=True)

    def run() -> tuple[Tensor, dict[str, float]]:
        first: dict[object, float] = {}

        def note(module: object, inputs: object) -> None:
            if setup.device == "cuda":
                torch.cuda.synchronize()
            first.setdefault(module, time.perf_counter())

        with ExitStack() as hooks:
            for module in (stock.transformer, stock.vae.post_quant_conv):
                hooks.enter_context(module.register_forward_pre_hook(note))
            out = stock(**options, generator=torch.Generator().manual_seed(plan.seed))
        frames = (255 * (out if checkpoint.distilled else out.video).float()).round().byte().movedim(1, 3).cpu()
        denoising, decoding = first.values()
        return frames, {"read_prompt": 0.0, "denoise": decoding - denoising, "decode": time.perf_counter() - decoding}

    return run


def our_run(service: Service, plan: Plan) -> Run:
    """Load one of our rungs, and return the call that times it."""
    runner = Runner(service, warm_up=False)

    def run() -> tuple[Tensor, dict[str, float]]:
        assert isinstance(runner.pipeline, Cosmos3Pipeline)
        runner.pipeline.prompts.clear()  # a kept prompt would flatter us
        frames, receipt = runner.run(plan)
        return frames, {stage: receipt["seconds"][stage] for stage in ("read_prompt", "denoise", "decode")}

    if runner.pipeline.setup.compiled:
        run()
    return run


def rung_configs(device: str, compile: bool) -> dict[str, dict[str, Any]]:
    """Each of our rungs by name. Its config is the one before, with one more speed-up."""
    # On a GPU, INT8's product goes through memory as int32, so FP8 is the better format where there is one.
    algo = "FP8" if device == "cuda" and has_fast_product("FP8", sm_of(device)) else "INT8"
    dense: dict[str, Any] = {"torch_compile_config": {"enable": False}}
    attention = dense | {"attention_config": ATTENTION}
    linears = attention | {"quant_config": {"quant_algo": algo}}
    configs = {"visualgen, dense": dense, "+ INT8 attention": attention, f"+ {algo} linears": linears}
    if compile:
        configs["+ compile"] = linears | {"torch_compile_config": {"enable": True}}
    return configs


def fit_together(setups: list[Setup], plan: Plan) -> bool:
    """Whether the device can hold all of these models while one of them runs."""
    estimates = [estimate_memory(each.checkpoint, each.args, plan.shape, each.dtype.itemsize) for each in setups]
    resident = sum(each.most_weights + each.prompts for each in estimates)
    free, _ = free_device_memory(setups[0].device, local_ranks=1)
    return MARGIN * (resident + max(each.activations for each in estimates)) <= free


def prepare(model: str, prompt: str, params: VisualGenParams, device: str | None, compile: bool) -> Ladder:
    """Check the request and choose how to time it. No weights are loaded yet."""
    policy = make_policy("off", None, False)
    base = open_service(model, {}, device, policy)
    checkpoint = base.checkpoint
    if not checkpoint.is_cosmos3:
        raise CheckpointError(f"the ladder is built for Cosmos3, and {model} is {checkpoint.family.name}")
    plan = resolve(prompt, params, checkpoint)
    device = choose_device(base.device)
    stock = Setup(checkpoint, base.args, device, dtype_on(device))
    loaders: dict[str, Callable[[], Run]] = {STOCK: partial(stock_run, stock, plan)}
    setups = [stock]
    for name, config in rung_configs(device, compile).items():
        service = open_service(model, config, device, policy)
        loaders[name] = partial(our_run, service, plan)
        setups.append(replace(stock, args=service.args))
    return Ladder(loaders, in_turns=fit_together(setups, plan))


def take_turns(
    loaders: dict[str, Callable[[], Run]], rounds: int, progress: Callable[[], object]
) -> dict[str, Timings]:
    """Load these rungs and run each once a round. They are let go on return."""
    runs = {name: load() for name, load in loaders.items()}
    frames: dict[str, Tensor] = {}
    taken: dict[str, list[dict[str, float]]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            frames[name], seconds = run()
            taken[name].append(seconds)
            progress()
    return {name: Timings(frames[name], taken[name]) for name in runs}


def climb(ladder: Ladder, rounds: int, progress: Callable[[], object]) -> list[Rung]:
    """Time every rung, and compare it with stock diffusers."""
    groups = [ladder.loaders] if ladder.in_turns else [{name: load} for name, load in ladder.loaders.items()]
    timings: dict[str, Timings] = {}
    for loaders in groups:
        timings |= take_turns(loaders, rounds, progress)
        gc.collect()  # a model's hooks refer back to it, so nothing else frees it before the next load
    stock = timings[STOCK]
    rungs = []
    for name, ours in timings.items():
        largest = int((ours.frames.short() - stock.frames).abs().max())
        medians = {stage: statistics.median(row[stage] for row in ours.rounds) for stage in ours.rounds[0]}
        quality = psnr(ours.frames, stock.frames) if largest else None
        ratios = [theirs / mine for theirs, mine in zip(stock.denoising(), ours.denoising(), strict=True)]
        rungs.append(Rung(name, medians, statistics.median(ratios), quality, largest, ratios))
    return rungs
