"""What the step caches have in common. Each object serves one request, one denoiser and one guidance branch."""

from collections import deque
from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

State = tuple[Tensor, Tensor | None]  # the media tokens, and the text's where the blocks change them
Layer = Callable[[Tensor, Tensor | None], State]


def run_layers(layers: Sequence[Layer], state: State) -> State:
    for layer in layers:
        state = layer(*state)
    return state


class Cache:
    """It reuses nothing. TeaCache overrides `call`, and Cache-DiT `through`."""

    def call(self, step: int, embed: Callable[[], Tensor], compute: Callable[[], Tensor]) -> Tensor:
        """The denoiser's output. `embed` gives the step's time embedding."""
        return compute()

    def through(self, name: str, layers: Sequence[Layer], state: State) -> State:
        """One of the denoiser's lists of blocks."""
        return run_layers(layers, state)


def relative_change(now: Tensor, before: Tensor) -> float:
    return float((now - before).float().abs().mean() / (before.float().abs().mean() + 1e-8))


class TeaCache(Cache):
    """It skips the steps that the paper does, but continues the line through the last two outputs.

    Repeating the last one makes a second-order sampler first-order, and then loses to simply taking fewer steps.
    """

    def __init__(self, coefficients: Sequence[float], threshold: float, forced: set[int]) -> None:
        self.coefficients, self.threshold, self.forced = coefficients, threshold, forced
        self.drift = 0.0  # the output's estimated change since it was last computed
        self.embedding: Tensor | None = None
        self.computed: deque[tuple[int, Tensor]] = deque(maxlen=2)

    def extrapolate(self, step: int) -> Tensor:
        (first, before), (last, latest) = self.computed[0], self.computed[-1]
        return latest + (latest - before) * ((step - last) / max(last - first, 1))

    def call(self, step: int, embed: Callable[[], Tensor], compute: Callable[[], Tensor]) -> Tensor:
        before, self.embedding = self.embedding, embed()
        if before is not None and step not in self.forced:
            self.drift += abs(float(np.polyval(self.coefficients, relative_change(self.embedding, before))))
            if self.drift < self.threshold:
                return self.extrapolate(step)
        self.drift = 0.0
        self.computed.append((step, out := compute()))
        return out
