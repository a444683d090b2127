"""Ranks that work on one axis together. Their pieces may differ in size, and every byte that leaves is counted."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Pending = Callable[[], Tensor]  # waits, and gives the result


def resized(x: Tensor, dim: int, size: int) -> list[int]:
    return [size if axis == dim else old for axis, old in enumerate(x.shape)]


@dataclass(frozen=True)
class Group:
    name: str = ""
    index: int = 0  # this rank's place in it
    size: int = 1
    handle: Any = None
    sent: Counter[str] = field(default_factory=Counter)  # bytes, by the group's name; a mesh's groups share one

    def exchange(self, pieces: Sequence[Tensor], shapes: Sequence[Sequence[int]], dim: int) -> Pending:
        """Start to send each rank its piece, and to receive one of each of `shapes`, which are joined along `dim`."""
        going, coming = [piece.numel() for piece in pieces], [math.prod(shape) for shape in shapes]
        source, target = pieces[0].new_empty(sum(going)), pieces[0].new_empty(sum(coming))
        for room, piece in zip(source.split(going), pieces, strict=True):
            room.view(piece.shape).copy_(piece)
        self.sent[self.name] += (sum(going) - going[self.index]) * source.itemsize
        work = dist.all_to_all_single(target, source, coming, going, group=self.handle, async_op=True)

        def wait() -> Tensor:
            work.wait()
            return torch.cat([flat.view(shape) for flat, shape in zip(target.split(coming), shapes, strict=True)], dim)

        return wait

    def swap(self, x: Tensor, cut: int, cut_sizes: Sequence[int], join: int, join_sizes: Sequence[int]) -> Pending:
        """From holding all of axis `cut` and a share of `join`, to the other way round."""
        pieces = x.split(list(cut_sizes), cut)
        return self.exchange(pieces, [resized(pieces[self.index], join, size) for size in join_sizes], join)

    def gather(self, x: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
        if self.size == 1:
            return x
        return self.exchange([x] * self.size, [resized(x, dim, size) for size in sizes], dim)()

    def own(self, x: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
        return x.narrow(dim, sum(sizes[: self.index]), sizes[self.index])

    def stack_own(self, x: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
        """Every rank's version of this rank's share, along a new first axis."""
        return self.swap(x[None], dim + 1, sizes, 0, [1] * self.size)()

    def sum(self, x: Tensor) -> Tensor:
        if self.size > 1:
            self.sent[self.name] += 2 * (self.size - 1) * x.nbytes // self.size  # as a ring does it
            dist.all_reduce(x := x.contiguous(), group=self.handle)
        return x

    def pass_on(self, x: Tensor, coming: Sequence[int]) -> Pending:
        """Start to send `x` to the next rank, and to receive a tensor of this shape from the one before."""
        source, target = x.contiguous(), x.new_empty(coming)
        self.sent[self.name] += source.nbytes
        works = dist.batch_isend_irecv(
            [
                dist.P2POp(dist.isend, source, group=self.handle, group_peer=(self.index + 1) % self.size),
                dist.P2POp(dist.irecv, target, group=self.handle, group_peer=(self.index - 1) % self.size),
            ]
        )

        def wait() -> Tensor:
            for work in works:
                work.wait()
            return target

        return wait
