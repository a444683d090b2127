"""Times requests on a ladder of set-ups.

Each set-up is a *rung*. The first is stock diffusers, the next is visualgen with nothing turned on, and the others add
speed-ups. Each stage is compared with stock diffusers in whichever of its dtypes is the fastest at that stage.
"""

import gc
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from visualgen.bench.rungs import OurRung, Rung, StockRung
from visualgen.checkpoint.profile import Shape
from visualgen.config.attention import HOPPER_RECIPE
from visualgen.device import choose_device, probe_device
from visualgen.engine.room import free_device_memory
from visualgen.errors import CheckpointError, ConfigError
from visualgen.execution.devices import Device
from visualgen.execution.kernels import has_fast_linear
from visualgen.execution.memory import memory_needed
from visualgen.execution.plan import ExecutionPlan
from visualgen.guardrail.policy import Policy
from visualgen.kernels.measure import speed_up
from visualgen.media.compare import psnr
from visualgen.pocket.random_model import published_vae, save_random_model
from visualgen.request.params import VisualGenParams
from visualgen.request.resolve import resolve
from visualgen.request.service import open_service

# The default model and request: 7 x 30 x 39 = 8,190 video tokens, and 1,500 of text with the four that frame it.
MODEL: dict[str, Any] = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 2}
HEADS: dict[str, Any] = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128}
SHAPE = {"width": 1248, "height": 960, "num_frames": 25}
PROMPT = "red car " * 748

STOCK = "stock diffusers"
INT8_ATTENTION = {"backend": "TRTLLM", "quant_attention_config": HOPPER_RECIPE._asdict() | {"smooth_k": True}}
MARGIN = 1.25  # over our own estimate: stock diffusers also loads the text head, and its activations are larger
# What each speed-up is of. Stock diffusers reads the prompt again in every step, so that counts as denoising.
SPANS = {
    "denoise": ("read_prompt", "denoise"),
    "decode": ("decode",),
    "decode_still": ("decode_still",),
    "clip": ("read_prompt", "denoise", "decode"),
}


class Corner(NamedTuple):
    """The latents that are decoded, from the top left of the first frame. None is all of them."""

    frames: int | None = None
    rows: int | None = None
    columns: int | None = None

    def of(self, latents: Tensor) -> Tensor:
        return latents[:, :, : self.frames, : self.rows, : self.columns].contiguous()


# Two cores would take an hour over the default model's whole clip. These are 9 frames of 192x128, and one of 256x256.
CLIP_CORNER = Corner(3, 8, 12)
STILL_CORNER = Corner(1, 16, 16)
AROUND_CORNERS = Shape(width=256, height=256, num_frames=9)


class Ladder(NamedTuple):
    loaders: dict[str, Callable[[], Rung]]  # by the rung's name
    in_turns: bool  # all are loaded at once, so that they share any noise. Otherwise, one at a time
    stock: tuple[str, ...] = (STOCK,)  # the names of its rungs, the most exact first
    clip: Corner = Corner()
    still: Corner = Corner(frames=1)


@dataclass
class RungTimings:
    setup: dict[str, str]
    warnings: list[str]
    rounds: list[dict[str, float]]  # seconds by stage
    frames: dict[str, Tensor] = field(default_factory=dict)  # what each of the two decodings last made

    def seconds_of(self, span: str) -> list[float]:
        return [sum(seconds[stage] for stage in SPANS[span]) for seconds in self.rounds]


@dataclass(frozen=True)
class RungResult:
    """One row of the table. `bench --json` prints these fields."""

    name: str
    seconds: dict[str, float]  # medians, by stage
    speed_up: float  # of reading the prompt and denoising: the median of the rounds' ratios
    psnr: float | None  # of the clip against stock's; None if the pixels are the same
    largest_difference: int
    speed_ups: list[float]  # each round's ratio, which shows the spread
    speed_up_of: dict[str, float]  # for each of `SPANS`
    still_psnr: float | None
    still_largest_difference: int
    setup: dict[str, str]
    warnings: list[str]


class LadderPolicy(Policy):
    """The ladder keeps no picture, so it runs without the guardrail, and its runners need not warn of that."""

    def __init__(self) -> None:
        super().__init__(guardrail=None, required=False, networks=False)

    def announce(self, *, toy_model: bool) -> None:
        pass


def save_default_model(folder: Path) -> Path:
    return save_random_model(folder, distilled=True, make_vae=published_vae, **MODEL, **HEADS)


def rung_configs(device: Device, compile: bool) -> dict[str, dict[str, Any]]:
    """Write the config of each of our rungs but that of `fast`, by name."""
    # On a GPU, INT8's product goes through memory as int32, so FP8 is the better format where there is one.
    algo = "FP8" if has_fast_linear("FP8", device) else "INT8"
    dense: dict[str, Any] = {"torch_compile_config": {"enable": False}}
    attention = dense | {"attention_config": INT8_ATTENTION}
    linears = attention | {"quant_config": {"quant_algo": algo}}
    configs = {"visualgen, dense": dense, "+ INT8 attention": attention, f"+ {algo} linears": linears}
    if compile:
        configs["+ compile"] = linears | {"torch_compile_config": {"enable": True}}
    return configs


def fit_together(executions: Sequence[ExecutionPlan], shape: Shape) -> bool:
    """Say whether the device can hold all of these models while one of them runs."""
    estimates = [memory_needed(each, shape) for each in executions]
    resident = sum(estimate.most_weights + estimate.prompts for estimate in estimates)
    activations = max(estimate.activations for estimate in estimates)
    free, _ = free_device_memory(executions[0].device, local_ranks=1)
    return MARGIN * (resident + activations) <= free


def prepare(
    model: str,
    prompt: str,
    params: VisualGenParams,
    device_type: str | None,
    compile: bool,
    *,
    dtype: str | None = None,
    config: Path | None = None,
    corners: bool = False,
) -> Ladder:
    """Check the request and choose how to time it. No weights are loaded yet.

    A `config` takes the place of the rungs that add one speed-up each. With `corners`, a CPU decodes only those.
    """
    policy = LadderPolicy()
    plain = open_service(model, {}, device_type, policy, dtype=dtype)
    checkpoint = plain.checkpoint
    if not checkpoint.is_cosmos3:
        raise CheckpointError(f"the ladder is built for Cosmos3, and {model} is {checkpoint.family.name}")
    if checkpoint.policy:
        raise CheckpointError(
            f"bench times clips that are made from a prompt, and {model} is a robot's policy, as Policy-DROID is: "
            "pass the model that it was tuned from, which has the same layers"
        )
    plan = resolve(prompt, params, checkpoint)
    device = probe_device(choose_device(plain.device))

    stock = {STOCK: plain.plan_execution(device)}
    if device.has_bfloat16 and dtype is None:
        stock[STOCK] = replace(plain, dtype="float32").plan_execution(device)
        stock["stock, bfloat16"] = replace(plain, dtype="bfloat16").plan_execution(device)

    configs: dict[str, Any] = rung_configs(device, compile)
    if config:
        configs = {"visualgen, dense": configs["visualgen, dense"], str(config): config}
    services = {name: open_service(model, each, device.type, policy, dtype=dtype) for name, each in configs.items()}
    services["--fast"] = replace(plain, fast=True)
    if any(service.args.parallel_config.ranks > 1 for service in services.values()):
        raise ConfigError(f"{config}: the ladder runs on one rank; visualgen compare times a parallel_config")

    loaders: dict[str, Callable[[], Rung]] = {STOCK: partial(StockRung, stock[STOCK], plan)}
    loaders |= {name: partial(OurRung, service, plan) for name, service in services.items()}
    loaders |= {name: partial(StockRung, each, plan) for name, each in stock.items()}  # a second one comes last
    executions = [*stock.values(), *(service.plan_execution(device) for service in services.values())]
    if corners and device.type == "cpu":
        return Ladder(loaders, fit_together(executions, AROUND_CORNERS), tuple(stock), CLIP_CORNER, STILL_CORNER)
    return Ladder(loaders, fit_together(executions, plan.shape), tuple(stock))


def time_decoding(rung: Rung, latents: Tensor, stage: str, round: int, timings: RungTimings) -> None:
    if round == 0:  # weights are packed, and kernels chosen, at the first picture of each size
        rung.decode(latents[:, :, :2])
    started = time.perf_counter()
    timings.frames[stage] = rung.decode(latents)
    timings.rounds[round][stage] = time.perf_counter() - started


def take_turns(ladder: Ladder, names: list[str], rounds: int, on_run: Callable[[], object]) -> dict[str, RungTimings]:
    """Load these rungs and run each once a round: first for the clip, then for the still. They are let go on return."""
    rungs = {name: ladder.loaders[name]() for name in names}
    timings = {name: RungTimings(rung.setup, rung.warnings, []) for name, rung in rungs.items()}
    stills = {}
    for round in range(rounds):
        for name, rung in rungs.items():
            denoised = rung.denoise()
            timings[name].rounds.append({"read_prompt": denoised.read_prompt, "denoise": denoised.denoise})
            time_decoding(rung, ladder.clip.of(denoised.latents), "decode", round, timings[name])
            stills[name] = ladder.still.of(denoised.latents)
            on_run()
    for round in range(rounds):
        for name, rung in rungs.items():
            time_decoding(rung, stills[name], "decode_still", round, timings[name])
    return timings


def compare_frames(ours: Tensor, stock: Tensor) -> tuple[float | None, int]:
    """Return the PSNR, or None if the pixels are the same, and the largest difference in levels."""
    largest_difference = int((ours.short() - stock).abs().max())
    return psnr(ours, stock) if largest_difference else None, largest_difference


def compare_with_stock(name: str, ours: RungTimings, stock: list[RungTimings]) -> RungResult:
    """Compare each speed with the fastest of the `stock` rungs, and the pixels with the first."""
    best = {span: min((each.seconds_of(span) for each in stock), key=statistics.median) for span in SPANS}
    speed_up_of = {span: speed_up(best[span], ours.seconds_of(span)) for span in SPANS}
    clip_psnr, clip_difference = compare_frames(ours.frames["decode"], stock[0].frames["decode"])
    still_psnr, still_difference = compare_frames(ours.frames["decode_still"], stock[0].frames["decode_still"])
    return RungResult(
        name=name,
        seconds={stage: statistics.median(seconds[stage] for seconds in ours.rounds) for stage in ours.rounds[0]},
        speed_up=speed_up_of["denoise"],
        psnr=clip_psnr,
        largest_difference=clip_difference,
        speed_ups=[theirs / mine for theirs, mine in zip(best["denoise"], ours.seconds_of("denoise"), strict=True)],
        speed_up_of=speed_up_of,
        still_psnr=still_psnr,
        still_largest_difference=still_difference,
        setup=ours.setup,
        warnings=ours.warnings,
    )


def time_rungs(ladder: Ladder, rounds: int, on_run: Callable[[], object]) -> list[RungResult]:
    """Time every rung, and compare it with stock diffusers."""
    groups = [list(ladder.loaders)] if ladder.in_turns else [[name] for name in ladder.loaders]
    timings: dict[str, RungTimings] = {}
    for names in groups:
        timings |= take_turns(ladder, names, rounds, on_run)
        gc.collect()  # a model's hooks refer back to it, so nothing else frees it before the next load
    stock = [timings[name] for name in ladder.stock]
    return [compare_with_stock(name, ours, stock) for name, ours in timings.items()]
