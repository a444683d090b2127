"""The three sparse methods. Each chooses pairs of a block of queries and a block of keys for the kernel to compute.

Text tokens come first, and are always attended to: only pairs of media tokens are ever left out.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from visualgen.config import SkipSoftmaxAttentionConfig, SolAttentionConfig, VideoSparseAttentionConfig
from visualgen.execution.plan import Sparsity
from visualgen.kernels.inputs import Blocks, cut, per_token, starts_of, table_on

Grid = tuple[int, int, int]  # frames, rows and columns


class BlockKernel(Protocol):
    def __call__(self, q: Tensor, k: Tensor, v: Tensor, /, *, blocks: Blocks) -> tuple[Tensor, Tensor]:
        """Attend on those pairs of blocks alone, and return the result and its log-sum-exp."""


@dataclass(frozen=True)
class AttentionContext:
    """What a sparse method needs to know about a call, beyond its tensors."""

    timestep: float | None = None  # from 1 down to 0
    layer: int | None = None
    grid: Grid | None = None  # of the media tokens
    text_length: int = 0  # leading keys that are text; so are the leading queries, if there are as many as keys
    gates: tuple[Tensor, Tensor | None] | None = None  # VSA's, for its coarse and its fine stage, shaped as the result

    def text_queries(self, q: Tensor, k: Tensor) -> int:
        return self.text_length if q.shape[2] == k.shape[2] else 0


class SparseResult(NamedTuple):
    """Attention's result, and the blocks that were computed for it."""

    out: Tensor
    lse: Tensor
    kept: Tensor  # boolean (batch, heads, query blocks, key blocks), of the media tokens alone
    query_sizes: list[int]
    key_sizes: list[int]

    def kept_pairs(self) -> Tensor:
        """Count the pairs of a query and a key in the kept blocks."""
        rows = table_on(self.kept.device, tuple(self.query_sizes))
        columns = table_on(self.kept.device, tuple(self.key_sizes))
        return (self.kept.sum((0, 1)) * rows[:, None] * columns).sum()


def is_sparse_call(sparsity: Sparsity, context: AttentionContext, is_masked: bool) -> bool:
    """Say whether the method applies to this layer and timestep."""
    config = sparsity.config
    if isinstance(config, VideoSparseAttentionConfig):
        if is_masked:
            raise ValueError("vsa attention takes no mask and cannot be causal, as it reorders the tokens")
        return True
    cutoff = config.disabled_until_timestep
    if cutoff == 0:
        return False
    if cutoff is not None and context.timestep is not None and context.timestep >= cutoff:
        return False
    if isinstance(config, SolAttentionConfig):  # a block's mean would let its masked keys back in
        return not is_masked and context.layer not in (config.dense_layers or ())
    return (config.threshold_scale_factor or 0) > 0 and context.layer not in sparsity.dense_layers


def sparse_attention(
    sparsity: Sparsity,
    context: AttentionContext,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kernel: BlockKernel,
    scale: float | None,
) -> SparseResult:
    """Run the configured method."""
    config = sparsity.config
    if scale is None:
        scale = q.shape[3] ** -0.5
    if isinstance(config, SkipSoftmaxAttentionConfig):
        factor = config.threshold_scale_factor or 0
        return skip_softmax(q, k, v, kernel, context, factor, sparsity.query_tile, sparsity.key_tile)
    if isinstance(config, SolAttentionConfig):
        return sol(q, k, v, kernel, context, scale, config, sparsity.sol_block)
    return vsa(q, k, v, kernel, context, scale, config.vsa_sparsity, sparsity.vsa_cube)


def block_means(x: Tensor, sizes: list[int]) -> Tensor:
    """Average consecutive tokens, in blocks of these sizes, to float32 (batch, heads, blocks, channels)."""
    rows = rearrange(x, "batch heads tokens channels -> tokens (batch heads channels)").float()
    starts = starts_of(sizes, x.device)[:-1]
    means = F.embedding_bag(torch.arange(len(rows), device=x.device), rows, starts, mode="mean")
    batch, heads = x.shape[:2]
    return rearrange(means, "blocks (batch heads channels) -> batch heads blocks channels", batch=batch, heads=heads)


def for_each_query_head(x: Tensor, q: Tensor) -> Tensor:
    """Repeat each KV head of `x` for the query heads that share it."""
    return x.repeat_interleave(q.shape[1] // x.shape[1], dim=1)


def with_text(kept: Tensor, query_blocks: int, key_blocks: int, tail_blocks: int = 0) -> Tensor:
    """Surround the media's kept blocks with the rows and columns that are always computed."""
    return F.pad(kept, (key_blocks, tail_blocks, query_blocks, 0), value=True).contiguous()


def skip_softmax(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kernel: BlockKernel,
    context: AttentionContext,
    factor: float,
    query_tile: int,
    key_tile: int,
) -> SparseResult:
    """Compute every score, and drop each tile whose weights are all faint (BLASST, arXiv 2512.12087)."""
    text_queries = context.text_queries(q, k)
    text_rows = cut(text_queries, query_tile)
    text_columns = cut(context.text_length, key_tile)
    query_sizes = cut(q.shape[2] - text_queries, query_tile)
    key_sizes = cut(k.shape[2] - context.text_length, key_tile)
    rows = text_rows + query_sizes
    columns = text_columns + key_sizes
    computed = q.new_ones(*q.shape[:2], len(rows), len(columns), dtype=torch.bool)  # the kernel clears what it drops
    blocks = Blocks(rows, columns, computed, skip_below=factor / k.shape[2], exempt=len(text_columns))
    out, lse = kernel(q, k, v, blocks=blocks)
    return SparseResult(out, lse, computed[:, :, len(text_rows) :, len(text_columns) :], query_sizes, key_sizes)


def choose_exact(q_means: Tensor, k_means: Tensor, scale: float, config: SolAttentionConfig) -> Tensor:
    """Keep the blocks that score `tau` standard deviations above their row's mean, and those beside the diagonal."""
    q_means = q_means * (scale * math.log2(math.e))
    centred = k_means - k_means.mean(2, keepdim=True)
    scores = q_means @ centred.mT
    if config.thresh_type == "exact":  # the scores' own variance is the quadratic form of the keys' covariance
        variance = scores.square().mean(3, keepdim=True)
    else:
        variance = q_means.square() @ centred.square().mean(2, keepdim=True).mT
    rows = torch.arange(scores.shape[2], device=scores.device)
    columns = torch.arange(scores.shape[3], device=scores.device)
    near_diagonal = (rows[:, None] - columns).abs() <= 1
    return (scores > config.tau * (variance + 1e-6).sqrt()) | near_diagonal


def sol(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kernel: BlockKernel,
    context: AttentionContext,
    scale: float,
    config: SolAttentionConfig,
    block_size: int,
) -> SparseResult:
    """Compute the blocks that score well, and let its mean stand in for each other (SOL, arXiv 2607.24027)."""
    text_queries = context.text_queries(q, k)
    text_keys = context.text_length
    query_sizes = cut(q.shape[2] - text_queries, block_size)
    key_sizes = cut(k.shape[2] - text_keys, block_size)
    q_means = block_means(q[:, :, text_queries:], query_sizes)
    k_means = block_means(k[:, :, text_keys:], key_sizes)
    v_means = block_means(v[:, :, text_keys:], key_sizes)
    kept = choose_exact(q_means, for_each_query_head(k_means, q), scale, config)

    # The means follow the real keys, as a tail. Unless its block is exact, one stands for n keys: log n on its score.
    text_rows = cut(text_queries, block_size)
    text_columns = cut(text_keys, block_size)
    tail = cut(len(key_sizes), block_size)
    log_sizes = table_on(k.device, tuple(key_sizes)).float().log()
    tail_bias = F.pad(log_sizes.where(~kept, -math.inf), (0, 0, len(text_rows), 0), value=-math.inf)
    computed = with_text(kept, len(text_rows), len(text_columns), len(tail))
    k = torch.cat([k, k_means.to(k.dtype)], dim=2)
    v = torch.cat([v, v_means.to(v.dtype)], dim=2)
    blocks = Blocks(text_rows + query_sizes, text_columns + key_sizes + tail, computed, tail_bias)
    out, lse = kernel(q, k, v, blocks=blocks)
    return SparseResult(out, lse, kept, query_sizes, key_sizes)


@lru_cache(maxsize=8)
def find_cubes(grid: Grid, cube: Grid, device: torch.device | str = "cpu") -> tuple[Tensor, list[int]]:
    """List the tokens cube by cube, and each cube's size. Cubes at the edge are just smaller, so nothing is padded.

    The order stays on `device`, as copying it there in each layer would make the host wait.
    """
    cube_frames, cube_rows, cube_columns = cube
    cubes = []
    for frames in torch.arange(math.prod(grid)).view(grid).split(cube_frames):
        for rows in frames.split(cube_rows, dim=1):
            cubes += [tokens.flatten() for tokens in rows.split(cube_columns, dim=2)]
    return torch.cat(cubes).to(device), [len(tokens) for tokens in cubes]


def reorder(x: Tensor, text_length: int, order: Tensor) -> Tensor:
    """Put the media tokens in this order, behind the text."""
    index = torch.cat([torch.arange(text_length, device=x.device), order + text_length])
    return x.transpose(1, 2).index_select(1, index).transpose(1, 2)


def vsa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kernel: BlockKernel,
    context: AttentionContext,
    scale: float,
    dropped: float,
    cube: Grid,
) -> SparseResult:
    """Let each cube of queries attend to its best cubes of keys (video sparse attention, arXiv 2505.13389)."""
    text_queries = context.text_queries(q, k)
    text_keys = context.text_length
    if context.grid is None or q.shape[2] - text_queries != k.shape[2] - text_keys:
        raise ValueError("vsa attention needs a context with a grid, whose tokens are both the queries and the keys")
    order, sizes = find_cubes(tuple(context.grid), cube, q.device)
    q = reorder(q, text_queries, order)
    k = reorder(k, text_keys, order)
    v = reorder(v, text_keys, order)

    # The coarse stage scores whole cubes against each other.
    q_means = block_means(q[:, :, text_queries:], sizes)
    k_means = block_means(k[:, :, text_keys:], sizes)
    coarse = q_means @ for_each_query_head(k_means, q).mT * scale
    count = max(1, math.ceil(round((1 - dropped) * len(sizes), 6)))  # (1 - 0.7) x 10 is just over 3 in floats
    kept = torch.zeros_like(coarse, dtype=torch.bool).scatter_(3, coarse.topk(count, sorted=False).indices, True)

    # The fine stage attends within the kept ones.
    text_rows = cut(text_queries, math.prod(cube))
    text_columns = cut(text_keys, math.prod(cube))
    computed = with_text(kept, len(text_rows), len(text_columns))
    out, lse = kernel(q, k, v, blocks=Blocks(text_rows + sizes, text_columns + sizes, computed))
    back = order.argsort()
    out = reorder(out, text_queries, back)
    lse = reorder(lse, text_queries, back)

    if context.gates:  # a checkpoint that was trained with VSA mixes the two stages
        coarse_gate, fine_gate = context.gates
        summary = coarse.softmax(3) @ for_each_query_head(block_means(v[:, :, text_keys:], sizes), q)
        summary = reorder(per_token(summary.to(out.dtype), sizes), 0, back)
        fine = out[:, :, text_queries:]
        if fine_gate is not None:
            fine = fine_gate * fine
        out[:, :, text_queries:] = coarse_gate * summary + fine
    return SparseResult(out, lse, kept, sizes, sizes)
