"""Stage two: the teacher learns by flow matching to predict `noise - clean` from any mix of the two."""

from typing import Any

import numpy as np
import torch
from diffusers import Cosmos3OmniTransformer
from torch import Tensor

from visualgen.models.cosmos3.segments import video_segment
from visualgen.models.cosmos3.transformer import Conditioning, Cosmos3Transformer
from visualgen.pocket.latents import Examples, load_training_set
from visualgen.pocket.loop import Stage
from visualgen.pocket.muon import make_optimizers
from visualgen.pocket.vae import CHANNELS
from visualgen.pocket.words import IDS, draw_prompt, token_ids

PROMPT_TOKENS = 10  # longer than any prompt, so that compiled blocks always see one shape
STILLS_ONLY = 0.15  # the share of steps before clips join in


def build_stock_transformer() -> Any:
    """Build diffusers' Cosmos3 transformer at the pocket size, with an output layer that starts at zero."""
    stock: Any = Cosmos3OmniTransformer(
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=5,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
        vocab_size=len(IDS),
        latent_channel=CHANNELS,
        latent_patch_size=1,
        patch_latent_dim=CHANNELS,
        rope_theta=100.0,
        rope_axes_dim=[12, 10, 10],
        unified_3d_mrope_temporal_modality_margin=0,
        enable_fps_modulation=False,
        timestep_scale=0.1,
    )
    torch.nn.init.zeros_(stock.proj_out.weight)
    return stock


def for_training(stock: Any, stage: Stage) -> Cosmos3Transformer:
    """Put the forward pass that serves requests over the stock model's own parameters."""
    model = Cosmos3Transformer(stock)
    if stage.compile:
        for block in model.generator:
            block.compile(dynamic=False)
    return model


def read_prompts(model: Cosmos3Transformer, prompts: list[list[int]], latents: Tensor) -> Conditioning:
    """Read a batch of prompts, for latents of this shape."""
    ids = torch.tensor([prompt + [0] * (PROMPT_TOKENS - len(prompt)) for prompt in prompts])
    lengths = torch.tensor([len(prompt) for prompt in prompts])
    return model.condition(model.read_prompt(ids), [video_segment(latents, model.config.base_fps)], lengths)


def predict_velocity(
    model: Cosmos3Transformer, latents: Tensor, conditioning: Conditioning, sigmas: Tensor, clean_frames: int
) -> Tensor:
    (velocity,) = model([video_segment(latents, model.config.base_fps, clean_frames)], 1000 * sigmas, conditioning)
    return velocity


def draw_sigmas(count: int, shift: float) -> Tensor:
    """Draw noise levels, spread evenly over the batch and shifted up to where layout is decided."""
    even = (torch.randperm(count) + torch.rand(count)) / count
    return shift * even / (1 + (shift - 1) * even)


def add_noise(clean: Tensor, noise: Tensor, sigmas: Tensor, clean_frames: int) -> Tensor:
    """Mix each sample with noise at its own level. The leading `clean_frames` stay as they are."""
    noisy = torch.lerp(clean, noise, sigmas.view(-1, 1, 1, 1, 1))
    return torch.cat([clean[:, :, :clean_frames], noisy[:, :, clean_frames:]], dim=2)


def stress_motion(clean: Tensor) -> Tensor | float:
    """Weigh each place in a clip, up to 6 times more where it changes. Else scenery drowns out a small rock."""
    if clean.shape[2] == 1:
        return 1.0
    change = clean[:, :, 1:].var(dim=2, keepdim=True).mean(dim=1, keepdim=True).sqrt()
    weight = 1 + 5 * ((change - 0.1) / 0.3).clamp(0, 1)
    return weight / weight.mean()


def flow_errors(
    model: Cosmos3Transformer, clean: Tensor, conditioning: Conditioning, sigmas: Tensor, clean_frames: int
) -> Tensor:
    """Return the squared error of the predicted velocity, for each latent of the noisy frames."""
    noise = torch.randn_like(clean)
    velocity = predict_velocity(
        model, add_noise(clean, noise, sigmas, clean_frames), conditioning, sigmas, clean_frames
    )
    return (velocity - (noise - clean))[:, :, clean_frames:].square()


def batch_loss(model: Cosmos3Transformer, examples: Examples, count: int, rng: np.random.Generator) -> Tensor:
    """Draw `count` examples, each with a prompt and a noise level, and return the flow-matching loss on them."""
    scenes, clean = examples.draw(rng, count)
    clip = clean.shape[2] > 1
    from_image = clip and rng.uniform() < 0.8
    prompts = []
    for scene in scenes:
        if rng.uniform() < 0.1:  # guidance needs the empty prompt too
            prompts.append(token_ids([], system=bool(rng.integers(2))))
        else:
            prompts.append(draw_prompt(scene, rng, clip=clip, from_image=from_image, terse=0.08))
    sigmas = draw_sigmas(count, shift=5.0 if clip else 3.0)
    errors = flow_errors(model, clean, read_prompts(model, prompts, clean), sigmas, clean_frames=int(from_image))
    return (stress_motion(clean) * errors).mean()


def train_teacher(stage: Stage) -> None:
    """Train the teacher from random weights: first on stills, and then on clips too."""
    data = load_training_set(stage)
    stage.stream(0)
    stock = build_stock_transformer()
    model = for_training(stock, stage)
    optimizers = make_optimizers(model, lr=2.5e-3, weight_decay=0.05)
    for step, rng in stage.run(stock, *optimizers):
        loss = batch_loss(model, data.stills, 8, rng)
        if step > STILLS_ONLY * stage.steps:
            loss = loss + 2 * batch_loss(model, data.clips, 3, rng)
        stage.descend(loss, optimizers, stage.rate(step, cooldown=0.7))
