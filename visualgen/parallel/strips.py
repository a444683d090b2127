"""Wan's decoder on strips of the picture. Each convolution borrows its neighbours' edges, so there is no seam."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from visualgen.config.sections import share_out
from visualgen.parallel.mesh import Group, resized


class Strips:
    def __init__(self, group: Group, side: str, latents: Tensor) -> None:
        self.group, self.axis = group, -1 if side == "width" else -2
        self.sizes = share_out(latents.shape[self.axis], group.size)

    def with_edges(self, x: Tensor) -> Tensor:
        group, dim = self.group, x.ndim + self.axis
        pieces = [x.narrow(dim, 0, 0)] * group.size
        for neighbour, edge in ((group.index - 1, 0), (group.index + 1, -1)):
            if 0 <= neighbour < group.size:
                pieces[neighbour] = x.narrow(dim, edge, 1)
        edges = group.exchange(pieces, [resized(x, dim, piece.shape[dim]) for piece in pieces], dim)()
        before, after = edges.tensor_split([int(group.index > 0)], dim)
        return torch.cat([before, x, after], dim)

    def widen(self, conv: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        """A causal convolution's second input is the frames that it kept."""
        return tuple(self.with_edges(x) if isinstance(x, Tensor) else x for x in inputs)

    def crop(self, conv: nn.Module, inputs: object, out: Tensor) -> Tensor:
        before, after = self.group.index > 0, self.group.index < self.group.size - 1
        return out.narrow(self.axis, int(before), out.shape[self.axis] - before - after)

    def join(self, pixels: Tensor) -> Tensor:
        growth = pixels.shape[self.axis] // self.sizes[self.group.index]
        return self.group.gather(pixels, pixels.ndim + self.axis, [growth * size for size in self.sizes])

    @contextmanager
    def splitting(self, decoder: Any) -> Iterator[None]:
        """The middle block attends over whole frames, and costs little. Each rank runs it, then keeps its strip."""
        with ExitStack() as hooks:
            for hook in (
                decoder.mid_block.register_forward_hook(lambda _, __, x: self.group.own(x, self.axis, self.sizes)),
                decoder.register_forward_hook(lambda _, __, pixels: self.join(pixels)),
            ):
                hooks.enter_context(hook)
            for conv in (*decoder.up_blocks.modules(), decoder.conv_out):
                if isinstance(conv, nn.Conv2d | nn.Conv3d) and conv.kernel_size[self.axis] == 3:
                    hooks.enter_context(conv.register_forward_pre_hook(self.widen))
                    hooks.enter_context(conv.register_forward_hook(self.crop))
            yield
