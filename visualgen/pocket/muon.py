"""The Muon optimizer in float32. torch's own runs in bfloat16, which is 50 times slower on most CPUs."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn

from visualgen.pocket.loop import sum_over_ranks


def orthogonalize(matrices: Tensor) -> Tensor:
    """Push every singular value of each matrix towards 1 with five Newton-Schulz steps."""
    if matrices.shape[-2] > matrices.shape[-1]:
        return orthogonalize(matrices.mT).mT
    x = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-12)
    for _ in range(5):
        gram = x @ x.mT
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
    return x


class Muon(torch.optim.Optimizer):
    """Momentum, orthogonalised and scaled to AdamW's step size, so both take the same rate."""

    def __init__(self, params: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        rank = dist.get_rank() if dist.is_initialized() else 0
        ranks = dist.get_world_size() if dist.is_initialized() else 1
        weights = [weight for weight in group["params"] if weight.grad is not None]
        updates = []
        own_by_shape: dict[torch.Size, list[Tensor]] = {}
        for index, weight in enumerate(weights):
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
            momentum.lerp_(weight.grad, 0.05)
            update = weight.grad.lerp(momentum, 0.95).flatten(1)
            # The ranks share the cost: each works out some of the updates, and adds zeros to the others.
            if index % ranks == rank:
                own_by_shape.setdefault(update.shape, []).append(update)
            else:
                update.zero_()
            updates.append(update)
        for alike in own_by_shape.values():  # together, as a GPU spends longer on a launch than on one matrix
            for update, orthogonal in zip(alike, orthogonalize(torch.stack(alike)), strict=True):
                update.copy_(orthogonal)
        sum_over_ranks(updates)
        for weight, update in zip(weights, updates, strict=True):
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.sub_(update.reshape(weight.shape), alpha=0.2 * group["lr"] * max(update.shape) ** 0.5)


def make_optimizers(model: nn.Module, lr: float, weight_decay: float) -> list[torch.optim.Optimizer]:
    """Give the hidden matrices to Muon, and gains, biases, embeddings and the output layer to AdamW.

    AdamW also takes the reasoner (the layers that read the prompt), whose job is too easy to be worth Muon's cost.
    """
    matrices: list[Tensor] = []
    others: list[Tensor] = []
    for name, weight in model.named_parameters():
        is_matrix = weight.squeeze().ndim > 1
        left_to_adamw = any(part in name for part in ("embed_tokens", "proj_out", "reasoner", "action_", "audio_"))
        if is_matrix and not left_to_adamw:
            matrices.append(weight)
        else:
            others.append(weight)
    return [Muon(matrices, lr, weight_decay), torch.optim.AdamW(others, lr, betas=(0.9, 0.99), weight_decay=0)]
