import math

import torch


def draw(queries=200, keys=300, dim=64, *, batch=1, heads=4, kv_heads=2, value_dim=None, seed=0):
    generator = torch.Generator().manual_seed(seed)
    shapes = ((heads, queries, dim), (kv_heads, keys, dim), (kv_heads, keys, value_dim or dim))
    return [torch.randn(batch, *shape, generator=generator) for shape in shapes]


def exact(q, k, v, *, attn_mask=None, is_causal=False, scale=None):
    """Attention written out in float64, with its log-sum-exp."""
    k, v = (x.double().repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    scores = q.double() @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    if attn_mask is not None:
        scores = scores.masked_fill(~attn_mask, -math.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    if is_causal:
        scores = scores.masked_fill(torch.ones(scores.shape[2:], dtype=torch.bool).triu(1), -math.inf)
    return scores.softmax(3).nan_to_num() @ v, scores.logsumexp(3)


def l1(got, wanted):
    return float((got - wanted).abs().sum() / wanted.abs().sum())
