"""flash-attn-4 and SageAttention 2, behind the same arguments as our own kernels. Each is imported on first use."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from visualgen.kernels.arithmetic import MAX_HEAD_SIZE
from visualgen.kernels.dense import HALVES, dense_attention
from visualgen.kernels.inputs import Blocks, check_inputs

MOST_ELEMENTS = 2**31 - 1  # SageAttention keeps its strides in 32 bits


def flash_attn_4(
    q: Tensor, k: Tensor, v: Tensor, is_causal: bool, scale: float | None, return_lse: bool
) -> tuple[Tensor, Tensor | None]:
    """Call flash-attn-4 on tensors that have tokens before heads."""
    from flash_attn.cute import flash_attn_func

    out, lse = flash_attn_func(q, k, v, softmax_scale=scale, causal=is_causal, return_lse=return_lse)
    return out, lse


def sage_attention_2(
    q: Tensor, k: Tensor, v: Tensor, is_causal: bool, scale: float | None, return_lse: bool
) -> tuple[Tensor, Tensor | None]:
    """Call SageAttention 2 on tensors that have tokens before heads. It centres K, and picks its own formats."""
    from sageattention import sageattn

    if not return_lse:
        return sageattn(q, k, v, tensor_layout="NHD", is_causal=is_causal, sm_scale=scale), None
    # To undo the centring in the log-sum-exp, some of its versions multiply Q by K's mean head for head.
    group = q.shape[2] // k.shape[2]
    k = k.repeat_interleave(group, dim=2)
    v = v.repeat_interleave(group, dim=2)
    out, lse = sageattn(q, k, v, tensor_layout="NHD", is_causal=is_causal, sm_scale=scale, return_lse=True)
    return out, lse


CALLS: dict[str, Callable[..., tuple[Tensor, Tensor | None]]] = {
    "flash-attn-4": flash_attn_4,
    "sageattention-2": sage_attention_2,
}


def on_side_stream(x: Tensor) -> bool:
    return x.device.type == "cuda" and torch.cuda.current_stream(x.device) != torch.cuda.default_stream(x.device)


def unsupported_feature(
    name: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    return_lse: bool = False,
    blocks: Blocks | None = None,
) -> str:
    """Name what a call has that the package cannot take, or return ""."""
    if attn_mask is not None or blocks:
        return "a mask"
    if is_causal and q.shape[2] != k.shape[2]:  # flash-attn-4 would align the last query and key, and SDPA the first
        return "a causal mask that is not square"
    if scale is not None and scale <= 0:  # flash-attn-4 finds the largest score before it scales them
        return "a scale that is not positive"
    if q.dtype not in HALVES:
        return f"{q.dtype} inputs"
    if q.shape[3] != v.shape[3] or q.shape[3] % 8 or q.shape[3] > MAX_HEAD_SIZE:
        return f"head sizes of {q.shape[3]} and {v.shape[3]}"
    if not 0 < q.numel() <= MOST_ELEMENTS or k.numel() > MOST_ELEMENTS:
        return "tensors of that size"
    if torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v)):
        return "a backward pass"
    # It launches on the default stream whichever is current, so a CUDA graph would leave it out in silence.
    if name == "sageattention-2" and on_side_stream(q):
        return "a CUDA graph or stream"
    return ""


def tokens_first(x: Tensor) -> Tensor:
    """View (batch, heads, tokens, head size) as both packages want it. It is copied only if its channels are apart."""
    return x.transpose(1, 2) if x.stride(3) == 1 else x.transpose(1, 2).contiguous()


def vendor_attention(name: str, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    """Attend by a package's kernel, with `dense_attention`'s options. A call that it cannot take goes to SDPA."""
    check_inputs(q, k, v)
    if unsupported_feature(name, q, k, v, **options):
        return dense_attention(q, k, v, **options)
    return_lse = options.get("return_lse", False)
    inputs = [tokens_first(x) for x in (q, k, v)]
    with torch.cuda.device_of(q):
        out, lse = CALLS[name](*inputs, options.get("is_causal", False), options.get("scale"), return_lse)
    out = out.transpose(1, 2)
    return (out, lse) if return_lse else out
