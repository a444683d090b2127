"""A linear layer whose weights stay in their narrow format."""

from collections.abc import Callable, Iterator
from functools import cache
from types import FunctionType
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from visualgen.kernels import int8_linear
from visualgen.kernels.arithmetic import FIRST_WITH_FP8
from visualgen.kernels.formats import E4M3_MAX, NV_RANGE
from visualgen.kernels.measure import find_error, sm_of
from visualgen.optimize import tensor_cores
from visualgen.optimize.weight_formats import FORMATS, Packed, largest, unpack


def pack_input(algo: str, rows: Tensor, input_scale: Tensor | None) -> Packed:
    pack = FORMATS[algo].inputs
    assert pack
    top = NV_RANGE if algo == "NVFP4" else E4M3_MAX
    return pack(rows.float(), largest(rows) if input_scale is None else input_scale * top)


def quantized_linear(
    algo: str, kernel: str, rows: Tensor, weights: Packed, input_scale: Tensor | None, bias: Tensor | None
) -> Tensor:
    """`kernel` is cpu, torch or emulated, which all round the input, or weights, which leaves it as it is."""
    format = FORMATS[algo]
    columns = rows.shape[1]
    bias = None if bias is None else bias.to(rows.dtype)
    if kernel == "cpu":
        return int8_linear.int8_linear(rows, weights.weight, weights.weight_scale, bias)
    if kernel == "torch":
        out = tensor_cores.multiply(algo, pack_input(algo, rows, input_scale), weights, rows.dtype)
        out = out if bias is None else out + bias
    else:
        wide = unpack(weights, columns, format.run, format.rows).to(rows.dtype)
        if kernel == "weights":
            return F.linear(rows, wide, bias)
        rounded = unpack(pack_input(algo, rows, input_scale), columns, format.run).to(rows.dtype)
        out = F.linear(rounded, wide, bias)
    return out.where(rows.isfinite().all(1, keepdim=True), torch.nan)  # saturating codes would hide them


@cache
def compiled_linear(algo: str) -> Callable[..., Tensor]:
    """Uncompiled, rounding passes over float32 copies of the input so often that FP8 is slower than bfloat16."""
    # Dynamo compiles one piece of code eight times at most, and then leaves it slow. So each format gets a copy.
    code = quantized_linear.__code__.replace(co_name=f"quantized_linear_{algo}")
    return torch.compile(FunctionType(code, globals()), dynamic=True)


@torch.library.custom_op("visualgen::uncompiled_linear", mutates_args=())
def opaque_linear(algo: str, kernel: str, rows: Tensor, tensors: list[Tensor | None]) -> Tensor:
    """`quantized_linear` as one node of a compiled graph, which the compiler does not look into."""
    weight, weight_scale, weight_scale_2, input_scale, bias = tensors
    assert weight is not None and weight_scale is not None
    weights = Packed(weight, weight_scale, weight_scale_2)
    return quantized_linear(algo, kernel, rows, weights, input_scale, bias).contiguous()


@opaque_linear.register_fake
def _(algo: str, kernel: str, rows: Tensor, tensors: list[Tensor]) -> Tensor:
    return rows.new_empty(rows.shape[0], tensors[0].shape[0])


def uncompiled_linear(
    algo: str, kernel: str, rows: Tensor, weights: Packed, input_scale: Tensor | None, bias: Tensor | None
) -> Tensor:
    if torch.compiler.is_compiling():
        return opaque_linear(algo, kernel, rows, [*weights, input_scale, bias])
    return quantized_linear(algo, kernel, rows, weights, input_scale, bias)


def can_compile(algo: str) -> bool:
    """Before sm_89, Triton has no FP8 type, which every format but the integer ones has in its codes or scales."""
    return algo in ("INT8", "W8A16") or sm_of("cuda") >= FIRST_WITH_FP8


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
        self.compiling: Literal["with its block", "always", "never"] = "with its block"
        shape = len(packed.weight), in_features
        if device == "cpu":
            self.kernel = "cpu" if algo == "INT8" and int8_linear.can_take(*shape) else "emulated"
        else:
            self.kernel = "torch" if tensor_cores.can_take(algo, *shape) else "emulated"
            self.compiling = "always" if can_compile(algo) else "never"

    @property
    def packed(self) -> Packed:
        return Packed(self.weight, self.weight_scale, self.weight_scale_2)

    def run(self, rows: Tensor, weights: Packed, input_scale: Tensor | None, bias: Tensor | None) -> Tensor:
        """This layer's way of computing, on the given tensors."""
        function: Callable[..., Tensor] = quantized_linear
        if self.compiling == "never":
            function = uncompiled_linear
        elif self.compiling == "always" and not torch.compiler.is_compiling():
            function = compiled_linear(self.algo)
        return function(self.algo, "weights" if self.exact_inputs else self.kernel, rows, weights, input_scale, bias)

    def forward(self, x: Tensor) -> Tensor:
        out = self.run(x.reshape(-1, x.shape[-1]), self.packed, self.input_scale, self.bias)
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
    """Run a layer as a request would, compiled or not, beside its plain emulation. If it errs or fails, say how."""
    tensors = layer.packed, layer.input_scale, layer.bias
    on_device = tree_map_only(Tensor, lambda tensor: tensor.to(device), tensors)  # the layer may be offloaded
    x = torch.randn(77, layer.in_features, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    try:
        got = layer.run(x, *on_device)
    except (RuntimeError, ValueError) as error:  # the compiler's errors are among them
        return str(error).partition("\n")[0]
    wanted = quantized_linear(layer.algo, "weights" if layer.exact_inputs else "emulated", x, *on_device)
    distance = find_error(got, wanted).relative_l1
    return "" if distance <= 0.04 else f"it is {distance:.1%} from its emulation"


def settle_kernels(layers: list[QuantizedLinear], device: str, dtype: torch.dtype) -> Iterator[str]:
    """Test one layer of each shape, and step those that fail down: to uncompiled, then to emulated. Yields warnings."""
    by_shape: dict[object, list[QuantizedLinear]] = {}
    for layer in layers:
        by_shape.setdefault((layer.algo, layer.weight.shape), []).append(layer)
    for alike in by_shape.values():
        first = alike[0]
        failed = f"the {first.algo} kernel failed its self-test at {list(first.weight.shape)}"
        if first.compiling == "always":
            problem = find_fault(first, device, dtype)
            if not problem:
                continue
            yield f"{failed} when compiled, so it runs uncompiled, which is slower: {problem}"
            for layer in alike:
                layer.compiling = "never"
        if first.kernel != "emulated" and not first.exact_inputs and (problem := find_fault(first, device, dtype)):
            yield f"{failed}: {problem}"
            for layer in alike:
                layer.kernel = "emulated"
