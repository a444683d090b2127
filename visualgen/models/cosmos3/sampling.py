"""The sampling loop, for the distilled schedule and for UniPC with guidance."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from diffusers import UniPCMultistepScheduler
from torch import Tensor

from visualgen.checkpoint.reader import Checkpoint
from visualgen.models.pipeline import accepted_by
from visualgen.models.step import refuse_nan
from visualgen.parallel.mesh import Group
from visualgen.request.plan import Plan

Predict = Callable[[Tensor, float], Tensor]  # (latents, timestep) to velocity
Noise = Callable[[], Tensor]


@dataclass(frozen=True)
class Progress:
    sigma: float  # the noise level that the step started from
    clean: Tensor  # its estimate of the finished latents
    latents: Tensor  # what the next step starts from


def sde_step(x: Tensor, velocity: Tensor, sigma: float, next_sigma: float, noise: Tensor) -> Tensor:
    """Jump to the clean estimate, then add back the noise that the next step expects."""
    clean = x - sigma * velocity
    return (1 - next_sigma) * clean + next_sigma * noise


class FixedSchedule:
    def __init__(self, checkpoint: Checkpoint, noise: Noise) -> None:
        self.sigmas, self.noise = [*checkpoint.sigmas, 0.0], noise
        self.timesteps = (
            torch.tensor(checkpoint.sigmas) * checkpoint.files.scheduler.get("num_train_timesteps", 1000)
        ).tolist()

    def advance(self, index: int, x: Tensor, velocity: Tensor) -> Tensor:
        return sde_step(x, velocity, self.sigmas[index], self.sigmas[index + 1], self.noise())


class UniPCSchedule:
    def __init__(self, checkpoint: Checkpoint, plan: Plan) -> None:
        config = accepted_by(UniPCMultistepScheduler, checkpoint.files.scheduler)
        config["flow_shift"], grid = plan.flow_shift, None
        if checkpoint.files.index.get("use_native_flow_schedule"):  # a linear grid, which Karras sigmas would replace
            config["use_karras_sigmas"] = False
            grid = np.linspace(1 - 1 / config.get("num_train_timesteps", 1000), 0, plan.num_inference_steps + 1)[:-1]
        self.solver = UniPCMultistepScheduler(**config)
        self.solver.set_timesteps(plan.num_inference_steps, sigmas=grid)
        self.solver.set_begin_index(0)  # else it skips a step when the first two round to one timestep
        self.sigmas, self.timesteps = self.solver.sigmas.tolist(), self.solver.timesteps.tolist()

    def advance(self, index: int, x: Tensor, velocity: Tensor) -> Tensor:
        return self.solver.step(velocity, self.timesteps[index], x, return_dict=False)[0]


def guided(branches: dict[str, Predict], plan: Plan, ranks: Group) -> Predict:
    """With two `ranks`, the first has only the prompt's branch, and the second only the negative one, if any."""
    scale, (low, high) = plan.guidance_scale, plan.guidance_interval

    def predict(x: Tensor, timestep: float) -> Tensor:
        guiding = scale != 1 and low <= timestep <= high
        own = [run(x, timestep) for name, run in branches.items() if guiding or name == "prompt"]
        both = ranks.gather(torch.cat(own or [torch.zeros_like(x)]), 0, [1] * ranks.size)
        return both[1:] + scale * (both[:1] - both[1:]) if guiding else both[:1]

    return predict


def sample(predict: Predict, schedule: FixedSchedule | UniPCSchedule, x: Tensor, anchor: Tensor) -> Iterator[Progress]:
    """Denoise `x`. `anchor` holds its leading clean frames: one for image-to-video, otherwise none."""

    def anchored(latents: Tensor) -> Tensor:
        return torch.cat([anchor, latents[:, :, anchor.shape[2] :]], dim=2)

    x = anchored(x)
    for index, timestep in enumerate(schedule.timesteps):
        velocity, sigma = predict(x, timestep), schedule.sigmas[index]
        clean = x - sigma * velocity
        x = anchored(schedule.advance(index, x, velocity))  # a stochastic step adds noise to every frame
        refuse_nan(x, index + 1, len(schedule.timesteps))
        yield Progress(sigma, clean, x)
