"""How each `quant_algo` stores a matrix and rounds its input. The tensors are named and laid out as ModelOpt's.

A value is stored as a narrow *code*, and stands for that code times a *scale*. The formats differ in their codes, and
in which values share a scale: all, a row, a *run* of neighbours in a row, or a square.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from visualgen.kernels.formats import E2M1_MAX, E4M3_MAX, MX_BLOCK, NV_BLOCK, NV_RANGE, mx_scale, split_runs
from visualgen.kernels.int8_linear import row_scales

FP8 = torch.float8_e4m3fn
BLOCK = 128  # the side of FP8_BLOCK_SCALES' squares
ROWS_AT_ONCE = 4 * BLOCK  # keeps the float32 copies small


class Packed(NamedTuple):
    weight: Tensor  # the codes
    weight_scale: Tensor
    weight_scale_2: Tensor | None = None  # NVFP4's scale over the whole tensor


# Takes some float32 rows, and `amax`: the largest magnitude in the whole tensor, which only some formats need.
Pack = Callable[[Tensor, Tensor], Packed]


def largest(x: Tensor, dims: int | tuple[int, ...] | None = None) -> Tensor:
    """Return the largest magnitude, of all or along `dims`. It is never zero, so it is safe to divide by."""
    found = torch.linalg.vector_norm(x, torch.inf, dims, keepdim=dims is not None)
    return found.float().clamp(min=1e-12)


def to_fp8(x: Tensor) -> Tensor:
    return x.clamp(-E4M3_MAX, E4M3_MAX).to(FP8)


def fp8_tensor(x: Tensor, amax: Tensor) -> Packed:
    scale = amax / E4M3_MAX
    return Packed(to_fp8(x / scale), scale)


def fp8_rows(x: Tensor, amax: Tensor) -> Packed:
    scale = largest(x, 1) / E4M3_MAX
    return Packed(to_fp8(x / scale), scale)


def fp8_runs(x: Tensor, amax: Tensor) -> Packed:
    runs = split_runs(x, BLOCK)
    scale = largest(runs, 2) / E4M3_MAX
    codes = to_fp8(runs / scale).flatten(1)
    return Packed(codes[:, : x.shape[1]].contiguous(), scale[..., 0])


def fp8_squares(x: Tensor, amax: Tensor) -> Packed:
    rows, columns = x.shape
    padded = F.pad(x, (0, -columns % BLOCK, 0, -rows % BLOCK))
    squares = rearrange(padded, "(down h) (across w) -> down h across w", h=BLOCK, w=BLOCK)
    scale = largest(squares, (1, 3)) / E4M3_MAX
    codes = rearrange(to_fp8(squares / scale), "down h across w -> (down h) (across w)")
    return Packed(codes[:rows, :columns].contiguous(), rearrange(scale, "down 1 across 1 -> down across"))


def mxfp8(x: Tensor, amax: Tensor) -> Packed:
    runs = split_runs(x, MX_BLOCK)
    scale = mx_scale(largest(runs, 2))
    return Packed(to_fp8(runs / scale).flatten(1), scale[..., 0].to(torch.float8_e8m0fnu))


def e2m1_codes(x: Tensor, step: Tensor) -> Tensor:
    """Round `x / step` to 4-bit floats, each in a byte of its own. The bit that is worth 8 is the sign."""
    size = x.abs() / step
    # The codes 0 to 7 stand for 0, .5, 1, 1.5, 2, 3, 4 and 6: three stretches of even spacing.
    codes = (2 * size).minimum(size + 2).minimum(size / 2 + 4).clamp(max=7).round() + 8 * (x < 0)
    return codes.to(torch.uint8)


def e2m1_values(pairs: Tensor) -> Tensor:
    """Return the float32 values of rows of 4-bit floats that lie two to a byte, the first in its low half."""
    codes = torch.stack([pairs & 15, pairs >> 4], dim=2).flatten(1)
    size = (codes & 7).float()
    sign = 1 - 2 * (codes >> 3).float()
    return (size / 2).maximum(size - 2).maximum(2 * size - 8) * sign


def nvfp4(x: Tensor, amax: Tensor) -> Packed:
    overall = amax / NV_RANGE
    runs = split_runs(x, NV_BLOCK)
    scale = to_fp8(largest(runs, 2) / (E2M1_MAX * overall))
    step = (scale.float() * overall).clamp(min=1e-30)
    # Even and odd values are taken apart before rounding. If that comes after, Inductor stores a float32 copy of x.
    even = e2m1_codes(runs[..., 0::2], step)
    odd = e2m1_codes(runs[..., 1::2], step)
    pairs = even | (odd << 4)
    return Packed(pairs.flatten(1), scale[..., 0], overall)


def int8_rows(x: Tensor, amax: Tensor) -> Packed:
    scale = largest(x, 1) / 127
    return Packed((x / scale).round().to(torch.int8), scale)


def int8_bounded(x: Tensor, amax: Tensor) -> Packed:
    """Like `int8_rows`, with scales at which the CPU kernel's 16-bit sums cannot overflow."""
    scale = row_scales(x)
    return Packed((x / scale).round().to(torch.int8), scale)


class Format(NamedTuple):
    weights: Pack
    inputs: Pack | None  # None leaves the inputs as they are
    run: int = 0  # values in a row that share a scale; 0 for the whole row
    rows: int = 1  # rows of the weights that share one


FORMATS = {
    "FP8": Format(fp8_tensor, fp8_tensor),
    "FP8_PER_CHANNEL_PER_TOKEN": Format(fp8_rows, fp8_rows),
    "FP8_BLOCK_SCALES": Format(fp8_squares, fp8_runs, run=BLOCK, rows=BLOCK),
    "MXFP8": Format(mxfp8, mxfp8, run=MX_BLOCK),
    "NVFP4": Format(nvfp4, nvfp4, run=NV_BLOCK),
    "W8A16": Format(int8_rows, None),
    "INT8": Format(int8_bounded, int8_rows),
}


def pack_weight(weight: Tensor, format: Format) -> Packed:
    """Round a matrix to the format, some rows at a time."""
    chunks = weight.split(ROWS_AT_ONCE)
    amax = torch.stack([largest(chunk) for chunk in chunks]).amax()
    parts = [format.weights(chunk.float(), amax) for chunk in chunks]
    scale = parts[0].weight_scale
    if scale.ndim > 0:  # else one number serves the whole tensor
        scale = torch.cat([part.weight_scale for part in parts])
    return Packed(torch.cat([part.weight for part in parts]), scale, parts[0].weight_scale_2)


def unpack(packed: Packed, columns: int, run: int, rows: int = 1) -> Tensor:
    """Return the float32 matrix that `packed` stands for, without padding. `run` and `rows` are as in `Format`."""
    codes = packed.weight
    values = e2m1_values(codes) if codes.dtype == torch.uint8 else codes.float()
    scale = packed.weight_scale.float()
    if packed.weight_scale_2 is not None:
        scale = scale * packed.weight_scale_2
    if not run:
        return values * scale
    scale = scale.repeat_interleave(rows, dim=0)[: len(values), :, None]
    return (split_runs(values, run) * scale).flatten(1)[:, :columns]
