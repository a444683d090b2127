"""A linear layer on INT8 weights, on a CPU. csrc/linear.h has the arithmetic."""

import ctypes

import torch
from torch import Tensor

from visualgen.kernels import library

RUN, ROWS = 64, 16  # the inputs and the outputs must be multiples of these
NORM_LIMIT = 178.0  # rounding 32 terms adds under 3, which leaves them within quantize.h's 181


class Linear(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("x", "codes", "scales", "bias", "out")),
        *((name, ctypes.c_int64) for name in ("tokens", "inputs", "outputs", "threads")),
    )


def can_take(outputs: int, inputs: int) -> bool:
    return library.instruction_set() not in (None, "portable") and not (outputs % ROWS or inputs % RUN)


def row_scales(weight: Tensor) -> Tensor:
    """The step of each row's codes: the finest at which none exceeds 127, and no 16-bit sum can overflow."""
    largest = weight.abs().amax(1, keepdim=True).clamp(min=1e-30)
    if weight.shape[1] % RUN:
        return largest / 127
    # In each run, terms 0 and 1 of every quad go to one sum, and terms 2 and 3 to another.
    squares = (weight / largest).square().unflatten(1, (-1, RUN // 4, 2, 2)).sum((2, 4)).flatten(1)
    return largest * (squares.amax(1, keepdim=True).sqrt() / NORM_LIMIT).clamp(min=1 / 127)


@torch.library.custom_op("visualgen::int8_linear", mutates_args=(), device_types="cpu")
def int8_linear(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    """float32 x times int8 codes (outputs, inputs) rounded at `row_scales`, for a shape that it `can_take`."""
    loaded = library.load()
    if not (loaded and x.shape[-1] == codes.shape[1] and x.dtype == torch.float32):
        raise ValueError(f"the INT8 kernel cannot multiply {x.dtype} {tuple(x.shape)} by {tuple(codes.shape)}")
    out = x.new_empty(*x.shape[:-1], len(codes))
    tensors = [None if each is None else each.contiguous() for each in (x, codes, scales, bias, out)]
    pointers = (None if each is None else each.data_ptr() for each in tensors)
    problem = Linear(*pointers, x.numel() // x.shape[-1], x.shape[-1], len(codes), torch.get_num_threads())
    if loaded.visualgen_int8_linear(ctypes.byref(problem), library.PATHS.index(library.instruction_set())):
        raise MemoryError(f"no memory for the quantized copy of {tuple(x.shape)} activations")
    return out


@int8_linear.register_fake
def _(x: Tensor, codes: Tensor, *others: object) -> Tensor:
    return x.new_empty(*x.shape[:-1], len(codes))
