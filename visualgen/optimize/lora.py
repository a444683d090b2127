"""Reads a LoRA adapter, and checks all of it against a model before any weight has loaded."""

import hashlib
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from visualgen.checkpoint.locate import adapter_files
from visualgen.checkpoint.reader import Checkpoint
from visualgen.config import RuntimeLoRAConfig
from visualgen.errors import ConfigError, quote
from visualgen.files import parse_json, read_text

KEY = re.compile(r"(.+)\.(?:lora[_.](A|down|B|up)(?:\.default)?\.weight|(alpha))")
PREFIXES = ("base_model.model.", "model.diffusion_model.", "diffusion_model.", "transformer.", "model.", "dit.")
UNDERSCORED = ("lora_unet_", "lora_transformer_")
FEED_FORWARD = {r"\.up_proj$": ".net.0.proj", r"\.down_proj$": ".net.2"}  # as trtllm-serve names diffusers' layers


@dataclass(frozen=True)
class Delta:
    up: Tensor  # (outputs, rank), with the scale applied
    down: Tensor  # (rank, inputs)


@dataclass(frozen=True)
class Adapter:
    deltas: dict[str, Delta]  # by the name of the linear layer
    digest: str
    warnings: list[str]


def refuse(problem: str) -> ConfigError:
    return ConfigError(f"runtime_lora_config: {problem}")


def read_files(path: Path, component: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors, and peft's settings: from beside them, or from where diffusers puts them in the file."""
    if not (files := adapter_files(path)):
        raise refuse(f"there is no .safetensors file at {path.absolute()}")
    tensors: dict[str, Tensor] = {}
    settings: dict[str, Any] = {}
    try:
        for source in files:
            with safe_open(source, "pt") as file:
                if repeated := tensors.keys() & file.keys():
                    raise ValueError(f"{min(repeated)} is in another file too")
                tensors |= {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
                stored = parse_json((file.metadata() or {}).get("lora_adapter_metadata", "{}"))
                for prefix in ("transformer.", f"{component}."):  # the component's own win
                    settings |= {key[len(prefix) :]: value for key, value in stored.items() if key.startswith(prefix)}
        if (source := files[0].with_name("adapter_config.json")).exists():
            settings |= parse_json(read_text(source))
    except (OSError, SafetensorError, ValueError, TypeError, AttributeError) as error:
        raise refuse(f"cannot read {source}: {error}") from None
    if unbuilt := [key for key in ("use_dora", "alpha_pattern", "fan_in_fan_out") if settings.get(key)]:
        raise refuse(f"the adapter sets {unbuilt[0]}, which is not built")
    return tensors, settings


def spellings(name: str, config: RuntimeLoRAConfig, component: str, renames: Mapping[str, str]) -> Iterator[str]:
    """What a layer of the adapter may be called in the model, the likeliest first."""
    prefixes = [f"{prefix.rstrip('.')}." for prefix in config.strip_prefixes]
    prefixes += [f"{component}.", f"model.{component}.", *PREFIXES, *UNDERSCORED]
    for prefix in ["", *sorted(filter(name.startswith, prefixes), key=len, reverse=True)]:
        short = name.removeprefix(prefix)
        for old, new in config.key_map.items():
            if f"{short}.".startswith(f"{old.rstrip('.')}."):
                short = (new.rstrip(".") + short[len(old.rstrip(".")) :]).lstrip(".")
                break
        yield short
        for pattern, replacement in (FEED_FORWARD | dict(renames)).items():
            short = re.sub(pattern, replacement, short)
        yield short.replace(".", "_")


def make_delta(parts: dict[str, Tensor], shape: torch.Size, scale: float, settings: dict[str, Any]) -> Delta:
    if missing := {"up", "down"} - parts.keys():
        raise ValueError(f"lacks its {min(missing)} half")
    up, down = parts["up"].float(), parts["down"].float()
    if not (up.ndim == down.ndim == 2 and 0 < up.shape[1] == len(down) and (len(up), down.shape[1]) == shape):
        raise ValueError(f"is {list(up.shape)} x {list(down.shape)}, but the layer is {list(shape)}")
    rank = len(down)
    alpha = float(parts["alpha"] if "alpha" in parts else settings.get("lora_alpha", rank))
    up = up * (scale * alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank))
    if not (up.isfinite().all() and down.isfinite().all()):
        raise ValueError("holds NaN or infinity")
    return Delta(up, down)


def read_adapter(
    config: RuntimeLoRAConfig, component: str, shapes: Mapping[str, torch.Size], checkpoint: Checkpoint
) -> Adapter:
    """`shapes` are those of the component's linear layers."""
    tensors, settings = read_files(Path(config.path).expanduser(), component)
    known = {name.replace(".", "_"): name for name in shapes} | {name: name for name in shapes}
    others = tuple(f"{other}." for other in checkpoint.files.denoisers if other != component)
    # In a file for both of Wan's transformers, each takes the keys that bear its name.
    shared = all(any(key.startswith(prefix) for key in tensors) for prefix in (f"{component}.", *others))
    layers: dict[str, dict[str, Tensor]] = {}
    deltas, problems, digest = {}, [], hashlib.sha256()
    for key, tensor in sorted(tensors.items()):
        digest.update(key.encode() + tensor.float().numpy().tobytes())
        if shared and key.startswith(others):
            continue
        if found := KEY.fullmatch(key):
            half = {"A": "down", "B": "up"}.get(found[2], found[2]) or "alpha"
            layers.setdefault(found[1], {})[half] = tensor
        else:
            problems.append(f"{quote(key)} is no part of a LoRA pair")
    for name, parts in layers.items():
        names = spellings(name, config, component, checkpoint.family.lora_names)
        target = next(filter(None, map(known.get, names)), None)
        try:
            if target is None or target in deltas:
                raise ValueError(f"names {target} a second time" if target else "fits no linear layer")
            deltas[target] = make_delta(parts, shapes[target], config.scale, settings)
        except (ValueError, TypeError, RuntimeError) as error:
            problems.append(f"{quote(name)} {error}")
    listed = "; ".join(problems[:5]) + f"; and {len(problems) - 5} more" * (len(problems) > 5)
    if not deltas:
        raise refuse(f"nothing in {config.path} fits {component}, whose layers are like {list(shapes)[-2]}: {listed}")
    if problems and config.strict:
        raise refuse(f"{listed}. To load the rest without these, set strict: false")
    warnings = [f"the LoRA was loaded into {component} in part: {listed}"] * bool(problems)
    return Adapter(deltas, digest.hexdigest()[:16], warnings)
