"""The stages of `tune`: measure the candidates, then the weight formats, and last the config that is to be written."""

import gc
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

from visualgen.compare.memory import fit_together
from visualgen.config.args import changed_keys, load_config
from visualgen.engine.runner import ModelRunner
from visualgen.execution.devices import Gpu
from visualgen.execution.plan import ExecutionPlan
from visualgen.request.plan import Plan
from visualgen.request.service import Service
from visualgen.tune.fitting import fit_skip_softmax, fit_teacache, threshold_choices, with_skip_softmax
from visualgen.tune.recipes import is_here, recipe_choices, tune_recipes
from visualgen.tune.report import Choice, FitReport, RecipeReport, WrittenRecord
from visualgen.tune.variants import Measurement, OnProgress
from visualgen.tune.weights import plan_formats, try_format, weight_choices, why_weights_stay
from visualgen.tune.written import make_reference, measure_written, settle_choice, with_config

StartStage = Callable[[str], OnProgress]  # gets the stage's title


@dataclass(frozen=True)
class Tuning:
    """What the user asked for."""

    service: Service  # of the baseline, which lacks the sections that variants cannot have
    keys: dict[str, Any]  # the whole config, with the section that is being tuned turned off
    plans: Sequence[Plan]
    min_psnr: float
    fit: Literal["teacache", "skip_softmax"] | None = None
    gpu: Gpu | None = None
    all_recipes: bool = False


@contextmanager
def loading_quietly() -> Iterator[None]:
    """Keep each further load from logging the first one's warnings again. Its receipts still have them."""
    logger = logging.getLogger("visualgen")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def measure_candidates(
    runner: ModelRunner, tuning: Tuning, on_progress: OnProgress
) -> tuple[RecipeReport | FitReport, Measurement]:
    if tuning.fit == "teacache":
        return fit_teacache(runner, tuning.plans, tuning.min_psnr, on_progress)
    if tuning.fit == "skip_softmax":
        return fit_skip_softmax(runner, tuning.plans, tuning.min_psnr, on_progress)
    return tune_recipes(
        runner, tuning.plans, tuning.min_psnr, on_progress, gpu=tuning.gpu, all_recipes=tuning.all_recipes
    )


def formats_to_try(dense: ExecutionPlan, tuning: Tuning, report: RecipeReport) -> dict[str, ExecutionPlan]:
    """Plan each weight format that is worth a try. If there is none, note why in the report."""
    reason = why_weights_stay(dense)
    if tuning.gpu and not is_here(tuning.gpu, dense.device):
        reason = f"only a real {tuning.gpu.name} can time them"
    formats = {} if reason else dict(plan_formats(dense))
    if not formats:
        report.notes.append(f"No weight format was tried: {reason or 'none has a fast kernel for this model here'}.")
    return formats


def measure_speed_ups(tuning: Tuning, start_stage: StartStage) -> tuple[RecipeReport | FitReport, Measurement]:
    """Load the baseline, and compare every candidate with it. Also returns the baseline's own runs."""
    on_progress = start_stage("Measuring")
    runner = ModelRunner(tuning.service, warm_up=False)  # the comparison warms up, at the requests' own shape
    report, recorded = measure_candidates(runner, tuning, on_progress)
    report.dtype = runner.execution.dtype
    if isinstance(report, FitReport):
        return report, recorded

    formats = formats_to_try(runner.execution, tuning, report)
    has_room = all(fit_together([execution], tuning.plans) for execution in formats.values())
    baseline = runner if has_room else recorded
    del runner
    for algo, execution in formats.items():
        gc.collect()  # a model's hooks refer back to it, so nothing else frees the last one before this load
        service = with_config(tuning.service, changed_keys(execution.args))
        on_progress = start_stage(f"Trying {algo} weights")
        with loading_quietly():
            records = try_format(algo, service, report.winning_recipe(), baseline, tuning.plans, on_progress)
        report.weight_formats += records
    return report, recorded


def qualify(choice: Choice, report: RecipeReport | FitReport, tuning: Tuning) -> Choice:
    """Add to a choice's reason that no weight format won, and what its speed was measured without."""
    sentences = [choice.why]
    timed_keys = changed_keys(tuning.service.args)
    left_out = [name for name, section in tuning.keys.items() if section and name not in timed_keys]
    if left_out and choice.sections and not choice.emulated:
        sentences.append(f"That was timed without {' and '.join(left_out)}.")
    if isinstance(report, RecipeReport) and report.weight_formats and not choice.weight_format:
        sentences.append("No weight format is clearly faster within the budget.")
    return choice._replace(why=" ".join(sentences))


def run_tuning(tuning: Tuning, start_stage: StartStage) -> RecipeReport | FitReport:
    """Find the fastest config that keeps the budget. It is the report's `written.config`."""
    service = tuning.service
    if tuning.fit == "skip_softmax":  # refuse a backend that cannot skip before the weights load
        load_config({"attention_config": with_skip_softmax(service.args.attention_config, 0)})
    report, recorded = measure_speed_ups(tuning, start_stage)
    if isinstance(report, FitReport):
        choices = list(threshold_choices(report))
    else:
        choices = [*weight_choices(report), *recipe_choices(report)]

    def measure(choice: Choice) -> WrittenRecord:
        keys = tuning.keys | choice.sections
        on_progress = start_stage("Measuring the whole config")
        return measure_written(service, keys, choice.emulated, reference, tuning.plans, on_progress)

    with loading_quietly():
        reference = make_reference(service, recorded.videos, tuning.plans, start_stage("Making the reference"))
        choice, written = settle_choice(choices, Choice("dense", {}, report.verdict), tuning.min_psnr, measure)
    report.take_choice(qualify(choice, report, tuning), written)
    return report
