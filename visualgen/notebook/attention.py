"""What a model really hands to attention."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from PIL import Image

from visualgen.errors import ConfigError
from visualgen.media.compare import sheet
from visualgen.request.params import VisualGenParams

if TYPE_CHECKING:
    from torch import Tensor

    from visualgen.engine import VisualGen
    from visualgen.models.pipeline import Pipeline


class AttentionCall(NamedTuple):
    """Each is (batch, heads, tokens, channels)."""

    q: "Tensor"
    k: "Tensor"
    v: "Tensor"


def pipeline_of(engine: "VisualGen") -> "Pipeline":
    from visualgen.engine.runner import Runner

    if not isinstance(runner := engine._running(), Runner):
        raise ConfigError("a model on several ranks is in other processes, and cannot be watched from this one")
    return runner.pipeline


def record_attention(engine: "VisualGen", prompt: str, params: VisualGenParams) -> list[AttentionCall]:
    """(q, k, v) of each layer in each step, as float32 on the CPU. Only the first KV head and its queries are kept."""
    pipeline = pipeline_of(engine)
    attention = pipeline.attention
    calls = []

    def record(q: "Tensor", k: "Tensor", v: "Tensor", **options: Any) -> "Tensor":
        first_head = (x[:, : x.shape[1] // k.shape[1]] for x in (q, k, v))
        calls.append(AttentionCall(*(x.float().cpu() for x in first_head)))
        return attention(q, k, v, **options)

    pipeline.attention = record
    try:
        engine.generate(prompt, params)
    finally:
        pipeline.attention = attention
    return calls


if TYPE_CHECKING:
    from visualgen.engine import VisualGen

Query = tuple[int, int, int]  # a token's latent frame, row and column
MAGENTA = (255, 0, 255)


class Recording(NamedTuple):
    output: Any  # what `generate` returned
    kept: np.ndarray  # (call, head, frame, row, column): True where the query attended to that token exactly


def use_small_blocks(engine: "VisualGen") -> None:
    """Switch to blocks of 32 tokens. A pocket clip has 480, which the real 64 or 128 would cut into very few."""
    from visualgen.attention.sparse import Sizes

    pipeline = pipeline_of(engine)
    sizes = Sizes(cube=(2, 4, 4), block=32, tile=(32, 32))
    pipeline.sparsity = {name: each and replace(each, sizes=sizes) for name, each in pipeline.sparsity.items()}


def block_of_each_token(sizes: Any, order: np.ndarray, grid: tuple[int, ...]) -> np.ndarray:
    """A grid of block numbers, for blocks of these sizes that take the tokens in this order."""
    return np.repeat(np.arange(len(sizes)), sizes)[order.argsort()].reshape(grid)


def record_kept(engine: "VisualGen", prompt: str, params: VisualGenParams, query: Query) -> Recording:
    """Generate, and note in each call of sparse attention which tokens the one at `query` attended to."""
    from visualgen.attention.sparse import find_cubes

    pipeline = pipeline_of(engine)
    calls = []

    def note(context: Any, result: Any) -> None:
        if not all(0 <= place < size for place, size in zip(query, context.grid, strict=True)):
            raise ValueError(f"the query {query} is outside the {tuple(context.grid)} frames, rows and columns")
        sparsity = pipeline.sparsity["transformer"]
        order = np.arange(np.prod(context.grid))
        if sparsity and sparsity.config.algorithm == "vsa":
            order = find_cubes(context.grid, sparsity.sizes.cube)[0].numpy()
        query_block = block_of_each_token(result.query_sizes, order, context.grid)[tuple(query)]
        key_blocks = block_of_each_token(result.key_sizes, order, context.grid)
        calls.append(result.kept[0, :, query_block].cpu().numpy()[:, key_blocks])

    pipeline.watch = note
    try:
        output: Any = engine.generate(prompt, params)
    finally:
        pipeline.watch = None
    if calls:
        return Recording(output, np.stack(calls))
    request = output.receipt["request"]  # every call was dense, as with a threshold of 0
    grid = pipeline.checkpoint.token_grid(request["num_frames"], request["height"], request["width"])
    return Recording(output, np.ones((1, 1, *grid), dtype=bool))


def dim_skipped(clip: Any, kept: np.ndarray, query: Query) -> list[np.ndarray]:
    """One picture for each latent frame of `kept`: dark where a token was skipped, with the query in magenta."""
    frames = np.asarray(clip)[np.linspace(0, len(clip) - 1, len(kept)).round().astype(int)]
    side = frames.shape[1] // kept.shape[1]
    bright = kept.repeat(side, 1).repeat(side, 2)[..., None]
    frames = np.where(bright, frames, frames // 4)
    time, row, column = query
    frames[time, row * side : (row + 1) * side, column * side : (column + 1) * side] = MAGENTA
    return list(frames)


def typical_head(kept: np.ndarray) -> np.ndarray:
    """Of all calls and heads, the (frame, row, column) mask whose share of kept tokens is nearest to the average."""
    heads = kept.reshape(-1, *kept.shape[2:])
    shares = heads.mean(axis=(1, 2, 3))
    return heads[np.abs(shares - shares.mean()).argmin()]


def show_kept(recordings: Mapping[str, Recording], query: Query) -> Image.Image:
    """A column for each recording and a row for each latent frame, bright where a typical head attended."""
    columns = [dim_skipped(each.output.video[0], typical_head(each.kept), query) for each in recordings.values()]
    rows = {f"latent\nframe {number}": row for number, row in enumerate(zip(*columns, strict=True))}
    return sheet(rows, list(recordings))
