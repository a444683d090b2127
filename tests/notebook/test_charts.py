"""The aids of notebooks 05, 08 and 09: what a plot says must be what it draws."""

import logging
import math
from types import SimpleNamespace

import numpy as np
import pytest

import visualgen as vg
from tests.helpers import IMAGE, QUICK
from visualgen import notebook as aids
from visualgen.notebook import notices, plt
from visualgen.notebook.attention import typical_head
from visualgen.notebook.pictures import difference


@pytest.fixture(autouse=True)
def no_figures():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def row_labels(axis):
    return [label.get_text() for label in axis.get_yticklabels()]


@pytest.mark.parametrize(("small", "scale"), [(1, (0, 8)), (-1, (-8, 8))])
def test_heat_maps_share_one_scale(small, scale):
    aids.draw_heat_maps({"small": [[small, 0]], "large": [[8, 2]]}, x="x", y="y", colour="value")
    assert [image.get_clim() for axis in plt.gcf().axes for image in axis.images] == [scale, scale]


def test_a_report_in_which_every_recipe_failed_says_so(capsys):
    aids.draw_layer_errors({"results": [{"recipe": "broken", "layer_errors": []}]})
    assert "nothing to draw" in capsys.readouterr().out and not plt.get_fignums()


def test_a_speed_up_is_labelled_with_its_bars_length_and_shows_every_repeat():
    aids.draw_speed_ups({"slow": [0.5, 0.25, 9], "fast": [2, 4]}, against="dense", title="")
    axis = plt.gca()
    assert row_labels(axis) == ["slow: 0.50x", "fast: 3.00x"]
    assert [bar.get_width() for bar in axis.patches] == [0.5, 3]
    assert [list(line.get_xdata()) for line in axis.lines[:2]] == [[0.5, 0.25, 9], [2, 4]]


def test_a_memory_bar_ends_at_the_total_in_its_label():
    need = aids.estimate(aids.sample("assets/super-outline"), {})
    aids.draw_memory({"plain": need}, 400)
    axis = plt.gca()
    end = axis.patches[-1].get_x() + axis.patches[-1].get_width()
    assert end == pytest.approx(need.total / 1e9) and row_labels(axis) == [f"plain: {end:.0f} GB"]
    assert axis.get_xlim()[1] > 400


@pytest.mark.slow
def test_another_family_gets_no_estimate(family):
    with pytest.raises(vg.CheckpointError, match="built for Cosmos3"):
        aids.estimate(family("Wan2.1-T2V-1.3B"), {})


def test_each_cache_is_named_and_one_that_saved_nothing_is_reported(capsys):
    aids.draw_gains({"good": [5, -1, 7], "idle": [math.nan], "nearly idle": [3, -math.inf], "poor": [-12]})
    assert row_labels(plt.gca()) == ["good: +5.0 dB", "poor: -12.0 dB"]
    assert [bar.get_width() for bar in plt.gca().patches] == [5, -12]
    assert capsys.readouterr().out.count("idle is not drawn") == 2


@pytest.mark.parametrize(("skipped", "steps"), [(0, 35), (9, 35), (10, 34), (175, 18), (280, 7)])
def test_work_is_rounded_up_to_whole_steps(skipped, steps):
    receipt = {"request": {"num_inference_steps": 35}, "skipped": {"blocks": skipped, "of_blocks": 350}}
    assert aids.work_in_steps(SimpleNamespace(receipt=receipt)) == steps


def test_a_difference_is_brightened_and_does_not_wrap_around():
    assert difference(np.uint8([0, 3, 200]), np.uint8([1, 1, 0])).tolist() == [8, 16, 255]


def test_the_head_that_is_shown_keeps_an_average_share():
    kept = np.array([[0, 0, 0, 0], [1, 1, 1, 1], [1, 0, 0, 1]], bool).reshape(3, 1, 1, 1, 4)
    assert typical_head(kept).tolist() == [[[True, False, False, True]]]


def test_watching_a_token_with_nothing_skipped_or_outside_the_picture():
    def record(factor, query):
        sparse = {"algorithm": "skip_softmax", "threshold_scale_factor": factor}
        config = QUICK | {"attention_config": {"backend": "TRTLLM", "sparse_attention_config": sparse}}
        with vg.VisualGen("pocket-4step", config) as engine:
            return aids.record_kept(engine, "a red car", vg.VisualGenParams(seed=0, extra_params=IMAGE), query)

    kept = record(0, (0, 0, 0)).kept
    assert kept.shape[2:] == (1, 8, 12) and kept.all()
    with pytest.raises(ValueError, match=r"\(0, 8, 0\) is outside the \(1, 8, 12\)"):
        record(10, (0, 8, 0))


def test_every_warning_is_printed_once_in_each_cell(monkeypatch, capsys):
    shell = SimpleNamespace(execution_count=1)
    monkeypatch.setattr(notices, "get_ipython", lambda: shell)
    monkeypatch.setattr(logging.getLogger("visualgen"), "handlers", [])
    log = logging.getLogger("visualgen.engine.api")
    for shell.execution_count in (1, 2):
        aids.warn_once_per_cell()
        for message in ("emulated", "emulated", "unknown word"):
            log.warning("%s", message)
    assert capsys.readouterr().out == 2 * "warning: emulated\nwarning: unknown word\n"
