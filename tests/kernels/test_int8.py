import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.kernels.oracle import draw, exact, l1
from visualgen.kernels import int8, int8_attention, library, measure

PATHS = library.usable_paths()


@pytest.fixture(params=PATHS)
def path(request, monkeypatch):
    monkeypatch.setenv("VISUALGEN_CPU_ISA", request.param)


def test_the_kernel_was_built():
    assert library.instruction_set()


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_gaussian_inputs_agree_with_float64(path, dim):
    q, k, v = draw(256, 2048, dim)
    got, wanted = int8_attention(q, k, v), exact(q, k, v)[0]
    assert F.cosine_similarity(got.flatten(), wanted.flatten(), dim=0) >= 0.9995
    assert l1(got, wanted) <= 0.03


@pytest.mark.parametrize("kind", ["sharp", "offset", "outliers"])
@pytest.mark.parametrize("dim", [64, 128])
def test_hard_inputs_stay_within_five_percent(kind, dim):
    q, k, v = measure.draw(kind, measure.AttentionShape(256, 32768, dim, 2, 1))
    assert l1(int8_attention(q, k, v), exact(q, k, v)[0]) <= 0.05


@pytest.mark.parametrize("isa", PATHS)
@settings(max_examples=60)
@given(
    queries=st.integers(1, 150),
    keys=st.integers(1, 400),
    dim=st.integers(1, 256),
    value_dim=st.integers(1, 256),
    batch=st.integers(1, 2),
    kv_heads=st.integers(1, 2),
    group=st.integers(1, 3),
    causal=st.booleans(),
    smooth_k=st.booleans(),
)
def test_any_shape(isa, queries, keys, dim, value_dim, batch, kv_heads, group, causal, smooth_k):
    q, k, v = draw(queries, keys, dim, batch=batch, heads=group * kv_heads, kv_heads=kv_heads, value_dim=value_dim)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VISUALGEN_CPU_ISA", isa)
        got, lse = int8_attention(q, k, v, is_causal=causal, smooth_k=smooth_k, return_lse=True)
    wanted, wanted_lse = exact(q, k, v, is_causal=causal)
    assert got.shape == wanted.shape
    assert (got - wanted).abs().max() < 0.12
    assert (got - wanted).abs().mean() < 0.02
    assert (lse - wanted_lse).abs().max() < 0.12


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("pattern", ["signs", "constant", "half"])
def test_aligned_inputs_do_not_overflow_16_bits(path, dim, pattern):
    """Q = K and a flat softmax over a two-level V drive both sums to their Cauchy-Schwarz bound."""
    k = draw(1, 256, dim, kv_heads=1)[1].sign() if pattern == "signs" else torch.ones(1, 1, 256, dim)
    if pattern == "half":
        k[..., torch.arange(dim) % 4 > 1] = 0
    v = torch.cat([torch.ones(1, 1, 128, dim), -0.5 * torch.ones(1, 1, 128, dim)], dim=2)
    for sign in (1, -1):
        got, lse = int8_attention(sign * k, k, v, scale=1 / dim, smooth_k=False, return_lse=True)
        wanted, wanted_lse = exact(sign * k, k, v, scale=1 / dim)
        assert (got - wanted).abs().max() < 0.03
        assert (lse - wanted_lse).abs().max() < 0.05


def test_smoothing_rescues_offset_keys_and_leaves_the_lse_true(path):
    q, k, v = draw()
    k += 5 * torch.randn(64, generator=torch.Generator().manual_seed(1))
    wanted, wanted_lse = exact(q, k, v)
    got, lse = int8_attention(q, k, v, return_lse=True)
    assert l1(got, wanted) < 0.03 < l1(int8_attention(q, k, v, smooth_k=False), wanted)
    assert (lse - wanted_lse).abs().max() < 0.05


@pytest.mark.parametrize("shape", [(200, 300), (2, 1, 1, 300), (1, 4, 200, 300), (200, 1), (300,)])
@pytest.mark.parametrize("boolean", [True, False])
def test_masks_are_honoured(path, shape, boolean):
    q, k, v = draw(batch=2)
    bias = torch.randn(shape, generator=torch.Generator().manual_seed(2))
    mask = bias > 0 if boolean else bias
    assert l1(int8_attention(q, k, v, attn_mask=mask), exact(q, k, v, attn_mask=mask)[0]) < 0.04


def test_a_row_with_no_keys_is_zero_as_in_sdpa(path):
    mask = torch.ones(200, 300, dtype=torch.bool)
    mask[7], mask[8, :256] = False, False
    q, k, v = draw()
    got, lse = int8_attention(q, k, v + 3, attn_mask=mask, return_lse=True)
    assert not got[:, :, 7].any() and lse[:, :, 7].isneginf().all()
    assert l1(got[:, :, 8], exact(q, k, v + 3, attn_mask=mask)[0][:, :, 8]) < 0.01


@pytest.mark.parametrize("which", range(4))
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_nan_is_never_hidden(path, which, poison):
    tensors = [*draw(), torch.zeros(1, 1, 200, 300)]
    tensors[which][0, 0, 150, 3] = poison
    assert int8_attention(*tensors[:3], attn_mask=tensors[3]).isnan().any()


@pytest.mark.parametrize(("qk", "values"), [(1e-25, 1e-25), (1e-25, 1e30), (0, 1)])
def test_extreme_magnitudes(path, qk, values):
    q, k, v = draw()
    q, k, v = q * qk, k * qk, (v + 1) * values
    assert l1(int8_attention(q, k, v), exact(q, k, v)[0]) < 0.01


def test_strides_threads_and_neighbours_change_nothing(path):
    q, k, v = draw(batch=2)
    wanted, threads = int8_attention(q, k, v), torch.get_num_threads()
    for axes in ((1, 2), (2, 3)):
        assert torch.equal(
            int8_attention(*(x.transpose(*axes).contiguous().transpose(*axes) for x in (q, k, v))), wanted
        )
    assert torch.equal(int8_attention(q[1:], k[1:], v[1:]), wanted[1:])
    try:
        torch.set_num_threads(3)
        assert torch.equal(int8_attention(q, k, v), wanted)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_dtypes_and_a_negative_scale(dtype):
    q, k, v = (x.to(dtype) for x in draw())
    got = int8_attention(q, k, v, scale=-0.1)
    assert got.dtype == dtype and l1(got, exact(q, k, v, scale=-0.1)[0]) < 0.03


def test_no_queries():
    assert int8_attention(*draw(0)).shape == (1, 4, 0, 64)


@pytest.mark.parametrize(
    ("tensors", "options", "message"),
    [
        (draw(dim=257), {}, "from 1 to 256"),
        (draw(heads=3), {}, "multiple of the KV heads"),
        (draw(keys=0), {}, "at least one key"),
        ([x[0] for x in draw()], {}, "batch, heads, tokens"),
        ([x.long() for x in draw()], {}, "floating"),
        ([x.to("meta") for x in draw()], {}, "CPU only"),
        ([x.requires_grad_() for x in draw()], {}, "no backward"),
        (draw(), {"attn_mask": torch.ones(5, 300)}, "does not broadcast"),
        (draw(), {"attn_mask": torch.ones(300, dtype=torch.long)}, "boolean or floating"),
    ],
)
def test_refusals(tensors, options, message):
    with pytest.raises(ValueError, match=message):
        int8_attention(*tensors, **options)


def test_it_is_a_well_formed_custom_op():
    assert set(torch.library.opcheck(int8.run, (*draw(20, 30), None, False, 0.1, True)).values()) == {"SUCCESS"}


def test_without_the_library_it_warns_and_stays_right(monkeypatch):
    monkeypatch.setattr(int8, "BUILT", False)
    q, k, v = draw(value_dim=24)
    mask = torch.arange(300) % 3 > 0
    with pytest.warns(RuntimeWarning, match="not built"):
        got, lse = int8_attention(q, k, v, attn_mask=mask, return_lse=True)
    wanted, wanted_lse = exact(q, k, v, attn_mask=mask)
    assert l1(got, wanted) < 1e-5 and l1(lse, wanted_lse) < 1e-5
