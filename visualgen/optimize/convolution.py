"""NVFP4 for a VAE's 3-D convolutions. Torch has no such kernel, so they are stored small and computed wide."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from visualgen.config.quantization import Scheme
from visualgen.kernels.formats import NV_BLOCK, to_nvfp4
from visualgen.optimize.weight_formats import FORMATS, Packed, pack_weight, unpack


class PackedConvolution(nn.Module):
    """Blocks of 16 lie along the input channels, in the weights and in the activations."""

    geometry: tuple[Any, ...]

    def __init__(self, conv: nn.Conv3d) -> None:
        super().__init__()
        channels_last = conv.weight.detach().movedim(1, -1)
        self.shape, self.geometry = channels_last.shape, (conv.stride, conv.padding, conv.dilation)
        for name, tensor in pack_weight(channels_last.flatten(0, 3), FORMATS["NVFP4"])._asdict().items():
            self.register_buffer(name, tensor)

    def forward(self, x: Tensor, unused_weight: None, bias: Tensor | None) -> Tensor:
        weight = unpack(Packed(*self.buffers()), self.shape[-1], NV_BLOCK).reshape(self.shape).movedim(-1, 1)
        rounded = to_nvfp4(x.movedim(1, -1).float()).movedim(-1, 1)
        return F.conv3d(rounded.to(x.dtype), weight.to(x.dtype), bias, *self.geometry)


def quantize_convolutions(vae: nn.Module, scheme: Scheme) -> int:
    """Returns how many. One whose channels fill no whole blocks is left as it is."""
    chosen = [
        module
        for name, module in vae.named_modules()
        if isinstance(module, nn.Conv3d) and scheme.covers(name) and module.in_channels % NV_BLOCK == 0
    ]
    for conv in chosen:
        conv.packed = packed = PackedConvolution(conv)
        conv.register_parameter("weight", None)
        vars(conv)["_conv_forward"] = packed  # the layer's own forward still pads, and keeps its frames
    return len(chosen)
