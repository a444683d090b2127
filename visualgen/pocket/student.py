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
    read,
    stress_motion,
)
from visualgen.pocket.words import draw_prompt, token_ids

SIGMAS = (1.0, 0.9375, 0.8333333333333334, 0.625)
GUIDANCE = 2.0
CLIP_EVERY = 3  # shares no factor with the 4 steps, so that clips stop at each of them


@dataclass(frozen=True)
class Batch:
    prompts: list[list[int]]
    real: Tensor  # gives the shape, and a clip's first frame
    clean_frames: int

    def read(self, model: Cosmos3Transformer, *, empty: bool = False) -> Conditioning:
        prompts = [token_ids([], system=True)] * len(self.prompts) if empty else self.prompts
        return read(model, prompts, self.real)

    def noised(self, clean: Tensor, sigmas: Tensor) -> Tensor:
        return add_noise(clean, torch.randn_like(clean), sigmas, self.clean_frames)

    def denoise(self, model: Cosmos3Transformer, text: Conditioning, noisy: Tensor, sigmas: Tensor) -> Tensor:
        velocity = predict_velocity(model, noisy, text, sigmas, self.clean_frames)
        return noisy - sigmas.view(-1, 1, 1, 1, 1) * velocity


def draw_requests(examples: Examples, count: int, rng: np.random.Generator) -> Batch:
    scenes, real = examples.draw(rng, count)
    clip = real.shape[2] > 1
    from_image = clip and rng.uniform() < 0.75
    prompts = [draw_prompt(scene, rng, clip=clip, from_image=from_image, terse=0.05) for scene in scenes]
    return Batch(prompts, real, int(from_image))


def generate(student: Cosmos3Transformer, batch: Batch, turn: int) -> Tensor:
    """Sample as in serving, but stop after each of the steps in turn. Only that last step keeps its gradient."""
    text = batch.read(student)
    clean = batch.real
    stop = turn % len(SIGMAS)
    for step, sigma in enumerate(SIGMAS[: stop + 1]):
        sigmas = torch.full((len(clean),), sigma)
        with torch.set_grad_enabled(torch.is_grad_enabled() and step == stop):
            clean = batch.denoise(student, text, batch.noised(clean, sigmas), sigmas)
    return clean


def probe_sigmas(count: int) -> Tensor:
    return 0.02 + 0.96 * draw_sigmas(count, shift=4.0)


def matching_loss(sample: Tensor, batch: Batch, teacher: Cosmos3Transformer, critic: Cosmos3Transformer) -> Tensor:
    with torch.no_grad():
        sigmas = probe_sigmas(len(sample))
        noisy = batch.noised(sample, sigmas)
        unprompted = batch.denoise(teacher, batch.read(teacher, empty=True), noisy, sigmas)
        wanted = unprompted.lerp(batch.denoise(teacher, batch.read(teacher), noisy, sigmas), GUIDANCE)
        direction = batch.denoise(critic, batch.read(critic), noisy, sigmas) - wanted
        direction /= (sample - wanted).abs().mean(dim=(1, 2, 3, 4), keepdim=True)
    return 0.5 * (sample - (sample - direction).detach()).square().mean()


def train_student(stage: Stage) -> None:
    data = load_training_set(stage)
    average = build_stock_transformer().requires_grad_(False)  # of the student's recent weights: this is what ships
    load_stage(average, stage.work, "teacher")
    teacher, student, critic = (for_training(copy.deepcopy(average), stage) for _ in range(3))
    student_optimizer = torch.optim.AdamW(student.requires_grad_().parameters(), 1e-4, betas=(0.0, 0.99), fused=True)
    critic_optimizer = torch.optim.AdamW(critic.requires_grad_().parameters(), 2e-4, betas=(0.0, 0.99), fused=True)
    pairs = list(zip(Cosmos3Transformer(average).parameters(), student.parameters(), strict=True))

    def update_critic(sample: Tensor, batch: Batch, rate: float) -> None:
        errors = flow_errors(critic, sample, batch.read(critic), probe_sigmas(len(sample)), batch.clean_frames)
        stage.descend((stress_motion(sample) * errors).mean(), [critic_optimizer], rate)

    for step, rng in stage.run(average, student, critic, student_optimizer, critic_optimizer):
        examples, count = (data.clips, 2) if step % CLIP_EVERY == 0 else (data.stills, 8)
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
        for slow, fast in pairs:
            slow.lerp_(fast.detach(), 0.04)
