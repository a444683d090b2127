"""Wan's decoder on one part of the picture at a time, when the whole does not fit in memory.

Nothing is blended. The middle block, which attends over whole frames, runs on all of the picture for each tile. From
there on, a tile carries a margin as wide as its convolutions can see, so its pixels are those of a whole decode.
"""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from visualgen.config.sections import share_out


def margin_of(decoder: Any) -> int:
    """Return the margin that each up block needs, in its own pixels.

    Each 3x3 convolution spoils one pixel of it. So a block spoils half at most, and its upsampling doubles the rest.
    """

    def spoiled_by(block: nn.Module) -> int:
        return sum(each.kernel_size[-1] // 2 for each in block.modules() if isinstance(each, nn.Conv2d | nn.Conv3d))

    return 2 * max(map(spoiled_by, decoder.up_blocks))


@dataclass(frozen=True)
class Tile:
    """The latents from `start` to `stop`, of the `length` that lie along `axis`: -2 for rows, -1 for columns."""

    axis: int
    start: int
    stop: int
    length: int

    def part_of(self, frames: Tensor) -> Tensor:
        """Return this tile's view of frames (T, H, W, 3)."""
        axis = self.axis - 1
        growth = frames.shape[axis] // self.length
        return frames.narrow(axis, growth * self.start, growth * (self.stop - self.start))

    def span(self, growth: int, margin: int) -> range:
        """Return the tile and its margin, where the picture is `growth` times as large as its latents."""
        start = max(growth * self.start - margin, 0)
        stop = min(growth * self.stop + margin, growth * self.length)
        return range(start, stop)

    @contextmanager
    def decoding(self, decoder: Any) -> Iterator[None]:
        """Make the decoder take whole latents, and return this tile's pixels alone."""
        margin = margin_of(decoder)

        def crop_input(kept: range, block: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
            x, *others = inputs
            return x.narrow(self.axis, kept.start, len(kept)), *others

        def crop_output(kept: range, decoder: nn.Module, inputs: object, pixels: Tensor) -> Tensor:
            return pixels.narrow(self.axis, kept.start, len(kept))

        with ExitStack() as hooks:
            first_held = 0  # where the tensor that comes into a block begins, in the whole picture
            for level, block in enumerate(decoder.up_blocks):
                wanted = self.span(2**level, margin)
                kept = range(wanted.start - first_held, wanted.stop - first_held)
                hooks.enter_context(block.register_forward_pre_hook(partial(crop_input, kept)))
                first_held = 2 * wanted.start
            own = self.span(2**level, margin=0)  # the last block does not upsample
            kept = range(own.start - wanted.start, own.stop - wanted.start)
            hooks.enter_context(decoder.register_forward_hook(partial(crop_output, kept)))
            yield


def cut_into_tiles(latents: Tensor, count: int) -> list[Tile]:
    """Cut the picture's longer side into `count` tiles, or as many as it has latents."""
    axis = -1 if latents.shape[-1] >= latents.shape[-2] else -2
    length = latents.shape[axis]
    edges = [0, *itertools.accumulate(share_out(length, min(count, length)))]
    return [Tile(axis, start, stop, length) for start, stop in itertools.pairwise(edges)]
