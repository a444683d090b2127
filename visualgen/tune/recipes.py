"""Measures the attention recipes that suit a device, and picks one. A recipe is a way to round Q, K and V."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from visualgen.attention.dispatch import run_kernel
from visualgen.attention.sparse import AttentionContext
from visualgen.compare.report import LEAST_GAIN
from visualgen.config import AttentionConfig
from visualgen.config.attention import HOPPER_RECIPE, RECIPES
from visualgen.engine.runner import ModelRunner
from visualgen.errors import ConfigError, GenerationError
from visualgen.execution.devices import Device, Gpu
from visualgen.execution.kernels import SDPA_REVERSED, AttentionKernel, choose_attention, recipe_of, set_up_emulation
from visualgen.execution.plan import ExecutionPlan
from visualgen.kernels.arithmetic import Arithmetic
from visualgen.kernels.dense import dense_attention
from visualgen.kernels.measure import device_name, find_error
from visualgen.models.outputs import Step
from visualgen.models.state import Observer
from visualgen.request.plan import Plan
from visualgen.tune.report import Choice, RecipeRecord, RecipeReport
from visualgen.tune.variants import (
    Measurement,
    OnProgress,
    compare_variants,
    describe_setting,
    describe_shortfall,
    is_timed,
)

NOISE_FLOOR = "noise floor"  # the name of the variant that is dense, but sums in another order
QK_BITS = {"bf16": 16, "int8": 8, "fp8": 8, "mxfp8": 8, "nvfp4": 4}
# Each layer's error is taken on at most this many groups of neighbouring queries.
QUERY_GROUPS = 8
GROUP_SIZE = 64


# Which recipes to try.


@dataclass(frozen=True)
class Candidate:
    config: AttentionConfig
    eligible: bool  # the target device has a kernel for it
    emulated_as: Arithmetic | None = None  # None if its kernel runs on this machine

    @property
    def label(self) -> str:
        quant = self.config.quant_attention_config
        if quant is None:
            return f"{self.config.backend} dense"
        label = f"{self.config.backend} {quant.qk_dtype}/{quant.v_dtype}"
        if quant.q_block_size or quant.v_block_size:
            label += f" ({quant.q_block_size},{quant.k_block_size},{quant.v_block_size})"
        if quant.smooth_k:
            label += " smooth_k"
        return label


def every_recipe() -> Iterator[tuple[AttentionConfig, Arithmetic]]:
    """Yield one config for each arithmetic that trtllm-serve's backends offer.

    Where two backends have the same, the later one is kept, as trtllm-serve ignores TRTLLM's on Cosmos3.
    """
    configs: dict[Arithmetic, AttentionConfig] = {}
    for backend, recipes in RECIPES.items():
        for recipe in recipes:
            smoothing = (True, False) if recipe.q_block_size else (False,)
            for smooth_k in smoothing:
                quant = recipe._asdict() | {"smooth_k": smooth_k}
                config = AttentionConfig.model_validate({"backend": backend, "quant_attention_config": quant})
                arithmetic = recipe_of(config)
                assert arithmetic
                configs[arithmetic] = config
    for arithmetic, config in configs.items():
        yield config, arithmetic


def native_kernel(config: AttentionConfig, target: Device, head_size: int) -> AttentionKernel | None:
    """Find the target's own kernel for a recipe. A lack of Triton does not count here: planning reports it."""
    quant = config.quant_attention_config
    if target.type == "cpu" and quant and quant.q_block_size != HOPPER_RECIPE.q_block_size:
        return None  # the CPU kernel has its own scales, so one INT8 recipe stands for all
    try:
        kernel = choose_attention(config, replace(target, has_triton=True), head_size)
    except ConfigError:
        return None
    return None if kernel.implementation == "emulated" else kernel


def find_candidates(target: Device, target_is_here: bool, head_size: int, all_recipes: bool) -> Iterator[Candidate]:
    """Yield the recipes that have a kernel on the target. With `all_recipes`, yield the others too, to be emulated."""
    if target.type == "cuda" and target_is_here:  # on some GPUs, cuDNN's dense kernel is the one to beat
        yield Candidate(AttentionConfig(backend="CUDNN"), eligible=True)
    for config, arithmetic in every_recipe():
        kernel = native_kernel(config, target, head_size)
        if kernel and target_is_here:
            yield Candidate(config, eligible=True)
        elif kernel:
            yield Candidate(config, eligible=True, emulated_as=kernel.recipe)
        elif all_recipes:
            yield Candidate(config, eligible=False, emulated_as=arithmetic)


def is_here(gpu: Gpu, device: Device) -> bool:
    """Say whether this machine's device is that GPU. Another card of the same architecture has another speed."""
    if device.type != "cuda" or device.sm != gpu.sm:
        return False
    return gpu.name.startswith("sm_") or gpu.is_called(device.name)


def plan_candidate(dense: ExecutionPlan, candidate: Candidate) -> ExecutionPlan:
    """Plan as a server with the candidate's `attention_config` would, or else emulate the target's kernel."""
    section = candidate.config.model_dump(exclude_none=True)
    if candidate.emulated_as is None:
        return dense.with_config(attention_config=section)
    emulating = replace(dense, emulate=True).with_config(attention_config=section)
    kernel = set_up_emulation(candidate.emulated_as, dense.device)
    return replace(emulating, attention=kernel, warnings=dense.warnings)  # the table already says "emulated"


# Each recipe's error in each layer.


def some_queries(q: Tensor) -> Tensor:
    """Take evenly spread groups of neighbours, so that queries which share a scale stay together."""
    groups = q.split(GROUP_SIZE, dim=2)
    stride = math.ceil(len(groups) / QUERY_GROUPS)
    return torch.cat(groups[::stride], dim=2)


class LayerErrors:
    """Watches a dense run and tries each kernel on its tensors, so that no layer's error feeds into the next one's."""

    def __init__(self, kernels: Mapping[str, AttentionKernel], layers: int) -> None:
        self.kernels = kernels
        self.layers = layers
        self.errors: dict[str, list[list[float]]] = {label: [] for label in kernels}  # relative L1 by step, then layer
        self.calls_in_step = 0

    def on_attention(self, context: AttentionContext, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> None:
        if self.calls_in_step == self.layers:  # with guidance a second pass follows, on the negative prompt
            return
        if self.calls_in_step == 0:
            for errors in self.errors.values():
                errors.append([])
        self.calls_in_step += 1

        few = some_queries(q)
        # With the log-sum-exp it goes tile by tile. On a GPU, float32 SDPA would store every score.
        wanted, _ = dense_attention(few.float(), k.float(), v.float(), attn_mask=mask, return_lse=True)
        for label, kernel in self.kernels.items():
            got = run_kernel(kernel, few, k, v, attn_mask=mask)
            self.errors[label][-1].append(find_error(got, wanted).relative_l1)

    def on_step(self, step: Step) -> None:
        self.calls_in_step = 0


def measure_layer_errors(
    dense: ModelRunner, variants: Mapping[str, ModelRunner], plan: Plan
) -> dict[str, list[list[float]]]:
    """Run one request densely, and return each variant's attention error by step and layer."""
    kernels = {label: variant.execution.attention for label, variant in variants.items()}
    watcher = LayerErrors(kernels, layers=sum(dense.execution.checkpoint.layers))
    dense.variant(observer=Observer(on_attention=watcher.on_attention)).run(plan, watcher.on_step)
    return watcher.errors


# The choice.


def qk_bits(result: RecipeRecord) -> int:
    return QK_BITS[result.attention_config["quant_attention_config"]["qk_dtype"]]


def speed_to_rank_by(result: RecipeRecord) -> float:
    """Discount a recipe's speed-up by the margin that it must have over every dense kernel, cuDNN's included."""
    assert result.speed_up is not None
    if "quant_attention_config" in result.attention_config:
        return result.speed_up / LEAST_GAIN
    return result.speed_up


def choose_recipe(results: Sequence[RecipeRecord], min_psnr: float) -> tuple[str | None, str]:
    """Return the winning recipe, or None for dense attention, and why. Every prompt and seed must keep the budget."""
    usable = [result for result in results if result.eligible and not result.failure]
    if not usable:
        return None, "Dense wins: no quantized recipe has a working kernel there."

    good = [result for result in usable if min(result.psnr) >= min_psnr]
    if not good:
        best = max(usable, key=lambda result: min(result.psnr))
        nearest = f"The nearest is {best.recipe}, at {min(best.psnr):.1f} dB."
        return None, f"Dense wins: no recipe keeps {min_psnr:g} dB on every run. {nearest}"

    timed = [result for result in good if result.speed_up is not None]
    if not timed:
        best = min(good, key=lambda result: (qk_bits(result), -min(result.psnr)))
        why = f"has the narrowest Q and K within {min_psnr:g} dB, and the best quality at that width"
        return best.recipe, f"{best.recipe} {why}. It was emulated, so dense may be faster: run tune on that GPU."

    best = max(timed, key=speed_to_rank_by)
    gain = best.speed_up
    assert gain is not None
    if gain < LEAST_GAIN:
        fastest = f"the fastest recipe within {min_psnr:g} dB, {best.recipe}, runs at {describe_shortfall(gain)}"
        return None, f"Dense wins: {fastest}, under the {LEAST_GAIN}x that a recipe must reach."
    return best.recipe, f"{best.recipe} wins: denoising is {gain:.2f}x as fast as with dense attention."


def recipe_choices(report: RecipeReport) -> Iterator[Choice]:
    """Yield the winner, then the recipe that would win without it, and so on until dense attention would."""
    left = {result.recipe: result for result in report.results}
    while True:
        winner, why = choose_recipe(list(left.values()), report.min_psnr)
        if winner is None:
            return
        result = left.pop(winner)
        sections = {"attention_config": result.attention_config}
        yield Choice(winner, sections, why, winner=winner, emulated=result.speed_up is None)


# All of it together.


def start_variants(
    dense: ModelRunner, candidates: Sequence[Candidate]
) -> tuple[list[RecipeRecord], dict[str, ModelRunner]]:
    """Start a record for each candidate, and make a variant for each whose kernel is there and passes its self-test."""
    results = []
    variants = {}
    for candidate in candidates:
        execution = plan_candidate(dense.execution, candidate)
        result = RecipeRecord(
            recipe=candidate.label,
            kernel=execution.attention.name,
            attention_config=candidate.config.model_dump(exclude_none=True),
            eligible=candidate.eligible,
        )
        results.append(result)
        if candidate.config.quant_attention_config and execution.attention.recipe is None:  # it fell back to dense
            result.failure = execution.attention.fallback
            continue
        try:
            variants[candidate.label] = dense.variant(execution)
        except ConfigError as error:
            result.failure = str(error)
    return results, variants


def tune_recipes(
    dense: ModelRunner,
    plans: Sequence[Plan],
    min_psnr: float,
    on_progress: OnProgress,
    *,
    gpu: Gpu | None = None,
    all_recipes: bool = False,
) -> tuple[RecipeReport, Measurement]:
    """Measure the recipes for the runner's device, or for `gpu`. One that is not in this machine is emulated.

    Also returns the runs with dense attention.
    """
    execution = dense.execution
    setting = describe_setting(execution, plans)
    target = execution.device
    if gpu:
        setting += f", for {gpu.name}"
        if not is_here(gpu, execution.device):
            target = gpu.as_device()
    candidates = find_candidates(target, target is execution.device, execution.checkpoint.heads.size, all_recipes)
    results, variants = start_variants(dense, list(candidates))

    layer_errors = measure_layer_errors(dense, variants, plans[0])
    variants[NOISE_FLOOR] = dense.variant(replace(execution, attention=SDPA_REVERSED))
    comparison = compare_variants(dense, variants, plans, on_progress)
    noise_floor = comparison.variants[NOISE_FLOOR]
    if noise_floor.failure:
        raise GenerationError(noise_floor.failure)

    warnings = comparison.baseline.warnings
    for result in results:
        if result.failure:
            continue
        measurement = comparison.variants[result.recipe]
        warnings += measurement.warnings
        result.psnr = measurement.psnr
        result.failure = measurement.failure
        if measurement.failure:
            continue
        result.layer_errors = layer_errors[result.recipe]
        if is_timed(variants[result.recipe].execution):
            result.speed_up = measurement.speed_up_over(comparison.baseline)

    winner, verdict = choose_recipe(results, min_psnr)
    report = RecipeReport(
        setting=setting,
        min_psnr=min_psnr,
        verdict=verdict,
        device=device_name(dense.device),
        warnings=list(dict.fromkeys(warnings)),
        winner=winner,
        results=results,
        noise_floor=noise_floor.psnr,
        dense_seconds=comparison.baseline.seconds,
    )
    return report, comparison.baseline
