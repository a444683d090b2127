"""Unquantized attention, behind the same arguments as the other kernels."""

import warnings
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.attention import SDPBackend, sdpa_kernel

from visualgen.kernels.inputs import Blocks, as_bias, check_inputs
from visualgen.kernels.reference import online_softmax

# On sm_90 and sm_100 SDPA prefers cuDNN, which builds a plan for each new shape, and so for each new prompt length.
# On an H100, a 4-step request to Cosmos3-Super wins the plan's time back from about this many queries
# (docs/internals/kernels.md). A 720p still is below it, and a 480p clip is far above.
FEW_QUERIES = 1536
# SDPA tries these in this order. `set_priority` is no way to say so: the process's first choice of a kernel
# overwrites the order, and leaving the context would then put cuDNN last for the long calls too.
WITHOUT_PLANS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
HALVES = (torch.bfloat16, torch.float16)
SLOW_REFERENCE = (
    "no fused kernel takes this call, so dense attention runs as its float32 reference, which is far slower"
)


def prefers_flash(q: Tensor, k: Tensor, v: Tensor, is_causal: bool) -> bool:
    """Say whether an unmasked call suits the flash kernel, and is too small to repay a plan of cuDNN's."""
    if not q.is_cuda or q.shape[3] != v.shape[3]:
        return False
    if is_causal:  # the prompt's own attention, which runs once. Flash takes only a square
        return q.shape[2] == k.shape[2]
    return q.shape[2] <= FEW_QUERIES


def suits_fused_kernels(q: Tensor, k: Tensor, v: Tensor) -> bool:
    packed = all(x.stride(3) == 1 for x in (q, k, v))
    return packed and q.numel() > 0 and q.shape[3] == v.shape[3] and q.shape[3] % 8 == 0


def flash_gives_lse(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Say whether a flash kernel can return the log-sum-exp of these tensors' unmasked attention."""
    if not suits_fused_kernels(q, k, v):
        return False
    if q.is_cuda:
        return can_use_flash_attention(SDPAParams(q, k, v, None, 0.0, False, True))
    return q.is_cpu and q.dtype == torch.float32


def fused_with_lse(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None, backend: SDPBackend | None
) -> tuple[Tensor, Tensor] | None:
    """Attend by one of SDPA's own operators, which return the log-sum-exp too. None if none takes the call."""
    if backend == SDPBackend.CUDNN_ATTENTION:
        if q.dtype not in HALVES or not suits_fused_kernels(q, k, v):
            return None
        out, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, scale=scale)
        return out, lse.reshape(q.shape[:3])  # it ends in an axis of 1
    if not flash_gives_lse(q, k, v):
        return None
    if q.is_cuda:
        return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, scale=scale)[:2]
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, scale=scale)


def dense_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    return_lse: bool = False,
    blocks: Blocks | None = None,
    backend: SDPBackend | None = None,
) -> Any:
    """Attend by SDPA, and supply what it lacks: the log-sum-exp, blocks, a mask beside `is_causal` or of any dtype.

    `backend` names the one kernel of SDPA's to use. Without it, a GPU takes flash for causal and short calls.
    """
    sdpa_takes_mask = attn_mask is None or (not is_causal and attn_mask.dtype in (torch.bool, q.dtype))
    if sdpa_takes_mask and not (return_lse or blocks):
        mask = None if attn_mask is None else torch.atleast_2d(attn_mask)
        allowed: AbstractContextManager[object] = nullcontext()
        if backend is not None:
            allowed = sdpa_kernel(backend)
        elif mask is None and prefers_flash(q, k, v, is_causal):
            allowed = sdpa_kernel(WITHOUT_PLANS)
        with allowed:
            return F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, scale=scale, enable_gqa=True)

    check_inputs(q, k, v)
    if attn_mask is None and not is_causal and not blocks:
        fused = fused_with_lse(q, k, v, scale, backend)
        if fused:
            return fused
    # Blocks and wide floats on a GPU are how a caller asks for the reference.
    if backend is not None or (q.is_cuda and q.dtype in HALVES and not blocks):
        warnings.warn(SLOW_REFERENCE, RuntimeWarning, stacklevel=2)
    wide = torch.promote_types(q.dtype, torch.float32)
    scale = q.shape[3] ** -0.5 if scale is None else scale
    bias = as_bias(attn_mask, q, k)
    out, lse = online_softmax(q.to(wide) * scale, k.to(wide), v.to(wide), bias, is_causal, None, blocks)
    return (out.to(q.dtype), lse.float()) if return_lse else out.to(q.dtype)
