import cache_dit
import diffusers
import numpy as np
import pytest
import torch

import visualgen as vg
from tests.helpers import IMAGE, QUICK, levels_apart
from visualgen.config import TeaCacheConfig
from visualgen.optimize.caches import TeaCache

TEA = {"cache_backend": "teacache", "coefficients": [0.07]}  # every step adds 0.07
DIT = {"cache_backend": "cache_dit"}
STILL = vg.VisualGenParams(seed=0, num_inference_steps=12, extra_params=IMAGE)


def run(cache, model="pocket", params=STILL):
    with vg.VisualGen(model, QUICK | {"cache_config": cache}) as engine:
        return engine.generate("a red car", params)


def test_teacache_follows_its_definition():
    cache = TeaCache(TeaCacheConfig(coefficients=[1, 0, -0.02], teacache_thresh=0.1), steps=6, blocks=7)
    outs = []
    for step, size in enumerate([1, 1.1, 1.21, 1.21 * 1.4, 1.21 * 1.4, 1.21 * 1.4]):
        cache.start_step(step)
        outputs = cache.reuse_outputs(torch.tensor([size]))
        if outputs is None:
            outputs = [torch.tensor(1.0 + step**2)]
            cache.keep_outputs(outputs)
        outs.append(outputs[0].item())
    # |d² - 0.02| adds 0.01, 0.01 and 0.14; and then 0.02. So steps 0, 3 and 5 are computed.
    assert outs == pytest.approx([1, 1, 1, 10, 13, 26])
    assert cache.skipped_blocks == {0: 0, 1: 7, 2: 7, 3: 0, 4: 7, 5: 0}


@pytest.mark.parametrize("cache", [TEA | {"teacache_thresh": 1e-9}, DIT | {"residual_diff_threshold": 0}])
def test_skipping_nothing_is_dense_and_says_so(teacher, cache):
    got = run(cache)
    assert torch.equal(got.image, teacher.generate("a red car", STILL).image)
    assert got.receipt["skipped"]["blocks"] == 0 and "skipped nothing" in got.receipt["warnings"][0]


@pytest.mark.parametrize(
    ("cache", "steps", "blocks"),
    [
        (TEA, [2, 3, 5, 6, 8, 9, 11], 5),
        (TEA | {"use_ret_steps": True}, [6, 7, 9, 10, 12], 5),
        (DIT | {"residual_diff_threshold": 1}, [5, 6, 7, 9, 10, 11], 4),
        (DIT | {"residual_diff_threshold": 1, "max_cached_steps": 2, "Bn_compute_blocks": 2}, [5, 6], 2),
        (DIT | {"scm_steps_mask_policy": "fast", "scm_steps_policy": "static"}, [4, 6, 7, 9, 10], 4),
        (DIT | {"residual_diff_threshold": 1, "force_refresh_step_hint": 6}, [5, 6, 11, 12], 4),
    ],
)
def test_the_receipt_counts_what_each_branch_skipped(cache, steps, blocks):
    skipped = run(cache).receipt["skipped"]
    assert skipped["steps"] == {"prompt": steps, "negative": steps}
    assert (skipped["blocks"], skipped["of_blocks"]) == (2 * blocks * len(steps), 120)


@pytest.mark.parametrize("cache", [TEA, DIT | {"enable_taylorseer": True}])
def test_no_result_depends_on_what_ran_before(cache):
    def interrupt(step):
        if step.number == 6:
            raise KeyboardInterrupt

    with vg.VisualGen("pocket", QUICK | {"cache_config": cache}) as engine:
        first = engine.generate("a red car", STILL)
        engine.generate("a robot", vg.VisualGenParams(num_frames=5, num_inference_steps=7, guidance_scale=1))
        with pytest.raises(KeyboardInterrupt):
            engine.generate("a truck", STILL, on_step=interrupt)
        assert (
            torch.equal(engine.generate("a red car", STILL).image, first.image) and first.receipt["skipped"]["blocks"]
        )


@pytest.mark.parametrize(
    ("cache", "message"),
    [(DIT, "can skip nothing in 4"), (TEA | {"use_ret_steps": True}, "can skip nothing in 4"), (TEA, "only 4 steps")],
)
def test_on_four_steps_it_says_so(cache, message):
    assert message in run(cache, "pocket-4step", vg.VisualGenParams(extra_params=IMAGE)).receipt["warnings"][0]


def test_coefficients_are_the_users_or_published_or_asked_for(family):
    clip = vg.VisualGenParams(width=32, height=32, num_frames=1, num_inference_steps=8, max_sequence_length=8)
    loose = {"cache_backend": "teacache", "teacache_thresh": 1e30}
    assert run(loose, family("Wan2.1-T2V-1.3B"), clip).receipt["skipped"]["steps"]["prompt"] == [2, 3, 4, 5, 6, 7]
    for model, cache, key in (("pocket", loose, "coefficients"), (family("Wan2.2-T2V-A14B"), TEA, "coefficients_2")):
        with pytest.raises(vg.ConfigError, match=f"cache_config.{key}: none are published.*--fit teacache"):
            run(cache, model)
    two = run(TEA | {"coefficients_2": [9]}, family("Wan2.2-T2V-A14B"), clip)
    assert two.receipt["skipped"]["steps"]["prompt"] == [2, 3]  # the low-noise expert takes over at step 4


@pytest.mark.parametrize(("retained", "width"), [(False, 64), (True, 6 * 64)])
def test_wans_ret_steps_watch_the_time_projection(family, monkeypatch, retained, width):
    seen = set()
    monkeypatch.setattr("visualgen.optimize.caches.relative_change", lambda now, _: seen.add(now.shape[-1]) or 0)
    clip = vg.VisualGenParams(width=32, height=32, num_frames=1, num_inference_steps=7, max_sequence_length=8)
    run(TEA | {"use_ret_steps": retained}, family("Wan2.1-T2V-1.3B"), clip)
    assert seen == {width}


@pytest.mark.parametrize("taylor", [False, True])
def test_cache_dit_equals_the_packages_own_wrapper(family, taylor):
    keys = {
        "Fn_compute_blocks": 1,
        "max_warmup_steps": 3,
        "max_continuous_cached_steps": 2,
        "residual_diff_threshold": 0.5,
    }
    shared = {"width": 32, "height": 32, "num_frames": 5, "num_inference_steps": 12, "max_sequence_length": 16}
    folder = family("Wan2.1-T2V-1.3B")
    got = run(DIT | keys | {"enable_taylorseer": taylor}, folder, vg.VisualGenParams(seed=0, **shared))

    class Own(diffusers.WanPipeline):  # the package patches the class
        pass

    Own.__name__, stock = "WanPipeline", Own(**diffusers.WanPipeline.from_pretrained(folder).components)
    calibrator = cache_dit.TaylorSeerCalibratorConfig() if taylor else None
    cache_dit.enable_cache(stock, cache_config=cache_dit.DBCacheConfig(**keys), calibrator_config=calibrator)
    wanted = stock("a red car", **shared, generator=torch.Generator().manual_seed(0)).frames
    assert got.receipt["skipped"]["blocks"] and levels_apart(got.video, np.round(255 * wanted)) <= 1
