"""What a sparse method needs to know about a call, beyond its tensors."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from visualgen.config.attention import (
    SkipSoftmaxAttentionConfig,
    SolAttentionConfig,
    SparseConfig,
    VideoSparseAttentionConfig,
)
from visualgen.errors import quote, suggest
from visualgen.kernels.inputs import Blocks, cut, per_token, starts_of, table_on


@dataclass(frozen=True)
class Context:
    timestep: float | None = None  # from 1 down to 0
    layer: int | None = None
    grid: tuple[int, int, int] | None = None  # frames, rows and columns of the media tokens
    text_length: int = 0  # leading keys that are text; so are the leading queries, if there are as many as keys
    gates: tuple[Tensor, Tensor | None] | None = None  # VSA's, for its coarse and its fine stage, shaped as the result

    def text_queries(self, q: Tensor, k: Tensor) -> int:
        return self.text_length if q.shape[2] == k.shape[2] else 0


def read_context(given: Mapping[str, Any] | None, k: Tensor) -> Context:
    names = [field.name for field in fields(Context)]
    for name in given or {}:
        if name not in names:
            raise ValueError(f"context has no key {quote(name)}; it takes {', '.join(names)}{suggest(name, names)}")
    context = Context(**given or {})
    if context.timestep is not None and not 0 <= context.timestep <= 1:
        raise ValueError(f"context: timestep runs from 1 down to 0 (got {context.timestep})")
    if not 0 <= context.text_length < k.shape[2]:
        raise ValueError(f"context: text_length must leave some of the {k.shape[2]} keys (got {context.text_length})")
    media = k.shape[2] - context.text_length
    if context.grid is not None and (len(context.grid), math.prod(context.grid)) != (3, media):
        raise ValueError(f"context: grid must be frames, rows and columns of {media} tokens (got {context.grid})")
    return context


InBlocks = Callable[[Tensor, Tensor, Tensor, Blocks], tuple[Tensor, Tensor]]  # to the result and its log-sum-exp


class Sizes(NamedTuple):
    """Upstream's, by default."""

    cube: tuple[int, int, int] = (4, 4, 4)  # VSA
    block: int = 64  # SOL
    tile: tuple[int, int] = (128, 128)  # skip_softmax: queries and keys


class Sparse(NamedTuple):
    out: Tensor
    lse: Tensor
    kept: Tensor  # boolean (batch, heads, query blocks, key blocks), of the media tokens alone
    query_sizes: list[int]
    key_sizes: list[int]

    def kept_pairs(self) -> Tensor:
        """How many pairs of a query and a key that makes."""
        rows = table_on(self.kept.device, tuple(self.query_sizes))
        columns = table_on(self.kept.device, tuple(self.key_sizes))
        return (self.kept.sum((0, 1)) * rows[:, None] * columns).sum()


def block_means(x: Tensor, sizes: list[int]) -> Tensor:
    """Float32 (batch, heads, blocks, channels), of consecutive tokens."""
    rows, starts = x.permute(2, 0, 1, 3).flatten(1).float(), starts_of(sizes, x.device)[:-1]
    means = F.embedding_bag(torch.arange(len(rows), device=x.device), rows, starts, mode="mean")
    return means.unflatten(1, (*x.shape[:2], -1)).permute(1, 2, 0, 3)


def for_each_query_head(x: Tensor, q: Tensor) -> Tensor:
    return x.repeat_interleave(q.shape[1] // x.shape[1], dim=1)


def with_text(kept: Tensor, query_blocks: int, key_blocks: int, tail_blocks: int = 0) -> Tensor:
    """`kept`, inside rows and columns that are always computed."""
    return F.pad(kept, (key_blocks, tail_blocks, query_blocks, 0), value=True).contiguous()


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


def choose_exact(q_means: Tensor, k_means: Tensor, scale: float, config: SolAttentionConfig) -> Tensor:
    """The pairs that score `tau` standard deviations above their row's mean, and the diagonal with its neighbours."""
    q_means = q_means * (scale * math.log2(math.e))
    centred = k_means - k_means.mean(2, keepdim=True)
    scores = q_means @ centred.mT
    if config.thresh_type == "exact":  # the scores' own variance is the quadratic form of the keys' covariance
        variance = scores.square().mean(3, keepdim=True)
    else:
        variance = q_means.square() @ centred.square().mean(2, keepdim=True).mT
    rows, columns = (torch.arange(count, device=scores.device) for count in scores.shape[2:])
    return (scores > config.tau * (variance + 1e-6).sqrt()) | ((rows[:, None] - columns).abs() <= 1)


def sol(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    run: InBlocks,
    scale: float,
    context: Context,
    config: SolAttentionConfig,
    size: int,
) -> Sparse:
    text_queries, text_keys = context.text_queries(q, k), context.text_length
    query_sizes, key_sizes = cut(q.shape[2] - text_queries, size), cut(k.shape[2] - text_keys, size)
    k_means, v_means = (block_means(x[:, :, text_keys:], key_sizes) for x in (k, v))
    q_means = block_means(q[:, :, text_queries:], query_sizes)
    kept = choose_exact(q_means, for_each_query_head(k_means, q), scale, config)

    # The means follow the real keys. Unless its block is exact, one stands for n keys: log n on its score.
    rows, columns, tail = cut(text_queries, size), cut(text_keys, size), cut(len(key_sizes), size)
    log_sizes = table_on(k.device, tuple(key_sizes)).float().log()
    bias = F.pad(log_sizes.where(~kept, -math.inf), (0, 0, len(rows), 0), value=-math.inf)
    computed = with_text(kept, len(rows), len(columns), len(tail))
    k, v = (torch.cat([x, means.to(x.dtype)], dim=2) for x, means in ((k, k_means), (v, v_means)))
    out, lse = run(q, k, v, Blocks(rows + query_sizes, columns + key_sizes + tail, computed, bias))
    return Sparse(out, lse, kept, query_sizes, key_sizes)


Grid = tuple[int, int, int]


@lru_cache(maxsize=8)
def find_cubes(grid: Grid, cube: Grid, device: torch.device | str = "cpu") -> tuple[Tensor, list[int]]:
    """The tokens, cube by cube, and each cube's size. Cubes at the edge are just smaller, so nothing is padded.

    The order stays on `device`, as copying it there in each layer would make the host wait.
    """
    tokens = torch.arange(math.prod(grid)).view(grid)
    cubes = [
        each.flatten()
        for frames in tokens.split(cube[0])
        for rows in frames.split(cube[1], dim=1)
        for each in rows.split(cube[2], dim=2)
    ]
    return torch.cat(cubes).to(device), [len(each) for each in cubes]


def reorder(x: Tensor, text: int, order: Tensor) -> Tensor:
    index = torch.cat([torch.arange(text, device=x.device), order + text])
    return x.transpose(1, 2).index_select(1, index).transpose(1, 2)


def vsa(
    q: Tensor, k: Tensor, v: Tensor, run: InBlocks, scale: float, context: Context, sparsity: float, cube: Grid
) -> Sparse:
    text_queries, text_keys = context.text_queries(q, k), context.text_length
    if context.grid is None or q.shape[2] - text_queries != k.shape[2] - text_keys:
        raise ValueError("vsa attention needs a context with a grid, whose tokens are both the queries and the keys")
    order, sizes = find_cubes(tuple(context.grid), cube, q.device)
    q, k, v = reorder(q, text_queries, order), reorder(k, text_keys, order), reorder(v, text_keys, order)

    q_means, k_means = block_means(q[:, :, text_queries:], sizes), block_means(k[:, :, text_keys:], sizes)
    coarse = q_means @ for_each_query_head(k_means, q).mT * scale
    count = max(1, math.ceil(round((1 - sparsity) * len(sizes), 6)))  # (1 - 0.7) x 10 is just over 3 in floats
    kept = torch.zeros_like(coarse, dtype=torch.bool).scatter_(3, coarse.topk(count, sorted=False).indices, True)

    rows, columns = (cut(text, math.prod(cube)) for text in (text_queries, text_keys))
    out, lse = run(q, k, v, Blocks(rows + sizes, columns + sizes, with_text(kept, len(rows), len(columns))))
    back = order.argsort()
    out, lse = reorder(out, text_queries, back), reorder(lse, text_queries, back)
    if context.gates:
        coarse_gate, fine_gate = context.gates
        summary = coarse.softmax(3) @ for_each_query_head(block_means(v[:, :, text_keys:], sizes), q)
        fine = out[:, :, text_queries:]
        summary = reorder(per_token(summary.to(out.dtype), sizes), 0, back)
        out[:, :, text_queries:] = coarse_gate * summary + (fine if fine_gate is None else fine_gate * fine)
    return Sparse(out, lse, kept, sizes, sizes)


@dataclass
class Tally:
    """Pairs of a media query and a media key, over one request. Dense calls count too."""

    pairs: int = 0
    skipped: Tensor | int = 0  # stays on the device, so that no call waits for it
    watch: Callable[[Context, Sparse], object] | None = None


@dataclass(frozen=True)
class Sparsity:
    config: SparseConfig  # for skip_softmax, with the checkpoint's calibration filled in
    in_blocks: Callable[..., Any]  # a kernel that takes `blocks`
    sizes: Sizes = field(default_factory=Sizes)
    dense_layers: frozenset[int] = frozenset()

    def applies(self, context: Context, masked: bool) -> bool:
        config = self.config
        if isinstance(config, VideoSparseAttentionConfig):
            if masked:
                raise ValueError("vsa attention takes no mask and cannot be causal, as it reorders the tokens")
            return True
        cutoff = config.disabled_until_timestep
        if cutoff == 0 or (cutoff and context.timestep is not None and context.timestep >= cutoff):
            return False
        if isinstance(config, SolAttentionConfig):  # a block's mean would let its masked keys back in
            return not masked and context.layer not in (config.dense_layers or ())
        return (config.threshold_scale_factor or 0) > 0 and context.layer not in self.dense_layers

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, dense: Callable[..., Any], context: Context, tally: Tally, **options: Any
    ) -> Any:
        """With the options of `dense`, which answers wherever the method does not apply."""
        queries, keys = q.shape[2] - context.text_queries(q, k), k.shape[2] - context.text_length
        pairs = q.shape[0] * q.shape[1] * queries * keys
        tally.pairs += pairs
        if not (
            pairs and self.applies(context, options.get("attn_mask") is not None or bool(options.get("is_causal")))
        ):
            return dense(q, k, v, **options)

        def run(q: Tensor, k: Tensor, v: Tensor, blocks: Blocks) -> tuple[Tensor, Tensor]:
            return self.in_blocks(q, k, v, **options | {"return_lse": True, "blocks": blocks})

        config, scale = self.config, q.shape[3] ** -0.5 if options.get("scale") is None else options["scale"]
        if isinstance(config, SkipSoftmaxAttentionConfig):
            result = skip_softmax(q, k, v, run, context, config.threshold_scale_factor or 0, self.sizes.tile)
        elif isinstance(config, SolAttentionConfig):
            result = sol(q, k, v, run, scale, context, config, self.sizes.block)
        else:
            result = vsa(q, k, v, run, scale, context, config.vsa_sparsity, self.sizes.cube)
        tally.skipped += pairs - result.kept_pairs()
        if tally.watch:
            tally.watch(context, result)
        return (result.out, result.lse) if options.get("return_lse") else result.out
