import numpy as np
import pytest

import visualgen as vg
from visualgen.media.readers.timing import make_timeline


@pytest.mark.parametrize("rate", [30000 / 1001, 24000 / 1001, 60000 / 1001, 30, 240, 0.5])
@pytest.mark.parametrize("tick", [0.001, 1 / 600, 1 / 90000])
def test_the_longest_constant_clip_keeps_every_frame_without_a_declared_rate(rate, tick):
    timeline = make_timeline(np.rint(np.arange(3, 100_003) / rate / tick).astype(int), tick)
    assert (timeline.sources, timeline.conversions) == (range(100_000), ())
    assert timeline.frame_rate == pytest.approx(rate)


def test_jitter_keeps_every_frame():
    times = np.arange(900) * 3000 + np.random.default_rng(0).integers(-500, 500, 900)
    timeline = make_timeline(times, 1 / 90000, declared_rate=90000)
    assert (timeline.frame_rate, timeline.sources) == (30, range(900))
    assert timeline.conversions == ("slightly uneven frame times read as 30 fps, with every frame kept",)


def test_a_pause_of_a_frame_and_a_half_does_not_make_the_rest_stutter():
    times = np.rint(np.r_[np.arange(5), np.arange(5, 300) + 1.5] * 1000 / 30)
    sources = make_timeline(times, 0.001).sources
    assert set(sources) == set(range(300)) and len(sources) <= 302


@pytest.mark.parametrize("seed", range(5))
def test_each_frame_is_shown_near_its_time(seed):
    gaps = np.random.default_rng(seed).choice([0, 2, 17, 33, 33, 34, 33, 67, 900], 500)
    times = np.r_[0, gaps.cumsum()]
    timeline = make_timeline(times, 0.001)
    due = np.r_[times / 1000 * timeline.frame_rate, np.inf]
    sources = np.array(timeline.sources)
    slots = np.arange(len(sources))
    assert (due[sources] <= slots + 0.66).all() and (due[sources + 1] >= slots - 0.66).all()
    assert abs(len(sources) - 1 - due[-2]) <= 1


def test_a_long_pause_cannot_pass_the_limit():
    with pytest.raises(vg.RequestError, match=r"lasts 36,000 s, .* 25 fps .* 100,000 frames"):
        make_timeline([0, 40, 80, 36_000_000], 0.001)
