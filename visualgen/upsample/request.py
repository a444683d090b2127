"""What the decoder is asked for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Request:
    prompt: Sequence[int]
    max_tokens: int
    finished: Callable[[list[int]], bool] = lambda written: False  # asked after each token
    temperature: float = 0.0
    seed: int | Sequence[int] = 0
    source: Sequence[int] = ()  # what the answer is likely to repeat: a hint for the drafter alone
    banned: Sequence[int] = ()  # tokens that it may not write
