"""A VAE's convolutions on a CPU, with their weights *packed*: laid out as oneDNN reads them.

torch packs them again in every call, which on a small picture takes longer than the convolution. oneDNN's layout
depends on the picture's size, so here they are packed once for as long as that stays the same.

A 3-D convolution is kept as one 2-D *filter* for each frame that it sees, and takes one frame at a time. So frames of
zeros are left out, no frames are joined, and the layout does not depend on their number.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from einops import rearrange
from torch import Tensor

from visualgen.kernels import library

ONES = [1, 1]  # the stride and the dilation


def can_pack(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    return dtype == torch.float32 or bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


class FloatFilter:
    """A 2-D convolution in the dtype of its weight. A picture is (1, channels, height, width), channels last."""

    def __init__(self, weight: Tensor, padding: Sequence[int]) -> None:
        self.weight = weight.contiguous(memory_format=torch.channels_last)
        self.geometry = (list(padding), ONES, ONES, 1)
        self.packed_for: torch.Size | None = None

    def prepare(self, picture: Tensor) -> Tensor:
        return picture.contiguous(memory_format=torch.channels_last)

    def pack(self, shape: torch.Size) -> Tensor:
        if shape != self.packed_for:
            self.weight = torch.ops.mkldnn._reorder_convolution_weight(self.weight.to_dense(), *self.geometry, shape)
            self.packed_for = shape
        return self.weight

    def convolve(self, picture: Tensor, bias: Tensor) -> Tensor:
        weight = self.pack(picture.shape)
        return torch.ops.mkldnn._convolution_pointwise(picture, weight, bias, *self.geometry, "none", [], "")

    def add_to(self, out: Tensor, picture: Tensor) -> None:
        add_convolution = torch.ops.mkldnn._convolution_pointwise_.binary
        add_convolution(out, picture, self.pack(picture.shape), None, *self.geometry, "add", 1.0, None, [], None)


class RoundedPicture(NamedTuple):
    """A padded picture in 8 bits. It stands for `(codes - zero) * step`."""

    codes: Tensor
    zero: int
    step: float  # NaN if the picture held NaN or infinity, which codes would hide


class Int8Filter:
    """The same in 8 bits. The weights have a scale for each output channel, and each picture has one.

    Before they are rounded, a picture's channels are multiplied by `balance`, and their weights divided by it.
    """

    def __init__(self, weight: Tensor, padding: Sequence[int], balance: Tensor) -> None:
        weight = (weight / balance.view(-1, 1, 1)).contiguous()
        self.balance = balance
        self.padding = padding
        self.scales = torch.linalg.vector_norm(weight, math.inf, dim=(1, 2, 3)).clamp(min=1e-30) / 127
        codes = weight.div_(self.scales.view(-1, 1, 1, 1)).round_()
        self.sums = codes.sum((1, 2, 3)) * self.scales
        self.codes = codes.to(torch.int8)
        # Without VNNI, two products are added in 16 bits, which is safe only if the picture has 7.
        self.largest_code = 255 if library.has_vnni() else 127
        self.packed = self.codes
        self.packed_for: torch.Size | None = None

    def prepare(self, picture: Tensor) -> RoundedPicture:
        pixels = rearrange(picture, "1 c h w -> h w c") * self.balance
        least, most = (bound.item() for bound in torch.aminmax(pixels))
        if not math.isfinite(most - least):
            return self.prepare(torch.zeros_like(picture))._replace(step=math.nan)
        least = min(least, 0.0)
        step = max(max(most, 0.0) - least, 1e-30) / (self.largest_code - 1)  # one code is spare, for rounding `zero`
        zero = math.ceil(-least / step)
        rows, columns = self.padding
        height, width, channels = pixels.shape
        codes = torch.full((height + 2 * rows, width + 2 * columns, channels), zero, dtype=torch.uint8)
        # The copy cuts off fractions, so the half makes it round.
        offset = torch.tensor([zero + 0.5], dtype=torch.float32)
        codes[rows : rows + height, columns : columns + width] = torch.add(offset, pixels, alpha=1 / step, out=pixels)
        return RoundedPicture(codes[None].movedim(-1, 1), zero, step)

    def add_to(self, out: Tensor, picture: RoundedPicture) -> None:
        geometry = (ONES, [0, 0], ONES, 1)
        if picture.codes.shape != self.packed_for:
            shape = picture.codes.shape
            self.packed = torch.ops.onednn.qconv_prepack(self.codes, self.scales, 1.0, 0, *geometry, shape)
            self.packed_for = shape
        weight = (self.packed, self.scales, torch.zeros(len(self.scales), dtype=torch.long))
        bias = -picture.zero * picture.step * self.sums  # oneDNN's own zero point costs it up to half of its speed
        unscaled: tuple[Any, ...] = (1.0, 0, torch.float32, "none", [], "")
        out += torch.ops.onednn.qconv_pointwise(picture.codes, picture.step, 0, *weight, bias, *geometry, *unscaled)


def find_balance(weight: Tensor, channel_sizes: Tensor) -> Tensor:
    """Share out the unevenness of the input's channels equally between it and the weights, as SmoothQuant does."""
    weight_sizes = torch.linalg.vector_norm(weight.transpose(0, 1), dim=(1, 2, 3, 4), dtype=torch.float32)
    return (weight_sizes.clamp(min=1e-12) / channel_sizes.abs().clamp(min=1e-12)).sqrt()


class CausalConvolution:
    """Takes the place of the `forward` of one of Wan's causal 3-D convolutions.

    It runs in INT8 if it is given `channel_sizes`: how large each channel of its input is, beside the others.
    """

    def __init__(self, conv: Any, channel_sizes: Tensor | None = None) -> None:
        weight = conv.weight.detach()
        kind: Callable[..., Any] = FloatFilter
        if channel_sizes is not None:
            kind = partial(Int8Filter, balance=find_balance(weight, channel_sizes.float()))
        # The first sees the output's own frame, and each further one the frame before.
        self.filters = [kind(each, conv.padding[1:]) for each in reversed(weight.unbind(2))]
        self.bias = conv.bias.detach()

    def __call__(self, x: Tensor, kept: Tensor | None = None) -> Tensor:
        """Convolve (1, channels, frames, height, width), behind the frames that are `kept` of the last chunk."""
        count, height, width = x.shape[2:]
        out = self.bias.repeat(count, height, width, 1).movedim(-1, 1)
        frames = [frame for part in (kept, x) if part is not None for frame in part.unbind(2)]
        for time, frame in enumerate(frames, start=count - len(frames)):
            picture = self.filters[0].prepare(frame)
            for later, filter in enumerate(self.filters, start=time):
                if 0 <= later < count:
                    filter.add_to(out[later : later + 1], picture)
        return rearrange(out, "t c h w -> 1 c t h w")
