"""Runs the user's requests densely and with each candidate, in turns."""

from collections.abc import Callable, Sequence

from torch import Tensor

from visualgen.attention.select import Attention
from visualgen.attention.self_test import self_test
from visualgen.engine.runner import Runner
from visualgen.errors import ConfigError, GenerationError
from visualgen.execution.devices import Gpu
from visualgen.kernels.dense import dense_attention
from visualgen.kernels.measure import device_name, sm_of, speed_up
from visualgen.media.compare import psnr
from visualgen.models.step import OnStep
from visualgen.request.plan import Plan
from visualgen.tune.candidates import Candidate
from visualgen.tune.probe import Probe
from visualgen.tune.report import IDENTICAL_DB, Result, Trials

Progress = Callable[[int, int], object]  # runs done, and runs in all


def dense_in_reverse(q: Tensor, k: Tensor, v: Tensor, attn_mask: None = None) -> Tensor:
    """The same sums in another order. What this changes in a picture is rounding noise, and no recipe's fault."""
    return dense_attention(q, k.flip(2), v.flip(2))


def run_trials(runner: Runner, plans: Sequence[Plan], candidates: Sequence[Candidate], progress: Progress) -> Trials:
    results = [
        Result(each.label, each.kernel.name, each.config.model_dump(exclude_none=True), each.eligible)
        for each in candidates
    ]
    pairs = list(zip(candidates, results, strict=True))
    for candidate, result in pairs:
        if candidate.config.quant_attention_config and not candidate.kernel.how:  # it fell back to dense
            result.failure = candidate.kernel.fallback
            continue
        try:
            self_test(candidate.kernel, runner.checkpoint.heads, runner.device, runner.dtype)
        except ConfigError as error:
            result.failure = str(error)
    pairs = [(candidate, result) for candidate, result in pairs if not result.failure]
    runs = 1 + len(plans) * (2 + len(pairs))
    done = 0
    warnings = dict.fromkeys(each.kernel.fallback for each, _ in pairs if each.timed and each.kernel.fallback)

    def run(plan: Plan, attention: Attention, on_step: OnStep | None = None) -> tuple[Tensor, float]:
        nonlocal done
        progress(done, runs)
        done += 1
        runner.pipeline.attention = attention
        frames, receipt = runner.run(plan, on_step)
        warnings.update(dict.fromkeys(receipt["warnings"]))
        return frames, receipt["seconds"]["denoise"]

    kernels = {candidate.label: candidate.kernel.run for candidate, _ in pairs}
    probe = Probe(kernels, sum(runner.checkpoint.layers))
    run(plans[0], probe, probe.end_step)  # it also warms up every kernel before any is timed

    noise_floor, dense_seconds, seconds = [], [], {label: list[float]() for label in kernels}
    for plan in plans:
        wanted, taken = run(plan, dense_attention)
        dense_seconds.append(taken)
        for candidate, result in pairs:
            try:
                frames, taken = run(plan, candidate.kernel.run)
            except GenerationError as error:
                result.failure = str(error)
            else:
                result.psnr.append(min(psnr(frames, wanted), IDENTICAL_DB))
                seconds[candidate.label].append(taken)
        noise_floor.append(min(psnr(run(plan, dense_in_reverse)[0], wanted), IDENTICAL_DB))
    progress(done, runs)

    for candidate, result in pairs:
        result.layer_errors = [] if result.failure else probe.errors[candidate.label]
        if candidate.timed and not result.failure:
            result.speed_up = speed_up(dense_seconds, seconds[candidate.label])
    return Trials(device_name(runner.device), results, noise_floor, dense_seconds, list(warnings))


def is_here(gpu: Gpu, device: str) -> bool:
    """Another card of the same architecture has another speed."""
    if device != "cuda" or sm_of(device) != gpu.sm:
        return False
    return gpu.name.startswith("sm_") or gpu.is_called(device_name(device))
