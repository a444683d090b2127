"""Linear layers whose weights are laid out once for oneDNN.

On a CPU, torch's own layer repacks its weights at every call with more than one row, so that checking two tokens can
cost twice as much as one.
"""

import platform

import torch
from torch import Tensor, nn


class PackedLinear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), 16)  # the usual number of rows
        self.bias = linear.bias

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self.packed, self.bias, "none", [], "")


def pack_linears(module: nn.Module) -> None:
    """In place, for a float32 model on a CPU. Other machines than x86 keep torch's own layers."""
    if platform.machine() not in ("x86_64", "AMD64") or not hasattr(torch.ops.mkldnn, "_reorder_linear_weight"):
        return
    for name, child in module.named_children():
        if type(child) is nn.Linear:
            setattr(module, name, PackedLinear(child))
        else:
            pack_linears(child)
