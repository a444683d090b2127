"""What a block does around its projections when ranks share its weights, or start Ulysses' swap early."""

from typing import Any

import torch
from torch import Tensor

from visualgen.config.sections import share_out
from visualgen.parallel.mesh import Group
from visualgen.parallel.sequence import Sequence


class Whole:
    """One rank has all the weights."""

    def before(self, x: Tensor) -> Tensor:
        """The input of a layer whose outputs are shared out."""
        return x

    def after(self, x: Tensor) -> Tensor:
        """The output of a layer whose inputs are."""
        return x

    def send(self, x: Tensor) -> Any:
        """q, k or v, as soon as it exists."""
        return x


WHOLE = Whole()


class Replicated(Whole):
    """Between the split layers, every rank holds the same activations."""

    def __init__(self, tp: Group) -> None:
        self.tp = tp

    @torch.compiler.disable
    def after(self, x: Tensor) -> Tensor:
        return self.tp.sum(x)


class SendingEarly(Replicated):
    """async_ulysses: q, k and v each leave while the next is computed. That ends a compiled graph three more times."""

    def __init__(self, tp: Group, sequence: Sequence) -> None:
        super().__init__(tp)
        self.sequence = sequence

    @torch.compiler.disable
    def send(self, x: Tensor) -> Any:
        return self.sequence.to_heads(x)


class TokenSharded(Whole):
    """Between the split layers, each rank holds a share of the tokens, and of the norms' work and memory."""

    def __init__(self, tp: Group, tokens: int) -> None:
        self.tp, self.sizes = tp, share_out(tokens, tp.size)

    def own(self, x: Tensor) -> Tensor:
        return self.tp.own(x, 1, self.sizes)

    @torch.compiler.disable
    def before(self, x: Tensor) -> Tensor:
        return self.tp.gather(x, 1, self.sizes)

    @torch.compiler.disable
    def after(self, x: Tensor) -> Tensor:
        return self.tp.stack_own(x, 1, self.sizes).sum(0)
