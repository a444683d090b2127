import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import visualgen as vg
from tests.kernels.oracle import draw, exact, l1
from visualgen.attention import attend
from visualgen.config import AttentionConfig
from visualgen.config.attention import HOPPER_RECIPE, RECIPES
from visualgen.kernels import int8_attention

BACKENDS = ["VANILLA", "TRTLLM", "CUDNN", "FLASHINFER", "CUTEDSL", "FA4"]


def config_for(backend, recipe, **more):
    return {"backend": backend, "quant_attention_config": recipe._asdict() | more}


CONFIGS = [config_for(backend, recipe) for backend, recipes in RECIPES.items() for recipe in recipes]
each_recipe = pytest.mark.parametrize(
    "config", CONFIGS, ids=lambda c: "-".join(map(str, [c["backend"], *c["quant_attention_config"].values()]))
)
INT8 = config_for("TRTLLM", HOPPER_RECIPE, smooth_k=True)


def four_bits(config):
    return config.get("quant_attention_config", {}).get("qk_dtype") == "nvfp4"


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("return_lse", [False, True])
@pytest.mark.parametrize("masked", [False, True])
def test_every_backend_is_dense_without_a_recipe(backend, return_lse, masked):
    q, k, v = draw()
    options = {"attn_mask": torch.arange(300) % 3 < 2 if masked else None, "is_causal": True, "scale": 0.2}
    got, wanted = (
        attend(q, k, v, AttentionConfig(backend=backend), return_lse=return_lse, **options),
        exact(q, k, v, **options),
    )
    torch.testing.assert_close(got, wanted if return_lse else wanted[0], check_dtype=False, atol=1e-5, rtol=1e-5)


def test_a_float32_bias_keeps_its_precision_beside_bf16():
    (q, k, v), bias = (x.bfloat16() for x in draw()), 200 + torch.randn(200, 300, generator=torch.Generator())
    assert l1(attend(q, k, v, {}, attn_mask=bias), exact(q, k, v, attn_mask=bias)[0]) < 0.005


@each_recipe
def test_each_recipe_rounds_and_costs_what_its_formats_should(config):
    q, k, v = draw(128, 1024, 128)
    low, high = (0.12, 0.22) if four_bits(config) else (0.03, 0.06)
    assert low < l1(attend(q, k, v, config, emulate=True), exact(q, k, v)[0]) < high


def test_on_a_cpu_int8_takes_the_kernel_unless_told_to_emulate():
    q, k, v = draw()
    assert torch.equal(attend(q, k, v, INT8), int8_attention(q, k, v))
    assert not torch.equal(attend(q, k, v, INT8, emulate=True), int8_attention(q, k, v))


@pytest.mark.parametrize(
    ("smoothed", "plain"),
    [
        (config_for("TRTLLM", RECIPES["TRTLLM"][4], smooth_k=True), config_for("TRTLLM", RECIPES["TRTLLM"][4])),
        (config_for("CUTEDSL", RECIPES["CUTEDSL"][4]), config_for("FLASHINFER", RECIPES["FLASHINFER"][1])),
    ],
    ids=["smooth_k", "CUTEDSL's own"],
)
def test_smoothing_rescues_offset_keys_and_leaves_the_lse_true(smoothed, plain):
    q, k, v = draw()
    k += 5 * torch.randn(64, generator=torch.Generator().manual_seed(1))
    (got, lse), (wanted, wanted_lse) = attend(q, k, v, smoothed, return_lse=True), exact(q, k, v)
    assert l1(got, wanted) < l1(attend(q, k, v, plain), wanted) / 2
    assert (lse - wanted_lse).abs().mean() < 0.03 < wanted_lse.std() / 50


def test_a_scale_for_each_channel_of_v_saves_a_faint_one():
    q, k, v = draw()
    v[..., 1:] *= 1e6
    whole, each = (attend(q, k, v, config_for("CUTEDSL", recipe))[..., 0] for recipe in RECIPES["CUTEDSL"][2:4])
    assert l1(each, exact(q, k, v)[0][..., 0]) < 0.07 and l1(whole, exact(q, k, v)[0][..., 0]) > 0.5


@settings(max_examples=150)
@given(
    config=st.sampled_from([*CONFIGS, INT8, {}]),
    emulate=st.booleans(),
    lengths=st.tuples(st.integers(0, 90), st.integers(1, 200)),
    dims=st.tuples(st.integers(1, 200), st.integers(1, 200)),
    counts=st.sampled_from([(1, 1, 1), (2, 2, 1), (1, 7, 1), (2, 4, 2)]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16, torch.float64]),
    axes=st.sampled_from([(0, 0), (1, 2), (2, 3)]),
    mask=st.sampled_from([None, "keys", "bias", "rows"]),
    causal=st.booleans(),
    sizes=st.sampled_from([(1, 1), (1, 1), (0, 1), (1e-20, 1), (1, 0), (1, 1e4)]),
)
def test_anything_is_close_to_dense(config, emulate, lengths, dims, counts, dtype, axes, mask, causal, sizes):
    q, k, v = draw(*lengths, dims[0], value_dim=dims[1], batch=counts[0], heads=counts[1], kv_heads=counts[2])
    q, k, v = (
        x.to(dtype).transpose(*axes).contiguous().transpose(*axes) for x in (q * sizes[0], k * sizes[0], v * sizes[1])
    )
    bias = 3 * torch.randn(lengths, generator=torch.Generator().manual_seed(1))
    masks = {None: None, "keys": torch.arange(lengths[1]) % 4 == 0, "bias": bias, "rows": bias[:, :1] > 0}
    options = {"attn_mask": masks[mask], "is_causal": causal}
    got, wanted = attend(q, k, v, config, emulate=emulate, **options), exact(q, k, v, **options)[0]
    assert (got.shape, got.dtype) == (wanted.shape, dtype) and got.isfinite().all()
    allowed = 0.25 if four_bits(config) else 0.06
    assert (got - wanted).abs().sum() <= allowed * (wanted.abs().sum() + 2 * sizes[1])


@each_recipe
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_nan_is_never_hidden(config, poison):
    for which in range(3):
        tensors = draw(20, 70)
        tensors[which][0, 0, 15, 3] = poison
        assert not attend(*tensors, config, emulate=True).isfinite().all()


@pytest.mark.parametrize("config", [CONFIGS[0], CONFIGS[-1], {}])
def test_no_tensor_is_quadratic_in_length(config):
    class Watch(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor):
                self.largest = max(self.largest, result.numel())
            return result

    with Watch() as watch:
        attend(*draw(2048, 2048, 16, heads=1, kv_heads=1), config, is_causal=True, return_lse=True, emulate=True)
    assert 2048 < watch.largest <= 2048 * 256


@pytest.mark.parametrize(
    ("config", "tensors", "error", "message"),
    [
        (
            {"backend": "CUDNN", "quant_attention_config": {"qk_dtype": "int8"}},
            draw(),
            vg.ConfigError,
            "the nearest is",
        ),
        ({"backend": "TRTLLM", "sparse_attention_config": {"algorithm": "vsa"}}, draw(), ValueError, "with a grid"),
        (INT8, draw(dim=512), vg.ConfigError, "up to 256, not 512"),
        ({}, draw(heads=3), ValueError, "multiple of the KV heads"),
        (CONFIGS[-1], [x.requires_grad_() for x in draw()], ValueError, "no backward"),
    ],
)
def test_refusals(config, tensors, error, message):
    with pytest.raises(error, match=message):
        attend(*tensors, config)
