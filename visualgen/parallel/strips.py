"""Wan's decoder on strips of the picture. Each convolution borrows its neighbours' edges, so there is no seam."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from visualgen.config.sections import share_out
from visualgen.parallel.mesh import Group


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

    def crop(self, conv: nn.Module, inputs: object, out: Tensor) -> Tensor:
        """Take the borrowed edges off a convolution's output."""
        return out.narrow(self.axis, self.before, out.shape[self.axis] - self.before - self.after)

    def keep_own(self, block: nn.Module, inputs: object, out: Tensor) -> Tensor:
        return self.group.own(out, self.axis, self.sizes)

    def join(self, decoder: nn.Module, inputs: object, pixels: Tensor) -> Tensor:
        """Gather every rank's strip of the decoder's output into the whole picture."""
        growth = pixels.shape[self.axis] // self.sizes[self.group.index]
        return self.group.gather(pixels, pixels.ndim + self.axis, [growth * size for size in self.sizes])

    @contextmanager
    def splitting(self, decoder: Any) -> Iterator[None]:
        """Hook the decoder so that this rank computes only its strip, and yet returns the whole picture.

        The middle block attends over whole frames, and costs little. So each rank runs all of it, and then cuts.
        """
        with ExitStack() as hooks:
            hooks.enter_context(decoder.mid_block.register_forward_hook(self.keep_own))
            hooks.enter_context(decoder.register_forward_hook(self.join))
            for conv in (*decoder.up_blocks.modules(), decoder.conv_out):
                if isinstance(conv, nn.Conv2d | nn.Conv3d) and conv.kernel_size[self.axis] == 3:
                    hooks.enter_context(conv.register_forward_pre_hook(self.widen))
                    hooks.enter_context(conv.register_forward_hook(self.crop))
            yield
