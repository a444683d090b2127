"""NVFP4 for a VAE's 3-D convolutions. Torch has no such kernel, so they are stored small and computed wide."""

from typing import Any

import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from visualgen.config.quantization import Scheme
from visualgen.kernels.formats import NV_BLOCK, to_nvfp4
from visualgen.optimize.weight_formats import FORMATS, Packed, pack_weight, unpack


class PackedConvolution(nn.Module):
    """A convolution's weight in NVFP4. Blocks of 16 lie along the input channels, in it and in the activations."""

    geometry: tuple[Any, ...]

    def __init__(self, conv: nn.Conv3d) -> None:
        super().__init__()
        channels_last = conv.weight.detach().movedim(1, -1)
        self.shape = channels_last.shape
        self.geometry = (conv.stride, conv.padding, conv.dilation)
        matrix = rearrange(channels_last, "outputs t h w inputs -> (outputs t h w) inputs")
        packed = pack_weight(matrix, FORMATS["NVFP4"])
        for name, tensor in packed._asdict().items():
            self.register_buffer(name, tensor)

    def forward(self, x: Tensor, unused_weight: None, bias: Tensor | None) -> Tensor:
        """Stand in for `Conv3d._conv_forward`, whose arguments these are."""
        matrix = unpack(Packed(*self.buffers()), self.shape[-1], NV_BLOCK)
        weight = matrix.reshape(self.shape).movedim(-1, 1)
        rounded = to_nvfp4(x.movedim(1, -1).float()).movedim(-1, 1)
        return F.conv3d(rounded.to(x.dtype), weight.to(x.dtype), bias, *self.geometry)


def quantize_convolutions(vae: nn.Module, scheme: Scheme) -> int:
    """Store the convolutions that the scheme covers in NVFP4, and return how many.

    One whose channels fill no whole blocks is left as it is.
    """
    chosen = [
        module
        for name, module in vae.named_modules()
        if isinstance(module, nn.Conv3d) and scheme.covers(name) and module.in_channels % NV_BLOCK == 0
    ]
    for conv in chosen:
        packed = PackedConvolution(conv)
        conv.packed = packed  # as a submodule, so that its buffers move with the layer
        conv.register_parameter("weight", None)
        vars(conv)["_conv_forward"] = packed  # the layer's own forward still pads, and keeps its frames
    return len(chosen)
