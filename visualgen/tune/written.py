"""Measures the config that `tune` is about to write, as a user would: loaded afresh from its YAML, with every section.

A candidate's own figure cannot stand for that. It is against a baseline that has the user's weight formats and lacks
their cache, and the errors of all of these add up.
"""

import gc
import json
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

import yaml
from torch import Tensor

from visualgen.compare.report import IDENTICAL_DB
from visualgen.config.args import changed_keys, load_config
from visualgen.engine.start import start_engine
from visualgen.errors import CheckpointError, OutOfMemoryError, VisualGenError
from visualgen.execution.plan import refuse_incompatible
from visualgen.execution.rules import refuse_unsupported
from visualgen.files import parse_yaml
from visualgen.media.compare import psnr
from visualgen.request.plan import Plan
from visualgen.request.service import Service
from visualgen.tune.report import Choice, WrittenRecord
from visualgen.tune.variants import Measurement, OnProgress

LOSSY_SECTIONS = ("attention_config", "cache_config", "quant_config", "vae_config")


class Reference(NamedTuple):
    """The pictures that a written config is held against."""

    config: dict[str, Any]
    videos: list[Tensor]  # one for each request
    description: str


def config_text(keys: dict[str, Any]) -> str:
    """Write a config as YAML, with no Python types in it."""
    return yaml.safe_dump(json.loads(json.dumps(keys, default=dict)), sort_keys=False)


def with_config(service: Service, keys: dict[str, Any]) -> Service:
    """Return the service with another config, read back from its YAML. Raises ConfigError if it cannot work."""
    args = load_config(parse_yaml(config_text(keys)))
    refuse_unsupported(args, service.device)
    refuse_incompatible(args, service.checkpoint)
    return replace(service, args=args)


def run_afresh(service: Service, plans: Sequence[Plan], on_progress: OnProgress) -> Measurement:
    """Load a model as a server would, on as many ranks as its config says, and run the requests."""
    gc.collect()  # a model's hooks refer back to it, so nothing else frees the last one before this load
    on_progress(0, len(plans))
    measurement = Measurement()
    with closing(start_engine(service, warm_up=False)) as engine:
        for done, plan in enumerate(plans, start=1):
            outputs, receipt = engine.run(plan)
            measurement.videos.append(outputs.video)
            measurement.receipts.append(receipt)
            on_progress(done, len(plans))
    return measurement


def make_reference(
    baseline: Service, baseline_videos: list[Tensor], plans: Sequence[Plan], on_progress: OnProgress
) -> Reference:
    """Run the baseline's config without its lossy sections. If that does not fit in memory, the baseline stands in."""
    keys = parse_yaml(config_text(changed_keys(baseline.args)))
    exact_keys = {name: section for name, section in keys.items() if name not in LOSSY_SECTIONS}
    exact = with_config(baseline, exact_keys)
    differing = [name for name in LOSSY_SECTIONS if getattr(exact.args, name) != getattr(baseline.args, name)]
    videos = baseline_videos
    if differing:
        try:
            videos = run_afresh(exact, plans, on_progress).videos
        except (CheckpointError, OutOfMemoryError):
            kept = " and ".join(differing)
            return Reference(keys, videos, f"the model with only its {kept}, without which it does not fit here")
    return Reference(exact_keys, videos, "the model with nothing rounded or skipped")


def measure_written(
    service: Service,
    keys: dict[str, Any],
    emulate: bool,
    reference: Reference,
    plans: Sequence[Plan],
    on_progress: OnProgress,
) -> WrittenRecord:
    """Compare a whole config with the reference. If it cannot run here, the record says why."""
    record = WrittenRecord(
        config=parse_yaml(config_text(keys)),
        emulate=emulate,
        reference_config=reference.config,
        reference=reference.description,
    )
    try:
        measurement = run_afresh(replace(with_config(service, keys), emulate=emulate), plans, on_progress)
    except VisualGenError as error:
        record.failure = str(error)
        return record
    for got, wanted in zip(measurement.videos, reference.videos, strict=True):
        record.psnr.append(min(psnr(got, wanted), IDENTICAL_DB))
    record.warnings = list(dict.fromkeys(measurement.warnings))
    return record


def settle_choice(
    choices: Sequence[Choice], dense: Choice, min_psnr: float, measure: Callable[[Choice], WrittenRecord]
) -> tuple[Choice, WrittenRecord]:
    """Return the first choice whose whole config keeps the budget, or else `dense`, which adds nothing."""
    passed_over: dict[str, str] = {}
    of_dense = None
    for choice in choices:
        record = measure(choice)
        if record.keeps(min_psnr):
            return choice, record.model_copy(update={"passed_over": passed_over})
        of_dense = of_dense or measure(dense)
        if record.failure and of_dense.failure:  # the user's own keys cannot run here, as with too few GPUs
            return choice, record
        passed_over[choice.label] = record.outcome()
        if not of_dense.keeps(min_psnr):  # the user's own keys have used up the budget
            break
    of_dense = of_dense or measure(dense)
    if passed_over:
        why = f"Dense wins: with the rest of the config, no speed-up that was tried keeps {min_psnr:g} dB."
        dense = dense._replace(why=why)
    return dense, of_dense.model_copy(update={"passed_over": passed_over})
