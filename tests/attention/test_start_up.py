"""Choosing a kernel, its self-test, and what the receipt says of both."""

import math
from dataclasses import replace

import pytest
import torch

import visualgen as vg
from tests.helpers import IMAGE, INT8
from visualgen.attention.self_test import self_test
from visualgen.checkpoint.family import Heads
from visualgen.config import AttentionConfig
from visualgen.config.attention import HOPPER_RECIPE, RECIPES
from visualgen.execution.devices import Device, this_cpu
from visualgen.execution.kernels import choose_attention
from visualgen.kernels import int8
from visualgen.kernels.dense import dense_attention
from visualgen.media.compare import psnr

NVFP4 = {"attention_config": {"backend": "CUTEDSL", "quant_attention_config": {"qk_dtype": "nvfp4"}}}
STILL = vg.VisualGenParams(seed=0, extra_params=IMAGE)


def config_for(backend, recipe, **more):
    return AttentionConfig(backend=backend, quant_attention_config=recipe._asdict() | more)


def first_config(backend, qk_dtype):
    return config_for(backend, next(recipe for recipe in RECIPES[backend] if recipe.qk_dtype == qk_dtype))


SAGE = config_for("TRTLLM", HOPPER_RECIPE, smooth_k=True)


@pytest.mark.parametrize(
    ("config", "sm", "head_size", "message"),
    [
        (
            first_config("CUTEDSL", "mxfp8"),
            90,
            128,
            "no kernel for sm_90 .the fast recipe there is TRTLLM .qk_dtype: int8.*--emulate",
        ),
        (first_config("TRTLLM", "fp8"), 80, 128, "no kernel for sm_80"),
        (first_config("CUDNN", "mxfp8"), 100, 128, "mxfp8-mxfp8 attention has no kernel"),
        (SAGE, 75, 128, "none has"),
        (SAGE, 90, 160, "up to 128, not 160"),
    ],
)
def test_a_gpu_never_emulates_unasked(config, sm, head_size, message):
    with pytest.raises(vg.ConfigError, match=message):
        choose_attention(config, Device("cuda", "any", sm), head_size)


def test_a_gpu_without_triton_says_what_to_install():
    with pytest.raises(vg.ConfigError, match="needs Triton"):
        choose_attention(SAGE, Device("cuda", "H100", 90, has_triton=False), 128)


@pytest.mark.parametrize("head_size", [64, 128])
def test_every_recipe_passes_the_self_test_with_room_to_spare(head_size):
    kernels = set()
    for backend, recipes in RECIPES.items():
        for recipe in recipes:
            for smooth_k in (True, False) if recipe.q_block_size else (False,):
                config = config_for(backend, recipe, smooth_k=smooth_k)
                kernels.add(choose_attention(config, this_cpu(), head_size, emulate=True))
    for kernel in kernels:
        error = self_test(kernel, Heads(head_size, 2, 1), "cpu", torch.bfloat16)
        assert error.relative_l1 < (0.22 if kernel.recipe.qk == "nvfp4" else 0.06)


FAULTS = {
    "drops the last tile": lambda q, k, v: dense_attention(q, k[:, :, :320], v[:, :, :320]),
    "ignores strides": lambda q, k, v: dense_attention(q.transpose(1, 2).reshape(q.shape), k, v),
    "pairs heads wrongly": lambda q, k, v: dense_attention(q, k.repeat(1, 2, 1, 1), v.repeat(1, 2, 1, 1)),
    "gives NaN": lambda q, k, v: q * math.nan,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_kernel_stops_start_up_with_the_figures(monkeypatch, fault):
    monkeypatch.setattr(int8, "in_blocks", lambda *tensors, smooth_k: FAULTS[fault](*tensors))
    with pytest.raises(vg.ConfigError, match=r"self-test .4 heads and 2 KV.* cosine .* L1 .* limit is 8%"):
        vg.VisualGen("pocket-4step", INT8)


@pytest.mark.parametrize("algorithm", ["vsa", "sol_attn", "skip_softmax"])
def test_the_self_test_covers_each_sparse_variant(algorithm):
    kernel = choose_attention(SAGE, this_cpu(), 64)
    assert self_test(kernel, Heads(64, 2, 1), "cpu", torch.float32, algorithm).relative_l1 < 0.04


def test_a_kernel_that_drops_sols_bias_is_caught(monkeypatch):
    def without_bias(q, k, v, smooth_k, blocks=None):
        return dense_attention(q, k, v, blocks=blocks and replace(blocks, tail_bias=None))

    monkeypatch.setattr(int8, "in_blocks", without_bias)
    kernel = choose_attention(SAGE, this_cpu(), 64)
    assert self_test(kernel, Heads(64, 2, 1), "cpu", torch.float32, "vsa").relative_l1 < 1e-5
    with pytest.raises(vg.ConfigError, match=r"self-test.*against dense attention"):
        self_test(kernel, Heads(64, 2, 1), "cpu", torch.float32, "sol_attn")


@pytest.mark.parametrize(("config", "emulate", "name"), [(NVFP4, False, "nvfp4-fp8"), (INT8, True, "int8-fp8")])
def test_an_emulated_recipe_runs_and_says_so(student, config, emulate, name):
    with vg.VisualGen("pocket-4step", config, emulate=emulate) as engine:
        got, dense = (each.generate("a red car by day", STILL) for each in (engine, student))
    assert got.receipt["kernels"]["attention"] == f"emulated-{name}" and "is emulated" in got.receipt["warnings"][0]
    assert 15 < psnr(got.image, dense.image) < math.inf


@pytest.mark.slow
def test_a_server_can_be_told_to_emulate():
    with vg.serve("pocket-4step", config=INT8, emulate=True) as server:
        assert vg.Client(server.url).image("a car").receipt["kernels"]["attention"] == "emulated-int8-fp8"
        assert "Self-test of emulated-int8-fp8" in server.logs
