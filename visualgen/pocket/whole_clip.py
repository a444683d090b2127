"""The Wan VAE's own modules, run on a whole clip at once.

diffusers feeds them four frames at a time through a cache, which suits long clips but makes
training several times slower. The results are the same.
"""

from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.autoencoders.autoencoder_kl_wan import patchify, unpatchify
from torch import Tensor

CHANNELS_LAST = torch.channels_last_3d


def per_frame(x: Tensor, weight: Tensor, bias: Tensor, **options: Any) -> Tensor:
    frames = x.transpose(1, 2).flatten(0, 1).contiguous(memory_format=torch.channels_last)
    return F.conv2d(frames, weight, bias, **options).unflatten(0, (len(x), -1)).transpose(1, 2)


def causal_conv(conv: Any, x: Tensor) -> Tensor:
    taps, side = conv.kernel_size[0], conv.kernel_size[1] // 2
    if x.shape[2] == 1 or taps == 1:  # a first frame has no past, so only the last tap sees it
        return per_frame(x, conv.weight[:, :, -1], conv.bias, padding=side)
    x = F.pad(x, (0, 0, 0, 0, taps - 1, 0)).contiguous(memory_format=CHANNELS_LAST)
    return F.conv3d(x, conv.weight, conv.bias, padding=(0, side, side))


def activate(norm: Any, x: Tensor) -> Tensor:
    return F.silu(x * (x.square().mean(1, keepdim=True) + 1e-24).rsqrt() * norm.gamma)


def residual(block: Any, x: Tensor) -> Tensor:
    shortcut = x if block.in_dim == block.out_dim else causal_conv(block.conv_shortcut, x)
    x = causal_conv(block.conv1, activate(block.norm1, x))
    return causal_conv(block.conv2, activate(block.norm2, x)) + shortcut


def middle(block: Any, x: Tensor) -> Tensor:
    return residual(block.resnets[1], block.attentions[0](residual(block.resnets[0], x)))


def downsample(sampler: Any, x: Tensor) -> Tensor:
    conv = sampler.resample[1]
    x = per_frame(F.pad(x, (0, 1, 0, 1)), conv.weight, conv.bias, stride=2)
    return x if x.shape[2] == 1 else torch.cat([x[:, :, :1], sampler.time_conv(x)], dim=2)


def upsample(sampler: Any, x: Tensor) -> Tensor:
    if x.shape[2] > 1:  # every frame but the first becomes two
        pairs = causal_conv(sampler.time_conv, x[:, :, 1:]).unflatten(1, (2, -1))
        x = torch.cat([x[:, :, :1], pairs.permute(0, 2, 3, 1, 4, 5).flatten(2, 3)], dim=2)
    conv = sampler.resample[1]
    x = F.interpolate(x.contiguous(memory_format=CHANNELS_LAST), scale_factor=(1, 2, 2))
    return per_frame(x, conv.weight, conv.bias, padding=1)


def encode(vae: Any, pixels: Tensor) -> Tensor:
    """Pixels (B, 3, T, H, W) in [-1, 1] to the mean of their latents, not yet normalised."""
    net = vae.encoder
    x = causal_conv(net.conv_in, patchify(pixels, vae.config.patch_size))
    for block in net.down_blocks:
        shortcut = block.avg_shortcut(x)
        for resnet in block.resnets:
            x = residual(resnet, x)
        x = (downsample(block.downsampler, x) if block.downsampler else x) + shortcut
    x = causal_conv(net.conv_out, activate(net.norm_out, middle(net.mid_block, x)))
    return causal_conv(vae.quant_conv, x)[:, : vae.config.z_dim]


def decode(vae: Any, latents: Tensor) -> Tensor:
    net = vae.decoder
    x = middle(net.mid_block, causal_conv(net.conv_in, causal_conv(vae.post_quant_conv, latents)))
    for block in net.up_blocks:
        start = x
        for resnet in block.resnets:
            x = residual(resnet, x)
        if block.upsampler:
            x = upsample(block.upsampler, x) + block.avg_shortcut(start, first_chunk=True)
    x = causal_conv(net.conv_out, activate(net.norm_out, x))
    return unpatchify(x.contiguous(), vae.config.patch_size)
