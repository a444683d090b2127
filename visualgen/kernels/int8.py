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
# What the library returns, beside 0 for success.
NOT_FINITE = 1
OUT_OF_MEMORY = 2


# These three mirror View, Cuts and Problem in csrc/problem.h. A field that is not given is zero.
class View(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("batch", ctypes.c_int64),
        ("head", ctypes.c_int64),
        ("row", ctypes.c_int64),
        ("column", ctypes.c_int64),
    )


class Cuts(ctypes.Structure):
    _fields_ = (("starts", ctypes.c_void_p), ("count", ctypes.c_int64))


class AttentionProblem(ctypes.Structure):
    _fields_ = (
        ("q", View),
        ("k", View),
        ("v", View),
        ("mask", View),
        ("out", View),
        ("lse", View),
        ("tail_bias", View),
        ("query_blocks", Cuts),
        ("key_blocks", Cuts),
        ("computed", ctypes.c_void_p),
        ("batch", ctypes.c_int64),
        ("heads", ctypes.c_int64),
        ("kv_heads", ctypes.c_int64),
        ("queries", ctypes.c_int64),
        ("keys", ctypes.c_int64),
        ("dim", ctypes.c_int64),
        ("value_dim", ctypes.c_int64),
        ("causal", ctypes.c_int64),
        ("smooth_k", ctypes.c_int64),
        ("threads", ctypes.c_int64),
        ("tail_keys", ctypes.c_int64),
        ("exempt", ctypes.c_int64),
        ("scale", ctypes.c_double),
        ("skip_below", ctypes.c_double),
    )


def view(tensor: Tensor | None) -> View:
    return View() if tensor is None else View(tensor.data_ptr(), *tensor.stride())


def dense_key_sizes(keys: int) -> list[int]:
    """Cut the keys into blocks for dense attention, with the first 16 in a block of their own.

    Those are the prompt's, and get much of the softmax's weight. A block's weights share a scale, so beside them the
    weights of the other keys would round to little or nothing.
    """
    return [min(keys, LEADING_KEYS), *cut(keys - LEADING_KEYS, LARGEST_BLOCK)]


def call_library(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    is_causal: bool,
    scale: float,
    smooth_k: bool,
    blocks: Blocks | None = None,
) -> tuple[Tensor, Tensor]:
    """Run the C++ on float32 tensors whose shapes have been checked. Return the output and the log-sum-exp."""
    # The problem holds bare pointers, so each tensor must keep a name until the library returns.
    q, k, v = (x if x.stride(3) == 1 else x.contiguous() for x in (q, k, v))
    out, lse = empty_results(q, v)
    batch, heads, queries, dim = q.shape
    _, kv_heads, keys, value_dim = v.shape
    query_starts = starts_of(blocks.query_sizes if blocks else cut(queries, LARGEST_BLOCK))
    key_starts = starts_of(blocks.key_sizes if blocks else dense_key_sizes(keys))
    problem = AttentionProblem(
        q=view(q),
        k=view(k),
        v=view(v),
        mask=view(bias),
        out=view(out),
        lse=view(lse[..., None]),
        query_blocks=Cuts(query_starts.data_ptr(), len(query_starts) - 1),
        key_blocks=Cuts(key_starts.data_ptr(), len(key_starts) - 1),
        batch=batch,
        heads=heads,
        kv_heads=kv_heads,
        queries=queries,
        keys=keys,
        dim=dim,
        value_dim=value_dim,
        causal=is_causal,
        smooth_k=smooth_k,
        threads=torch.get_num_threads(),
        scale=scale,
    )
    if blocks:
        problem.computed = blocks.computed.data_ptr()
        problem.exempt = blocks.exempt
        problem.skip_below = blocks.skip_below
        if blocks.tail_bias is not None:
            tail_bias = blocks.tail_bias.contiguous()
            problem.tail_bias = view(tail_bias)
            problem.tail_keys = tail_bias.shape[3]
    status = library.require().visualgen_int8_attention(ctypes.byref(problem), library.path_number())
    if status == OUT_OF_MEMORY:
        raise MemoryError(f"no memory for the quantized copy of {keys} keys")
    if status == NOT_FINITE:  # integer codes would turn NaN into plausible numbers
        out.fill_(math.nan)
        lse.fill_(math.nan)
    return out, lse


@torch.library.custom_op("visualgen::int8_attention", mutates_args=(), device_types="cpu")
def run(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, is_causal: bool, scale: float, smooth_k: bool
) -> tuple[Tensor, Tensor]:
    """Run dense attention as one operator, which `torch.compile` can keep in its graph."""
    return call_library(q, k, v, bias, is_causal, scale, smooth_k)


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
    """Compute softmax(q kᵀ scale) v with both products in 8-bit integers, on torch's CPU threads.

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
    """Compute `int8_attention` on all pairs of blocks, or on those that `blocks` chooses."""
    check_inputs(q, k, v, library.MAX_HEAD_SIZE)
    refuse_gradients(q, k, v)
    if not q.is_cpu:
        raise ValueError(f"int8_attention runs on the CPU only (got {q.device}); visualgen.attention.attend takes any")
    bias = as_bias(attn_mask, q, k)
    if scale is None:
        scale = q.shape[3] ** -0.5
    arguments = (q.float(), k.float(), v.float(), bias, is_causal, scale, smooth_k)
    out, lse = call_library(*arguments, blocks) if blocks else run(*arguments)
    return (out.to(q.dtype), lse) if return_lse else out.to(q.dtype)
