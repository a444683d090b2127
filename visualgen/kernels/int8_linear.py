"""Linear layers on INT8 weights, on a CPU. csrc/linear.h has the arithmetic."""

import ctypes
import math
from typing import NamedTuple

import torch
from torch import Tensor

from visualgen.kernels import library
from visualgen.kernels.library import LINEAR_ROWS, LINEAR_RUN

NORM_LIMIT = 178.0  # rounding 32 terms adds under 3, which leaves them within quantize.h's 181
ROUNDED_RUN_BYTES = LINEAR_RUN + 4  # its codes, and their step
ROUNDED_TOKENS = 32


# These three mirror Rounding, Weights and Linear in csrc/problem.h. A field that is not given is zero.
class RoundingProblem(ctypes.Structure):
    _fields_ = (
        ("x", ctypes.c_void_p),
        ("norm", ctypes.c_void_p),
        ("rounded", ctypes.c_void_p),
        ("tokens", ctypes.c_int64),
        ("inputs", ctypes.c_int64),
        ("threads", ctypes.c_int64),
        ("eps", ctypes.c_double),
    )


class WeightPointers(ctypes.Structure):
    _fields_ = (("codes", ctypes.c_void_p), ("scales", ctypes.c_void_p), ("bias", ctypes.c_void_p))


class LinearProblem(ctypes.Structure):
    _fields_ = (
        ("rounded", ctypes.c_void_p),
        ("weights", WeightPointers),
        ("gate", WeightPointers),
        ("out", ctypes.c_void_p),
        ("tokens", ctypes.c_int64),
        ("inputs", ctypes.c_int64),
        ("outputs", ctypes.c_int64),
        ("threads", ctypes.c_int64),
    )


class Int8Weights(NamedTuple):
    codes: Tensor  # int8 (outputs, inputs), rounded at `row_scales`
    scales: Tensor
    bias: Tensor | None

    def as_read(self) -> "Int8Weights":
        """Return them contiguous, and with float32 beside the codes."""
        bias = None if self.bias is None else self.bias.float().contiguous()
        return Int8Weights(self.codes.contiguous(), self.scales.float().contiguous(), bias)

    def pointers(self) -> WeightPointers:
        return WeightPointers(*(None if tensor is None else tensor.data_ptr() for tensor in self))


class RoundedInput(NamedTuple):
    """A tensor in 8 bits, as the kernel reads it, with the shape and dtype that it had."""

    data: Tensor
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def tokens(self) -> int:
        return math.prod(self.shape[:-1])


def row_scales(weight: Tensor) -> Tensor:
    """Return the step of each row's codes: the finest at which none exceeds 127, and no 16-bit sum can overflow."""
    largest = weight.abs().amax(1, keepdim=True).clamp(min=1e-30)
    if weight.shape[1] % LINEAR_RUN:
        return largest / 127
    # In each run, terms 0 and 1 of every four go to one sum, and terms 2 and 3 to another.
    squares = (weight / largest).square().unflatten(1, (-1, LINEAR_RUN // 4, 2, 2)).sum((2, 4)).flatten(1)
    return largest * (squares.amax(1, keepdim=True).sqrt() / NORM_LIMIT).clamp(min=1 / 127)


def empty_rounded(shape: tuple[int, ...], dtype: torch.dtype) -> RoundedInput:
    if shape[-1] % LINEAR_RUN:
        raise ValueError(f"the INT8 kernel takes a multiple of {LINEAR_RUN} inputs, not {shape[-1]}")
    tokens = math.ceil(math.prod(shape[:-1]) / ROUNDED_TOKENS) * ROUNDED_TOKENS
    size = tokens * shape[-1] // LINEAR_RUN * ROUNDED_RUN_BYTES
    return RoundedInput(torch.empty(size, dtype=torch.uint8), shape, dtype)  # torch aligns it to 64 bytes


def round_input(x: Tensor, norm_weight: Tensor | None = None, eps: float = 0.0) -> RoundedInput:
    """Round a linear layer's input. With `norm_weight`, round its RMS norm instead, in the same pass."""
    rounded = empty_rounded(tuple(x.shape), x.dtype)
    # The problem holds bare pointers, so each tensor must keep a name until the library returns.
    x = x.float().contiguous()
    norm_weight = None if norm_weight is None else norm_weight.float().expand(x.shape[-1]).contiguous()
    problem = RoundingProblem(
        x=x.data_ptr(),
        norm=None if norm_weight is None else norm_weight.data_ptr(),
        rounded=rounded.data.data_ptr(),
        tokens=rounded.tokens,
        inputs=x.shape[-1],
        threads=torch.get_num_threads(),
        eps=eps,
    )
    library.require().visualgen_round(ctypes.byref(problem), library.path_number())
    return rounded


def multiply_into(out: Tensor, x: RoundedInput, weights: Int8Weights, gate: Int8Weights | None = None) -> None:
    """Call the C++. It fills `out` with float32, or if there is a gate, with a rounded input."""
    outputs, inputs = weights.codes.shape
    if inputs != x.shape[-1] or outputs % LINEAR_ROWS or (gate and gate.codes.shape != weights.codes.shape):
        raise ValueError(f"the INT8 kernel cannot multiply {x.shape} by {(outputs, inputs)}")
    weights = weights.as_read()
    gate = gate and gate.as_read()
    problem = LinearProblem(
        rounded=x.data.data_ptr(),
        weights=weights.pointers(),
        gate=gate.pointers() if gate else WeightPointers(),
        out=out.data_ptr(),
        tokens=x.tokens,
        inputs=inputs,
        outputs=outputs,
        threads=torch.get_num_threads(),
    )
    if library.require().visualgen_int8_linear(ctypes.byref(problem), library.path_number()):
        raise MemoryError(f"no memory for the sums of {(outputs, inputs)} weights")


def multiply(x: RoundedInput, weights: Int8Weights) -> Tensor:
    """Run a linear layer on its rounded input."""
    out = torch.empty(*x.shape[:-1], len(weights.codes), dtype=torch.float32)
    multiply_into(out, x, weights)
    return out.to(x.dtype)


def multiply_gated(x: RoundedInput, up: Int8Weights, gate: Int8Weights) -> RoundedInput:
    """Compute silu(gate(x)) * up(x), and round it for the next layer. No float of it is ever stored."""
    out = empty_rounded((*x.shape[:-1], len(up.codes)), x.dtype)
    multiply_into(out.data, x, up, gate)
    return out


@torch.library.custom_op("visualgen::int8_linear", mutates_args=(), device_types="cpu")
def int8_linear(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    """Round x and multiply it, as one operator, which `torch.compile` can keep in its graph."""
    return multiply(round_input(x), Int8Weights(codes, scales, bias))


@int8_linear.register_fake
def _(x: Tensor, codes: Tensor, *others: object) -> Tensor:
    return x.new_empty(*x.shape[:-1], len(codes))
