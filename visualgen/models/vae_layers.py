"""Faster layers for diffusers' Wan VAE. Each takes the place of one module's `forward`, and the modules all stay.

Two of them save arithmetic, on any device. A first frame has only zeros before it, so two thirds of each causal
convolution can be left out. And doubling a picture before a 3x3 convolution is the same as four 2x2 convolutions of
the picture itself.
"""

from collections.abc import Callable
from functools import cache, partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.autoencoders.autoencoder_kl_wan import (
    DupUp3D,
    WanCausalConv3d,
    WanResample,
    WanResidualBlock,
    WanRMS_norm,
    WanUpsample,
)
from einops import rearrange
from torch import Tensor, nn

from visualgen.models.weights import activate_in_place
from visualgen.optimize.onednn import CausalConvolution, FloatFilter

# After doubling, an even row sees the row above through the filter's first row, and its own through the other two.
# An odd row sees its own through the first two, and the row below through the last. Columns go likewise.
FOLDS = (((1, 0, 0), (0, 1, 1)), ((1, 1, 0), (0, 0, 1)))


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


def rms_norm(x: Tensor, gamma: Tensor) -> Tensor:
    # diffusers divides by the length, or by 1e-12 if that is more. This is that floor at 1,000 channels: one that
    # followed the width would need a compiled graph for each.
    return F.rms_norm(x, [x.shape[-1]], gamma, eps=1e-27)


def fused_norm(norm: Any, x: Tensor) -> Tensor:
    """Take the norm over channels by one of torch's kernels. diffusers takes seven, and makes two float32 copies."""
    return rms_norm(x.movedim(1, -1), norm.gamma.flatten()).movedim(-1, 1)


def adapt_to_gpu(vae: nn.Module) -> None:
    """Put channels last, as tensor cores read them, and replace the layers that copy more than they must."""
    for module in vae.modules():
        if isinstance(module, nn.Conv3d):
            module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last_3d)
        elif isinstance(module, nn.Conv2d):
            module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last)
        elif isinstance(module, WanRMS_norm):
            module.forward = partial(fused_norm, module)


def causal_convolution(conv: Any, earlier_frames: int, x: Tensor, kept: Tensor | None = None) -> Tensor:
    """Put the `kept` frames before `x`, or zeros where the clip has none yet. The convolution pads the sides itself."""
    weight = conv.weight
    if kept is None and x.shape[2] == 1 and earlier_frames and weight is not None:  # NVFP4 keeps its own weight
        return conv._conv_forward(x, weight[:, :, earlier_frames:], conv.bias)
    if kept is not None and earlier_frames:
        x = torch.cat([kept, x], dim=2)
        earlier_frames -= kept.shape[2]
    if earlier_frames:
        x = F.pad(x, (0, 0, 0, 0, earlier_frames, 0))
    return conv._conv_forward(x, weight, conv.bias)


def fold_doubling(weight: Tensor) -> Tensor:
    """Turn a 3x3 filter on a doubled picture into 2x2 filters, one for each of the four pixels that a pixel becomes."""
    folds = torch.tensor(FOLDS, dtype=torch.float32, device=weight.device)
    folded = torch.einsum("ayh,bxw,oihw->aboiyx", folds, folds, weight.float())
    return folded.flatten(0, 2).to(weight.dtype).contiguous(memory_format=torch.channels_last)


def doubling_convolution(convolve: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Run the filters of `fold_doubling`, and interleave their results."""
    frames, _, height, width = x.shape
    parts = rearrange(convolve(x), "t (a b c) h w -> a b t h w c", a=2, b=2)
    out = x.new_empty(frames, height, 2, width, 2, parts.shape[-1])
    for row in (0, 1):
        for column in (0, 1):
            out[:, :, row, :, column] = parts[row, column, :, row : row + height, column : column + width]
    return rearrange(out, "t h a w b c -> t c (h a) (w b)")


def convolve_plainly(conv: nn.Conv2d, x: Tensor) -> Tensor:
    return F.conv2d(x, conv.weight, conv.bias, padding=1)


def convolve_packed(packed: FloatFilter, bias: Tensor, x: Tensor) -> Tensor:
    return torch.cat([packed.convolve(packed.prepare(picture), bias) for picture in x.split(1)])


def repeat_pixels(shortcut: Any, x: Tensor, first_chunk: bool = False) -> Tensor:
    """Enlarge an up block's shortcut in one copy, with its channels last. diffusers takes two, and puts them first."""
    pixels = rearrange(x, "1 (c group) t h w -> group t h w c", c=shortcut.out_channels)
    _, frames, height, width, channels = pixels.shape
    out = x.new_empty(frames, shortcut.factor_t, height, 2, width, 2, channels)
    for place, (time, row, column) in enumerate(product(range(shortcut.factor_t), (0, 1), (0, 1))):
        out[:, time, :, row, :, column] = pixels[place // shortcut.repeats]
    clip = rearrange(out, "t time h row w column c -> 1 c (t time) (h row) (w column)")
    return clip[:, :, shortcut.factor_t - 1 :] if first_chunk else clip


def upsamplers(vae: nn.Module) -> list[nn.Sequential]:
    """Find each pair of a doubling and the convolution behind it."""
    pairs = [module.resample for module in vae.modules() if isinstance(module, WanResample)]
    return [pair for pair in pairs if isinstance(pair, nn.Sequential) and isinstance(pair[0], WanUpsample)]


def save_arithmetic(vae: nn.Module) -> None:
    """Take the two savings, which change only the order of sums, and spare some copies."""
    conv: Any
    for conv in vae.modules():
        if isinstance(conv, WanCausalConv3d):
            columns, _, rows, _, earlier_frames, _ = conv._padding
            conv.padding = (0, rows, columns)
            conv.forward = partial(causal_convolution, conv, earlier_frames)
    for shortcut in vae.modules():
        if isinstance(shortcut, DupUp3D) and shortcut.in_channels % shortcut.out_channels == 0:
            shortcut.forward = partial(repeat_pixels, shortcut)
    for doubling, conv in upsamplers(vae):
        conv.weight.data = fold_doubling(conv.weight.data)
        conv.bias.data = conv.bias.data.repeat(4)
        doubling.forward = nn.Identity().forward
        conv.forward = partial(doubling_convolution, partial(convolve_plainly, conv))


def replace_convolution(conv: nn.Module, forward: Callable[..., Tensor]) -> None:
    conv.forward = forward
    conv.register_parameter("weight", None)  # `forward` has its own copy


def round_decoder(decoder: nn.Module) -> None:
    """After `save_arithmetic`, run a CPU decoder's residual blocks in INT8.

    They do most of the work, and their inputs are normed, so the norm's weights tell how large each channel is.
    """
    for block in decoder.modules():
        if isinstance(block, WanResidualBlock):
            for norm, conv in ((block.norm1, block.conv1), (block.norm2, block.conv2)):
                replace_convolution(conv, CausalConvolution(conv, channel_sizes=norm.gamma.detach().flatten()))


def pack_decoder(decoder: nn.Module) -> None:
    """After `save_arithmetic`, hand a CPU decoder's convolutions to oneDNN, but for any that are rounded."""
    conv: Any
    for conv in decoder.modules():
        if isinstance(conv, WanCausalConv3d) and conv.weight is not None:
            replace_convolution(conv, CausalConvolution(conv))
    for _, conv in upsamplers(decoder):
        convolve = partial(convolve_packed, FloatFilter(conv.weight.detach(), [1, 1]), conv.bias.detach())
        replace_convolution(conv, partial(doubling_convolution, convolve))


def norm_and_activate(pixels: Tensor, gamma: Tensor) -> Tensor:
    """Take the RMS norm of each row of (pixels, channels), and then its SiLU."""
    return F.silu(rms_norm(pixels, gamma), inplace=True)


@cache
def compiled_activation() -> Callable[[Tensor, Tensor], Tensor]:
    return torch.compile(norm_and_activate, dynamic=True)


def compiled_norm(norm: Any, x: Tensor) -> Tensor:
    channels_last = x.movedim(1, -1).contiguous()
    gamma = norm.gamma.detach().flatten()
    # Detached, it is no view, whose base's shape would be compiled into the graph.
    out = compiled_activation()(channels_last.flatten(0, -2).detach(), gamma)
    return out.view(channels_last.shape).movedim(-1, 1)


def compile_decoder(decoder: Any) -> None:
    """Compile each norm together with the SiLU behind it, into one kernel that serves all layers and sizes.

    The convolutions are cuDNN's either way. Whole blocks would need a graph for each width and length of chunk.
    """
    norms = [decoder.norm_out]
    decoder.nonlinearity = nn.Identity()
    for block in decoder.modules():
        if isinstance(block, WanResidualBlock):
            norms += [block.norm1, block.norm2]
            block.nonlinearity = nn.Identity()
    for norm in norms:
        norm.forward = partial(compiled_norm, norm)
