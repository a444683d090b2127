"""The CPU's INT8 linear layers, with their fused norm and gate, against float64."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import visualgen as vg
from tests.helpers import QUICK
from tests.kernels.oracle import l1
from visualgen.kernels import library
from visualgen.kernels.int8_linear import Int8Weights, multiply, multiply_gated, round_input, row_scales
from visualgen.media.compare import psnr
from visualgen.models.cosmos3.transformer import GeneratorBlock
from visualgen.pocket.random_model import save_random_model

PATHS = library.usable_paths()


def draw_weights(outputs, inputs, with_bias=False):
    """Return INT8 weights, and the float64 layer that they stand for exactly."""
    weight = torch.randn(outputs, inputs) / math.sqrt(inputs)
    scales = row_scales(weight)
    codes = (weight / scales).round().to(torch.int8)
    bias = torch.randn(outputs) if with_bias else None
    exact = (codes * scales.double(), bias.double() if with_bias else None)
    return Int8Weights(codes, scales, bias), lambda x: F.linear(x, *exact)


@pytest.mark.parametrize("isa", PATHS)
@settings(max_examples=20)
@given(
    tokens=st.integers(1, 300),
    runs=st.integers(1, 20),
    hidden_runs=st.integers(1, 3),
    panels=st.integers(1, 9),
    size=st.sampled_from([1e-3, 1, 1e6]),
    with_bias=st.booleans(),
)
def test_a_norm_and_a_gated_mlp_of_any_size(isa, tokens, runs, hidden_runs, panels, size, with_bias):
    torch.manual_seed(0)
    inputs, hidden = 64 * runs, 64 * hidden_runs
    x = size * torch.randn(1, tokens, inputs) * torch.rand(1, tokens, 1)
    norm = torch.empty(inputs).uniform_(-2, 2)
    up, exact_up = draw_weights(hidden, inputs, with_bias)
    gate, exact_gate = draw_weights(hidden, inputs, with_bias)
    down, exact_down = draw_weights(16 * panels, hidden, with_bias)
    normed = F.rms_norm(x.double(), [inputs], norm.double(), 1e-6)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VISUALGEN_CPU_ISA", isa)
        assert l1(multiply(round_input(x), up), exact_up(x.double())) < 0.02
        rounded = round_input(x, norm, 1e-6)
        assert l1(multiply(rounded, up), exact_up(normed)) < 0.025
        got = multiply(multiply_gated(rounded, up, gate), down)
    assert l1(got, exact_down(F.silu(exact_gate(normed)) * exact_up(normed))) < 0.05


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_nan_spoils_its_own_token_and_no_other(poison):
    x = torch.randn(40, 128)
    x[33, 100] = poison
    weights, _ = draw_weights(128, 128)
    out = multiply(multiply_gated(round_input(x, torch.ones(128), 1e-6), weights, weights), weights)
    assert out[33].isnan().all() and out.isnan().sum() == 128


def test_a_gate_far_from_zero_neither_overflows_nor_leaks():
    x = torch.randn(8, 64)
    up, exact_up = draw_weights(64, 64)
    down, exact_down = draw_weights(16, 64)
    bias = torch.tensor([-500.0, 500.0]).repeat(32)
    gate = Int8Weights(torch.zeros(64, 64, dtype=torch.int8), torch.ones(64, 1), bias)
    got = multiply(multiply_gated(round_input(x), up, gate), down)
    assert l1(got, exact_down(bias.relu() * exact_up(x.double()))) < 0.04


def test_bfloat16_goes_in_and_comes_out():
    x = torch.randn(5, 64).bfloat16()
    weights, exact = draw_weights(16, 64, with_bias=True)
    got = multiply(round_input(x), weights._replace(bias=weights.bias.bfloat16()))
    assert got.dtype == torch.bfloat16 and l1(got, exact(x.double())) < 0.03


@pytest.mark.parametrize(("inputs", "weights"), [(60, (16, 64)), (128, (16, 64)), (64, (8, 64))])
def test_sizes_that_it_cannot_take_are_refused(inputs, weights):
    with pytest.raises(ValueError, match="the INT8 kernel"):
        multiply(round_input(torch.ones(3, inputs)), draw_weights(*weights)[0])


@pytest.mark.parametrize("activation", ["silu", "relu2"])
def test_a_fused_model_is_as_close_to_the_exact_one_as_an_unfused(tmp_path, monkeypatch, activation):
    sizes = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2, "head_dim": 128}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    model = save_random_model(tmp_path, distilled=False, hidden_act=activation, **sizes, **heads)

    def video(config):
        with vg.VisualGen(model, QUICK | config) as engine:
            return engine.generate(
                "a car",
                vg.VisualGenParams(seed=0, width=96, height=64, num_frames=5, num_inference_steps=3, guidance_scale=1),
            ).video

    int8 = {"quant_config": {"quant_algo": "INT8"}}
    exact, fused = video({}), video(int8)
    monkeypatch.setattr(GeneratorBlock, "fuse_rounding", lambda *_, **__: None)
    unfused = video(int8)
    assert not torch.equal(fused, unfused)
    assert psnr(fused, exact) > psnr(unfused, exact) - 1 > 35
