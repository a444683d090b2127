"""TeaCache (arXiv 2411.19108): while the time embedding changes little, so does the output, and a call is skipped."""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from visualgen.optimize.cache import Cache


def relative_change(now: Tensor, before: Tensor) -> float:
    return float((now - before).float().abs().mean() / (before.float().abs().mean() + 1e-8))


class TeaCache(Cache):
    def __init__(self, coefficients: Sequence[float], threshold: float, forced: set[int]) -> None:
        self.coefficients, self.threshold, self.forced = coefficients, threshold, forced
        self.drift = 0.0  # the output's estimated change since it was last computed
        self.embedding: Tensor | None = None
        self.residual: Tensor | None = None

    def call(self, step: int, latents: Tensor, embed: Callable[[], Tensor], compute: Callable[[], Tensor]) -> Tensor:
        before, self.embedding = self.embedding, embed()
        if before is not None and self.residual is not None and step not in self.forced:
            self.drift += abs(np.polyval(self.coefficients, relative_change(self.embedding, before)))
            if self.drift < self.threshold:
                return latents[:, : self.residual.shape[1]] + self.residual
        out = compute()
        self.drift, self.residual = 0.0, out - latents[:, : out.shape[1]]  # Wan appends its image's channels
        return out
