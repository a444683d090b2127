"""`fast` on trained weights. `python -m benchmarks.fast_verdicts` judges twice as many prompts."""

from dataclasses import replace

import pytest

from benchmarks.fast_verdicts import TASKS, count_changes, every_candidate, judge_all, open_pocket
from visualgen.engine.runner import ModelRunner


@pytest.mark.slow
def test_with_every_candidate_forced_on_the_judges_verdict_changes_on_at_most_2_percent():
    service = open_pocket("pocket-4step")
    exact = ModelRunner(service, warm_up=False)
    forced = ModelRunner(replace(service, fast_choice=every_candidate(exact)), warm_up=False)
    if not forced.pipeline.quantized:
        pytest.skip("there is no INT8 kernel")
    # The share is near 1.3%, which 300 prompts put over the limit one time in nine. Then a larger sample decides.
    for count in (100, 500):
        outcomes = []
        for task in TASKS:
            outcomes += judge_all(service, exact, {"forced": forced}, task, count)["forced"]
        if count_changes(outcomes) <= 0.02 * len(outcomes):
            break
    print(f"{count_changes(outcomes)} of {len(outcomes)} changed")
    assert all(outcome.psnr < 99 for outcome in outcomes)
    assert sum(outcome.was_right for outcome in outcomes) > 2.5 * count
    assert count_changes(outcomes) <= 0.02 * len(outcomes)
