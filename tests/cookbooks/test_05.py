import json
import re
from statistics import median

import numpy as np
import pytest

import visualgen as vg
from tests.cookbooks.fast import check_fast
from visualgen.media.compare import psnr

EDITS = {"MIN_PSNR": 99, "GPU": "A100"}


def check_the_switch(notebook):
    choice = check_fast(notebook, notebook.value("exact.image[0]"))
    is_long_enough = notebook.value("q.shape[2]") >= choice["dense_below"]
    wanted = choice["attention"] if choice["attention"] and is_long_enough else "sdpa"
    assert notebook.value("fast.receipt['kernels']['attention']") == wanted


def check_formats(notebook):
    formats = notebook.value("formats")
    in_top_half = {name: int((values > values.max() / 2).sum()) for name, values in formats.items()}
    assert in_top_half == {"INT8": 64, "FP8": 8, "NVFP4": 2}
    assert len(formats["NVFP4"]) == 7


def check_smoothing(notebook):
    keys, centred = notebook.value("list(maps.values())")
    assert keys.mean(0).abs().max() > 1 and centred.mean(0).abs().max() < 1e-4

    rows = re.findall(r"(\w+) +smooth_k=(\w+) +error ([\d.]+)%.* ([\d.]+)%", notebook.text("9 * offset"))
    errors = {(dtype, smooth): (float(real), float(larger)) for dtype, smooth, real, larger in rows}
    for dtype in ("int8", "fp8"):
        plain_real, plain_larger = errors[dtype, "False"]
        smooth_real, smooth_larger = errors[dtype, "True"]
        assert plain_larger > plain_real
        assert abs(smooth_larger - smooth_real) < 0.1 and smooth_larger < plain_larger


def check_the_mistake(notebook):
    _, nearest = notebook.text("except vg.ConfigError").split("the nearest is")
    fix = notebook.value("int8")
    assert all(f"{key}: {fix[key]}" in nearest for key in ("q_block_size", "k_block_size", "v_block_size"))


def check_pictures(notebook):
    pictures = notebook.value("pictures")
    assert len({picture.numpy().tobytes() for picture in pictures.values()}) == 6
    assert notebook.text("pictures = {}").count("is emulated") == 5
    assert notebook.text("drawn = {}").count("is emulated") == 3  # once for each recipe, and not for each picture

    drawn = notebook.value("drawn")
    levels = {name: median(map(psnr, images, drawn["dense"])) for name, images in drawn.items()}
    assert levels["int8"] > levels["fp8"] > levels["nvfp4"]
    counts = re.findall(r"(\w+) +(\d+) of 12 right", notebook.text("import judge"))
    right = {name: int(count) for name, count in counts}
    assert list(right) == list(drawn) and min(right.values()) > 6
    assert abs(right["int8"] - right["dense"]) <= 1
    assert all(abs(count - right["dense"]) <= 2 for count in right.values())


def check_tune(notebook):
    here = notebook.text("outputs/tuned.yaml")
    assert "noise floor" in here and " wins: " in here
    vg.VisualGenArgs.from_yaml(notebook.folder / "outputs/tuned.yaml")
    assert notebook.value("q.shape[2]") == 96

    report = json.loads((notebook.folder / "outputs/tuned_gpu.json").read_text())
    assert report["min_psnr"] == 30 and "for B200" in report["setting"]
    assert {row["speed_up"] for row in report["results"]} == {None}
    (winner,) = (row for row in report["results"] if row["recipe"] == report["winner"])
    assert min(winner["psnr"]) >= 30 and min(report["written"]["psnr"]) >= 30
    written = vg.VisualGenArgs.from_yaml(notebook.folder / "outputs/tuned_gpu.yaml")
    assert written.attention_config.model_dump(exclude_none=True) == winner["attention_config"]

    notebook.run("from visualgen.notebook import plt; draw_layer_errors(report); figure = plt.gcf()")
    images = notebook.value("[(i.get_clim(), i.get_array().mean()) for axis in figure.axes for i in axis.images]")
    (first_scale, least), (second_scale, most) = images
    assert first_scale == second_scale
    averages = [100 * np.mean(row["layer_errors"]) for row in report["results"]]
    assert (least, most) == pytest.approx((min(averages), max(averages)))


def test_claims(notebook):
    check_the_switch(notebook)
    check_formats(notebook)
    check_smoothing(notebook)
    check_the_mistake(notebook)
    check_pictures(notebook)
    assert [len(repeats) for repeats in notebook.value("speed_ups").values()] == [5] * 5
    check_tune(notebook)
