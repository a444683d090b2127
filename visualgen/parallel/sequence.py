"""Attention over shared-out tokens: Ulysses swaps tokens for heads; a ring and attn2d merge partial softmaxes.

Every rank holds all of the text's keys, for the heads that tensor parallelism leaves it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from visualgen.config.sections import share_out
from visualgen.parallel.mesh import Mesh, Pending, resized

Attention = Callable[..., Any]  # takes q, k, v and return_lse


def merge(outs: Tensor, lses: Tensor) -> Tensor:
    """Results over separate keys, stacked, into the result over all of them."""
    return (outs * lses.softmax(0)[..., None]).sum(0).to(outs.dtype)


class Sequence:
    """One request's media tokens, as the mesh shares them out."""

    def __init__(self, mesh: Mesh, tokens: int) -> None:
        self.mesh, self.sizes = mesh, share_out(tokens, mesh.tokens.size)
        laid_out = torch.tensor(self.sizes).view(mesh.keys.size, mesh.queries.size, mesh.ulysses.size)
        row, column = mesh.keys.index, mesh.queries.index
        self.ulysses_sizes = laid_out[row, column].tolist()
        self.query_sizes, self.key_sizes = laid_out[row].sum(1).tolist(), laid_out[:, column].sum(1).tolist()

    def own(self, x: Tensor) -> Tensor:
        return self.mesh.tokens.own(x, 1, self.sizes)

    def whole(self, x: Tensor) -> Tensor:
        return self.mesh.tokens.gather(x, 1, self.sizes)

    def to_heads(self, x: Tensor) -> Pending:
        ulysses = self.mesh.ulysses
        if ulysses.size == 1:
            return lambda: x
        return ulysses.swap(x, 1, share_out(x.shape[1], ulysses.size), 2, self.ulysses_sizes)

    def round_the_ring(self, attention: Attention, q: Tensor, pair: Tensor, text: Tensor) -> Tensor:
        ring = self.mesh.keys
        out = lse = None
        for turn in range(1, ring.size + 1):  # the next keys travel while these are used
            coming = resized(pair, 3, self.key_sizes[ring.index - turn])
            arriving = ring.pass_on(pair, coming) if turn < ring.size else None
            part, part_lse = attention(q, *(pair if turn > 1 else torch.cat([text, pair], 3)), return_lse=True)
            if out is None or lse is None:
                out, lse = part.float(), part_lse
            else:
                out, lse = out.lerp(part.float(), (part_lse - lse).sigmoid()[..., None]), lse.logaddexp(part_lse)
            pair = arriving() if arriving else pair
        assert out is not None
        return out.to(q.dtype)

    def on_the_grid(self, attention: Attention, q: Tensor, pair: Tensor, text: Tensor) -> Tensor:
        """Each rank takes its row's queries against its column's keys, and its column's share of the text."""
        row, column = self.mesh.queries, self.mesh.keys
        text = row.own(text, 3, share_out(text.shape[3], row.size))
        q, pair = row.gather(q, 2, self.query_sizes), torch.cat([text, column.gather(pair, 3, self.key_sizes)], 3)
        if row.size == 1:
            return attention(q, *pair)
        return merge(*(row.stack_own(each, 2, self.query_sizes) for each in attention(q, *pair, return_lse=True)))

    def attend(self, attention: Attention, q: Any, k: Any, v: Any, text_k: Tensor, text_v: Tensor) -> Tensor:
        """q, k and v are this rank's tokens, or `to_heads` of them if that is already under way."""
        mesh, ulysses = self.mesh, self.mesh.ulysses
        q, k, v = (wait() for wait in [self.to_heads(x) if isinstance(x, Tensor) else x for x in (q, k, v)])
        text_k, text_v = (ulysses.own(x, 1, share_out(x.shape[1], ulysses.size)) for x in (text_k, text_v))
        if mesh.config.key_ranks == 1:
            out = attention(q, torch.cat([text_k, k], 2), torch.cat([text_v, v], 2))
        else:
            scheme = self.round_the_ring if mesh.config.ring_size > 1 else self.on_the_grid
            out = scheme(attention, q, torch.stack([k, v]), torch.stack([text_k, text_v]))
        if ulysses.size == 1:
            return out
        return ulysses.swap(out, 2, self.ulysses_sizes, 1, [out.shape[1]] * ulysses.size)()
