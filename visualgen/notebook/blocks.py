"""Which blocks a sparse method keeps, drawn over the frames."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from visualgen.notebook.activations import pipeline_of
from visualgen.request.params import VisualGenParams

if TYPE_CHECKING:
    from visualgen.engine import VisualGen


def use_small_blocks(engine: "VisualGen") -> None:
    """Blocks of 32 tokens. A pocket clip has 480, which the real 64 or 128 would cut into very few."""
    from visualgen.attention.sparse.layout import Sizes

    pipeline, sizes = pipeline_of(engine), Sizes(cube=(2, 4, 4), block=32, tile=(32, 32))
    pipeline.sparsity = {name: each and replace(each, sizes=sizes) for name, each in pipeline.sparsity.items()}


def record_kept(
    engine: "VisualGen", prompt: str, params: VisualGenParams, query: tuple[int, int, int]
) -> tuple[Any, np.ndarray]:
    """The output, and the tokens that the one at (frame, row, column) attended to exactly: (call, head, T, H, W)."""
    from visualgen.attention.sparse.vsa import find_cubes

    pipeline, calls = pipeline_of(engine), []

    def note(context: Any, result: Any) -> None:
        order, sparsity = np.arange(np.prod(context.grid)), pipeline.sparsity["transformer"]
        if sparsity and sparsity.config.algorithm == "vsa":
            order = find_cubes(context.grid, sparsity.sizes.cube)[0].numpy()
        rows, columns = (
            np.repeat(np.arange(len(sizes)), sizes)[order.argsort()].reshape(context.grid)
            for sizes in (result.query_sizes, result.key_sizes)
        )
        calls.append(result.kept[0, :, rows[query]].cpu().numpy()[:, columns])

    pipeline.watch = note
    try:
        return engine.generate(prompt, params), np.stack(calls)
    finally:
        pipeline.watch = None


def dim_skipped(clip: Any, kept: np.ndarray, query: tuple[int, int, int]) -> list[np.ndarray]:
    """One frame for each of the (T, H, W) tokens' own, dark where it was skipped, with the query in magenta."""
    frames = np.asarray(clip)[np.linspace(0, len(clip) - 1, len(kept)).round().astype(int)]
    side, (time, row, column) = frames.shape[1] // kept.shape[1], query
    frames = np.where(kept.repeat(side, 1).repeat(side, 2)[..., None], frames, frames // 4)
    frames[time, row * side : (row + 1) * side, column * side : (column + 1) * side] = 255, 0, 255
    return list(frames)
