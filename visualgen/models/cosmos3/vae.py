"""Between uint8 pixels and the normalised float32 latents that the transformer works on."""

from pathlib import Path

import torch
from diffusers import AutoencoderKLWan
from torch import Tensor

from visualgen.errors import CheckpointError, GenerationError


class Autoencoder:
    def __init__(self, folder: Path, device: str, dtype: torch.dtype) -> None:
        try:
            vae, report = AutoencoderKLWan.from_pretrained(
                folder, dtype=dtype, use_safetensors=True, local_files_only=True, output_loading_info=True
            )
        except (OSError, ValueError) as error:
            raise CheckpointError(f"cannot load the VAE in {folder}: {error}") from None
        if missing := report["missing_keys"]:
            raise CheckpointError(f"the VAE in {folder} lacks {len(missing)} tensors, {min(missing)} among them")
        self.vae = vae.to(device)
        self.mean = torch.tensor(vae.config.latents_mean, device=device).view(-1, 1, 1, 1)
        self.std = torch.tensor(vae.config.latents_std, device=device).view(-1, 1, 1, 1)

    def encode(self, frames: Tensor) -> Tensor:
        """(T, H, W, 3) to (1, C, t, h, w). The VAE is causal, so a first frame can be encoded alone."""
        pixels = frames.to(self.mean.device).permute(3, 0, 1, 2)[None] / 127.5 - 1
        return (self.vae.encode(pixels.to(self.vae.dtype)).latent_dist.mode().float() - self.mean) / self.std

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        pixels = self.vae.decode((latents * self.std + self.mean).to(self.vae.dtype)).sample[0]
        if not pixels.isfinite().all():  # as uint8 it would pass for black
            raise GenerationError("NaN or infinity in the VAE's output, though the latents were finite")
        return pixels.float().add(1).mul_(127.5).round_().to("cpu", torch.uint8).permute(1, 2, 3, 0).contiguous()


def psnr(a: Tensor, b: Tensor) -> float:
    """Of uint8 pixels, in dB."""
    return float(10 * torch.log10(255**2 / (a.float() - b.float()).square().mean()))
