"""skip_softmax (BLASST, arXiv 2512.12087): every score is computed, and a tile of faint weights is dropped."""

import torch
from torch import Tensor

from visualgen.attention.context import Context
from visualgen.attention.sparse.layout import InBlocks, Sparse
from visualgen.kernels.blocks import Blocks, cut


def skip_softmax(
    q: Tensor, k: Tensor, v: Tensor, run: InBlocks, context: Context, factor: float, tile: tuple[int, int]
) -> Sparse:
    text_queries, text_keys = context.text_queries(q, k), context.text_length
    rows, query_sizes = cut(text_queries, tile[0]), cut(q.shape[2] - text_queries, tile[0])
    columns, key_sizes = cut(text_keys, tile[1]), cut(k.shape[2] - text_keys, tile[1])
    computed = q.new_ones(*q.shape[:2], len(rows + query_sizes), len(columns + key_sizes), dtype=torch.bool)
    blocks = Blocks(rows + query_sizes, columns + key_sizes, computed, None, factor / k.shape[2], len(columns))
    out, lse = run(q, k, v, blocks)
    return Sparse(out, lse, computed[:, :, len(rows) :, len(columns) :], query_sizes, key_sizes)
