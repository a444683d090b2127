"""INT8 attention on a CPU, with SDPA's arguments."""

import math
import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from visualgen.kernels import library

MAX_HEAD_SIZE = 256
BUILT = library.load() is not None


def check_inputs(q: Tensor, k: Tensor, v: Tensor) -> None:
    def refuse(rule: str) -> ValueError:
        return ValueError(f"{rule} (got q {tuple(q.shape)}, k {tuple(k.shape)}, v {tuple(v.shape)})")

    if not q.ndim == k.ndim == v.ndim == 4:
        raise refuse("q, k and v must be (batch, heads, tokens, head size)")
    if q.shape[0] != k.shape[0] or k.shape[:3] != v.shape[:3] or q.shape[3] != k.shape[3]:
        raise refuse("q and k must agree in batch and head size, and k and v in batch, heads and tokens")
    if 0 in k.shape[1:3] or q.shape[1] % k.shape[1]:
        raise refuse("there must be at least one key, and the query heads must be a multiple of the KV heads")
    if not (0 < q.shape[3] <= MAX_HEAD_SIZE and 0 < v.shape[3] <= MAX_HEAD_SIZE):
        raise refuse(f"the head size must be from 1 to {MAX_HEAD_SIZE}")
    if not (q.is_floating_point() and q.dtype == k.dtype == v.dtype):
        raise ValueError(f"q, k and v must share one floating dtype (got {q.dtype}, {k.dtype}, {v.dtype})")
    if not (q.is_cpu and k.is_cpu and v.is_cpu):
        raise ValueError(f"int8_attention runs on the CPU only (got {q.device}, {k.device}, {v.device})")
    if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
        raise ValueError("int8_attention has no backward pass: call it under torch.no_grad()")


def as_bias(mask: Tensor, shape: tuple[int, ...]) -> Tensor:
    """An SDPA mask as float32 to add to the scores, broadcast without a copy."""
    if not mask.is_cpu or not (mask.dtype == torch.bool or mask.is_floating_point()):
        raise ValueError(f"attn_mask must be boolean or floating, on the CPU (got {mask.dtype} on {mask.device})")
    if mask.ndim > 4 or any(have not in (1, need) for have, need in zip(mask.shape[::-1], shape[::-1], strict=False)):
        raise ValueError(f"attn_mask {tuple(mask.shape)} does not broadcast to the scores {shape}")
    return (torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask).float().expand(shape)


def in_float32(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, is_causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """The fall-back. SDPA's own CPU operator is called because it also returns the log-sum-exp."""
    warnings.warn(library.NOT_BUILT, RuntimeWarning, stacklevel=3)
    dim = max(q.shape[3], v.shape[3])
    padded = (F.pad(x, (0, dim - x.shape[3])).contiguous() for x in (q, k, v))
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    out, lse = flash(*padded, is_causal=is_causal, attn_mask=bias, scale=scale)
    return out[..., : v.shape[3]], lse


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
    check_inputs(q, k, v)
    bias = None if attn_mask is None else as_bias(attn_mask, (*q.shape[:3], k.shape[2]))
    scale = q.shape[3] ** -0.5 if scale is None else scale
    if BUILT:
        out, lse = library.run(q.float(), k.float(), v.float(), bias, is_causal, scale, smooth_k)
    else:
        out, lse = in_float32(q.float(), k.float(), v.float(), bias, is_causal, scale)
    return (out.to(q.dtype), lse) if return_lse else out.to(q.dtype)
