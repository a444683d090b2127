"""Fits what TeaCache and skip_softmax need to know of a model, and then sweeps their thresholds."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import mean
from typing import Any

import numpy as np
from torch import Tensor

from visualgen.checkpoint.calibration import calibrate
from visualgen.config import SkipSoftmaxAttentionConfig, TeaCacheConfig
from visualgen.engine.runner import Runner
from visualgen.errors import ConfigError
from visualgen.kernels.measure import speed_up
from visualgen.media.compare import psnr
from visualgen.optimize.caches import Cache, TeaCache, relative_change
from visualgen.request.cache_notes import forced_steps
from visualgen.request.plan import Plan
from visualgen.tune.report import IDENTICAL_DB, LEAST_GAIN

DEGREE = 4
THRESHOLDS = (0.05, 0.1, 0.2, 0.4)
LEAST_WEIGHTS = (0.003, 0.01, 0.03, 0.1, 0.3, 0.9)  # skip_softmax's factor, over the number of keys


@dataclass(frozen=True)
class Setting:
    threshold: float
    keys: dict[str, Any]  # the section of the config that asks for it
    skipped: float  # the share of blocks, or of attention
    psnr: list[float]
    speed_up: float


@dataclass(frozen=True)
class Fit:
    section: str
    settings: list[Setting] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def choose(self, min_psnr: float) -> tuple[Setting | None, str]:
        good = [each for each in self.settings if min(each.psnr) >= min_psnr and each.skipped]
        if not good:
            return None, f"Dense wins: no threshold both skips work and keeps {min_psnr:g} dB on every run."
        best = max(good, key=lambda each: each.speed_up)
        if best.speed_up < LEAST_GAIN:
            return None, f"Dense wins: the fastest threshold within {min_psnr:g} dB runs at {best.speed_up:.2f}x."
        return best, f"{best.threshold:g} wins: {best.speed_up:.2f}x as fast, at {min(best.psnr):.1f} dB or better."

    def table(self) -> Iterator[str]:
        yield "threshold  skipped  worst PSNR  speed"
        for each in self.settings:
            yield f"{each.threshold:9g}  {each.skipped:7.0%}  {min(each.psnr):7.1f} dB  {each.speed_up:.2f}x"


class Recorder(Cache):
    """It computes every step, and notes how the output moves with the embedding."""

    def __init__(self, points: list[tuple[float, float]]) -> None:
        self.points, self.last = points, list[Tensor]()

    def call(self, step: int, embed: Callable[[], Tensor], compute: Callable[[], Tensor]) -> Tensor:
        out = compute()
        now = [embed(), out]
        if self.last:
            self.points.append((relative_change(now[0], self.last[0]), relative_change(now[1], self.last[1])))
        self.last = now
        return out


class Sweep:
    """Runs the plans as the runner stands, and later compares other runs with those."""

    def __init__(self, runner: Runner, plans: Sequence[Plan]) -> None:
        self.runner, self.plans = runner, plans
        self.frames, self.receipts = zip(*map(runner.run, plans), strict=True)

    def measure(self, threshold: float, keys: dict[str, Any]) -> Setting:
        frames, receipts = zip(*map(self.runner.run, self.plans), strict=True)
        levels = [min(psnr(*pair), IDENTICAL_DB) for pair in zip(frames, self.frames, strict=True)]
        seconds = ([each["seconds"]["denoise"] for each in rows] for rows in (self.receipts, receipts))
        skipped = [each["skipped"] for each in receipts]
        share = mean(each["attention"] or each["blocks"] / each["of_blocks"] for each in skipped)
        return Setting(threshold, keys, share, levels, speed_up(*seconds))


def fit_polynomial(points: list[tuple[float, float]], denoiser: str) -> list[float]:
    if len(distinct := {round(x, 5) for x, _ in points}) < 2:
        raise ConfigError(f"{denoiser} takes too few steps to fit TeaCache to: raise --num_inference_steps")
    x, y = np.transpose(points)
    return [float(f"{each:.6g}") for each in np.polyfit(x, y, min(DEGREE, len(distinct) - 1))]


def fit_teacache(runner: Runner, plans: Sequence[Plan]) -> Fit:
    pipeline = runner.pipeline
    points = {name: list[tuple[float, float]]() for name in runner.checkpoint.files.denoisers}
    pipeline.make_cache = lambda name: Recorder(points[name])
    sweep, fit = Sweep(runner, plans), Fit("cache_config")
    fitted = {name: fit_polynomial(found, name) for name, found in points.items()}
    keys = dict(zip(("coefficients", "coefficients_2"), fitted.values(), strict=False))
    fit.notes.extend(f"{key}: {value}" for key, value in keys.items())
    forced = forced_steps(TeaCacheConfig(), plans[0].num_inference_steps)
    for threshold in THRESHOLDS:
        pipeline.make_cache = lambda name: TeaCache(fitted[name], threshold, forced)  # noqa: B023
        fit.settings.append(
            sweep.measure(threshold, {"cache_backend": "teacache", "teacache_thresh": threshold, **keys})
        )
    return fit


def fit_formula(settings: Sequence[Setting]) -> dict[str, Any] | None:
    """From the share that is skipped to the factor, as a checkpoint's config.json holds it."""
    points = {each.skipped: math.log(each.threshold) for each in settings if each.skipped}
    if len(points) < 2:
        return None
    b, log_a = np.polyfit(list(points), list(points.values()), 1)
    formula = {"formula": "a * exp(b * target_sparsity)", "coefficients": {"a": math.exp(log_a), "b": b}}
    return {"config_groups": {"group_0": {"algorithm": "skip_softmax", "threshold_scale_factor": formula}}}


def fit_skip_softmax(runner: Runner, plans: Sequence[Plan]) -> Fit:
    pipeline, plan, attention = runner.pipeline, plans[0], runner.pipeline.setup.args.attention_config
    sweep, fit = Sweep(runner, plans), Fit("attention_config")
    tokens = math.prod(runner.checkpoint.token_grid(plan.num_frames, plan.height, plan.width))
    for factor in (float(f"{weight * tokens:.3g}") for weight in LEAST_WEIGHTS):
        sparse = SkipSoftmaxAttentionConfig(threshold_scale_factor=factor)
        for name in pipeline.sparsity:  # with the checkpoint's dense layers and cutoff, as it will be served
            pipeline.sparsity[name] = pipeline.setup.kernel.sparsity(*calibrate(sparse, runner.checkpoint, name))
        section = attention.model_copy(update={"sparse_attention_config": sparse}).model_dump(exclude_none=True)
        fit.settings.append(sweep.measure(factor, section))
    if formula := fit_formula(fit.settings):
        keys = f'"sparse_attention_config": {json.dumps(formula)}'
        fit.notes.append(f"To use target_sparsity, add to transformer/config.json:\n{keys}")
    else:
        fit.notes.append("Too little was skipped to fit a formula: this model's attention is not sparse at this size.")
    return fit
