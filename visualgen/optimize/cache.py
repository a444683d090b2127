"""What the step caches have in common. Each object serves one request, one denoiser and one guidance branch."""

from collections.abc import Callable, Sequence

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
