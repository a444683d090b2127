"""INT8 attention on a CPU, with SDPA's arguments."""

import warnings
from typing import Any

from torch import Tensor

from visualgen.kernels import library
from visualgen.kernels.blocks import Blocks
from visualgen.kernels.dense import dense_attention
from visualgen.kernels.inputs import as_bias, check_inputs, refuse_gradients

MAX_HEAD_SIZE = 256
BUILT = library.load() is not None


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
    check_inputs(q, k, v, MAX_HEAD_SIZE)
    refuse_gradients(q, k, v)
    if not q.is_cpu:
        raise ValueError(f"int8_attention runs on the CPU only (got {q.device}); visualgen.attention.attend takes any")
    bias, scale = as_bias(attn_mask, q, k), q.shape[3] ** -0.5 if scale is None else scale
    arguments = q.float(), k.float(), v.float(), bias, is_causal, scale, smooth_k
    out, lse = library.call(*arguments, blocks) if blocks else library.run(*arguments)
    return (out.to(q.dtype), lse) if return_lse else out.to(q.dtype)
