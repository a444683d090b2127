"""Lets a block call whichever attention is in force, without holding it. A compiled block then never sees it change."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

# q, k and v in SDPA's layout, a mask, and what the family adds: Cosmos3's text keys and values, or VSA's gates.
Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None, list[Tensor]], Tensor]

_in_force: ContextVar[Attend] = ContextVar("attention")


@contextmanager
def routed_to(attend: Attend) -> Iterator[None]:
    token = _in_force.set(attend)
    try:
        yield
    finally:
        _in_force.reset(token)


def routed(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, extras: list[Tensor]) -> Tensor:
    return _in_force.get()(q, k, v, mask, extras)


@torch.library.custom_op("visualgen::attention", mutates_args=())
def routed_in_graph(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, extras: list[Tensor]) -> Tensor:
    """`routed`, as one node of a compiled graph. Such a node must keep the strides that it promised."""
    return routed(q, k, v, mask, extras).transpose(1, 2).contiguous().transpose(1, 2)


@routed_in_graph.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *others: object) -> Tensor:
    return q.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[3]).transpose(1, 2)
