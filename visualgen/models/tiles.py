"""Wan's decoder on parts of the picture: on *tiles* in turn when memory is short, or on one *strip* for each rank.

Nothing is blended, so the pixels are those of a whole decode. The middle block attends over whole frames, and always
runs on all of the picture. From there on, a tile carries a margin as wide as its convolutions can see, and a strip
borrows its neighbours' edges before each convolution.
"""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from visualgen.config.sections import share_out
from visualgen.parallel.mesh import Group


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


class Strips:
    """Cuts a picture along its `side`, "width" or "height", into one strip for each rank of the group."""

    def __init__(self, group: Group, side: str, latents: Tensor) -> None:
        self.group = group
        self.axis = -1 if side == "width" else -2
        self.sizes = share_out(latents.shape[self.axis], group.size)
        # The pixels borrowed on each side. There is nobody to borrow from at the picture's own edges.
        self.before = 1 if group.index > 0 else 0
        self.after = 1 if group.index < group.size - 1 else 0

    def with_edges(self, x: Tensor) -> Tensor:
        """Swap edges with both neighbours, and return `x` with theirs attached."""
        group = self.group
        dim = x.ndim + self.axis
        pieces = [x.narrow(dim, 0, 0)] * group.size  # the other ranks get nothing
        if self.before:
            pieces[group.index - 1] = x.narrow(dim, 0, 1)
        if self.after:
            pieces[group.index + 1] = x.narrow(dim, -1, 1)
        wait = group.exchange(pieces, [piece.shape for piece in pieces], dim)
        before, after = wait().split([self.before, self.after], dim)
        return torch.cat([before, x, after], dim)

    def widen(self, conv: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        """Attach the neighbours' edges to a convolution's input, and to the earlier frames that a causal one kept."""
        return tuple(self.with_edges(x) if isinstance(x, Tensor) else x for x in inputs)

    def crop(self, conv: nn.Module, inputs: tuple[Any, ...], out: Tensor) -> Tensor:
        """Take the borrowed edges off a convolution's output. One that doubles the picture has doubled them too."""
        growth = out.shape[self.axis] // inputs[0].shape[self.axis]
        return out.narrow(self.axis, growth * self.before, out.shape[self.axis] - growth * (self.before + self.after))

    def keep_own(self, block: nn.Module, inputs: object, out: Tensor) -> Tensor:
        return self.group.own(out, self.axis, self.sizes)

    def join(self, decoder: nn.Module, inputs: object, pixels: Tensor) -> Tensor:
        """Gather every rank's strip of the decoder's output into the whole picture."""
        growth = pixels.shape[self.axis] // self.sizes[self.group.index]
        return self.group.gather(pixels, pixels.ndim + self.axis, [growth * size for size in self.sizes])

    @contextmanager
    def splitting(self, decoder: Any) -> Iterator[None]:
        """Hook the decoder so that this rank computes only its strip, and yet returns the whole picture."""
        with ExitStack() as hooks:
            hooks.enter_context(decoder.mid_block.register_forward_hook(self.keep_own))
            hooks.enter_context(decoder.register_forward_hook(self.join))
            for conv in (*decoder.up_blocks.modules(), decoder.conv_out):
                if isinstance(conv, nn.Conv2d | nn.Conv3d) and conv.kernel_size[self.axis] == 3:
                    hooks.enter_context(conv.register_forward_pre_hook(self.widen))
                    hooks.enter_context(conv.register_forward_hook(self.crop))
            yield
