"""From the receipts and frames that the rounds left, to the report."""

import json
from collections.abc import Sequence
from statistics import mean, median

import numpy as np

from visualgen.compare.process import Survey
from visualgen.compare.report import IDENTICAL_DB, ComparedRequest, CompareReport, SideRecord, choose_winner
from visualgen.compare.rounds import SideRuns
from visualgen.config.args import changed_keys
from visualgen.media.compare import psnr

STAGES = ("read_prompt", "encode_image", "denoise", "decode")


def seconds_by_round(runs: SideRuns, stage: str) -> list[float]:
    """Return each round's mean seconds in a stage of the receipts."""
    return [mean(receipt.seconds.get(stage, 0.0) for receipt in receipts) for receipts in runs.rounds]


def name_kernels(runs: SideRuns) -> dict[str, str]:
    """Name the kernels that ran. If they differ between requests, as `fast` can make them, name them all."""
    names: dict[str, dict[str, None]] = {}
    for receipts in runs.rounds:
        for receipt in receipts:
            for part, name in (receipt.kernels or {}).items():
                names.setdefault(part, {})[name] = None
    return {part: " or ".join(found) for part, found in names.items()}


def record_side(runs: SideRuns, reference: SideRuns | None) -> SideRecord:
    """Work out one side's figures. There is no reference only if every side failed."""
    service = runs.side.service
    config = json.loads(json.dumps(changed_keys(service.args), default=dict))
    record = SideRecord(name=runs.side.name, config=config, fast=service.fast)
    if runs.failure:
        record.failure = str(runs.failure)
        return record

    assert reference
    record.interleaved = runs.interleaved
    record.seconds = seconds_by_round(runs, "generation")
    record.stages = {stage: median(seconds_by_round(runs, stage)) for stage in STAGES}
    record.speed_up = median(seconds_by_round(reference, "generation")) / median(record.seconds)
    for ours, theirs in zip(runs.frames_files, reference.frames_files, strict=True):
        record.psnr.append(min(psnr(np.load(ours), np.load(theirs)), IDENTICAL_DB))
    record.peak_memory = runs.running_memory
    record.loading_memory = runs.loading_memory

    receipts = [receipt for receipts in runs.rounds for receipt in receipts]
    runtime = receipts[0].runtime
    assert runtime
    record.dtype = runtime.dtype
    record.fast_choice = runtime.fast
    record.kernels = name_kernels(runs)
    record.warnings = list(dict.fromkeys(warning for receipt in receipts for warning in receipt.warnings))
    record.notes = runtime.config_notes
    return record


def make_report(all_runs: Sequence[SideRuns], survey: Survey, repeats: int) -> CompareReport:
    """Compare every side with the first that finished."""
    finished = [number for number, runs in enumerate(all_runs) if not runs.failure]
    reference = all_runs[finished[0]] if finished else None
    sides = [record_side(runs, reference) for runs in all_runs]
    winner, verdict = choose_winner(sides)
    first = all_runs[0].side
    return CompareReport(
        model=first.service.checkpoint.name,
        device=survey.device,
        threads=survey.threads,
        repeats=repeats,
        requests=[ComparedRequest.model_validate(plan, from_attributes=True) for plan in first.plans],
        sides=sides,
        reference=finished[0] if finished else None,
        winner=winner,
        verdict=verdict,
    )
