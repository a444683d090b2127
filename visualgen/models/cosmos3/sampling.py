"""The sampler: it starts the segments from noise, and in each step follows the velocity that guidance makes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from diffusers import UniPCMultistepScheduler
from einops import rearrange
from torch import Tensor

from visualgen.checkpoint.reader import Checkpoint
from visualgen.models.cosmos3.segments import Segment, token_counts
from visualgen.models.cosmos3.transformer import Conditioning, Cosmos3Transformer, KeyValue
from visualgen.models.outputs import refuse_nan
from visualgen.models.pipeline import accepted_by
from visualgen.models.state import RequestState
from visualgen.parallel.mesh import Group
from visualgen.parallel.sharding import Sharding
from visualgen.request.plan import Plan


@dataclass(frozen=True)
class Branch:
    """One forward pass in each step. Guidance starts from the first branch, and pushes away from each other one.

    Classifier-free guidance is two branches: the prompt, and the negative prompt with the guidance scale.
    """

    name: str
    text: list[KeyValue] | None  # the prompt as the reasoner has read it; None if another rank computes this branch
    hints: tuple[Segment, ...] = ()  # clean segments, such as control videos, that go before those being denoised
    scale: float = 1.0
    interval: tuple[float, float] = (0, float("inf"))  # the timesteps at which it is used

    def is_used_at(self, timestep: float) -> bool:
        low, high = self.interval
        return low <= timestep <= high


class StepResult(NamedTuple):
    sigma: float  # the noise level that the step started from
    estimates: list[Tensor]  # of each segment's finished latents
    segments: list[Segment]  # what the next step starts from


def training_timesteps(checkpoint: Checkpoint) -> int:
    """Return the timestep that stands for pure noise."""
    return checkpoint.files.scheduler.get("num_train_timesteps", 1000)


def draw_noise(segment: Segment, generator: torch.Generator) -> Tensor:
    """Draw noise for all of a segment, in diffusers' order, and on the CPU so that every device gets the same."""
    shape = segment.latents.shape
    if segment.kind == "action":
        batch, channels, frames, _, _ = shape
        by_frame = torch.randn(batch, frames, channels, generator=generator, dtype=torch.float32)
        noise = rearrange(by_frame, "b t c -> b c t 1 1")
    else:
        noise = torch.randn(shape, generator=generator, dtype=torch.float32)
    return noise.to(segment.latents.device)


def sde_step(x: Tensor, velocity: Tensor, sigma: float, next_sigma: float, noise: Tensor) -> Tensor:
    """Jump to the clean estimate, then add back the noise that the next step expects."""
    clean = x - sigma * velocity
    return (1 - next_sigma) * clean + next_sigma * noise


class DistilledSolver:
    """A distilled checkpoint's few fixed steps, each of which draws new noise."""

    def __init__(self, checkpoint: Checkpoint, generator: torch.Generator) -> None:
        self.generator = generator
        self.sigmas = [*checkpoint.sigmas, 0.0]
        self.timesteps = (torch.tensor(checkpoint.sigmas) * training_timesteps(checkpoint)).tolist()

    def step(self, index: int, segment: Segment, velocity: Tensor) -> Tensor:
        noise = draw_noise(segment, self.generator)
        return sde_step(segment.latents, velocity, self.sigmas[index], self.sigmas[index + 1], noise)


class UniPCSolver:
    """A base checkpoint's solver. It remembers the earlier steps, so each segment needs its own."""

    def __init__(self, checkpoint: Checkpoint, plan: Plan) -> None:
        config = accepted_by(UniPCMultistepScheduler, checkpoint.files.scheduler) | {"flow_shift": plan.flow_shift}
        sigmas = None
        if plan.karras_off:
            config["use_karras_sigmas"] = False
        if checkpoint.files.index.get("use_native_flow_schedule"):  # a linear grid, which Karras sigmas would replace
            config["use_karras_sigmas"] = False
            sigmas = np.linspace(1 - 1 / training_timesteps(checkpoint), 0, plan.num_inference_steps + 1)[:-1]
        self.scheduler = UniPCMultistepScheduler(**config)
        self.scheduler.set_timesteps(plan.num_inference_steps, sigmas=sigmas)
        self.scheduler.set_begin_index(0)  # else it skips a step when the first two round to one timestep
        self.sigmas = self.scheduler.sigmas.tolist()
        self.timesteps = self.scheduler.timesteps.tolist()

    def step(self, index: int, segment: Segment, velocity: Tensor) -> Tensor:
        return self.scheduler.step(velocity, self.timesteps[index], segment.latents).prev_sample


def owner_of(branch_index: int, ranks: Group) -> int:
    """Say which rank of the `cfg` group computes a branch."""
    return branch_index % ranks.size


def from_owner(velocities: list[Tensor] | None, targets: Sequence[Segment], owner: int, ranks: Group) -> list[Tensor]:
    """Send one branch's velocities to all ranks. Only its owner has any to give."""
    batch = len(targets[0].latents)
    sizes = [batch if rank == owner else 0 for rank in range(ranks.size)]
    own = velocities or [target.latents[:0] for target in targets]
    return [ranks.gather(velocity, 0, sizes) for velocity in own]


def run_branches(
    model: Cosmos3Transformer,
    targets: Sequence[Segment],
    timestep: float,
    branches: Sequence[Branch],
    conditionings: Mapping[str, Conditioning],
    request: RequestState,
) -> dict[str, list[Tensor]]:
    """Return the targets' velocities by the name of each branch that this timestep uses. A rank runs only its own."""
    fraction = timestep / training_timesteps(request.execution.checkpoint)
    timesteps = targets[0].latents.new_tensor([timestep])
    own = {}
    for branch in branches:
        if branch.name in conditionings and branch.is_used_at(timestep):
            segments = [*branch.hints, *targets]
            sharding = Sharding(request.mesh, sum(token_counts(segments, model.config)))
            seams = request.start_pass("transformer", branch.name, fraction, sharding, request.plan.num_inference_steps)
            velocities = model(segments, timesteps, conditionings[branch.name], seams)
            own[branch.name] = velocities[len(branch.hints) :]

    ranks = request.mesh.cfg
    return {
        branch.name: from_owner(own.get(branch.name), targets, owner_of(index, ranks), ranks)
        for index, branch in enumerate(branches)
        if branch.is_used_at(timestep)
    }


def guide(branches: Sequence[Branch], velocities: Mapping[str, list[Tensor]]) -> list[Tensor]:
    """Start from the first branch's velocities, and push them away from those of each other branch that ran."""
    guided = velocities[branches[0].name]
    for branch in branches[1:]:
        if branch.name in velocities:
            avoided = velocities[branch.name]
            guided = [base + branch.scale * (wanted - base) for wanted, base in zip(guided, avoided, strict=True)]
    return guided


def denoise(
    model: Cosmos3Transformer, targets: Sequence[Segment], branches: Sequence[Branch], request: RequestState
) -> Iterator[StepResult]:
    """Fill the noisy parts of `targets` with noise, and take it out again step by step."""
    checkpoint = request.execution.checkpoint
    generator = request.noise
    solvers = [
        DistilledSolver(checkpoint, generator) if checkpoint.distilled else UniPCSolver(checkpoint, request.plan)
        for _ in targets
    ]
    conditionings = {
        branch.name: model.condition(branch.text, [*branch.hints, *targets]) for branch in branches if branch.text
    }
    targets = [target.with_latents(draw_noise(target, generator)) for target in targets]

    schedule = solvers[0]  # all take the same steps
    for index, timestep in enumerate(schedule.timesteps):
        by_branch = run_branches(model, targets, timestep, branches, conditionings, request)
        velocities = guide(branches, by_branch)
        sigma = schedule.sigmas[index]
        estimates = []
        advanced = []
        for target, velocity, solver in zip(targets, velocities, solvers, strict=True):
            estimates.append(target.latents - sigma * velocity)
            advanced.append(target.with_latents(solver.step(index, target, velocity)))
            refuse_nan(advanced[-1].latents, index + 1, len(schedule.timesteps))
        targets = advanced
        yield StepResult(sigma, estimates, targets)
