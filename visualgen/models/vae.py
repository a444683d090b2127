"""Wan's VAE, which Cosmos3 shares: between uint8 pixels and the normalised float32 latents that denoisers work on."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLWan
from diffusers.models.autoencoders.autoencoder_kl_wan import WanCausalConv3d, WanRMS_norm, WanUpsample, unpatchify
from einops import rearrange
from torch import Tensor, nn

from visualgen.device import is_out_of_memory
from visualgen.errors import GenerationError
from visualgen.execution.memory import MOST_TILES
from visualgen.models.tiles import Strips, Tile, cut_into_tiles
from visualgen.models.weights import activate_in_place, load_whole

NO_CONVOLUTION_PLAN = "unable to find an engine"  # what torch says when none of cuDNN's plans gets its workspace


def to_bytes(pixels: Tensor) -> Tensor:
    """Convert (3, T, H, W) pixels between -1 and 1 to uint8 (T, H, W, 3)."""
    if not pixels.isfinite().all():  # as uint8 it would pass for black
        raise GenerationError("NaN or infinity in the VAE's output, though the latents were finite")
    levels = pixels.float().clamp(-1, 1).add_(1).mul_(127.5).round_()  # in place, to hold only one float32 copy
    return rearrange(levels.to(torch.uint8), "c t h w -> t h w c")


class Autoencoder:
    """Loads and runs the VAE. It leaves the weights on the CPU, for its owner to place."""

    def __init__(
        self, folder: Path, device: str, dtype: torch.dtype, *, int8: bool = False, compiled: bool = False
    ) -> None:
        self.vae = load_whole(AutoencoderKLWan, folder, dtype)
        self.kernel: str | None = None  # for the receipt, if the convolutions are not plain ones in `dtype`
        self.warnings: list[str] = []
        self.dtype = dtype
        self.mean = torch.tensor(self.vae.config.latents_mean, device=device).view(-1, 1, 1, 1)
        self.std = torch.tensor(self.vae.config.latents_std, device=device).view(-1, 1, 1, 1)
        if device == "cuda":
            adapt_to_gpu(self.vae)
        elif device == "cpu" and dtype == torch.float32 and torch.backends.mkldnn.is_available():
            adapt_to_cpu(self.vae)

    def encode(self, frames: Tensor) -> Tensor:
        """Encode (T, H, W, 3) frames as (1, C, t, h, w). The VAE is causal, so a first frame can be encoded alone."""
        pixels = rearrange(frames.to(self.mean.device), "t h w c -> 1 c t h w") / 127.5 - 1
        latents = self.vae.encode(pixels.to(self.dtype)).latent_dist.mode()
        return (latents.float() - self.mean) / self.std

    def chunks(self, latents: Tensor) -> Iterator[Tensor]:
        """Decode one latent frame after another. Only what the convolutions keep is carried over."""
        kept = [None for _ in self.vae.decoder.modules()]  # more than enough slots: one for each convolution
        for index, frame in enumerate(latents.split(1, dim=2)):
            frame = self.vae.post_quant_conv((frame * self.std + self.mean).to(self.dtype))
            pixels = self.vae.decoder(frame, feat_cache=kept, feat_idx=[0], first_chunk=index == 0)
            yield to_bytes(unpatchify(pixels, self.vae.config.patch_size or 1)[0])

    def empty_frames(self, latents: Tensor) -> Tensor:
        """Make room on the host for all that `latents` decode to."""
        count, height, width = latents.shape[2:]
        frames = 1 + (count - 1) * 2 ** sum(self.vae.temperal_downsample)
        growth = 2 ** (len(self.vae.decoder.up_blocks) - 1) * (self.vae.config.patch_size or 1)
        return torch.empty(frames, growth * height, growth * width, 3, dtype=torch.uint8)

    @torch.no_grad()
    def decode_into(self, frames: Tensor, latents: Tensor) -> None:
        """Fill `frames` chunk by chunk, so that the device never holds the whole clip."""
        done = 0
        for chunk in self.chunks(latents):
            frames[done : done + len(chunk)] = chunk
            done += len(chunk)

    def decode_split(self, latents: Tensor, strips: Strips) -> Tensor:
        """Decode together with other ranks, each of which takes one strip of the picture."""
        frames = self.empty_frames(latents)
        with strips.splitting(self.vae.decoder):
            self.decode_into(frames, latents)
        return frames

    def decode_tiles(self, frames: Tensor, latents: Tensor, tiles: list[Tile]) -> None:
        for tile in tiles:
            with tile.decoding(self.vae.decoder) if len(tiles) > 1 else nullcontext():
                self.decode_into(tile.part_of(frames), latents)

    def decode(self, latents: Tensor, on_tiles: Callable[[int], object] | None = None) -> Tensor:
        """Decode to uint8 (T, H, W, 3). If memory runs out, start again in more tiles, and tell `on_tiles` how many.

        Memory peaks within the first four latent frames, so a try that fails costs little.
        """
        frames = self.empty_frames(latents)
        count = 1
        while True:
            tiles = cut_into_tiles(latents, count)
            try:
                self.decode_tiles(frames, latents, tiles)
                break
            except (RuntimeError, MemoryError) as error:
                may_be_short = is_out_of_memory(error) or NO_CONVOLUTION_PLAN in str(error)
                if not may_be_short or count >= MOST_TILES:
                    raise
            count *= 2  # by now the error, and the tensors that it held, have gone
        if on_tiles and len(tiles) > 1:
            on_tiles(len(tiles))
        return frames


def convolve_fast(conv: nn.Conv3d, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Convolve by oneDNN. For one short chunk of frames, torch picks a CPU kernel that is several times slower."""
    x = x.contiguous(memory_format=torch.channels_last_3d)  # the norms over channels gain from it too
    return torch.mkldnn_convolution(x, weight, bias, conv.padding, conv.stride, conv.dilation, conv.groups)  # type: ignore[arg-type]


def norm_in_place(norm: Any, x: Tensor) -> Tensor:
    """Do diffusers' own arithmetic in one new tensor. It makes four, and a CPU pays for every fresh page."""
    return F.normalize(x, dim=1).mul_(norm.scale).mul_(norm.gamma).add_(norm.bias)


def adapt_to_cpu(vae: nn.Module) -> None:
    activate_in_place(vae)
    for module in vae.modules():
        if isinstance(module, nn.Conv3d):
            vars(module)["_conv_forward"] = partial(convolve_fast, module)
        elif isinstance(module, WanRMS_norm):
            module.forward = partial(norm_in_place, module)


def fused_norm(norm: Any, x: Tensor) -> Tensor:
    """Take the norm over channels by one of torch's kernels. diffusers takes seven, and makes two float32 copies."""
    channels = x.shape[1]
    least = 1e-24 / channels  # diffusers divides by the length, or by 1e-12 if that is more
    return F.rms_norm(x.movedim(1, -1), [channels], norm.gamma.flatten(), least).movedim(-1, 1)


def causal_convolution(conv: Any, earlier_frames: int, x: Tensor, kept: Tensor | None = None) -> Tensor:
    """Put the `kept` frames before `x`, or zeros where the clip has none yet. The convolution pads the sides itself."""
    if kept is not None and earlier_frames:
        x = torch.cat([kept, x], dim=2)
        earlier_frames -= kept.shape[2]
    if earlier_frames:
        x = F.pad(x, (0, 0, 0, 0, earlier_frames, 0))
    return conv._conv_forward(x, conv.weight, conv.bias)


def adapt_to_gpu(vae: nn.Module) -> None:
    """Put channels last, as tensor cores read them, and replace the layers that copy more than they must."""
    module: Any
    for module in vae.modules():
        if isinstance(module, WanCausalConv3d):
            module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last_3d)
            columns, _, rows, _, earlier_frames, _ = module._padding
            module.padding = (0, rows, columns)
            module.forward = partial(causal_convolution, module, earlier_frames)
        elif isinstance(module, nn.Conv2d):
            module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last)
        elif isinstance(module, WanRMS_norm):
            module.forward = partial(fused_norm, module)
        elif isinstance(module, WanUpsample):
            module.forward = partial(nn.Upsample.forward, module)  # repeating a pixel needs no float32
