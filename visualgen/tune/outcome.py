"""The two jobs of `tune`, each down to what is printed, written and reported."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from visualgen.engine.runner import Runner
from visualgen.execution.devices import Gpu
from visualgen.kernels.measure import device_name
from visualgen.request.plan import Plan
from visualgen.request.service import Service
from visualgen.tune.candidates import find_candidates
from visualgen.tune.fitting import fit_skip_softmax, fit_teacache
from visualgen.tune.report import choose, table
from visualgen.tune.trials import Progress, is_here, run_trials


class Outcome(NamedTuple):
    table: list[str]
    verdict: str
    keys: dict[str, Any]  # the sections of the config that were chosen
    report: dict[str, Any]


def choose_recipe(
    service: Service, plans: Sequence[Plan], min_psnr: float, gpu: Gpu | None, all_recipes: bool, progress: Progress
) -> Outcome:
    """For the service's device, or for `gpu`, here or not."""
    runner = Runner(service, warm_up=False)
    absent_sm = gpu.sm if gpu and not is_here(gpu, runner.device) else None
    candidates = find_candidates(runner.device, absent_sm, runner.checkpoint.heads.size, all_recipes)
    trials = run_trials(runner, plans, list(candidates), progress)
    winner, verdict = choose(trials, min_psnr)
    keys = {"attention_config": winner.attention_config if winner else {"backend": "VANILLA"}}
    return Outcome(list(table(trials)), verdict, keys, {"winner": winner and winner.recipe} | asdict(trials))


def fit_method(service: Service, plans: Sequence[Plan], min_psnr: float, method: str) -> Outcome:
    runner = Runner(service, warm_up=False)
    fit = (fit_teacache if method == "teacache" else fit_skip_softmax)(runner, plans)
    winner, verdict = fit.choose(min_psnr)
    dense = (
        None if method == "teacache" else service.args.attention_config.model_dump(exclude={"sparse_attention_config"})
    )
    warnings = [runner.pipeline.setup.kernel.fallback] * bool(runner.pipeline.setup.kernel.fallback)
    report = {"winner": winner and winner.threshold, "device": device_name(runner.device), "warnings": warnings}
    return Outcome(
        [*fit.table(), *fit.notes], verdict, {fit.section: winner.keys if winner else dense}, report | asdict(fit)
    )
