"""INT8 against float32 in pictures: the same seeds with and without it, as the pocket judge and PSNR see them.

The judge's verdict changes on about one still in 70, mostly one that lies on its threshold between an answer and
"unclear". Which stills those are turns on the last bits of the arithmetic, so another CPU is like another sample. A few
hundred stills cannot tell that rate from the limit, so the slow tests go on until their sample can.
"""

import math
from dataclasses import replace
from functools import cache
from statistics import median
from typing import NamedTuple

import pytest
import yaml

import visualgen as vg
from tests.helpers import INT8, QUICK
from visualgen.media.compare import psnr
from visualgen.pocket.evaluate import make_still, unseen_scenes
from visualgen.pocket.judge import judge

STILLS_PER_LOOK = 500
MOST_STILLS = 8000


class Target(NamedTuple):
    config: dict
    most_changed: float  # the share of verdicts
    least_median_psnr: float


ATTENTION = QUICK | yaml.safe_load(INT8.read_text())
TARGETS = {
    "attention": Target(ATTENTION, 0.02, 35),
    "attention and linears": Target(ATTENTION | {"quant_config": {"quant_algo": "INT8"}}, 0.03, 30),
}
each_target = pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)


@pytest.fixture(scope="module")
def compare(student):
    """A function that makes one still on an engine, and returns whether its verdict changed, and its PSNR."""
    scenes = unseen_scenes(MOST_STILLS)

    @cache
    def in_float32(seed):
        return make_still(student.generate, scenes[seed], seed)

    def words(pixels):
        return replace(judge(pixels), x=0)

    def compare(engine, seed):
        got = make_still(engine.generate, scenes[seed], seed)
        wanted = in_float32(seed)
        return words(got) != words(wanted), psnr(got, wanted)

    return compare


def is_clearly_under(limit, changed):
    """Say whether the share of changes is two standard errors under the limit."""
    standard_error = math.sqrt(limit * (1 - limit) / len(changed))
    return sum(changed) / len(changed) <= limit - 2 * standard_error


@each_target
def test_a_few_stills_stay_close(compare, target):
    with vg.VisualGen("pocket-4step", target.config) as engine:
        changed, levels = zip(*(compare(engine, seed) for seed in range(16)), strict=True)
    assert sum(changed) <= 4  # chance alone exceeds it once in 100,000 runs
    assert target.least_median_psnr <= median(levels) < math.inf


@pytest.mark.slow
@each_target
def test_int8_keeps_the_judges_verdicts(compare, target):
    changed = []
    levels = []
    with vg.VisualGen("pocket-4step", target.config) as engine:
        for first in range(0, MOST_STILLS, STILLS_PER_LOOK):
            for seed in range(first, first + STILLS_PER_LOOK):
                has_changed, level = compare(engine, seed)
                changed.append(has_changed)
                levels.append(level)
            assert median(levels) >= target.least_median_psnr
            if is_clearly_under(target.most_changed, changed):
                break
    print(f"{sum(changed)} of {len(changed)} changed; PSNR median {median(levels):.1f} dB, worst {min(levels):.1f}")
    assert sum(changed) / len(changed) <= target.most_changed
