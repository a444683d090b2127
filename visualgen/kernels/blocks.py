"""What a kernel is told of sparsity. Every method comes down to one `Blocks`."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

LARGEST_BLOCK = 128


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
    return [min(size, tokens - start) for start in range(0, tokens, size)]


def starts_of(sizes: Sequence[int], device: torch.device | str = "cpu") -> Tensor:
    """Where each block starts, and then where the last one ends."""
    return torch.tensor([0, *itertools.accumulate(sizes)], device=device)


def per_token(x: Tensor, sizes: Sequence[int]) -> Tensor:
    """Repeat each block's row, on axis 2, for the block's tokens."""
    return x.repeat_interleave(torch.tensor(sizes, device=x.device), dim=2, output_size=sum(sizes))
