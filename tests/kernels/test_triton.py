"""The GPU kernels without a GPU: run in Triton's interpreter, and compiled for each architecture."""

import dataclasses
import functools
import json
import math
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.helpers import ROOT
from tests.kernels.oracle import draw, exact, l1
from visualgen.kernels import measure
from visualgen.kernels.arithmetic import KEY_TILE, SAMPLES, WIDE, native
from visualgen.kernels.inputs import Blocks, cut
from visualgen.kernels.measure import KINDS, AttentionShape, most_error
from visualgen.kernels.reference import emulated_attention
from visualgen.tune.recipes import every_recipe

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="Triton has wheels for Linux only"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # numpy's, of NaN and infinity that are meant
]
KERNELS = list(dict.fromkeys(filter(None, (native(how, sm) for _, how in every_recipe() for sm in (80, 90, 100, 120)))))
ON_HOPPER = native(SAMPLES[0], 90)
KERNELS.append(dataclasses.replace(ON_HOPPER, key_tile=KEY_TILE))  # its other tile shape
each_format = pytest.mark.parametrize(
    "how", [*SAMPLES, native(SAMPLES[0], 80), pytest.param(ON_HOPPER, id="hopper")], ids=str
)
RELEASE_1 = "1422f6d"
RELEASE_1_INSTRUCTIONS = 13.4375  # a score, on sm_90, with Triton 3.7.1


@pytest.fixture(scope="module")
def kernel():
    pytest.importorskip("triton", reason="`make test-slow` installs it")
    from tests.kernels.interpreter import mend
    from visualgen.kernels.gpu.launch import triton_attention

    with pytest.MonkeyPatch.context() as patch:
        mend(patch)
        yield triton_attention


def assert_matches(kernel, how, q, k, v, **options):
    (got, lse), (wanted, wanted_lse) = (
        f(q, k, v, how, return_lse=True, **options) for f in (kernel, emulated_attention)
    )
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
    # A value on a rounding edge may go either way. Any other recipe's arithmetic is over 2% away.
    assert l1(got.double(), wanted.double()) < 0.002
    torch.testing.assert_close(lse, wanted_lse, atol=0.02, rtol=1e-5)
    return got


@each_format
def test_each_format_matches_its_reference_on_a_full_tile_and_a_ragged_one(kernel, how):
    assert_matches(kernel, how, *draw(20, how.key_tile + 6, heads=1, kv_heads=1))


def test_masks_and_sparse_blocks_match_the_reference(kernel):
    q, k, v = draw(20, 70, heads=1, kv_heads=1)
    assert_matches(kernel, SAMPLES[0], q, k, v, attn_mask=torch.arange(70) % 3 < 2, is_causal=True)
    chosen = torch.tensor([[[[True, False, True]]]])
    tail_bias = torch.linspace(-1, 1, 6).view(1, 1, 1, 6)
    assert_matches(kernel, SAMPLES[0], q, k, v, blocks=Blocks([20], [40, 24, 6], chosen, tail_bias, skip_below=0.01))


@pytest.mark.slow
@pytest.mark.parametrize("how", KERNELS, ids=lambda how: "-".join(map(str, dataclasses.astuple(how))))
def test_every_kernel_matches_its_reference(kernel, how):
    q, k, v = draw(140, 200, 128, heads=2, kv_heads=1)
    assert l1(assert_matches(kernel, how, q, k + 0.3, v), exact(q, k + 0.3, v)[0]) < most_error(how)


@pytest.mark.slow
@each_format
@settings(max_examples=8, phases=[Phase.generate])  # in the interpreter, shrinking a failure takes minutes
@given(
    lengths=st.tuples(st.integers(1, 140), st.integers(1, 200)),
    dims=st.tuples(st.integers(8, 128), st.integers(1, 128)),
    counts=st.sampled_from([(1, 1, 1), (2, 2, 1), (1, 4, 2), (2, 2, 2)]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    axes=st.sampled_from([(0, 0), (1, 2), (2, 3)]),
    causal=st.booleans(),
    scale=st.sampled_from([None, -0.1, 0]),
)
def test_any_shape_stride_and_dtype(kernel, how, lengths, dims, counts, dtype, axes, causal, scale):
    tensors = draw(*lengths, dims[0], value_dim=dims[1], batch=counts[0], heads=counts[1], kv_heads=counts[2])
    strided = (x.to(dtype).transpose(*axes).contiguous().transpose(*axes) for x in tensors)
    assert_matches(kernel, how, *strided, is_causal=causal, scale=scale)


@pytest.mark.slow
@each_format
def test_masks_are_honoured(kernel, how):
    q, k, v = draw(130, 150, batch=2, heads=2, kv_heads=1)
    bias = torch.randn(2, 2, 130, 150, generator=torch.Generator().manual_seed(1))
    bias[:, :, 7], bias[:, :, 8, :128] = -math.inf, -math.inf
    assert not assert_matches(kernel, how, q, k, v, attn_mask=bias)[:, :, 7].any()
    assert_matches(kernel, how, q, k, v, attn_mask=bias[0, 0, 0] > 0, is_causal=True)
    for huge in (-1e8, torch.finfo().min):  # as padding is often hidden
        assert_matches(kernel, how, q[:1], k[:1], v[:1], attn_mask=huge * (torch.arange(150) < 64))


@pytest.mark.slow
@each_format
@pytest.mark.parametrize("which", range(4))
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_nan_is_never_hidden(kernel, how, which, poison):
    tensors = [*draw(20, 134, heads=1, kv_heads=1), torch.zeros(1, 1, 20, 134)]
    tensors[which][0, 0, 15, 3] = poison
    assert not kernel(*tensors[:3], how, attn_mask=tensors[3] if which == 3 else None).isfinite().all()


@pytest.mark.slow
@each_format
@pytest.mark.parametrize(("qk", "values"), [(0, 1), (1e-25, 6e4), (1, 0)])
def test_degenerate_values(kernel, how, qk, values):
    q, k, v = draw(20, how.key_tile + 6, heads=1, kv_heads=1)
    q, k, v = q * qk, k * qk, v.clamp(-1, 1) * values
    assert (kernel(q, k, v, how) - exact(q, k, v)[0]).abs().max() <= 0.02 * values


@pytest.mark.slow
@pytest.mark.parametrize("how", [*SAMPLES[:2], ON_HOPPER], ids=str)
def test_error_does_not_grow_with_length(kernel, how):
    short, long = (l1(kernel(*x, how), exact(*x)[0]) for x in (draw(128, n, heads=1, kv_heads=1) for n in (256, 16384)))
    assert long < 1.15 * short


@pytest.mark.slow
@pytest.mark.parametrize("how", [*SAMPLES[:2], native(SAMPLES[0], 80), ON_HOPPER, WIDE], ids=str)
@pytest.mark.parametrize("tail", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"scale": 0}, {"attn_mask": torch.arange(172) % 5 > 0}], ids=["plain", "flat", "masked"]
)
def test_ragged_blocks_match_the_reference(kernel, how, tail, options):
    rows, columns, generator = [64, 7, 40], [23, 64, 16, 64, 5], torch.Generator().manual_seed(0)
    chosen = torch.rand(2, 2, 3, 5, generator=generator) < 0.6
    chosen[0, 0, 1] = False
    bias = torch.randn(2, 2, 3, 69, generator=generator).where(torch.arange(69) % 4 > 0, -math.inf) if tail else None
    tensors = draw(111, 172, batch=2, heads=2, kv_heads=1)
    assert_matches(kernel, how, *tensors, blocks=Blocks(rows, columns, chosen, bias), **options)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_hoppers_error_against_float64_is_release_1s_to_within_a_hundredth_of_it(kernel, kind):
    q, k, v = measure.draw(kind, AttentionShape(192, 1100, 128, heads=2, kv_heads=1))
    wanted = exact(q, k, v)[0]
    assert l1(kernel(q, k, v, ON_HOPPER), wanted) <= 1.01 * l1(emulated_attention(q, k, v, SAMPLES[0]), wanted)


@pytest.mark.slow
@pytest.mark.parametrize("sparse", [False, True])
def test_each_group_of_keys_gets_its_own_scale_and_passes_on_nan(kernel, sparse):
    """Gaussian keys have such similar scales that one taken from the wrong group would hardly show."""
    how = dataclasses.replace(ON_HOPPER, smooth_k=False)  # centring would spread the NaN by itself
    q, k, v = draw(64, 256, heads=1, kv_heads=1)
    places = torch.arange(256)
    k = k * (0.2 + 0.4 * (places // 2 % 4) + 0.3 * (places // 64))[:, None]
    blocks = Blocks([64], cut(256, 64), torch.ones(1, 1, 1, 4, dtype=torch.bool)) if sparse else None
    assert_matches(kernel, how, q, k, v, blocks=blocks)
    k[0, 0, 77, 3] = math.nan  # not the first of its group
    assert kernel(q, k, v, how, blocks=blocks).isnan().all()


@pytest.mark.slow
@pytest.mark.parametrize("how", [*SAMPLES, ON_HOPPER, WIDE], ids=str)
def test_skip_softmax_drops_the_tiles_that_the_reference_drops(kernel, how):
    q, k, v = draw(150, 300, heads=2, kv_heads=1)
    q, k[:, :, 64:192] = q / 2 + 1, k[:, :, 64:192] - 1.5
    ours, theirs = (
        Blocks([128, 22], cut(300, 64), torch.ones(1, 2, 2, 5, dtype=torch.bool), None, 0.01, exempt=2)
        for _ in range(2)
    )
    mask = torch.arange(300) % 5 > 0
    got = kernel(q, k, v, how, blocks=ours, attn_mask=mask)
    assert l1(got, emulated_attention(q, k, v, how, blocks=theirs, attn_mask=mask)) < 0.002
    assert torch.equal(ours.computed, theirs.computed) and ours.computed[0, 0, 0].tolist() == [1, 1, 0, 1, 1]


def test_a_head_that_is_too_large_is_refused(kernel):
    with pytest.raises(ValueError, match="from 1 to 128"):
        kernel(*draw(dim=160), SAMPLES[0])


# For each architecture: its shared memory per block in KB, then the instruction for P times V and for each Q/K format.
TARGETS = {
    80: (99, "HMMA", {"int8": "IMMA"}),  # sm_86's memory, as it runs the same code
    89: (99, "QMMA", {"int8": "IMMA", "fp8": "QMMA", "bf16": "HMMA"}),
    90: (227, "QGMMA", {"int8": "IGMMA", "fp8": "QGMMA", "bf16": "HGMMA"}),
    100: (
        227,
        "UTCQMMA",
        {"int8": "IMMA", "fp8": "UTCQMMA", "bf16": "UTCHMMA", "mxfp8": "UTCQMMA", "nvfp4": "UTCOMMA"},
    ),
    120: (99, "QMMA", {"int8": "IMMA", "fp8": "QMMA", "bf16": "HMMA", "mxfp8": "QMMA.SF", "nvfp4": "OMMA.SF"}),
}


def run_compiler(*arguments, **variables):
    environment = os.environ | {"TRITON_INTERPRET": "0"} | variables
    result = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()[-3000:]
    return json.loads(result.stdout)


@functools.cache
def compiled_for(sm):
    return run_compiler("-m", "tests.kernels.compile_for_gpu", str(sm))


def dense_on_hopper():
    """The kernels that configs get on sm_90, at head size 128. Hopper's own INT8 recipe is first."""
    rows = [row for row in compiled_for(90) if row["dim"] == 128 and row["key_tile"] == ON_HOPPER.key_tile]
    rows = [row for row in rows if not row["masked"] and not row["sparse"]]
    assert len(rows) == 9 and rows[0]["q_block"] == ON_HOPPER.q_block
    return [row["attend"] for row in rows]


@pytest.mark.slow
@pytest.mark.parametrize("sm", TARGETS)
def test_it_compiles_to_tensor_core_instructions_without_spills(sm):
    rows = compiled_for(sm)
    shared_kb, pv, qk = TARGETS[sm]
    assert {row["qk"] for row in rows if not row["sparse"]} == set(qk)
    for row in rows:
        attend, wide = row["attend"], (row["qk"], row["v"]) == (WIDE.qk, WIDE.v)
        needed = ["MMA"] if wide else [pv, qk[row["qk"]]]
        assert all(any(wanted in found for found in attend["instructions"]) for wanted in needed), row
        assert attend["spilled_bytes"] == row["quantize"]["spilled_bytes"] == 0, row
        assert attend["shared_bytes"] <= 1024 * shared_kb, row
        assert row["v"] != "fp8" or set(attend["products_from_zero"]) == {True}, row


@pytest.mark.slow
def test_ptxas_serializes_no_product_on_hopper():
    assert [row for row in compiled_for(90) if row["attend"]["complaints"]] == []


@pytest.mark.slow
def test_two_blocks_of_each_dense_kernel_share_an_sm_on_hopper():
    assert {attend["blocks_per_sm"] for attend in dense_on_hopper()} == {2}


@pytest.mark.slow
def test_a_score_takes_a_quarter_fewer_instructions_than_was_recorded_for_release_1():
    assert 6 < dense_on_hopper()[0]["instructions_per_score"] <= 0.75 * RELEASE_1_INSTRUCTIONS


@pytest.mark.slow
def test_a_score_takes_a_quarter_fewer_instructions_than_release_1_compiles_to_now(tmp_path):
    archive = subprocess.run(["git", "archive", RELEASE_1, "visualgen/kernels"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("this clone lacks release 1's commit")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=tmp_path, check=True)
    (tmp_path / "visualgen/__init__.py").touch()
    before = run_compiler("tests/kernels/ahead_of_time.py", PYTHONPATH=str(tmp_path))
    assert before["source"].startswith(str(tmp_path)) and before["blocks_per_sm"] == 1
    assert dense_on_hopper()[0]["instructions_per_score"] <= 0.75 * before["instructions_per_score"]


@pytest.mark.slow
def test_a_sparse_tile_costs_little_more_than_a_dense_one_on_hopper():
    def issued(row):
        return row["attend"]["issued_per_tile"]

    def recipe(row):
        return row["qk"], row["v"], row["q_block"]

    rows = [row for row in compiled_for(90) if row["dim"] == 128 and not row["masked"]]
    alike = [row for row in rows if not row["sparse"] and row["key_tile"] == KEY_TILE]
    dense = {recipe(row): issued(row) / 2 for row in alike}  # its tile has twice the queries
    ratios = [issued(row) / dense[recipe(row)] for row in rows if row["sparse"] in ("sol", "vsa")]
    assert len(ratios) >= 6 and all(1 < ratio < 1.3 for ratio in ratios), ratios
