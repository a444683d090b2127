"""Unquantized attention, behind the same arguments as the other kernels."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.attention import SDPBackend, sdpa_kernel

from visualgen.kernels.blocks import Blocks
from visualgen.kernels.inputs import as_bias, check_inputs
from visualgen.kernels.reference import online_softmax


def flash_with_lse(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> tuple[Tensor, Tensor] | None:
    """SDPA's flash kernels compute the log-sum-exp, but only their own operators return it. None if none can run."""
    if not q.numel() or q.shape[3] != v.shape[3] or q.shape[3] % 8 or any(x.stride(3) != 1 for x in (q, k, v)):
        return None
    if q.is_cpu and q.dtype == torch.float32:
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, scale=scale)
    if q.is_cuda and can_use_flash_attention(SDPAParams(q, k, v, None, 0.0, False, True)):
        return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, scale=scale)[:2]
    return None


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
) -> Any:
    """SDPA, except for what SDPA lacks: the log-sum-exp, blocks, and a mask beside `is_causal` or in another dtype."""
    if not (return_lse or blocks) and (
        attn_mask is None or (not is_causal and attn_mask.dtype in (torch.bool, q.dtype))
    ):
        mask = None if attn_mask is None else torch.atleast_2d(attn_mask)
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, scale=scale, enable_gqa=True)
    check_inputs(q, k, v)
    if attn_mask is None and not (is_causal or blocks) and (fused := flash_with_lse(q, k, v, scale)):
        return fused
    wide, scale = torch.promote_types(q.dtype, torch.float32), q.shape[3] ** -0.5 if scale is None else scale
    bias = as_bias(attn_mask, q, k)
    out, lse = online_softmax(q.to(wide) * scale, k.to(wide), v.to(wide), bias, is_causal, None, blocks)
    return (out.to(q.dtype), lse.float()) if return_lse else out.to(q.dtype)


def attention_on(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    """Dense attention on one of SDPA's kernels, and no other."""
    with sdpa_kernel(backend):
        return dense_attention(q, k, v, **options)
