"""What the trials found, which recipe that picks, and the two in words."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import mean, median
from typing import Any

FORMAT = 1
IDENTICAL_DB = 100.0  # stands for an infinite PSNR, which JSON cannot hold
LEAST_GAIN = 1.05  # a smaller speed-up may be the clock's noise, and is not worth any loss
QK_BITS = {"bf16": 16, "int8": 8, "fp8": 8, "mxfp8": 8, "nvfp4": 4}


@dataclass
class Result:
    recipe: str
    kernel: str
    attention_config: dict[str, Any]
    eligible: bool  # the target has a kernel for it
    psnr: list[float] = field(default_factory=list)  # against dense, for each prompt and seed
    layer_errors: list[list[float]] = field(default_factory=list)  # relative L1 by step, then layer
    speed_up: float | None = None  # of denoising; None if it was emulated
    failure: str = ""

    @property
    def quant(self) -> dict[str, Any]:
        return self.attention_config.get("quant_attention_config", {})


@dataclass(frozen=True)
class Trials:
    device: str
    results: list[Result]
    noise_floor: list[float]  # the PSNR of a dense rerun
    dense_seconds: list[float]
    warnings: list[str]


def choose(trials: Trials, min_psnr: float) -> tuple[Result | None, str]:
    """The winner, or None for dense attention, and why. Every prompt and seed must keep the budget."""
    usable = [result for result in trials.results if result.eligible and not result.failure]
    good = [result for result in usable if min(result.psnr) >= min_psnr]
    if not usable:
        return None, "Dense wins: no quantized recipe has a working kernel there."
    if not good:
        best = max(usable, key=lambda result: min(result.psnr))
        nearest = f"The nearest is {best.recipe}, at {min(best.psnr):.1f} dB."
        return None, f"Dense wins: no recipe keeps {min_psnr:g} dB on every run. {nearest}"
    timed = [(result.speed_up, result) for result in good if result.speed_up is not None]
    if not timed:

        def bits(result: Result) -> int:
            return QK_BITS[result.quant["qk_dtype"]]

        best = min(good, key=lambda result: (bits(result), -min(result.psnr)))
        why = f"has the narrowest Q and K within {min_psnr:g} dB, and the best quality at that width"
        return best, f"{best.recipe} {why}. It was emulated, so dense may be faster: run tune on that GPU."
    # A recipe must clear the margin over every dense kernel, and cuDNN's may be among those timed.
    gain, best = max(timed, key=lambda pair: pair[0] / (LEAST_GAIN if pair[1].quant else 1))
    if gain < LEAST_GAIN:
        fastest = f"the fastest recipe within {min_psnr:g} dB, {best.recipe}, runs at {gain:.2f}x"
        return None, f"Dense wins: {fastest}, under the {LEAST_GAIN}x that a recipe must reach."
    return best, f"{best.recipe} wins: {gain:.2f}x as fast as dense, at {min(best.psnr):.1f} dB or better."


def table(trials: Trials) -> Iterator[str]:
    def quality(values: list[float]) -> str:
        return "".join(f"{'same' if db == IDENTICAL_DB else f'{db:.1f}':>8}" for db in (median(values), min(values)))

    yield f"{'':38}{'PSNR, dB':>16}  {'attention error':^30}"
    yield f"{'recipe':38}{'median':>8}{'worst':>8}  {'mean':>6} {'worst':>6} {'(step, layer)':16}speed"
    yield f"{'dense rerun: the noise floor':38}{quality(trials.noise_floor)}"
    for result in trials.results:
        if result.failure:
            yield f"{result.recipe:38}failed: {result.failure}"
            continue
        cells = [
            (error, (step, layer))
            for step, errors in enumerate(result.layer_errors, start=1)
            for layer, error in enumerate(errors)
        ]
        (worst, where), average = max(cells), mean(error for error, _ in cells)
        speed = f"{result.speed_up:.2f}x" if result.speed_up else "emulated" + ", no kernel" * (not result.eligible)
        yield f"{result.recipe:38}{quality(result.psnr)}  {average:6.1%} {worst:6.1%} {where!s:16}{speed}"
