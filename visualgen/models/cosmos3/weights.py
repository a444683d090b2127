"""Streams a checkpoint's shards into the transformer, one tensor at a time, so nothing is held twice."""

import inspect
import logging
import re
from pathlib import Path
from typing import Any

import torch
from diffusers import Cosmos3OmniTransformer
from diffusers.models.transformers.transformer_cosmos3 import Cosmos3VLTextRotaryEmbedding
from safetensors import SafetensorError, safe_open
from torch import nn

from visualgen.checkpoint.cosmos3 import read_json
from visualgen.errors import CheckpointError
from visualgen.models.cosmos3.transformer import Cosmos3Transformer

log = logging.getLogger(__name__)

UNUSED = ("lm_head.", "norm.", "audio_", "action_")  # heads for text, sound and actions
IN_FLOAT32 = ("time_embedder", "proj_in", "proj_out")  # they are small, and every latent passes through them
SINGLE_FILE = "diffusion_pytorch_model.safetensors"


def empty_transformer(config: dict[str, Any]) -> Cosmos3Transformer:
    accepted = inspect.signature(Cosmos3OmniTransformer.__init__).parameters
    with torch.device("meta"):
        model = Cosmos3Transformer(Cosmos3OmniTransformer(**{k: v for k, v in config.items() if k in accepted}))
    # Its frequencies are computed, not stored, so they must be made again off the meta device.
    model.rotary_emb = Cosmos3VLTextRotaryEmbedding(
        model.config.head_dim, model.config.rope_theta, model.config.rope_axes_dim
    )
    return model


def find_shards(folder: Path) -> list[Path]:
    index = folder / f"{SINGLE_FILE}.index.json"
    names = set(read_json(index).get("weight_map", {}).values()) if index.exists() else {SINGLE_FILE}
    return [folder / name for name in sorted(names)]


def read_header(shard: Path) -> dict[str, tuple[list[int], str]]:
    try:
        with safe_open(shard, "pt") as file:
            slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
            return {key: (part.get_shape(), part.get_dtype()) for key, part in slices.items()}
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"cannot read the weights in {shard} (is the download complete?): {error}") from None


def match_tensors(model: nn.Module, shards: list[Path]) -> dict[Path, dict[str, str]]:
    """For each shard, the parameter that each key fills. Only headers are read, so a fault shows at once."""
    wanted = {re.sub(r"^(reasoner|generator)\.", "layers.", name): name for name, _ in model.named_parameters()}
    targets: dict[Path, dict[str, str]] = {shard: {} for shard in shards}
    for shard in shards:
        for key, (shape, dtype) in read_header(shard).items():
            name = key.removeprefix("model.")
            if name.startswith(UNUSED):
                continue
            if name not in wanted:
                raise CheckpointError(f"{shard} holds {key}, which is repeated or has no place in this model's config")
            target = targets[shard][key] = wanted.pop(name)
            if shape != (expected := list(model.get_parameter(target).shape)):
                raise CheckpointError(f"{shard}: {key} has shape {shape}, but config.json implies {expected}")
            if dtype not in ("BF16", "F16", "F32"):
                raise CheckpointError(f"{shard}: {key} is stored as {dtype}: not built yet: quantized checkpoints")
    if wanted:
        raise CheckpointError(f"the transformer's files lack {len(wanted)} tensors, {next(iter(wanted))} among them")
    return targets


def load_transformer(folder: Path, config: dict[str, Any], device: str, dtype: torch.dtype) -> Cosmos3Transformer:
    model = empty_transformer(config)
    targets = match_tensors(model, find_shards(folder))
    for number, (shard, keys) in enumerate(targets.items(), start=1):
        log.info("Loading shard %d of %d", number, len(targets))
        with safe_open(shard, "pt") as file:
            for key, name in keys.items():
                owner, _, leaf = name.rpartition(".")
                tensor = file.get_tensor(key).to(device, torch.float32 if owner.startswith(IN_FLOAT32) else dtype)
                model.get_submodule(owner).register_parameter(leaf, nn.Parameter(tensor, requires_grad=False))
    return model.to(device).eval()
