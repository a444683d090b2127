"""The narrow number formats, as float32 in and float32 out: each function returns what survives the rounding.

e4m3 is a float with 4 bits of exponent and 3 of mantissa, and e2m1 one with 2 and 1.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from visualgen.kernels.arithmetic import E4M3_MAX

E2M1_MAX = 6.0
MX_BLOCK = 32  # values that share a scale in MXFP8
NV_BLOCK = 16  # and in NVFP4
NV_RANGE = E4M3_MAX * E2M1_MAX  # the largest block scale times the largest code


def power_below(x: Tensor) -> Tensor:
    """Return the largest power of two that is at most |x|, by keeping its exponent bits alone."""
    return (x.view(torch.int32) & 0x7F800000).view(torch.float32)


def to_small_float(x: Tensor, mantissa_bits: int, least_normal: float, largest: float) -> Tensor:
    """Round to nearest, ties to even, and saturate. Under `least_normal` the spacing stays even."""
    x = x.clamp(-largest, largest)
    spacing = power_below(x).clamp(min=least_normal) / 2**mantissa_bits
    return (x / spacing).round() * spacing


def to_e4m3(x: Tensor) -> Tensor:
    return to_small_float(x, mantissa_bits=3, least_normal=2**-6, largest=E4M3_MAX)


def to_e2m1(x: Tensor) -> Tensor:
    return to_small_float(x, mantissa_bits=1, least_normal=1.0, largest=E2M1_MAX)


def split_runs(x: Tensor, size: int) -> Tensor:
    """Split the last axis into (runs, size), filling the last run with zeros."""
    return F.pad(x, (0, -x.shape[-1] % size)).unflatten(-1, (-1, size))


def mx_scale(largest: Tensor) -> Tensor:
    """Return the scale of a block with this largest magnitude: a power of two, rounded up so that nothing saturates."""
    needed = (largest / E4M3_MAX).clamp(min=2**-126)
    return power_below(needed) * (1 + (needed > power_below(needed)))


def to_mxfp8(x: Tensor) -> Tensor:
    """Round to e4m3, with a scale for every 32 values of the last axis."""
    blocks = split_runs(x, MX_BLOCK)
    scale = mx_scale(blocks.abs().amax(-1, keepdim=True))
    return (to_e4m3(blocks / scale) * scale).flatten(-2)[..., : x.shape[-1]]


def to_nvfp4(x: Tensor, largest: Tensor | float | None = None) -> Tensor:
    """Round to e2m1, with an e4m3 scale for every 16 values of the last axis, and one float32 scale over those."""
    if largest is None:
        largest = x.abs().amax().clamp(min=1e-6)
    overall = largest / NV_RANGE
    blocks = split_runs(x, NV_BLOCK)
    scale = to_e4m3(blocks.abs().amax(-1, keepdim=True) / (E2M1_MAX * overall)) * overall
    codes = to_e2m1(blocks / scale).where(scale != 0, 0)
    return (codes * scale).flatten(-2)[..., : x.shape[-1]]
