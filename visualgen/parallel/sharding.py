"""What a forward pass does where ranks share its tokens or its weights. On one rank, every method returns its input."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from visualgen.config.sections import share_out
from visualgen.parallel.mesh import Mesh
from visualgen.parallel.sequence import SequenceParallel


class Sharding:
    """How a mesh shares out one sequence of (batch, tokens, ...) tensors.

    Sequence parallelism gives each rank some of the tokens throughout. Tensor parallelism gives it some of each
    layer's weights, and with `tp_layout: token_sharded` also some of the tokens, but only between those layers.
    """

    def __init__(self, mesh: Mesh | None = None, tokens: int = 0) -> None:
        mesh = mesh or Mesh()
        self.tp = mesh.tp
        self.splits_weights = mesh.tp.size > 1
        self.is_token_sharded = mesh.config.tp_layout == "token_sharded"
        self.swaps_early = mesh.config.async_ulysses
        self.sequence = SequenceParallel(mesh, tokens) if mesh.tokens.size > 1 else None
        self.group = mesh.tp if self.is_token_sharded else mesh.tokens  # the ranks that share the tokens
        self.sizes = share_out(tokens, self.group.size)

    def own_tokens(self, x: Tensor) -> Tensor:
        return self.group.own(x, 1, self.sizes) if self.group.size > 1 else x

    def own_positions(self, x: Tensor) -> Tensor:
        """Cut a table that has a row for each token down to the tokens that reach this rank's projections."""
        return x if self.is_token_sharded else self.own_tokens(x)

    def gather_tokens(self, x: Tensor) -> Tensor:
        return self.group.gather(x, 1, self.sizes)

    def share_segments(self, lengths: Sequence[int]) -> list[list[int]]:
        """For each of the consecutive segments of these lengths, count the tokens that each rank holds."""
        if self.group.size == 1:
            return [[length] for length in lengths]
        rank_spans = list(pairwise([0, *accumulate(self.sizes)]))
        shares = []
        for start, stop in pairwise([0, *accumulate(lengths)]):
            shares.append([max(min(stop, end) - max(start, begin), 0) for begin, end in rank_spans])
        return shares

    # Blocks call the next three from compiled code, whose graph must end wherever ranks exchange tensors.

    def before_split_layer(self, x: Tensor) -> Tensor:
        """Give a layer whose outputs are split among ranks all of its tokens."""
        return self._gather(x) if self.is_token_sharded else x

    def after_split_layer(self, x: Tensor) -> Tensor:
        """Add up the ranks' outputs of a layer whose inputs are split among them."""
        return self._sum(x) if self.splits_weights else x

    def send_to_attention(self, x: Tensor) -> Any:
        """With `async_ulysses`, start to swap q, k or v while the next is computed, and return the pending result."""
        return self._start_swap(x) if self.swaps_early else x

    @torch.compiler.disable
    def _gather(self, x: Tensor) -> Tensor:
        return self.gather_tokens(x)

    @torch.compiler.disable
    def _sum(self, x: Tensor) -> Tensor:
        if self.is_token_sharded:
            return self.tp.stack_own(x, 1, self.sizes).sum(0)
        return self.tp.sum(x)

    @torch.compiler.disable
    def _start_swap(self, x: Tensor) -> Any:
        assert self.sequence
        return self.sequence.start_swap(x)
