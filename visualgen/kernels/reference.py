"""Each recipe's arithmetic in plain PyTorch: slow, but it runs on any device, in memory linear in length."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from visualgen.kernels.arithmetic import LARGEST_CODE, LEAST_AMAX, LEAST_TENSOR_AMAX, Arithmetic, Groups
from visualgen.kernels.formats import E4M3_MAX, to_e4m3, to_mxfp8, to_nvfp4
from visualgen.kernels.inputs import Blocks, as_bias, check_inputs, cut, empty_results, per_token, refuse_gradients

Rounding = Callable[[Tensor], Tensor]
# Formats that are given values already divided by a scale, and formats that find their own scales.
PLAIN: dict[str, Rounding] = {"int8": torch.round, "fp8": to_e4m3, "fp16": lambda x: x.half().float()}
BLOCK_SCALED: dict[str, Rounding] = {"mxfp8": to_mxfp8, "nvfp4": to_nvfp4}


def group_amax(x: Tensor, groups: Groups) -> Tensor:
    """Return, for each token, the largest magnitude in its group."""
    tokens = x.shape[2]
    token_amax = F.pad(x.abs().amax(3), (0, -tokens % math.prod(groups)))
    laid_out = token_amax.unflatten(2, (-1, *groups))  # (batch, heads, -1, repeats, groups, run)
    shared = laid_out.amax((3, 5), keepdim=True).expand_as(laid_out)
    return shared.flatten(2)[:, :, :tokens, None]


def round_qk(x: Tensor, format: str, groups: Groups | None, sizes: list[int] | None = None) -> Tensor:
    """Round Q or K. `sizes` are those of the blocks of sparse attention."""
    if groups and sizes:  # no scale spans two blocks
        return torch.cat([round_qk(block, format, groups) for block in x.split(sizes, dim=2)], dim=2)
    if format == "bf16":
        return x.bfloat16().float()
    if format in BLOCK_SCALED:
        return BLOCK_SCALED[format](x)
    amax = group_amax(x, groups).clamp(min=LEAST_AMAX) if groups else x.abs().amax().clamp(min=LEAST_TENSOR_AMAX)
    scale = amax / LARGEST_CODE[format]
    return PLAIN[format](x / scale) * scale


def round_v(v: Tensor, how: Arithmetic) -> Tensor:
    if how.v in BLOCK_SCALED:  # blocks lie along the axis that the product sums over: here, the keys
        return BLOCK_SCALED[how.v](v.mT).mT
    shared_axes = (0, 2) if how.v_block else (0, 1, 2, 3)
    scale = v.abs().amax(shared_axes, keepdim=True).clamp(min=LEAST_AMAX) / E4M3_MAX
    return PLAIN[how.v](v / scale) * scale


def round_weights(p: Tensor, how: Arithmetic) -> Tensor:
    """Round the softmax weights to V's format."""
    if how.v == "nvfp4":
        return to_nvfp4(p, largest=1.0)
    if how.v == "mxfp8":
        return to_mxfp8(p)
    return PLAIN[how.v](p * how.p_gain) / how.p_gain


def balance_for(q_amax: Tensor, k_amax: Tensor) -> Tensor:
    """Return what each channel of Q is divided by, and of K multiplied by. Their products stay the same."""
    return (q_amax.clamp(min=1e-4) ** 0.7 / k_amax.clamp(min=1e-4) ** 0.3).clamp(1e-4, 1e4)


def apply_blocks(scores: Tensor, peak: Tensor, blocks: Blocks, index: int, from_end: int) -> Tensor:
    """Bias and hide the scores against block `index` of the keys, which starts `from_end` keys before the end.

    A pair of blocks that `skip_below` drops is cleared in `blocks.computed`.
    """
    if blocks.tail_bias is not None and from_end <= blocks.tail_bias.shape[3]:
        start = blocks.tail_bias.shape[3] - from_end
        bias = blocks.tail_bias[..., start : start + scores.shape[3]]
        scores = scores + per_token(bias, blocks.query_sizes)
    if blocks.skip_below and index >= blocks.exempt:
        faint_rows = scores.amax(3) - peak[..., 0] < math.log(blocks.skip_below)
        faint_blocks = [rows.all(2) for rows in faint_rows.split(blocks.query_sizes, dim=2)]
        blocks.computed[..., index] &= ~torch.stack(faint_blocks, dim=2)
    return scores.where(per_token(blocks.computed[..., index, None], blocks.query_sizes), -math.inf)


def online_softmax(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    is_causal: bool,
    how: Arithmetic | None,
    blocks: Blocks | None = None,
) -> tuple[Tensor, Tensor]:
    """Compute softmax(q kᵀ + bias) v and its log-sum-exp, a tile of keys at a time. `how` rounds the weights."""
    tile = 256
    if how:
        tile = how.short_key_tile if bias is not None or is_causal else how.key_tile
    lag = how.peak_lag * math.log(2) if how else 0
    group = q.shape[1] // k.shape[1]
    rows = torch.arange(q.shape[2], device=q.device)
    columns = torch.arange(k.shape[2], device=q.device)
    # For each query, over the keys so far: the weighted values, the sum of the weights, and the largest score.
    out = q.new_zeros(*q.shape[:3], v.shape[3])
    total = q.new_zeros(*q.shape[:3], 1)
    peak = torch.full_like(total, torch.finfo(q.dtype).min)
    keys = slice(0, 0)
    for index, size in enumerate(blocks.key_sizes if blocks else cut(k.shape[2], tile)):
        keys = slice(keys.stop, keys.stop + size)
        k_tile = k[:, :, keys].repeat_interleave(group, dim=1)
        v_tile = v[:, :, keys].repeat_interleave(group, dim=1)
        scores = q @ k_tile.mT
        if bias is not None:
            scores = scores + bias[..., keys]
        if is_causal:
            scores = scores.masked_fill(columns[keys] > rows[:, None], -math.inf)
        if blocks:
            scores = apply_blocks(scores, peak, blocks, index, k.shape[2] - keys.start)
        highest = scores.amax(3, keepdim=True)
        new_peak = highest.where(highest > peak + lag, peak)
        fade = (peak - new_peak).exp()
        weights = (scores - new_peak).exp()
        rounded = round_weights(weights, how) if how else weights
        out = out * fade + rounded @ v_tile
        total = total * fade + weights.sum(3, keepdim=True)
        peak = new_peak
    lse = (peak + total.log())[..., 0]
    return out / total.where(total != 0, 1), lse  # a row with no keys is zero, as in SDPA


def emulated_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    how: Arithmetic,
    *,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    return_lse: bool = False,
    blocks: Blocks | None = None,
) -> Any:
    """Compute attention from SDPA's arguments: round as the recipe rounds, and then multiply in float32."""
    check_inputs(q, k, v)
    refuse_gradients(q, k, v)
    bias = as_bias(attn_mask, q, k)
    if not q.numel():
        out, lse = empty_results(q, v)
        return (out, lse) if return_lse else out
    if scale is None:
        scale = q.shape[3] ** -0.5
    dtype = q.dtype
    group = q.shape[1] // k.shape[1]
    q = q.float()
    k = k.float()
    v = v.float()

    centre = k.mean(2, keepdim=True)
    if not how.smooth_k:
        centre = centre * 0  # unlike zeros, this passes on NaN and infinity
    shift = scale * (q * centre.repeat_interleave(group, dim=1)).sum(3)  # centring takes this from a row's every score
    balance = torch.ones_like(centre)
    if how.balance:
        q_amax = q.unflatten(1, (-1, group)).abs().amax((0, 2, 3))
        balance = balance_for(q_amax, k.abs().amax((0, 2)))[None, :, None]
    q_groups, k_groups = how.token_groups
    q = round_qk(q / balance.repeat_interleave(group, dim=1), how.qk, q_groups, blocks.query_sizes if blocks else None)
    k = round_qk((k - centre) * balance, how.qk, k_groups, blocks.key_sizes if blocks else None)

    out, lse = online_softmax(q * scale, k, round_v(v, how), bias, is_causal, how, blocks)
    return (out.to(dtype), lse + shift) if return_lse else out.to(dtype)
