"""Products of packed tensors by torch's own CUDA kernels. Start-up compares each with its emulation."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.functional import ScalingType, SwizzleType

from visualgen.optimize.weight_formats import Packed

# The compute capabilities, times ten, and what both sides of a matrix must be multiples of.
NEEDS = {
    "INT8": (range(80, 1000), 8),
    "FP8": (range(89, 1000), 16),
    "FP8_PER_CHANNEL_PER_TOKEN": (range(89, 1000), 16),
    "FP8_BLOCK_SCALES": (range(90, 91), 128),
    "MXFP8": (range(100, 1000), 32),
    "NVFP4": (range(100, 1000), 32),
}
LEAST_INT8_ROWS = 17


def can_take(algo: str, outputs: int, inputs: int) -> bool:
    major, minor = torch.cuda.get_device_capability()
    versions, multiple = NEEDS.get(algo, ((), 1))
    return 10 * major + minor in versions and not (outputs % multiple or inputs % multiple)


def swizzle(scales: Tensor) -> Tensor:
    """Block scales as cuBLAS reads them: in tiles of 128 rows by 4, whose rows are interleaved 32 apart."""
    padded = F.pad(scales.view(torch.uint8), (0, -scales.shape[1] % 4, 0, -len(scales) % 128))
    tiles = padded.unflatten(1, (-1, 4)).unflatten(0, (-1, 4, 32))
    return tiles.permute(0, 3, 2, 1, 4).flatten().view(scales.dtype)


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
    kind, layout, overall = ScalingType.BlockWise1x32, SwizzleType.SWIZZLE_32_4_4, None
    if x.weight_scale_2 is not None and w.weight_scale_2 is not None:
        a, b = (codes.view(torch.float4_e2m1fn_x2) for codes in (a, b))
        kind, overall = ScalingType.BlockWise1x16, x.weight_scale_2 * w.weight_scale_2
    out = F.scaled_mm(a, b.T, swizzle(a_scale), kind, swizzle(b_scale), kind, layout, layout, output_dtype=dtype)
    return out if overall is None else (out * overall).to(dtype)
