"""A denoiser's weight files. Their headers are checked against the model before any tensor is read."""

import logging
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from pickle import UnpicklingError
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from visualgen.checkpoint.weight_files import choose_set
from visualgen.config.quantization import Scheme
from visualgen.errors import CheckpointError
from visualgen.kernels.formats import NV_BLOCK

log = logging.getLogger(__name__)

SINGLE_FILE = "diffusion_pytorch_model.safetensors"
# Dtypes, as safetensors names them: those of plain weights, and those of quantized ones with their `quant_algo`.
PLAIN = ("BF16", "F16", "F32", "F64")
PACKED = {"F8_E4M3": "FP8", "U8": "NVFP4"}
DTYPE_NAMES = {
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.uint8: "U8",
}
RESTATED = re.compile(r"_quantizer\._(amax|scale|double_scale)$")  # ModelOpt may keep these beside the scales


class Entry(NamedTuple):
    """One tensor of a weight file, not yet read."""

    shard: Path
    key: str
    shape: list[int]
    dtype: str
    mapped: Tensor | None = None  # for a .bin file, which cannot be opened for one tensor

    def read(self, *index: slice) -> Tensor:
        """Read the tensor, or a slice of it. The file is opened anew, so that pages read before do not stay mapped."""
        if self.mapped is not None:
            return self.mapped[index]
        with safe_open(self.shard, "pt") as file:
            return file.get_slice(self.key)[index] if index else file.get_tensor(self.key)


def list_safetensors(shard: Path) -> list[Entry]:
    with safe_open(shard, "pt") as file:
        parts = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
        return [Entry(shard, key, part.get_shape(), part.get_dtype()) for key, part in parts.items()]


def list_pickle(shard: Path) -> list[Entry]:
    """List the tensors of a .bin file.

    `weights_only` keeps the file from running code. Only torch's zip format can be mapped rather than read.
    """
    try:
        tensors = torch.load(shard, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(shard))
    except UnpicklingError:  # its message advises turning the protection off
        tensors = None
    if not isinstance(tensors, dict) or not all(isinstance(each, Tensor) for each in tensors.values()):
        raise ValueError("it is damaged, or holds something other than tensors")
    return [
        Entry(shard, key, list(tensor.shape), DTYPE_NAMES.get(tensor.dtype, str(tensor.dtype)), tensor.detach())
        for key, tensor in tensors.items()
    ]


def read_headers(folder: Path) -> dict[str, Entry]:
    """List every tensor of the set of weights that `choose_set` picks, by its name in the model."""
    chosen = choose_set(folder, "diffusers")
    if chosen is None:
        names = sorted(path.name for path in folder.glob("*"))
        present = ", ".join(names[:8]) if names else "nothing"
        raise CheckpointError(
            f"{folder} has no {SINGLE_FILE}, nor shards, a variant or a .bin file of that name "
            f"(is the download complete?). It holds {present}"
        )
    log.info("Reading %s", chosen.path)
    entries: dict[str, Entry] = {}
    for shard in chosen.files():
        try:
            found = list_pickle(shard) if chosen.pickled else list_safetensors(shard)
        except (OSError, SafetensorError, RuntimeError, ValueError, EOFError) as error:
            raise CheckpointError(f"cannot read the weights in {shard} (is the download complete?): {error}") from None
        for entry in found:
            name = entry.key.removeprefix("model.")
            if name in entries:
                raise CheckpointError(f"{shard} holds {entry.key}, which is repeated")
            entries[name] = entry
    return entries


def packed_shapes(layer: str, shape: list[int], algo: str, static_inputs: bool) -> dict[str, list[int]]:
    """Return the shapes that ModelOpt stores for one linear layer. An empty shape is one number."""
    wanted: dict[str, list[int]] = {"weight": shape, "weight_scale": []}
    if algo == "NVFP4":
        rows, columns = shape
        wanted = {"weight": [rows, columns // 2], "weight_scale": [rows, columns // NV_BLOCK], "weight_scale_2": []}
    if static_inputs:
        wanted["input_scale"] = []
    return {f"{layer}.{part}": size for part, size in wanted.items()}


def explains(scheme: Scheme, entry: Entry) -> bool:
    """Say whether the entry's dtype is that of a format that the scheme names."""
    algos = scheme.mixture if scheme.mixture else [scheme.algo]
    return PACKED.get(entry.dtype) in algos


def check_entries(
    entries: Mapping[str, Entry], parameters: Mapping[str, torch.Size], linears: set[str], scheme: Scheme | None
) -> None:
    """Raise CheckpointError unless the files hold just the model's `parameters`, plain or as `scheme` packs them."""
    wanted: dict[str, list[int]] = {}
    optional = set()
    for name, shape in parameters.items():
        layer = name.removesuffix(".weight")
        entry = entries.get(name)
        if entry is None or entry.dtype in PLAIN:
            wanted[name] = list(shape)
        elif scheme and layer in linears and explains(scheme, entry):
            wanted |= packed_shapes(layer, list(shape), PACKED[entry.dtype], scheme.static_inputs)
            optional.add(f"{layer}.input_scale")
        else:
            raise CheckpointError(
                f"{entry.shard}: {entry.key} is {entry.dtype}, which its config.json does not explain"
            )
    for name, entry in entries.items():
        if (name in optional and name not in wanted) or RESTATED.search(name):
            continue
        if name not in wanted:
            raise CheckpointError(f"{entry.shard} holds {entry.key}, which has no place in this model's config")
        is_number_in_a_list = wanted[name] == [] and entry.shape == [1]
        if entry.shape != wanted[name] and not is_number_in_a_list:
            raise CheckpointError(
                f"{entry.shard}: {name} has shape {entry.shape}, but config.json implies {wanted[name]}"
            )
    missing = [name for name in wanted if name not in entries]
    if missing:
        raise CheckpointError(f"the transformer's files lack {len(missing)} tensors, {missing[0]} among them")
