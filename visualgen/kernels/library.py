"""Loads the compiled C++ and calls it. The structs mirror csrc/problem.h."""

import ctypes
import importlib.util
import math
import os
from functools import cache

import torch
from torch import Tensor

from visualgen.kernels.blocks import LARGEST_BLOCK, Blocks, cut, starts_of
from visualgen.kernels.inputs import empty_results

PATHS = ("portable", "neon", "avx2", "avxvnni", "avx512", "avx512vnni")
LEADING_KEYS = 16
NOT_FINITE, OUT_OF_MEMORY = 1, 2
NOT_BUILT = (
    "the INT8 kernel was not built, so attention runs in float32 SDPA at less than half the speed: "
    "install g++ or clang++, then reinstall visualgen"
)
SLOW_PATH = "the INT8 kernel is on its portable path, slower than dense attention: it wants AVX2 or Arm's dot product"


class View(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), *((name, ctypes.c_int64) for name in ("batch", "head", "row", "column")))


class Cuts(ctypes.Structure):
    _fields_ = (("starts", ctypes.c_void_p), ("count", ctypes.c_int64))


class Problem(ctypes.Structure):
    _fields_ = (
        *((name, View) for name in ("q", "k", "v", "mask", "out", "lse", "tail_bias")),
        *((name, Cuts) for name in ("query_blocks", "key_blocks")),
        ("computed", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in ("batch", "heads", "kv_heads", "queries", "keys", "dim", "value_dim")),
        *((name, ctypes.c_int64) for name in ("causal", "smooth_k", "threads", "tail_keys", "exempt")),
        *((name, ctypes.c_double) for name in ("scale", "skip_below")),
    )


@cache
def load() -> ctypes.CDLL | None:
    spec = importlib.util.find_spec("visualgen.kernels._int8")
    return ctypes.CDLL(spec.origin) if spec else None


def usable_paths() -> tuple[str, ...]:
    """From slowest to fastest."""
    library = load()
    return tuple(name for path, name in enumerate(PATHS) if library and library.visualgen_can_take(path))


def instruction_set() -> str | None:
    """The path that will run here, or None if the kernel was not built. VISUALGEN_CPU_ISA forces one."""
    usable = usable_paths()
    if not usable:
        return None
    chosen = os.environ.get("VISUALGEN_CPU_ISA") or usable[-1]
    if chosen not in usable:
        raise ValueError(f"VISUALGEN_CPU_ISA is {chosen!r}, but this CPU can run only {' or '.join(usable)}")
    return chosen


def view(tensor: Tensor | None) -> View:
    return View() if tensor is None else View(tensor.data_ptr(), *tensor.stride())


def dense_sizes(queries: int, keys: int) -> tuple[list[int], list[int]]:
    """The first keys, a prompt's, draw much of the weight. In one block with them, the others would round to little."""
    return cut(queries, LARGEST_BLOCK), [
        *cut(min(keys, LEADING_KEYS), LEADING_KEYS),
        *cut(keys - LEADING_KEYS, LARGEST_BLOCK),
    ]


def call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    is_causal: bool,
    scale: float,
    smooth_k: bool,
    blocks: Blocks | None = None,
) -> tuple[Tensor, Tensor]:
    """Takes float32 tensors whose shapes have been checked."""
    library = load()
    assert library is not None
    q, k, v = (x if x.stride(3) == 1 else x.contiguous() for x in (q, k, v))
    out, lse = empty_results(q, v)
    sizes = (blocks.query_sizes, blocks.key_sizes) if blocks else dense_sizes(q.shape[2], k.shape[2])
    starts = [starts_of(each) for each in sizes]
    tail = blocks.tail_bias.contiguous() if blocks and blocks.tail_bias is not None else None
    problem = Problem(
        *map(view, (q, k, v, bias, out, lse[..., None], tail)),
        *(Cuts(each.data_ptr(), len(each) - 1) for each in starts),
        blocks.computed.data_ptr() if blocks else None,
        *(q.shape[0], q.shape[1], k.shape[1], q.shape[2], k.shape[2], q.shape[3], v.shape[3]),
        *(is_causal, smooth_k, torch.get_num_threads(), 0 if tail is None else tail.shape[3]),
        *((blocks.exempt, scale, blocks.skip_below) if blocks else (0, scale, 0)),
    )
    status = library.visualgen_int8_attention(ctypes.byref(problem), PATHS.index(instruction_set()))
    if status == OUT_OF_MEMORY:
        raise MemoryError(f"no memory for the quantized copy of {k.shape[2]} keys")
    if status == NOT_FINITE:  # integer codes would turn NaN into plausible numbers
        out.fill_(math.nan)
        lse.fill_(math.nan)
    return out, lse


@torch.library.custom_op("visualgen::int8_attention", mutates_args=(), device_types="cpu")
def run(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, is_causal: bool, scale: float, smooth_k: bool
) -> tuple[Tensor, Tensor]:
    return call(q, k, v, bias, is_causal, scale, smooth_k)


@run.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *options: object) -> tuple[Tensor, Tensor]:
    return empty_results(q, v)
