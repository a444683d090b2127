"""Products of packed tensors by torch's own CUDA kernels. Start-up compares each with its emulation."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor
from torch.nn.functional import ScalingType, SwizzleType

from visualgen.optimize.weight_formats import Packed

LEAST_INT8_ROWS = 17  # that torch._int_mm takes


def swizzle(scales: Tensor) -> Tensor:
    """Lay out block scales as cuBLAS reads them: in tiles of 128 rows by 4, whose rows are interleaved 32 apart."""
    rows, columns = scales.shape
    padded = F.pad(scales.view(torch.uint8), (0, -columns % 4, 0, -rows % 128))
    pattern = "(down band row) (across column) -> (down across row band column)"
    return rearrange(padded, pattern, band=4, row=32, column=4).view(scales.dtype)


@torch.library.custom_op("visualgen::block_scaled_product", mutates_args=(), tags=[torch.Tag.needs_exact_strides])
def block_scaled_product(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Multiply a by b transposed, in MXFP8 or, for codes in pairs, NVFP4.

    It is an operator of ours so that Inductor leaves it whole: its own lowering refuses swizzled scales.
    """
    kind = ScalingType.BlockWise1x32
    if a.dtype == torch.uint8:
        kind = ScalingType.BlockWise1x16
        a = a.view(torch.float4_e2m1fn_x2)
        b = b.view(torch.float4_e2m1fn_x2)
    layout = SwizzleType.SWIZZLE_32_4_4
    return F.scaled_mm(a, b.T, swizzle(a_scale), kind, swizzle(b_scale), kind, layout, layout, output_dtype=dtype)


def int8_product(x: Packed, w: Packed, dtype: torch.dtype) -> Tensor:
    rows = len(x.weight)
    padded = F.pad(x.weight, (0, 0, 0, max(LEAST_INT8_ROWS - rows, 0)))
    sums = torch._int_mm(padded, w.weight.T)[:rows]
    return (sums * x.weight_scale * w.weight_scale.T).to(dtype)


@torch.library.custom_op("visualgen::square_scaled_product", mutates_args=(), tags=[torch.Tag.needs_exact_strides])
def square_scaled_product(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Multiply a by b transposed, in FP8_BLOCK_SCALES. cuBLAS takes a's rows in fours, and also each row of b's scales.

    It too is an operator of ours: where Inductor compiled it, an H100 gave NaN.
    """
    rows = len(a)
    spare_rows = (0, 0, 0, -rows % 4)
    a = F.pad(a.view(torch.uint8), spare_rows).view(a.dtype)
    a_scale = F.pad(a_scale, spare_rows, value=1).T.contiguous().T  # column-major
    b_scale = F.pad(b_scale, (0, -b_scale.shape[1] % 4)).T
    a_kind = ScalingType.BlockWise1x128
    b_kind = ScalingType.BlockWise128x128
    return F.scaled_mm(a, b.T, a_scale, a_kind, b_scale, b_kind, output_dtype=dtype)[:rows]


@block_scaled_product.register_fake
@square_scaled_product.register_fake
def _(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, dtype: torch.dtype) -> Tensor:
    return a.new_empty(a.shape[0], b.shape[0], dtype=dtype)


def multiply(algo: str, x: Packed, w: Packed, dtype: torch.dtype) -> Tensor:
    """Multiply x by w transposed."""
    if algo == "INT8":
        return int8_product(x, w, dtype)
    if algo in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN"):
        return torch._scaled_mm(x.weight, w.weight.T, x.weight_scale, w.weight_scale.t(), out_dtype=dtype)
    if algo == "FP8_BLOCK_SCALES":
        return square_scaled_product(x.weight, w.weight, x.weight_scale, w.weight_scale, dtype)
    out = block_scaled_product(x.weight, w.weight, x.weight_scale, w.weight_scale, dtype)
    if x.weight_scale_2 is None or w.weight_scale_2 is None:
        return out
    return (out * (x.weight_scale_2 * w.weight_scale_2)).to(dtype)
