"""What a sparse method needs to know about a call, beyond its tensors."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from torch import Tensor

from visualgen.hints import quote, suggest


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
