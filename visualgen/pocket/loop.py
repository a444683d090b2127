"""The loop that every training stage shares: seeded step by step, so a resumed run is the same run.

Under torchrun, each process draws a batch of its own and their gradients are averaged.
"""

import os
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader

from visualgen.errors import VisualGenError

SAVE_EVERY = 100


@dataclass
class Stage:
    """One training run, whose state lives in `work/<name>.pt`."""

    name: str
    work: Path
    steps: int
    seed: int = 0
    compile: bool = False
    bfloat16: bool = False  # for the matrix products
    device: str = "cpu"
    losses: dict[str, list[Tensor]] = field(default_factory=dict)  # by name, since the last save
    rank: int = field(default_factory=lambda: dist.get_rank() if dist.is_initialized() else 0)

    @property
    def path(self) -> Path:
        return self.work / f"{self.name}.pt"

    def steps_left(self) -> range:
        done = torch.load(self.path, "cpu", mmap=True)["step"] if self.path.exists() else 0
        return range(done + 1, self.steps + 1)

    def ahead(self, draw: Callable[[Any], Any], numbers: Sequence[int]) -> Iterator[Any]:
        """Map `draw` over `numbers`, in order. Beside a GPU, the idle cores draw ahead."""
        workers = 0 if self.device == "cpu" else max(len(os.sched_getaffinity(0)) - 2, 1)
        if workers:
            torch.multiprocessing.set_sharing_strategy("file_system")  # the default opens a connection for each tensor
        dataset: Any = numbers
        method = "fork" if workers else None  # the workers share what `draw` reads, and need no copy
        return iter(DataLoader(dataset, None, collate_fn=draw, num_workers=workers, multiprocessing_context=method))

    def stream(self, step: int) -> np.random.Generator:
        """Seed torch for this step, and return the step's own numpy generator. All ranks share step 0."""
        rank = self.rank if step else 0
        rng = np.random.default_rng([zlib.crc32(self.name.encode()), self.seed, step, rank])
        torch.manual_seed(int(rng.integers(2**62)))
        return rng

    def run(self, model: nn.Module, *extras: Any) -> Iterator[tuple[int, np.random.Generator]]:
        """Yield the steps that are left. `model` and `extras` (optimizers, say) are saved and restored."""
        parts = (model, *extras)
        steps = self.steps_left()
        self.work.mkdir(parents=True, exist_ok=True)
        if self.path.exists():
            for part, state in zip(parts, torch.load(self.path, "cpu")["states"], strict=True):
                part.load_state_dict(state)
            if self.rank == 0:
                print(f"{self.name} resumes from {self.path}, with {len(steps)} steps left", flush=True)
        started = time.monotonic()
        for step in steps:
            yield step, self.stream(step)
            if self.rank == 0 and (step % SAVE_EVERY == 0 or step == self.steps):
                if not all(weight.isfinite().all() for weight in model.parameters()):  # only here, as it stalls a GPU
                    raise VisualGenError(f"{self.name} diverged before step {step}: the last save is left as it was")
                partial = self.path.with_suffix(".partial")
                torch.save({"step": step, "states": [part.state_dict() for part in parts]}, partial)
                partial.replace(self.path)
                elapsed = time.monotonic() - started
                losses = "  ".join(
                    f"{name} {torch.stack(self.losses[name]).mean():.5f}" for name in sorted(self.losses)
                )
                print(f"{self.name} {step}/{self.steps}  {losses}  {elapsed:.0f} s", flush=True)
                self.losses.clear()

    def note(self, name: str, loss: Tensor) -> None:
        """Keep a loss, whose mean is printed with the next save."""
        self.losses.setdefault(name, []).append(loss.detach())

    def rate(self, step: int, *, cooldown: float, floor: float = 0.0) -> float:
        """Return the share of the full learning rate: warm up, hold, then fall over the last `cooldown` of the run."""
        left = (self.steps - step + 1) / (cooldown * self.steps)
        return min(step / 50, 1.0, floor + (1 - floor) * left)

    def descend(self, loss: Tensor, optimizers: Sequence[torch.optim.Optimizer], rate: float) -> None:
        """Take one step down the gradient of `loss`."""
        self.note("loss", loss)
        loss.backward()
        self.update(optimizers, rate)

    def update(self, optimizers: Sequence[torch.optim.Optimizer], rate: float) -> None:
        """Follow the weights' gradients, averaged over the ranks and clipped, at this share of the learning rate."""
        weights = [weight for optimizer in optimizers for weight in optimizer.param_groups[0]["params"]]
        if dist.is_initialized():
            sum_over_ranks([weight.grad.div_(dist.get_world_size()) for weight in weights if weight.grad is not None])
        nn.utils.clip_grad_norm_(weights, 1.0)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * rate
            with torch.autocast(self.device, torch.bfloat16, enabled=self.bfloat16):  # for Muon's products
                optimizer.step()
            optimizer.zero_grad()


def sum_over_ranks(tensors: list[Tensor]) -> None:
    """Replace each tensor with its sum over the ranks, all in one exchange."""
    if not dist.is_initialized():
        return
    flat = torch.cat([tensor.flatten() for tensor in tensors])
    dist.all_reduce(flat)
    for tensor, part in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(part.view(tensor.shape))


def load_stage(model: nn.Module, work: Path, name: str) -> None:
    """Fill `model` with the weights that an earlier stage saved."""
    path = work / f"{name}.pt"
    if not path.exists():
        raise VisualGenError(f"{path} is missing: run `python -m visualgen.pocket {name} --work {work}` first")
    model.load_state_dict(torch.load(path, "cpu")["states"][0])
