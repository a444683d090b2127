"""A linear layer on INT8 weights, on a CPU. csrc/linear.h has the arithmetic."""

import ctypes

import torch
from torch import Tensor

from visualgen.kernels import library
from visualgen.kernels.library import LINEAR_RUN

NORM_LIMIT = 178.0  # rounding 32 terms adds under 3, which leaves them within quantize.h's 181


class LinearProblem(ctypes.Structure):
    """Mirrors Linear in csrc/problem.h."""

    _fields_ = (
        ("x", ctypes.c_void_p),
        ("codes", ctypes.c_void_p),
        ("scales", ctypes.c_void_p),
        ("bias", ctypes.c_void_p),
        ("out", ctypes.c_void_p),
        ("tokens", ctypes.c_int64),
        ("inputs", ctypes.c_int64),
        ("outputs", ctypes.c_int64),
        ("threads", ctypes.c_int64),
    )


def row_scales(weight: Tensor) -> Tensor:
    """Return the step of each row's codes: the finest at which none exceeds 127, and no 16-bit sum can overflow."""
    largest = weight.abs().amax(1, keepdim=True).clamp(min=1e-30)
    if weight.shape[1] % LINEAR_RUN:
        return largest / 127
    # In each run, terms 0 and 1 of every four go to one sum, and terms 2 and 3 to another.
    squares = (weight / largest).square().unflatten(1, (-1, LINEAR_RUN // 4, 2, 2)).sum((2, 4)).flatten(1)
    return largest * (squares.amax(1, keepdim=True).sqrt() / NORM_LIMIT).clamp(min=1 / 127)


@torch.library.custom_op("visualgen::int8_linear", mutates_args=(), device_types="cpu")
def int8_linear(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    """Multiply float32 x by int8 codes (outputs, inputs), which were rounded at `row_scales`.

    The outputs must be a multiple of `LINEAR_ROWS`, and the inputs of `LINEAR_RUN`.
    """
    loaded = library.load()
    if not (loaded and x.shape[-1] == codes.shape[1] and x.dtype == torch.float32):
        raise ValueError(f"the INT8 kernel cannot multiply {x.dtype} {tuple(x.shape)} by {tuple(codes.shape)}")
    out = x.new_empty(*x.shape[:-1], len(codes))
    # The problem holds bare pointers, so each tensor must keep a name until the library returns.
    x = x.contiguous()
    codes = codes.contiguous()
    scales = scales.contiguous()
    bias = None if bias is None else bias.contiguous()
    problem = LinearProblem(
        x=x.data_ptr(),
        codes=codes.data_ptr(),
        scales=scales.data_ptr(),
        bias=None if bias is None else bias.data_ptr(),
        out=out.data_ptr(),
        tokens=x.numel() // x.shape[-1],
        inputs=x.shape[-1],
        outputs=len(codes),
        threads=torch.get_num_threads(),
    )
    failed = loaded.visualgen_int8_linear(ctypes.byref(problem), library.PATHS.index(library.instruction_set()))
    if failed:
        raise MemoryError(f"no memory for the quantized copy of {tuple(x.shape)} activations")
    return out


@int8_linear.register_fake
def _(x: Tensor, codes: Tensor, *others: object) -> Tensor:
    return x.new_empty(*x.shape[:-1], len(codes))
