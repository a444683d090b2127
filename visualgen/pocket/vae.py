"""Stage one: the VAE. It limits how sharp any picture can be.

diffusers feeds the VAE's modules four frames at a time through a cache, which suits long clips but makes training
several times slower. `encode` and `decode` here run the same modules on a whole clip at once, with the same results.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLWan
from diffusers.models.autoencoders.autoencoder_kl_wan import patchify, unpatchify
from einops import rearrange
from torch import Tensor

from visualgen.pocket.loop import Stage
from visualgen.pocket.muon import make_optimizers
from visualgen.pocket.world import FRAMES, HEIGHT, WIDTH, Scene, draw_scene, render, rock_path, subject_path

CHANNELS_LAST = torch.channels_last_3d
CHANNELS = 16
CROP = 48  # pixels on a side of a training crop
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


def per_frame(x: Tensor, weight: Tensor, bias: Tensor, **options: Any) -> Tensor:
    """Apply a 2-D convolution to each frame."""
    frames = rearrange(x, "b c t h w -> (b t) c h w").contiguous(memory_format=torch.channels_last)
    return rearrange(F.conv2d(frames, weight, bias, **options), "(b t) c h w -> b c t h w", b=len(x))


def causal_conv(conv: Any, x: Tensor) -> Tensor:
    taps = conv.kernel_size[0]
    side = conv.kernel_size[1] // 2
    if x.shape[2] == 1 or taps == 1:  # a first frame has no past, so only the last tap sees it
        return per_frame(x, conv.weight[:, :, -1], conv.bias, padding=side)
    x = F.pad(x, (0, 0, 0, 0, taps - 1, 0)).contiguous(memory_format=CHANNELS_LAST)
    return F.conv3d(x, conv.weight, conv.bias, padding=(0, side, side))


def activate(norm: Any, x: Tensor) -> Tensor:
    """Apply the RMS norm over channels, and then SiLU."""
    return F.silu(x * (x.square().mean(1, keepdim=True) + 1e-24).rsqrt() * norm.gamma)


def residual(block: Any, x: Tensor) -> Tensor:
    shortcut = x if block.in_dim == block.out_dim else causal_conv(block.conv_shortcut, x)
    x = causal_conv(block.conv1, activate(block.norm1, x))
    return causal_conv(block.conv2, activate(block.norm2, x)) + shortcut


def middle(block: Any, x: Tensor) -> Tensor:
    x = residual(block.resnets[0], x)
    x = block.attentions[0](x)
    return residual(block.resnets[1], x)


def downsample(sampler: Any, x: Tensor) -> Tensor:
    conv = sampler.resample[1]
    x = per_frame(F.pad(x, (0, 1, 0, 1)), conv.weight, conv.bias, stride=2)
    if x.shape[2] == 1:
        return x
    return torch.cat([x[:, :, :1], sampler.time_conv(x)], dim=2)


def upsample(sampler: Any, x: Tensor) -> Tensor:
    if x.shape[2] > 1:  # every frame but the first becomes two
        pairs = causal_conv(sampler.time_conv, x[:, :, 1:])
        later_frames = rearrange(pairs, "b (two c) t h w -> b c (t two) h w", two=2)
        x = torch.cat([x[:, :, :1], later_frames], dim=2)
    conv = sampler.resample[1]
    x = F.interpolate(x.contiguous(memory_format=CHANNELS_LAST), scale_factor=(1, 2, 2))
    return per_frame(x, conv.weight, conv.bias, padding=1)


def encode(vae: Any, pixels: Tensor) -> Tensor:
    """Encode pixels (B, 3, T, H, W) in [-1, 1] to the mean of their latents, not yet normalised."""
    net = vae.encoder
    x = causal_conv(net.conv_in, patchify(pixels, vae.config.patch_size))
    for block in net.down_blocks:
        shortcut = block.avg_shortcut(x)
        for resnet in block.resnets:
            x = residual(resnet, x)
        if block.downsampler:
            x = downsample(block.downsampler, x)
        x = x + shortcut
    x = causal_conv(net.conv_out, activate(net.norm_out, middle(net.mid_block, x)))
    return causal_conv(vae.quant_conv, x)[:, : vae.config.z_dim]


def decode(vae: Any, latents: Tensor) -> Tensor:
    """Decode latents that are not normalised to pixels (B, 3, T, H, W), which are not clamped."""
    net = vae.decoder
    x = causal_conv(vae.post_quant_conv, latents)
    x = middle(net.mid_block, causal_conv(net.conv_in, x))
    for block in net.up_blocks:
        start = x
        for resnet in block.resnets:
            x = residual(resnet, x)
        if block.upsampler:
            x = upsample(block.upsampler, x) + block.avg_shortcut(start, first_chunk=True)
    x = causal_conv(net.conv_out, activate(net.norm_out, x))
    return unpatchify(x.contiguous(), vae.config.patch_size)


def render_batch(scenes: list[Scene], frames: int) -> tuple[Tensor, Tensor]:
    """Return pixels (B, 3, T, H, W) in [-1, 1], and a mask (B, 1, T, H, W) of whatever is not background."""
    canvases, masks = zip(*(render(scene, frames) for scene in scenes), strict=True)
    pixels = torch.from_numpy(np.stack(canvases)) / 127.5 - 1
    return pixels, torch.from_numpy(np.stack(masks))[:, None]


def draw_batch(rng: np.random.Generator, count: int, frames: int) -> tuple[Tensor, Tensor]:
    return render_batch([draw_scene(rng) for _ in range(count)], frames)


def choose_crop(scene: Scene, rng: np.random.Generator) -> tuple[slice, slice]:
    """Choose the rows and columns of a square in which something happens. It lies on the latents' 8-pixel grid."""
    on_rock = scene.motion == "rock" and rng.uniform() < 0.7
    if on_rock:
        centre, _, _ = rock_path(scene, FRAMES)
    else:
        columns, _ = subject_path(scene, FRAMES)
        centre = columns.mean()
    first_latent = round((centre + rng.uniform(-10, 10) - CROP / 2) / 8)
    left = 8 * int(np.clip(first_latent, 0, (WIDTH - CROP) // 8))
    top = HEIGHT - CROP
    if on_rock or scene.motion == "jump":
        top = 8 * int(rng.integers((HEIGHT - CROP) // 8 + 1))
    return slice(top, top + CROP), slice(left, left + CROP)


def draw_crops(rng: np.random.Generator, count: int) -> tuple[Tensor, Tensor]:
    """Draw cropped clips and their masks. They have the full length, as shorter ones would not teach late frames."""
    crops = []
    masks = []
    for _ in range(count):
        scene = draw_scene(rng)
        rows, columns = choose_crop(scene, rng)
        pixels, mask = render_batch([scene], FRAMES)
        crops.append(pixels[..., rows, columns])
        masks.append(mask[..., rows, columns])
    return torch.cat(crops), torch.cat(masks)


def round_trip_loss(vae: Any, pixels: Tensor, mask: Tensor) -> Tensor:
    """Return the error of encoding and decoding again, which counts three times as much on and around the subject."""
    latents = encode(vae, pixels)
    spread = latents.var(dim=(0, 2, 3, 4)).mean().sqrt()
    error = decode(vae, latents + LATENT_NOISE * spread * torch.randn_like(latents)) - pixels
    weight = 1 + 2 * F.max_pool2d(mask[:, 0], 3, stride=1, padding=1)[:, None]
    return (weight * (error.square() + 0.04 * error.abs())).mean() + 1e-4 * latents.square().mean()


def mixed_loss(vae: Any, step: int, rng: np.random.Generator) -> Tensor:
    """Return the loss on two clips and four stills. To save time, the clips are cropped in seven steps of eight."""
    clips = draw_batch(rng, 2, FRAMES) if step % 8 == 0 else draw_crops(rng, 2)
    stills = draw_batch(rng, 4, frames=1)
    return round_trip_loss(vae, *clips) + round_trip_loss(vae, *stills)


def train_vae(stage: Stage) -> None:
    """Train the VAE from random weights: first on stills, and then on clips too."""
    stage.stream(0)
    vae = build_vae()
    optimizers = make_optimizers(vae, lr=3e-3, weight_decay=0.03)
    for step, rng in stage.run(vae, *optimizers):
        if step <= STILLS_ONLY * stage.steps:
            loss = round_trip_loss(vae, *draw_batch(rng, 8, frames=1))
        else:
            loss = mixed_loss(vae, step, rng)
        stage.descend(loss, optimizers, stage.rate(step, cooldown=0.6, floor=0.05))
