"""A linear layer whose weights stay in their narrow format."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from visualgen.kernels import int8_linear
from visualgen.kernels.formats import E4M3_MAX, NV_RANGE
from visualgen.kernels.measure import find_error
from visualgen.optimize import tensor_cores
from visualgen.optimize.weight_formats import FORMATS, Packed, largest, unpack


class QuantizedLinear(nn.Module):
    weight: Tensor
    weight_scale: Tensor
    weight_scale_2: Tensor | None
    input_scale: Tensor | None  # calibrated; without it, each call finds its own
    bias: Tensor | None

    def __init__(
        self, algo: str, packed: Packed, in_features: int, device: str, input_scale: Tensor | None = None
    ) -> None:
        super().__init__()
        self.algo, self.format, self.in_features = algo, FORMATS[algo], in_features
        for name, tensor in (*packed._asdict().items(), ("input_scale", input_scale), ("bias", None)):
            self.register_buffer(name, tensor)
        self.exact_inputs = self.format.inputs is None  # a step policy sets it too
        shape = len(packed.weight), in_features
        if device == "cpu":
            self.kernel = "cpu" if algo == "INT8" and int8_linear.can_take(*shape) else "emulated"
        else:
            self.kernel = "torch" if tensor_cores.can_take(algo, *shape) else "emulated"

    def pack_input(self, rows: Tensor) -> Packed:
        assert self.format.inputs
        top = NV_RANGE if self.algo == "NVFP4" else E4M3_MAX
        return self.format.inputs(rows.float(), largest(rows) if self.input_scale is None else self.input_scale * top)

    def forward(self, x: Tensor) -> Tensor:
        weights, rows = Packed(self.weight, self.weight_scale, self.weight_scale_2), x.reshape(-1, x.shape[-1])
        bias = None if self.bias is None else self.bias.to(x.dtype)
        if self.exact_inputs or self.kernel == "emulated":
            if not self.exact_inputs:
                rows = unpack(self.pack_input(rows), self.in_features, self.format.run).to(x.dtype)
            out = F.linear(rows, unpack(weights, self.in_features, self.format.run, self.format.rows).to(x.dtype), bias)
        elif self.kernel == "cpu":
            out = int8_linear.int8_linear(rows, self.weight, self.weight_scale, bias)
        else:
            out = tensor_cores.multiply(self.algo, self.pack_input(rows), weights, x.dtype)
            out = out if bias is None else out + bias
        if not (self.kernel == "cpu" or self.exact_inputs):
            out = out.where(rows.isfinite().all(1, keepdim=True), torch.nan)  # saturating codes would hide them
        return out.unflatten(0, x.shape[:-1]) if x.ndim > 1 else out[0]


def describe_kernels(layers: list[QuantizedLinear]) -> tuple[str | None, list[str]]:
    """Their name in the receipt, and its warnings."""
    if not layers:
        return None, []
    algo = " and ".join(sorted({layer.algo for layer in layers}))
    slow = sum(layer.kernel == "emulated" for layer in layers)
    if layers[0].format.inputs is None:
        return f"weights-{algo.lower()}", []
    note = (
        f"{algo} arithmetic is emulated in {slow} of {len(layers)} linear layers: they are stored small, but are slower"
    )
    return "+".join(sorted({f"{layer.kernel}-{layer.algo.lower()}" for layer in layers})), [note] * bool(slow)


@torch.no_grad()
def find_fault(layer: QuantizedLinear, device: str, dtype: torch.dtype) -> str:
    """Run a fast kernel beside its emulation. If it errs or fails, say how."""
    trial = copy.deepcopy(layer).to(device)  # the layer itself may be offloaded
    x = torch.randn(77, layer.in_features, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    try:
        got = trial(x)
    except (RuntimeError, ValueError) as error:
        return str(error).partition("\n")[0]
    trial.kernel = "emulated"
    distance = find_error(got, trial(x)).relative_l1
    return "" if distance <= 0.04 else f"it is {distance:.1%} from its emulation"
