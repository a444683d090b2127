"""Wan's VAE, which Cosmos3 shares: between uint8 pixels and the normalised float32 latents that denoisers work on."""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKLWan
from diffusers.models.autoencoders.autoencoder_kl_wan import unpatchify
from torch import Tensor, nn

from visualgen.errors import CheckpointError, GenerationError
from visualgen.parallel.strips import Strips


def load_whole(kind: Any, folder: Path, dtype: torch.dtype) -> Any:
    """A diffusers or transformers model. Both would fill a missing tensor with noise, and only log it."""
    try:
        model, report = kind.from_pretrained(
            folder, dtype=dtype, use_safetensors=True, local_files_only=True, output_loading_info=True
        )
    except Exception as error:  # safetensors and each library have errors of their own
        raise CheckpointError(f"cannot load {folder}: {error}") from None
    if missing := report["missing_keys"]:
        raise CheckpointError(f"{folder} lacks {len(missing)} tensors, {min(missing)} among them")
    return model.requires_grad_(False)


def to_bytes(pixels: Tensor) -> Tensor:
    """From (3, T, H, W) between -1 and 1, to (T, H, W, 3)."""
    if not pixels.isfinite().all():  # as uint8 it would pass for black
        raise GenerationError("NaN or infinity in the VAE's output, though the latents were finite")
    return pixels.float().clamp(-1, 1).add_(1).mul_(127.5).round_().to(torch.uint8).permute(1, 2, 3, 0)


def convolve_fast(conv: nn.Conv3d, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For one short chunk of frames, torch picks a CPU convolution that is several times slower than oneDNN's."""
    x = x.contiguous(memory_format=torch.channels_last_3d)  # the norms over channels gain from it too
    return torch.mkldnn_convolution(x, weight, bias, conv.padding, conv.stride, conv.dilation, conv.groups)  # type: ignore[arg-type]


class Autoencoder:
    """It leaves the weights on the CPU, for its owner to place."""

    def __init__(self, folder: Path, device: str, dtype: torch.dtype) -> None:
        self.vae, self.dtype = load_whole(AutoencoderKLWan, folder, dtype), dtype
        self.mean = torch.tensor(self.vae.config.latents_mean, device=device).view(-1, 1, 1, 1)
        self.std = torch.tensor(self.vae.config.latents_std, device=device).view(-1, 1, 1, 1)
        if (device, dtype) == ("cpu", torch.float32) and torch.backends.mkldnn.is_available():
            for conv in (each for each in self.vae.modules() if isinstance(each, nn.Conv3d)):
                vars(conv)["_conv_forward"] = partial(convolve_fast, conv)

    def encode(self, frames: Tensor) -> Tensor:
        """(T, H, W, 3) to (1, C, t, h, w). The VAE is causal, so a first frame can be encoded alone."""
        pixels = frames.to(self.mean.device).permute(3, 0, 1, 2)[None] / 127.5 - 1
        return (self.vae.encode(pixels.to(self.dtype)).latent_dist.mode().float() - self.mean) / self.std

    def chunks(self, latents: Tensor) -> Iterator[Tensor]:
        """The frames of one latent frame after another. Only what the convolutions keep is carried over."""
        kept = [None] * len(list(self.vae.decoder.modules()))
        for index, frame in enumerate(latents.split(1, dim=2)):
            frame = self.vae.post_quant_conv((frame * self.std + self.mean).to(self.dtype))
            pixels = self.vae.decoder(frame, feat_cache=kept, feat_idx=[0], first_chunk=index == 0)
            yield to_bytes(unpatchify(pixels, self.vae.config.patch_size or 1)[0])

    @torch.no_grad()
    def decode(self, latents: Tensor, strips: Strips | None = None) -> Tensor:
        frames, done = torch.empty(0), 0
        with strips.splitting(self.vae.decoder) if strips else nullcontext():
            for chunk in self.chunks(latents):
                if not done:
                    count = 1 + (latents.shape[2] - 1) * 2 ** sum(self.vae.temperal_downsample)
                    frames = torch.empty(count, *chunk.shape[1:], dtype=torch.uint8)
                frames[done : done + len(chunk)] = chunk
                done += len(chunk)
        return frames
