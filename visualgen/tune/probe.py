"""Each recipe's error in each layer and step, on the activations of one dense run."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from visualgen.attention.select import Attention
from visualgen.kernels.dense import dense_attention
from visualgen.kernels.measure import find_error

RUNS, RUN_LENGTH = 8, 64


def some_queries(q: Tensor) -> Tensor:
    """Evenly spread runs of neighbours, so that queries which share a scale stay together."""
    runs = q.split(RUN_LENGTH, dim=2)
    return torch.cat(runs[:: -(-len(runs) // RUNS)], dim=2)


class Probe:
    """Stands in for attention. It answers densely, so no recipe's error feeds into the next layer's."""

    def __init__(self, kernels: Mapping[str, Attention], layers: int) -> None:
        self.kernels, self.layers = kernels, layers
        self.errors: dict[str, list[list[float]]] = {label: [] for label in kernels}  # relative L1 by step, then layer
        self.calls = 0

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        if self.calls < self.layers:  # with guidance a second pass follows, on the negative prompt
            few = some_queries(q)
            # With the log-sum-exp it goes tile by tile. On a GPU, float32 SDPA would store every score.
            wanted, _ = dense_attention(few.float(), k.float(), v.float(), return_lse=True, **options)
            for label, kernel in self.kernels.items():
                if self.calls == 0:
                    self.errors[label].append([])
                self.errors[label][-1].append(find_error(kernel(few, k, v, **options), wanted).relative_l1)
        self.calls += 1
        return dense_attention(q, k, v, **options)

    def end_step(self, step: object) -> None:
        self.calls = 0
