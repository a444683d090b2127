"""What every attention kernel does with its arguments: checks, masks, room for results, and sparse blocks."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

LARGEST_BLOCK = 128  # tokens; csrc/problem.h has the same limit


def check_inputs(q: Tensor, k: Tensor, v: Tensor, max_head_size: float = math.inf) -> None:
    """Raise ValueError unless q, k and v fit together."""

    def refuse(rule: str) -> ValueError:
        return ValueError(f"{rule} (got q {tuple(q.shape)}, k {tuple(k.shape)}, v {tuple(v.shape)})")

    if not q.ndim == k.ndim == v.ndim == 4:
        raise refuse("q, k and v must be (batch, heads, tokens, head size)")
    if q.shape[0] != k.shape[0] or k.shape[:3] != v.shape[:3] or q.shape[3] != k.shape[3]:
        raise refuse("q and k must agree in batch and head size, and k and v in batch, heads and tokens")
    if 0 in k.shape[1:3] or q.shape[1] % k.shape[1]:
        raise refuse("there must be at least one key, and the query heads must be a multiple of the KV heads")
    if not (0 < q.shape[3] <= max_head_size and 0 < v.shape[3] <= max_head_size):
        raise refuse(f"the head size must be from 1 to {max_head_size}")
    if not (q.is_floating_point() and q.dtype == k.dtype == v.dtype):
        raise ValueError(f"q, k and v must share one floating dtype (got {q.dtype}, {k.dtype}, {v.dtype})")
    if not q.device == k.device == v.device:
        raise ValueError(f"q, k and v must be on one device (got {q.device}, {k.device}, {v.device})")


def refuse_gradients(*tensors: Tensor) -> None:
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        raise ValueError("quantized attention has no backward pass: call it under torch.no_grad()")


def as_bias(mask: Tensor | None, q: Tensor, k: Tensor) -> Tensor | None:
    """Turn an SDPA mask into float32 to add to the scores, broadcast without a copy."""
    if mask is None:
        return None
    shape = (*q.shape[:3], k.shape[2])
    if mask.device != q.device or not (mask.dtype == torch.bool or mask.is_floating_point()):
        raise ValueError(f"attn_mask must be boolean or floating, on {q.device} (got {mask.dtype} on {mask.device})")
    trailing_sizes = zip(reversed(mask.shape), reversed(shape), strict=False)
    if mask.ndim > 4 or any(have not in (1, need) for have, need in trailing_sizes):
        raise ValueError(f"attn_mask {tuple(mask.shape)} does not broadcast to the scores {shape}")
    if mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -math.inf)
    return mask.float().expand(shape)


def empty_results(q: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Allocate the output and the log-sum-exp. Tokens come before heads in memory, so merging heads needs no copy."""
    batch, heads, queries, _ = q.shape
    out = q.new_empty(batch, queries, heads, v.shape[3]).transpose(1, 2)
    return out, q.new_empty(batch, heads, queries, dtype=torch.float32)


@dataclass(frozen=True)
class Blocks:
    """Queries and keys are each cut into runs of consecutive tokens, and a pair of runs is computed or left out."""

    query_sizes: list[int]
    key_sizes: list[int]
    # Boolean (batch, heads, query blocks, key blocks), contiguous. The kernel clears the pairs that `skip_below` drops.
    computed: Tensor
    # Float32 (batch, heads, query blocks, n): added to the scores of the last n keys, which begin a block.
    tail_bias: Tensor | None = None
    # Drops a pair in which every query's weights are under this share of its largest so far.
    skip_below: float = 0.0
    exempt: int = 0  # leading blocks of keys that it never drops


def cut(tokens: int, size: int) -> list[int]:
    """Return the sizes of the blocks that `tokens` fill. Only the last may be short."""
    return [min(size, tokens - start) for start in range(0, tokens, size)]


@lru_cache(maxsize=64)
def table_on(device: torch.device | str, values: tuple[int, ...]) -> Tensor:
    """Return `values` as a tensor, which callers share and must not change.

    Every layer needs the same few tables, and each copy to a GPU would make the host wait for all queued work.
    """
    with torch.inference_mode(False):  # so that a later caller may use it with gradients
        return torch.tensor(values, dtype=torch.int64, device=device)


def starts_of(sizes: Sequence[int], device: torch.device | str = "cpu") -> Tensor:
    """Return where each block starts, and then where the last one ends."""
    return table_on(device, (0, *itertools.accumulate(sizes)))


def per_token(x: Tensor, sizes: Sequence[int]) -> Tensor:
    """Repeat each block's row, on axis 2, for the block's tokens."""
    return x.repeat_interleave(table_on(x.device, tuple(sizes)), dim=2, output_size=sum(sizes))
