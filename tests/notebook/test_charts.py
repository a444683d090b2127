"""The aids of notebooks 05, 08, 09 and 10: what a plot says must be what it draws."""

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

pytestmark = pytest.mark.usefixtures("no_figures")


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


def test_each_step_is_drawn_as_computed_or_as_reused():
    receipt = {"request": {"num_inference_steps": 5}, "skipped": {"steps": {"prompt": [2, 4]}}}
    aids.draw_computed_steps({"sea": SimpleNamespace(receipt=receipt)})
    computed, reused = (squares.get_offsets()[:, 0].tolist() for squares in plt.gca().collections)
    assert (computed, reused) == ([1, 3, 5], [2, 4])
    with pytest.raises(ValueError, match="this request failed: no memory"):
        aids.draw_computed_steps({"sea": SimpleNamespace(receipt=None, error="no memory")})


def test_formats_are_drawn_as_shares_of_their_largest_value():
    aids.draw_formats({"small": np.array([1, 2, 4]), "large": np.array([50, 100])})
    assert [list(row.get_positions()) for row in plt.gca().collections] == [[0.25, 0.5, 1], [0.5, 1]]


def test_the_best_and_the_worst_recipe_are_drawn():
    errors = {"middle": 0.02, "worst": 0.05, "best": 0.01}
    aids.draw_layer_errors({"results": [{"recipe": name, "layer_errors": [[each]]} for name, each in errors.items()]})
    titles = [axis.get_title() for axis in plt.gcf().axes if axis.images]
    assert titles == ["best: 1.0% on average", "worst: 5.0% on average"]


def test_each_scheme_divides_the_scores_along_its_own_axis():
    aids.draw_shares()
    ranks = {axis.get_title(): axis.images[0].get_array() for axis in plt.gcf().axes if axis.images}
    assert ranks["cfg"].tolist() == [[0] * 4, [0] * 4, [1] * 4, [1] * 4]
    assert ranks["ring"].tolist() == [[0] * 4, [1] * 4] * 2
    assert ranks["ulysses"].tolist() == [[0, 0, 1, 1]] * 4
    assert ranks["attn2d [1, 2]"].tolist() == [[0, 1, 0, 1]] * 4


def test_bytes_are_drawn_as_megabytes():
    aids.draw_megabytes({"ring": 2_500_000}, "sent")
    assert [bar.get_width() for bar in plt.gca().patches] == [2.5]


def test_a_plan_names_each_layout_and_colours_those_that_fit(capsys):
    layouts = [
        SimpleNamespace(keys={"tp_size": 2, "ring_size": 4}, memory=70e9, traffic=3e9),
        SimpleNamespace(keys={}, memory=90e9, traffic=0),
    ]
    aids.draw_plan(layouts, 80)
    memory, traffic = plt.gcf().axes
    assert row_labels(memory) == ["tp 2, ring 4", "one rank"]
    assert [bar.get_width() for bar in [*memory.patches, *traffic.patches]] == [70, 90, 3, 0]
    (legend,) = plt.gcf().legends
    assert [text.get_text() for text in legend.get_texts()] == ["fits 80 GB", "does not fit"]
    assert [bar.get_facecolor() for bar in memory.patches] == [patch.get_facecolor() for patch in legend.get_patches()]
    aids.draw_plan([], 80)
    assert "No layout" in capsys.readouterr().out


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
