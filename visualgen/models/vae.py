"""Wan's VAE, which Cosmos3 shares: between uint8 pixels and the normalised float32 latents that denoisers work on."""

import gc
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKLWan
from diffusers.models.autoencoders.autoencoder_kl_wan import patchify, unpatchify
from einops import rearrange
from torch import Tensor

from visualgen.device import is_out_of_memory
from visualgen.errors import GenerationError
from visualgen.execution.memory import MOST_TILES
from visualgen.media.compare import psnr
from visualgen.models.tiles import Strips, Tile, cut_into_tiles
from visualgen.models.vae_layers import (
    adapt_to_cpu,
    adapt_to_gpu,
    compile_decoder,
    pack_decoder,
    round_decoder,
    save_arithmetic,
)
from visualgen.models.weights import load_whole
from visualgen.optimize.onednn import can_pack

NO_CONVOLUTION_PLAN = "unable to find an engine"  # what torch says when none of cuDNN's plans gets its workspace
# On a CPU, a narrower decoder keeps diffusers' order of sums. That holds the pocket models' pixels as they are.
LEAST_WIDTH = 32
CHECKED_GRID = (2, 3, 3)  # of the latents in the self-test: frames, rows and columns
LEAST_PSNR = 40


def to_bytes(pixels: Tensor) -> Tensor:
    """Convert (3, T, H, W) pixels between -1 and 1 to uint8 (T, H, W, 3)."""
    if not pixels.isfinite().all():  # as uint8 it would pass for black
        raise GenerationError("NaN or infinity in the VAE's output, though the latents were finite")
    levels = pixels.float().clamp(-1, 1).add_(1).mul_(127.5).round_()  # in place, to hold only one float32 copy
    return rearrange(levels.to(torch.uint8), "c t h w -> t h w c")


class Autoencoder:
    """Loads and runs the VAE. It leaves the weights on the CPU, for its owner to place.

    `int8` rounds a CPU decoder's main convolutions, and `compiled` compiles a GPU decoder. With `plain_weights`, every
    weight stays an ordinary tensor, which can be offloaded or quantized.
    """

    def __init__(
        self,
        folder: Path,
        device: str,
        dtype: torch.dtype,
        *,
        int8: bool = False,
        compiled: bool = False,
        plain_weights: bool = False,
    ) -> None:
        self.folder = folder
        self.device = device
        self.plain_weights = plain_weights
        self.warnings: list[str] = []
        if device == "cpu" and (int8 or dtype != torch.float32):
            self.load_checked(dtype, int8)
        else:
            self.load(dtype, int8=False)
        if compiled and device == "cuda":
            compile_decoder(self.vae.decoder)

    def load(self, dtype: torch.dtype, int8: bool) -> None:
        """Read the weights, and put in the layers that suit the device."""
        self.vae: Any = None  # any earlier copy goes first
        gc.collect()
        self.vae = load_whole(AutoencoderKLWan, self.folder, dtype)
        self.dtype = dtype
        self.kernel: str | None = None  # for the receipt, if the convolutions are not plain ones in the planned dtype
        config = self.vae.config
        self.mean = torch.tensor(config.latents_mean, device=self.device).view(-1, 1, 1, 1)
        self.std = torch.tensor(config.latents_std, device=self.device).view(-1, 1, 1, 1)
        if self.device == "cuda":
            adapt_to_gpu(self.vae)
            save_arithmetic(self.vae)
            return
        if can_pack(dtype):
            adapt_to_cpu(self.vae)
        if (config.decoder_base_dim or config.base_dim) < LEAST_WIDTH:
            return
        save_arithmetic(self.vae)
        if self.plain_weights:
            return
        if int8:
            round_decoder(self.vae.decoder)
            self.kernel = "int8"
        if can_pack(dtype):
            pack_decoder(self.vae.decoder)

    def load_checked(self, dtype: torch.dtype, int8: bool) -> None:
        """Load a narrow format, and keep it only if it decodes a few latents as float32 does."""
        self.load(torch.float32, int8=False)
        latents = torch.randn(1, len(self.mean), *CHECKED_GRID, generator=torch.Generator().manual_seed(0))
        wanted = self.decode(latents)
        try:
            self.load(dtype, int8)
            quality = psnr(self.decode(latents), wanted)
            if quality >= LEAST_PSNR:
                return
            fault = f"it keeps {quality:.1f} dB of float32's picture, under {LEAST_PSNR}"
        except (RuntimeError, GenerationError) as error:  # oneDNN has no such kernel for this CPU, or it gave NaN
            fault = str(error).partition("\n")[0]
        name = "int8" if int8 else str(dtype).removeprefix("torch.")
        self.warnings.append(f"the VAE failed its self-test in {name}, so it runs in float32, which is slower: {fault}")
        self.load(torch.float32, int8=False)
        if dtype != torch.float32:
            self.kernel = "float32"

    def encode(self, frames: Tensor) -> Tensor:
        """Encode frames (T, H, W, 3), uint8 or floats from -1 to 1, as (1, C, t, h, w).

        The VAE is causal, so a clip's opening can be encoded alone, and the device holds one latent's frames at a time.
        """
        kept = [None for _ in self.vae.encoder.modules()]
        step = 2 ** sum(self.vae.temperal_downsample)
        groups = [frames[:1], *(frames[start : start + step] for start in range(1, len(frames) - step + 1, step))]
        encoded = []
        for group in groups:
            pixels = rearrange(group.to(self.mean.device), "t h w c -> 1 c t h w")
            if not pixels.is_floating_point():
                pixels = pixels / 127.5 - 1
            patches = patchify(pixels.to(self.dtype), self.vae.config.patch_size or 1)
            encoded.append(self.vae.encoder(patches, feat_cache=kept, feat_idx=[0]))
        latents, _log_variance = self.vae.quant_conv(torch.cat(encoded, dim=2)).chunk(2, dim=1)
        return (latents.float() - self.mean) / self.std

    def decoded_groups(self, latents: Tensor) -> Iterator[Tensor]:
        """Decode one latent frame after another, to (3, T, H, W). Only what the convolutions keep is carried over."""
        kept = [None for _ in self.vae.decoder.modules()]  # more than enough slots: one for each convolution
        for index, frame in enumerate(latents.split(1, dim=2)):
            frame = self.vae.post_quant_conv((frame * self.std + self.mean).to(self.dtype))
            pixels = self.vae.decoder(frame, feat_cache=kept, feat_idx=[0], first_chunk=index == 0)
            yield unpatchify(pixels, self.vae.config.patch_size or 1)[0]

    def empty_frames(self, latents: Tensor) -> Tensor:
        """Make room on the host for all that `latents` decode to."""
        count, height, width = latents.shape[2:]
        frames = 1 + (count - 1) * 2 ** sum(self.vae.temperal_downsample)
        growth = 2 ** (len(self.vae.decoder.up_blocks) - 1) * (self.vae.config.patch_size or 1)
        return torch.empty(frames, growth * height, growth * width, 3, dtype=torch.uint8)

    @torch.no_grad()
    def decode_into(self, frames: Tensor, latents: Tensor, tail: Tensor | None) -> None:
        """Fill `frames` a few at a time, so that the device never holds the whole clip."""
        tail_start = len(frames) - (0 if tail is None else len(tail))
        done = 0
        for pixels in self.decoded_groups(latents):
            count = pixels.shape[1]
            frames[done : done + count] = to_bytes(pixels)
            if tail is not None and done + count > tail_start:
                last = pixels[:, max(tail_start - done, 0) :].float().clamp(-1, 1)
                tail[max(done - tail_start, 0) : done + count - tail_start] = rearrange(last, "c t h w -> t h w c")
            done += count

    def decode_split(self, latents: Tensor, strips: Strips, tail: Tensor | None = None) -> Tensor:
        """Decode together with other ranks, each of which takes one strip of the picture."""
        frames = self.empty_frames(latents)
        with strips.splitting(self.vae.decoder):
            self.decode_into(frames, latents, tail)
        return frames

    def decode_tiles(self, frames: Tensor, latents: Tensor, tiles: list[Tile], tail: Tensor | None = None) -> None:
        for tile in tiles:
            with tile.decoding(self.vae.decoder) if len(tiles) > 1 else nullcontext():
                self.decode_into(tile.part_of(frames), latents, None if tail is None else tile.part_of(tail))

    def decode(
        self, latents: Tensor, on_tiles: Callable[[int], object] | None = None, tail: Tensor | None = None
    ) -> Tensor:
        """Decode to uint8 (T, H, W, 3). If memory runs out, start again in more tiles, and tell `on_tiles` how many.

        Memory peaks within the first four latent frames, so a try that fails costs little.
        `tail`, float32 (T, H, W, 3), is filled with the last frames before they are rounded.
        """
        frames = self.empty_frames(latents)
        count = 1
        while True:
            tiles = cut_into_tiles(latents, count)
            try:
                self.decode_tiles(frames, latents, tiles, tail)
                break
            except (RuntimeError, MemoryError) as error:
                may_be_short = is_out_of_memory(error) or NO_CONVOLUTION_PLAN in str(error)
                if not may_be_short or count >= MOST_TILES:
                    raise
            count *= 2  # by now the error, and the tensors that it held, have gone
        if on_tiles and len(tiles) > 1:
            on_tiles(len(tiles))
        return frames
