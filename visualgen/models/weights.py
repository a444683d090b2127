"""Streams a denoiser's weights into a model on the meta device. Each is cut, adapted and quantized on its way."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from visualgen.config.quantization import Scheme
from visualgen.errors import CheckpointError
from visualgen.models.shards import PACKED, PLAIN, Entry, check_entries
from visualgen.optimize.linear import QuantizedLinear
from visualgen.optimize.lora import Delta
from visualgen.optimize.weight_formats import FORMATS, Packed, pack_weight, unpack

log = logging.getLogger(__name__)


class Cut(NamedTuple):
    """This rank's share of a linear layer: of its outputs (axis 0), or of its inputs (axis 1)."""

    axis: int
    start: int
    stop: int

    def slices(self, shrink: int = 1) -> tuple[slice, ...]:
        """`shrink` is the number of inputs to each column that is stored."""
        if self.axis == 0:
            return (slice(self.start, self.stop),)
        if self.start % shrink or self.stop % shrink:
            raise CheckpointError(f"tp_size would cut this checkpoint's blocks of {shrink} weights in two")
        return slice(None), slice(self.start // shrink, self.stop // shrink)


@dataclass
class Loader:
    entries: Mapping[str, Entry]
    device: str
    dtype_of: Callable[[str], torch.dtype]
    place: Callable[[str, Tensor], Tensor]  # a finished tensor, to where it is to stay
    scheme: Scheme | None = None
    never_quantized: Callable[[str], bool] = lambda layer: False
    deltas: Mapping[str, Delta] = field(default_factory=dict)
    cuts: Mapping[str, Cut] = field(default_factory=dict)

    def read_plain(self, layer: str, leaf: str) -> Tensor:
        name, cut = f"{layer}.{leaf}".lstrip("."), self.cuts.get(layer)
        if cut and leaf == "bias" and cut.axis == 1:  # the ranks' outputs are summed, so only one may add it
            return self.entries[name].read() * (cut.start == 0)
        tensor = self.entries[name].read(*cut.slices() if cut else ())
        if leaf == "weight" and (delta := self.deltas.get(layer)):
            up = delta.up[cut.slices()] if cut and cut.axis == 0 else delta.up
            down = delta.down[cut.slices()] if cut and cut.axis == 1 else delta.down
            return torch.addmm(*(each.to(self.device, torch.float32) for each in (tensor, up, down)))
        return tensor

    def read_number(self, name: str) -> Tensor:
        number = self.entries[name].read().float().reshape(())
        if not 0 < number < torch.inf:
            raise CheckpointError(f"{self.entries[name].shard}: {name} must be a positive number (got {number})")
        return number

    def read_packed(self, layer: str, columns: int) -> Packed:
        def read(leaf: str) -> Tensor:
            entry, cut = self.entries[f"{layer}.{leaf}"], self.cuts.get(layer)
            return (
                entry.read(*cut.slices(columns // entry.shape[1]) if cut else ())
                .to(self.device, copy=True)
                .contiguous()
            )

        if self.entries[f"{layer}.weight"].dtype == "U8":
            return Packed(read("weight"), read("weight_scale"), self.read_number(f"{layer}.weight_scale_2"))
        return Packed(read("weight"), self.read_number(f"{layer}.weight_scale"))

    def load_linear(self, layer: str, linear: nn.Linear) -> nn.Module:
        scheme, cut, name = self.scheme, self.cuts.get(layer), f"{layer}.weight"
        columns = cut.stop - cut.start if cut and cut.axis == 1 else linear.in_features
        wanted = scheme and scheme.covers(layer) and not self.never_quantized(layer)
        stored = None if self.entries[name].dtype in PLAIN else self.read_packed(layer, linear.in_features)
        algo = PACKED.get(self.entries[name].dtype) or (scheme.algo if scheme else "")
        result: nn.Module = linear
        if scheme and wanted and (stored or scheme.at_load):
            packed = stored or pack_weight(self.read_plain(layer, "weight").to(self.device), FORMATS[algo])
            input_scale = self.read_number(f"{layer}.input_scale") if stored and scheme.static_inputs else None
            result = QuantizedLinear(algo, packed, columns, self.device, input_scale)
            for leaf, tensor in result.named_buffers():
                setattr(result, leaf, self.place(name, tensor))
        elif scheme and stored:
            linear.weight = self.finish(name, unpack(stored, columns, FORMATS[algo].run))
        else:
            linear.weight = self.finish(name, self.read_plain(layer, "weight"))
        if linear.bias is not None:
            bias = self.finish(f"{layer}.bias", self.read_plain(layer, "bias"))
            result.bias = bias if result is linear else bias.data
        return result

    def finish(self, name: str, tensor: Tensor) -> nn.Parameter:
        own = tensor.to(self.dtype_of(name), memory_format=torch.contiguous_format, copy=True)  # not the mapped file's
        return nn.Parameter(self.place(name, own), requires_grad=False)

    def load(self, model: nn.Module, unused: Callable[[str], bool]) -> None:
        parameters = {name: weight.shape for name, weight in model.named_parameters() if not unused(name)}
        layers = {
            name: model.get_submodule(name) for name in dict.fromkeys(key.rpartition(".")[0] for key in parameters)
        }
        linears = {name for name, layer in layers.items() if type(layer) is nn.Linear}
        entries = {name: entry for name, entry in self.entries.items() if not unused(name)}
        check_entries(entries, parameters, linears, self.scheme)
        for done, (name, layer) in enumerate(layers.items()):
            if len(layers) > 200 and done % 100 == 0:
                log.info("Loaded %d of %d layers", done, len(layers))
            if name in linears and isinstance(layer, nn.Linear):
                model.set_submodule(name, self.load_linear(name, layer))
                continue
            for leaf, _ in list(layer.named_parameters(recurse=False)):
                layer.register_parameter(leaf, self.finish(f"{name}.{leaf}".lstrip("."), self.read_plain(name, leaf)))
