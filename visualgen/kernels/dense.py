"""Unquantized attention, behind the same arguments as the other kernels."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from visualgen.kernels.inputs import as_bias, check_inputs
from visualgen.kernels.reference import online_softmax


def dense_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    return_lse: bool = False,
) -> Any:
    """SDPA, except for what SDPA lacks: the log-sum-exp, and a mask beside `is_causal` or in another dtype."""
    if not return_lse and (attn_mask is None or (not is_causal and attn_mask.dtype in (torch.bool, q.dtype))):
        mask = None if attn_mask is None else torch.atleast_2d(attn_mask)
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, scale=scale, enable_gqa=True)
    check_inputs(q, k, v)
    wide, scale = torch.promote_types(q.dtype, torch.float32), q.shape[3] ** -0.5 if scale is None else scale
    out, lse = online_softmax(q.to(wide) * scale, k.to(wide), v.to(wide), as_bias(attn_mask, q, k), is_causal, None)
    return (out.to(q.dtype), lse.float()) if return_lse else out.to(q.dtype)


def attention_on(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    """Dense attention on one of SDPA's kernels, and no other."""
    with sdpa_kernel(backend):
        return dense_attention(q, k, v, **options)
