"""Stage one: the VAE. It limits how sharp any picture can be."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLWan
from torch import Tensor

from visualgen.pocket import whole_clip
from visualgen.pocket.loop import Stage
from visualgen.pocket.muon import make_optimizers
from visualgen.pocket.render import render
from visualgen.pocket.world import FRAMES, HEIGHT, WIDTH, Scene, draw_scene, rock_path, subject_path

CHANNELS = 16
CROP = 48
STILLS_ONLY = 0.25  # the share of steps before clips join in
LATENT_NOISE = 0.05  # teaches the decoder to forgive the generator's small errors


def build_vae() -> Any:
    vae: Any = AutoencoderKLWan(
        base_dim=16,
        z_dim=CHANNELS,
        dim_mult=[1, 2, 2],
        num_res_blocks=1,
        temperal_downsample=[True, True],
        is_residual=True,
        patch_size=2,
        in_channels=12,
        out_channels=12,
        scale_factor_spatial=8,
    )
    start_frame_by_frame(vae)
    return vae


@torch.no_grad()
def start_frame_by_frame(vae: Any) -> None:
    """Make every layer ignore the past, so that what cheap stills teach carries over to clips."""
    for name, weight in vae.named_parameters():
        if weight.ndim == 5:
            weight[:, :, :-1] = 0
        if name.endswith("time_conv.weight"):
            rows, columns = weight.shape[:2]
            weight[:, :, -1, 0, 0] = torch.eye(columns).repeat(rows // columns, 1)
        if name.endswith("time_conv.bias"):
            weight.zero_()


def draw_batch(scenes: list[Scene], frames: int) -> tuple[Tensor, Tensor]:
    """Pixels (B, 3, T, H, W) in [-1, 1], and a mask (B, 1, T, H, W) of whatever is not background."""
    canvases, masks = zip(*(render(scene, frames) for scene in scenes), strict=True)
    return torch.from_numpy(np.stack(canvases)) / 127.5 - 1, torch.from_numpy(np.stack(masks))[:, None]


def draw_crops(rng: np.random.Generator, count: int) -> tuple[Tensor, Tensor]:
    """Clips of full length, cut to where something happens. Shorter ones would not teach the late frames."""
    crops = []
    for _ in range(count):
        scene = draw_scene(rng)
        on_rock = scene.motion == "rock" and rng.uniform() < 0.7
        centre = rock_path(scene, FRAMES)[0] if on_rock else subject_path(scene, FRAMES)[0].mean()
        left = 8 * int(np.clip(round((centre + rng.uniform(-10, 10) - CROP / 2) / 8), 0, (WIDTH - CROP) // 8))
        top = 8 * int(rng.integers((HEIGHT - CROP) // 8 + 1)) if on_rock or scene.motion == "jump" else HEIGHT - CROP
        crops.append([part[..., top : top + CROP, left : left + CROP] for part in draw_batch([scene], FRAMES)])
    pixels, masks = zip(*crops, strict=True)
    return torch.cat(pixels), torch.cat(masks)


def round_trip_loss(vae: Any, pixels: Tensor, mask: Tensor) -> Tensor:
    latents = whole_clip.encode(vae, pixels)
    spread = latents.var(dim=(0, 2, 3, 4)).mean().sqrt()
    error = whole_clip.decode(vae, latents + LATENT_NOISE * spread * torch.randn_like(latents)) - pixels
    weight = 1 + 2 * F.max_pool2d(mask[:, 0], 3, stride=1, padding=1)[:, None]
    return (weight * (error.square() + 0.04 * error.abs())).mean() + 1e-4 * latents.square().mean()


def mixed_loss(vae: Any, step: int, rng: np.random.Generator) -> Tensor:
    clips = draw_batch([draw_scene(rng) for _ in range(2)], FRAMES) if step % 8 == 0 else draw_crops(rng, 2)
    stills = draw_batch([draw_scene(rng) for _ in range(4)], 1)
    return round_trip_loss(vae, *clips) + round_trip_loss(vae, *stills)


def train_vae(stage: Stage) -> None:
    stage.stream(0)
    vae = build_vae()
    optimizers = make_optimizers(vae, lr=3e-3, weight_decay=0.03)
    for step, rng in stage.run(vae, *optimizers):
        if step <= STILLS_ONLY * stage.steps:
            loss = round_trip_loss(vae, *draw_batch([draw_scene(rng) for _ in range(8)], 1))
        else:
            loss = mixed_loss(vae, step, rng)
        stage.descend(loss, optimizers, stage.rate(step, cooldown=0.6, floor=0.05))
