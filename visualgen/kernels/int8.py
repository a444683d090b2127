"""INT8 attention on a CPU, with SDPA's arguments."""

import ctypes
import math
import warnings
from typing import Any

import torch
from torch import Tensor

from visualgen.kernels import library
from visualgen.kernels.dense import dense_attention
from visualgen.kernels.inputs import (
    LARGEST_BLOCK,
    Blocks,
    as_bias,
    check_inputs,
    cut,
    empty_results,
    refuse_gradients,
    starts_of,
)

BUILT = library.load() is not None
LEADING_KEYS = 16
NOT_FINITE, OUT_OF_MEMORY = 1, 2


# These mirror csrc/problem.h.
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
    loaded = library.load()
    assert loaded is not None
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
    status = loaded.visualgen_int8_attention(ctypes.byref(problem), library.PATHS.index(library.instruction_set()))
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


def int8_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    smooth_k: bool = True,
    return_lse: bool = False,
) -> Any:
    """softmax(q kᵀ scale) v with both products in 8-bit integers, on torch's CPU threads.

    Tensors are (batch, heads, tokens, head size); k and v may have fewer heads. `smooth_k` centres
    K before rounding it. `return_lse` adds each row's float32 log-sum-exp, as if K were uncentred.
    NaN or infinity anywhere in q, k or v makes the whole result NaN.
    """
    options: dict[str, Any] = {"attn_mask": attn_mask, "is_causal": is_causal, "scale": scale, "return_lse": return_lse}
    if not BUILT:
        warnings.warn(library.NOT_BUILT, RuntimeWarning, stacklevel=2)
        return dense_attention(q, k, v, **options)
    return in_blocks(q, k, v, smooth_k=smooth_k, **options)


def in_blocks(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    smooth_k: bool = True,
    return_lse: bool = False,
    blocks: Blocks | None = None,
) -> Any:
    """`int8_attention`, on all pairs of blocks or on some."""
    check_inputs(q, k, v, library.MAX_HEAD_SIZE)
    refuse_gradients(q, k, v)
    if not q.is_cpu:
        raise ValueError(f"int8_attention runs on the CPU only (got {q.device}); visualgen.attention.attend takes any")
    bias, scale = as_bias(attn_mask, q, k), q.shape[3] ** -0.5 if scale is None else scale
    arguments = q.float(), k.float(), v.float(), bias, is_causal, scale, smooth_k
    out, lse = call(*arguments, blocks) if blocks else run(*arguments)
    return (out.to(q.dtype), lse) if return_lse else out.to(q.dtype)
