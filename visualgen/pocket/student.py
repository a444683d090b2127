"""Stage three: DMD2 turns the teacher into a student that needs four steps and no guidance.

A critic keeps learning what the student's samples look like. Where its denoising differs from the
guided teacher's, the two distributions differ, and the student moves towards the teacher's.
The paper's extra GAN term is left out.
"""

import copy
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from visualgen.models.cosmos3.transformer import Conditioning, Cosmos3Transformer
from visualgen.pocket.latents import Examples, load_training_set
from visualgen.pocket.loop import Stage, load_stage
from visualgen.pocket.teacher import (
    add_noise,
    build_stock_transformer,
    draw_sigmas,
    flow_errors,
    for_training,
    predict_velocity,
    read_prompts,
    stress_motion,
)
from visualgen.pocket.words import draw_prompt, token_ids

SIGMAS = (1.0, 0.9375, 0.8333333333333334, 0.625)
GUIDANCE = 2.0
CLIP_EVERY = 3  # shares no factor with the 4 steps, so that clips stop at each of them


@dataclass(frozen=True)
class Batch:
    """Some requests, such as a user would make of the student."""

    prompts: list[list[int]]  # token ids
    real: Tensor  # gives the shape, and a clip's first frame
    clean_frames: int

    def read(self, model: Cosmos3Transformer, *, empty: bool = False) -> Conditioning:
        """Have a model read the prompts, or as many empty ones."""
        prompts = self.prompts
        if empty:
            prompts = [token_ids([], system=True) for _ in prompts]
        return read_prompts(model, prompts, self.real)

    def noised(self, clean: Tensor, sigmas: Tensor) -> Tensor:
        return add_noise(clean, torch.randn_like(clean), sigmas, self.clean_frames)

    def denoise(self, model: Cosmos3Transformer, conditioning: Conditioning, noisy: Tensor, sigmas: Tensor) -> Tensor:
        """Return a model's estimate of the clean latents."""
        velocity = predict_velocity(model, noisy, conditioning, sigmas, self.clean_frames)
        return noisy - sigmas.view(-1, 1, 1, 1, 1) * velocity


def draw_requests(examples: Examples, count: int, rng: np.random.Generator) -> Batch:
    scenes, real = examples.draw(rng, count)
    clip = real.shape[2] > 1
    from_image = clip and rng.uniform() < 0.75
    prompts = [draw_prompt(scene, rng, clip=clip, from_image=from_image, terse=0.05) for scene in scenes]
    return Batch(prompts, real, clean_frames=int(from_image))


def generate(student: Cosmos3Transformer, batch: Batch, turn: int) -> Tensor:
    """Sample as in serving, but stop after each of the steps in turn. Only that last step keeps its gradient."""
    conditioning = batch.read(student)
    clean = batch.real
    stop = turn % len(SIGMAS)
    for step, sigma in enumerate(SIGMAS[: stop + 1]):
        sigmas = torch.full((len(clean),), sigma)
        with torch.set_grad_enabled(torch.is_grad_enabled() and step == stop):
            clean = batch.denoise(student, conditioning, batch.noised(clean, sigmas), sigmas)
    return clean


def probe_sigmas(count: int) -> Tensor:
    """Draw the noise levels at which the critic is trained and compared with the teacher."""
    return 0.02 + 0.96 * draw_sigmas(count, shift=4.0)


def matching_loss(sample: Tensor, batch: Batch, teacher: Cosmos3Transformer, critic: Cosmos3Transformer) -> Tensor:
    """Return a loss whose gradient moves the student's sample from the critic's estimate towards the teacher's."""
    with torch.no_grad():
        sigmas = probe_sigmas(len(sample))
        noisy = batch.noised(sample, sigmas)
        unprompted = batch.denoise(teacher, batch.read(teacher, empty=True), noisy, sigmas)
        prompted = batch.denoise(teacher, batch.read(teacher), noisy, sigmas)
        wanted = unprompted.lerp(prompted, GUIDANCE)
        direction = batch.denoise(critic, batch.read(critic), noisy, sigmas) - wanted
        direction /= (sample - wanted).abs().mean(dim=(1, 2, 3, 4), keepdim=True)
    return 0.5 * (sample - (sample - direction).detach()).square().mean()


def train_student(stage: Stage) -> None:
    """Train the student and its critic in turns. Both start as copies of the teacher."""
    data = load_training_set(stage)
    average = build_stock_transformer().requires_grad_(False)  # of the student's recent weights: this is what ships
    load_stage(average, stage.work, "teacher")
    averaged_weights = list(Cosmos3Transformer(average).parameters())
    teacher = for_training(copy.deepcopy(average), stage)
    student = for_training(copy.deepcopy(average), stage).requires_grad_()
    critic = for_training(copy.deepcopy(average), stage).requires_grad_()
    student_optimizer = torch.optim.AdamW(student.parameters(), lr=1e-4, betas=(0.0, 0.99), fused=True)
    critic_optimizer = torch.optim.AdamW(critic.parameters(), lr=2e-4, betas=(0.0, 0.99), fused=True)

    def update_critic(sample: Tensor, batch: Batch, rate: float) -> None:
        errors = flow_errors(critic, sample, batch.read(critic), probe_sigmas(len(sample)), batch.clean_frames)
        stage.descend((stress_motion(sample) * errors).mean(), [critic_optimizer], rate)

    for step, rng in stage.run(average, student, critic, student_optimizer, critic_optimizer):
        is_on_clips = step % CLIP_EVERY == 0
        examples = data.clips if is_on_clips else data.stills
        count = 2 if is_on_clips else 8
        rate = stage.rate(step, cooldown=0.7, floor=0.1)

        # The critic takes two steps to the student's one: if it lags, the student's variety collapses.
        batch = draw_requests(examples, count, rng)
        with torch.no_grad():
            sample = generate(student, batch, step + 2)
        update_critic(sample, batch, rate)

        batch = draw_requests(examples, count, rng)
        sample = generate(student, batch, step)
        stage.descend(matching_loss(sample, batch, teacher, critic), [student_optimizer], rate)
        update_critic(sample.detach(), batch, rate)

        for averaged, weight in zip(averaged_weights, student.parameters(), strict=True):
            averaged.lerp_(weight.detach(), 0.04)
