"""Products of packed tensors by torch's own CUDA kernels. Start-up compares each with its emulation."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.functional import ScalingType, SwizzleType

from visualgen.config.quantization import has_fast_product
from visualgen.kernels.measure import sm_of
from visualgen.optimize.weight_formats import Packed

# What both sides of a matrix must be multiples of.
MULTIPLES = {"INT8": 8, "FP8": 16, "FP8_PER_CHANNEL_PER_TOKEN": 16, "FP8_BLOCK_SCALES": 128, "MXFP8": 32, "NVFP4": 32}
LEAST_INT8_ROWS = 17


def can_take(algo: str, outputs: int, inputs: int) -> bool:
    if not has_fast_product(algo, sm_of("cuda")):
        return False
    return outputs % MULTIPLES[algo] == 0 and inputs % MULTIPLES[algo] == 0


def swizzle(scales: Tensor) -> Tensor:
    """Block scales as cuBLAS reads them: in tiles of 128 rows by 4, whose rows are interleaved 32 apart."""
    padded = F.pad(scales.view(torch.uint8), (0, -scales.shape[1] % 4, 0, -len(scales) % 128))
    tiles = padded.unflatten(1, (-1, 4)).unflatten(0, (-1, 4, 32))
    return tiles.permute(0, 3, 2, 1, 4).flatten().view(scales.dtype)


@torch.library.custom_op("visualgen::block_scaled_product", mutates_args=(), tags=[torch.Tag.needs_exact_strides])
def block_scaled_product(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, dtype: torch.dtype) -> Tensor:
    """a times b transposed, in MXFP8 or, for codes in pairs, NVFP4.

    It is an operator of ours so that Inductor leaves it whole: its own lowering refuses swizzled scales.
    """
    kind = ScalingType.BlockWise1x32
    if a.dtype == torch.uint8:
        kind = ScalingType.BlockWise1x16
        a = a.view(torch.float4_e2m1fn_x2)
        b = b.view(torch.float4_e2m1fn_x2)
    layout = SwizzleType.SWIZZLE_32_4_4
    return F.scaled_mm(a, b.T, swizzle(a_scale), kind, swizzle(b_scale), kind, layout, layout, output_dtype=dtype)


@block_scaled_product.register_fake
def _(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, dtype: torch.dtype) -> Tensor:
    return a.new_empty(a.shape[0], b.shape[0], dtype=dtype)


def multiply(algo: str, x: Packed, w: Packed, dtype: torch.dtype) -> Tensor:
    """x times w transposed."""
    a, b, a_scale, b_scale = x.weight, w.weight, x.weight_scale, w.weight_scale
    if algo == "INT8":
        sums = torch._int_mm(F.pad(a, (0, 0, 0, max(LEAST_INT8_ROWS - len(a), 0))), b.T)[: len(a)]
        return (sums * a_scale * b_scale.T).to(dtype)
    if algo in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN"):
        return torch._scaled_mm(a, b.T, a_scale, b_scale.t(), out_dtype=dtype)
    if algo == "FP8_BLOCK_SCALES":
        b_scale = F.pad(b_scale, (0, -b_scale.shape[1] % 4)).T
        kinds = ScalingType.BlockWise1x128, ScalingType.BlockWise128x128
        count, spare = len(a), (0, 0, 0, -len(a) % 4)  # cuBLAS takes rows in fours
        a, a_scale = F.pad(a.view(torch.uint8), spare).view(a.dtype), F.pad(a_scale, spare, value=1)
        return F.scaled_mm(a, b.T, a_scale.T.contiguous().T, kinds[0], b_scale, kinds[1], output_dtype=dtype)[:count]
    out = block_scaled_product(a, b, a_scale, b_scale, dtype)
    if x.weight_scale_2 is None or w.weight_scale_2 is None:
        return out
    return (out * (x.weight_scale_2 * w.weight_scale_2)).to(dtype)
