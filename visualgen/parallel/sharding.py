"""What a forward pass does where ranks share out its tokens or its weights. On one rank, nothing here sends a byte."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from visualgen.config.sections import share_out
from visualgen.parallel.mesh import Mesh, Pending, resized

Attend = Callable[..., Any]  # takes q, k, v and return_lse
# The axes of attention's tensors, which are (batch, heads, tokens, head size).
HEADS = 1
TOKENS = 2
STACKED_TOKENS = 3  # of k and v stacked along a new first axis, so that they travel together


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


class SequenceParallel:
    """Attention when ranks share out the tokens. Ulysses swaps tokens for heads; a ring and attn2d merge their parts.

    Every rank holds all of the text's keys and values, for the heads that tensor parallelism leaves it.
    """

    def __init__(self, mesh: Mesh, tokens: int) -> None:
        self.mesh = mesh
        sizes = torch.tensor(share_out(tokens, mesh.tokens.size))
        sizes = sizes.view(mesh.keys.size, mesh.queries.size, mesh.ulysses.size)
        # The tokens of each rank in this one's three groups. After Ulysses' swap, a rank has those of its whole group.
        self.ulysses_sizes = sizes[mesh.keys.index, mesh.queries.index].tolist()
        self.query_sizes = sizes[mesh.keys.index].sum(1).tolist()
        self.key_sizes = sizes[:, mesh.queries.index].sum(1).tolist()

    def start_swap(self, x: Tensor | Pending) -> Pending:
        """Start to swap this rank's tokens in all heads for its group's tokens in some, unless that is under way."""
        if not isinstance(x, Tensor):
            return x
        ulysses = self.mesh.ulysses
        if ulysses.size == 1:
            return lambda: x
        return ulysses.swap(x, HEADS, share_out(x.shape[HEADS], ulysses.size), TOKENS, self.ulysses_sizes)

    def ring_attention(self, attend: Attend, q: Tensor, kv: Tensor, text_kv: Tensor) -> Tensor:
        """Attend to each rank's keys in turn. The next ones travel while these are used."""
        ring = self.mesh.keys

        def pass_on(kv: Tensor, turn: int) -> Pending:
            return ring.pass_on(kv, resized(kv, STACKED_TOKENS, self.key_sizes[ring.index - turn]))

        arriving = pass_on(kv, 1)
        out, lse = attend(q, *torch.cat([text_kv, kv], STACKED_TOKENS), return_lse=True)
        out = out.float()
        for turn in range(1, ring.size):
            kv = arriving()
            if turn + 1 < ring.size:
                arriving = pass_on(kv, turn + 1)
            part, part_lse = attend(q, *kv, return_lse=True)
            out = out.lerp(part.float(), (part_lse - lse).sigmoid()[..., None])
            lse = lse.logaddexp(part_lse)
        return out.to(q.dtype)

    def grid_attention(self, attend: Attend, q: Tensor, kv: Tensor, text_kv: Tensor) -> Tensor:
        """Take the queries of this rank's row against the keys of its column, and its column's share of the text."""
        row = self.mesh.queries
        column = self.mesh.keys
        text_kv = row.own(text_kv, STACKED_TOKENS, share_out(text_kv.shape[STACKED_TOKENS], row.size))
        q = row.gather(q, TOKENS, self.query_sizes)
        kv = torch.cat([text_kv, column.gather(kv, STACKED_TOKENS, self.key_sizes)], STACKED_TOKENS)
        if row.size == 1:
            return attend(q, *kv)
        out, lse = attend(q, *kv, return_lse=True)
        outs = row.stack_own(out, TOKENS, self.query_sizes)
        lses = row.stack_own(lse, TOKENS, self.query_sizes)
        del out, lse
        return (outs * lses.softmax(0)[..., None]).sum(0).to(outs.dtype)

    def attend(self, attend: Attend, qkv: tuple[Tensor | Pending, ...], text_k: Tensor, text_v: Tensor) -> Tensor:
        """Attend from this rank's tokens to the text and to the tokens of all ranks."""
        config = self.mesh.config
        ulysses = self.mesh.ulysses
        swaps = [self.start_swap(x) for x in qkv]
        q, k, v = (wait() for wait in swaps)
        del swaps
        text_heads = share_out(text_k.shape[HEADS], ulysses.size)
        text_k = ulysses.own(text_k, HEADS, text_heads)
        text_v = ulysses.own(text_v, HEADS, text_heads)

        if config.key_ranks == 1:
            out = attend(q, torch.cat([text_k, k], TOKENS), torch.cat([text_v, v], TOKENS))
        elif config.ring_size > 1:
            out = self.ring_attention(attend, q, torch.stack([k, v]), torch.stack([text_k, text_v]))
        else:
            out = self.grid_attention(attend, q, torch.stack([k, v]), torch.stack([text_k, text_v]))

        if ulysses.size == 1:
            return out
        swap_back = ulysses.swap(out, TOKENS, self.ulysses_sizes, HEADS, [out.shape[HEADS]] * ulysses.size)
        return swap_back()
