"""Runs the same requests on a baseline and on variants of it, to compare their pictures and their speed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from visualgen.compare.report import IDENTICAL_DB, LEAST_GAIN
from visualgen.engine.executor import Generation
from visualgen.engine.runner import ModelRunner
from visualgen.errors import GenerationError
from visualgen.execution.plan import ExecutionPlan
from visualgen.kernels.measure import device_name, speed_up
from visualgen.media.compare import psnr
from visualgen.request.plan import Plan
from visualgen.request.receipt import Receipt
from visualgen.request.warm_up import warm_up_steps

OnProgress = Callable[[int, int], object]  # gets the runs that are done, and the runs in all

UNTIMED_KERNELS = ("emulated", "sdpa-reversed")  # they show only quality, so their speed means nothing


@dataclass
class Measurement:
    """What one runner did, with an entry for each request. After a failure it takes no more of them."""

    receipts: list[Receipt] = field(default_factory=list)
    psnr: list[float] = field(default_factory=list)  # against the baseline
    videos: list[Tensor] = field(default_factory=list)  # a variant keeps none
    failure: str = ""

    @property
    def seconds(self) -> list[float]:
        return [receipt.seconds["denoise"] for receipt in self.receipts]

    @property
    def warnings(self) -> list[str]:
        return [warning for receipt in self.receipts for warning in receipt.warnings]

    def speed_up_over(self, baseline: "Measurement") -> float:
        return speed_up(baseline.seconds, self.seconds)


@dataclass(frozen=True)
class Comparison:
    baseline: Measurement
    variants: dict[str, Measurement]


def is_timed(execution: ExecutionPlan) -> bool:
    return execution.attention.implementation not in UNTIMED_KERNELS


def describe_shortfall(gain: float) -> str:
    """Format a speed-up that is under LEAST_GAIN, without rounding it up to that."""
    return f"{min(gain, LEAST_GAIN - 0.01):.2f}x"


def warm_up_requests(execution: ExecutionPlan, plans: Sequence[Plan]) -> list[Plan]:
    """List the untimed requests that leave nothing to compile in `plans`.

    There is one for each prompt, because Triton and cuDNN build a kernel for each length. It is as short as a server's
    warm-up, except with a sparse method, which may start only in a late step.
    """
    by_prompt: dict[tuple[str, str], Plan] = {}
    for plan in plans:
        by_prompt.setdefault((plan.prompt_text, plan.negative_text), plan)
    steps = warm_up_steps(execution.args, execution.checkpoint)
    if steps is None or execution.sparse_method:
        return list(by_prompt.values())
    return [replace(plan, num_inference_steps=min(steps, plan.num_inference_steps)) for plan in by_prompt.values()]


def kernels_of(runner: ModelRunner) -> tuple[object, ...]:
    """List what a runner compiles. A cache or another threshold compiles nothing."""
    return runner.execution.attention, runner.execution.sparse_method, runner.execution.linears


def variants_to_warm_up(baseline: ModelRunner | Measurement, variants: Mapping[str, ModelRunner]) -> Iterator[str]:
    """Name each timed variant that is the first to run its kernels."""
    warm = {kernels_of(baseline)} if isinstance(baseline, ModelRunner) else set()
    for name, variant in variants.items():
        if is_timed(variant.execution) and kernels_of(variant) not in warm:
            warm.add(kernels_of(variant))
            yield name


def compare_variants(
    baseline: ModelRunner | Measurement,
    variants: Mapping[str, ModelRunner],
    plans: Sequence[Plan],
    on_progress: OnProgress,
) -> Comparison:
    """Warm up, and then run each request on the baseline and on every variant in turn, so that they share any noise.

    A baseline that does not fit in memory beside the variants is given as its earlier measurement.
    """
    runner = baseline if isinstance(baseline, ModelRunner) else None
    of_baseline = baseline if isinstance(baseline, Measurement) else Measurement()
    comparison = Comparison(of_baseline, {name: Measurement() for name in variants})
    baseline_warm_ups = warm_up_requests(runner.execution, plans) if runner else []
    variant_warm_ups = [
        (name, plan)
        for name in variants_to_warm_up(baseline, variants)
        for plan in warm_up_requests(variants[name].execution, plans)
    ]
    total = len(baseline_warm_ups) + len(variant_warm_ups) + len(plans) * (1 + len(variants))
    done = 0

    def count_run() -> None:
        nonlocal done
        done += 1
        on_progress(done, total)

    def try_variant(name: str, plan: Plan) -> Generation | None:
        measurement = comparison.variants[name]
        generation = None
        if not measurement.failure:
            try:
                generation = variants[name].run(plan)
            except GenerationError as error:  # such as NaN from a narrow format, which says nothing of the others
                measurement.failure = str(error)
        count_run()
        return generation

    on_progress(done, total)
    for plan in baseline_warm_ups:
        assert runner
        runner.run(plan)
        count_run()
    for name, plan in variant_warm_ups:
        try_variant(name, plan)

    for number, plan in enumerate(plans):
        if runner:
            outputs, receipt = runner.run(plan)
            of_baseline.videos.append(outputs.video)
            of_baseline.receipts.append(receipt)
        count_run()
        for name, measurement in comparison.variants.items():
            got = try_variant(name, plan)
            if got:
                measurement.receipts.append(got.receipt)
                measurement.psnr.append(min(psnr(got.outputs.video, of_baseline.videos[number]), IDENTICAL_DB))
    return comparison


def describe_setting(execution: ExecutionPlan, plans: Sequence[Plan]) -> str:
    """Say what was measured and where, for the head of a report. All of `plans` have one shape."""
    first = plans[0]
    shape = f"{first.width}x{first.height}, {first.num_frames} frame(s)"
    device = device_name(execution.device.type)
    setting = f"{execution.checkpoint.name} at {shape}, {len(plans)} run(s) each, on {device}"
    return f"{setting}, compiled" if execution.compiled else setting
