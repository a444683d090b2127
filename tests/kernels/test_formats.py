"""Our roundings against torch's and ml_dtypes' own casts."""

import ml_dtypes
import numpy as np
import pytest
import torch

from visualgen.kernels import formats
from visualgen.kernels.arithmetic import Arithmetic
from visualgen.kernels.reference import group_amax


def cast(x, dtype):
    largest = float(ml_dtypes.finfo(dtype).max)
    return np.clip(x, -largest, largest).astype(dtype).astype(np.float32)


@pytest.fixture(scope="module")
def edges():
    """Every finite float16, which holds every tie of both formats, and the float32 on either side of it."""
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    exact = halves[np.isfinite(halves)].astype(np.float32)
    return np.concatenate([exact, np.nextafter(exact, np.inf), np.nextafter(exact, -np.inf)])


@pytest.fixture(scope="module")
def rows():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((200, 128), np.float32) * np.exp2(rng.uniform(-12, 12, (200, 1))).astype(np.float32)
    x[0], x[1, :32], x[2, :32] = 0, 448 / 64, np.nextafter(np.float32(448), np.inf)
    return x


def test_e4m3(edges):
    ours = formats.to_e4m3(torch.from_numpy(edges))
    assert np.array_equal(ours, cast(edges, ml_dtypes.float8_e4m3fn))
    assert torch.equal(ours, torch.from_numpy(edges).clamp(-448, 448).to(torch.float8_e4m3fn).float())


def test_e2m1(edges):
    assert np.array_equal(formats.to_e2m1(torch.from_numpy(edges)), cast(edges, ml_dtypes.float4_e2m1fn))


def test_mxfp8_rounds_its_scale_up_to_an_e8m0(rows):
    blocks = rows.reshape(-1, 32)
    amax = np.abs(blocks).max(1, keepdims=True).astype(np.float64).clip(1e-30)
    scale = np.exp2(np.ceil(np.log2(amax / 448))).astype(ml_dtypes.float8_e8m0fnu).astype(np.float32)
    wanted = cast(blocks / scale, ml_dtypes.float8_e4m3fn) * scale
    assert np.array_equal(formats.to_mxfp8(torch.from_numpy(rows)).view(-1, 32), wanted)


def test_nvfp4_has_two_levels_of_scale(rows):
    blocks, overall = rows.reshape(-1, 16), np.abs(rows).max() / np.float32(448 * 6)
    scale = cast(np.abs(blocks).max(1, keepdims=True) / (6 * overall), ml_dtypes.float8_e4m3fn) * overall
    wanted = cast(blocks / np.where(scale > 0, scale, np.inf), ml_dtypes.float4_e2m1fn) * scale
    assert (scale == 0).any() and np.array_equal(formats.to_nvfp4(torch.from_numpy(rows)).view(-1, 16), wanted)


@pytest.mark.parametrize("rounding", [formats.to_e4m3, formats.to_e2m1, formats.to_mxfp8, formats.to_nvfp4])
def test_nan_survives(rounding):
    assert rounding(torch.tensor([1, torch.nan, 2]))[1].isnan()


@pytest.mark.parametrize(
    ("blocks", "side", "group_of"),
    [
        ((2, 16), 0, lambda t: (t // 16, t % 8)),
        ((2, 16), 1, lambda t: (t // 64, t % 8 // 2)),
        ((1, 16), 0, lambda t: t),
        ((1, 16), 1, lambda t: t // 16),
        ((1, 4), 1, lambda t: t // 4),
    ],
)
def test_tokens_share_scales_as_upstream_groups_them(blocks, side, group_of):
    sizes = torch.rand(150, generator=torch.Generator().manual_seed(0))
    wanted = [max(sizes[u] for u in range(150) if group_of(u) == group_of(t)) for t in range(150)]
    groups = Arithmetic("int8", "fp8", *blocks).token_groups[side]
    assert group_amax(-sizes.view(1, 1, -1, 1), groups).flatten().tolist() == wanted
