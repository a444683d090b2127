"""What `quant_config` and a checkpoint's own `quantization_config` come to. Every key works, or is refused by name."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from visualgen.config.sections import QuantConfig
from visualgen.errors import CheckpointError, ConfigError, quote, suggest

BYTES_PER_WEIGHT = {
    "FP8": 1.0,
    "FP8_BLOCK_SCALES": 1.0,
    "FP8_PER_CHANNEL_PER_TOKEN": 1.0,
    "MXFP8": 1 + 1 / 32,
    "NVFP4": 0.5 + 1 / 16,
    "W8A16": 1.0,
    "INT8": 1.0,
}
# The compute capabilities, times ten, on which torch has a product for each format.
FAST_ON = {
    "INT8": range(80, 1000),
    "FP8": range(89, 1000),
    "FP8_PER_CHANNEL_PER_TOKEN": range(89, 1000),
    "FP8_BLOCK_SCALES": range(90, 91),
    "MXFP8": range(100, 1000),
    "NVFP4": range(100, 1000),
}
GROUP_SIZES = {"FP8_BLOCK_SCALES": 128, "MXFP8": 32, "NVFP4": 16}
MIXED = "MIXED_PRECISION"  # a checkpoint whose layers are each NVFP4, FP8 or plain
STORED = ("FP8", "NVFP4")
READ = ("quant_algo", "dynamic", "ignore", "exclude_modules", "config_groups", "group_size")
POLICY = {"schema_version": 1, "type": "first_last_n", "index_space": "denoising_loop_iteration"}
POLICY_SCOPE = {"scope": ["transformer"], "default_mode": "native"}


def has_fast_product(algo: str, sm: int) -> bool:
    return sm in FAST_ON.get(algo, ())


@dataclass(frozen=True)
class StepPolicy:
    """The steps, and whether the reasoner too, in which activations are not rounded."""

    first: int
    last: int
    overlap: bool  # for a step that is among both
    reasoner: bool

    def exact(self, step: int, steps: int) -> bool:
        early, late = step < self.first, step >= steps - self.last
        return steps > 1 and (self.overlap if early and late else early or late)


@dataclass(frozen=True)
class Scheme:
    algo: str
    ignore: tuple[str, ...] = ()
    at_load: bool = True  # plain weights are quantized as they load; otherwise the checkpoint must hold them so
    static_inputs: bool = False  # activations take the checkpoint's calibrated scale
    policy: StepPolicy | None = None
    mixture: tuple[str, ...] = ()  # under MIXED, the format of each quantized layer

    def unmatched(self, modules: Collection[str]) -> list[str]:
        return [pattern for pattern in self.ignore if not any(matches(pattern, module) for module in modules)]

    def covers(self, module: str) -> bool:
        return not any(matches(pattern, module) for pattern in self.ignore)


def matches(pattern: str, module: str) -> bool:
    """An fnmatch pattern or a `re:` regex, against the name and each of its ancestors. `x.*` matches `x` too."""
    parts = module.split(".")
    names = [".".join(parts[:count]) for count in range(1, len(parts) + 1)]
    if pattern.startswith("re:"):
        return any(re.fullmatch(pattern[3:], name) for name in names)
    return any(fnmatchcase(name, pattern) or f"{name}.*" == pattern for name in names)


def read_patterns(keys: Mapping[str, Any], name: str) -> list[str]:
    patterns = keys.get(name) or []
    if not (isinstance(patterns, list) and all(isinstance(pattern, str) for pattern in patterns)):
        raise ValueError(f"{name}: expected a list of names in [brackets] (got {quote(patterns)})")
    for pattern in (pattern for pattern in patterns if pattern.startswith("re:")):
        try:
            re.compile(pattern[3:])
        except re.error as error:
            raise ValueError(f"{name}: {quote(pattern)} is not a regular expression: {error}") from None
    return patterns


def read_group(keys: Mapping[str, Any]) -> tuple[Any, Any, Any]:
    """Whether weights and activations are dynamic, and the group size."""
    if not (groups := keys.get("config_groups")):
        dynamic = keys.get("dynamic", True)
        return dynamic, dynamic, keys.get("group_size")
    if "dynamic" in keys:
        raise ValueError("dynamic: give either this or config_groups, which has its own")
    if not (isinstance(groups, dict) and len(groups) == 1 and isinstance(group := next(iter(groups.values())), dict)):
        raise ValueError("config_groups: expected exactly one named group")
    weights, inputs = (group.get(part) or {} for part in ("weights", "input_activations"))
    if not (isinstance(weights, dict) and isinstance(inputs, dict)):
        raise ValueError("config_groups: weights and input_activations must be `key: value` lines")
    if group.get("targets", ["Linear"]) not in (["Linear"], ["Conv3d"]):
        raise ValueError("config_groups: targets cannot pick modules; use ignore")
    return weights.get("dynamic", False), inputs.get("dynamic", False), weights.get("group_size")


def check_group(keys: Mapping[str, Any], algo: str) -> None:
    """A user's group may restate its format, but not ask for another."""
    facts = {"num_bits": 4 if algo == "NVFP4" else 8, "type": "float" if "FP" in algo else "int"}
    for group in (keys.get("config_groups") or {}).values():
        for key in group.keys() - {"weights", "input_activations", "targets"}:
            raise ValueError(f"config_groups: {quote(key)} is not built")
        for key, value in (pair for part in group.keys() - {"targets"} for pair in (group[part] or {}).items()):
            if key in facts and value != facts[key]:
                raise ValueError(f"config_groups: {algo} has {key} {facts[key]} (got {quote(value)})")
            if key not in (*facts, "dynamic", "group_size"):
                raise ValueError(f"config_groups: {quote(key)} is not built")


def read_policy(keys: Mapping[str, Any]) -> StepPolicy | None:
    if not (policy := (keys.get("runtime") or {}).get("diffusion_step_policy")):
        return None
    windows = [policy.get(name) or {} for name in ("first_steps", "last_steps")]
    modes = [policy.get(name) for name in ("overlap", "reasoner")]
    if (
        any(policy.get(name) != value for name, value in (POLICY | POLICY_SCOPE).items())
        or any(each.get("mode") != "a16" or type(each.get("count")) is not int for each in windows)
        or any(mode not in ("a16", "native") for mode in modes)
    ):
        raise ValueError(f"runtime.diffusion_step_policy: only first_last_n, version 1, is built (got {quote(policy)})")
    return StepPolicy(windows[0]["count"], windows[1]["count"], modes[0] == "a16", modes[1] == "a16")


def read_scheme(keys: Mapping[str, Any]) -> Scheme:
    algo = str(keys.get("quant_algo") or keys.get("quant_type"))
    if algo not in BYTES_PER_WEIGHT:
        built = ", ".join(BYTES_PER_WEIGHT)
        raise ValueError(
            f"quant_algo: {quote(algo)} is not built; choose from {built}{suggest(algo, BYTES_PER_WEIGHT)}"
        )
    weights, inputs, size = read_group(keys)
    if not (isinstance(weights, bool) and isinstance(inputs, bool)):
        raise ValueError(f"dynamic: expected true or false (got {quote(weights)})")
    if size not in (None, GROUP_SIZES.get(algo, 128)):  # 128 is the typed form's default
        has = f"groups of {GROUP_SIZES[algo]}" if algo in GROUP_SIZES else "no groups"
        raise ValueError(f"group_size: {algo} has {has} (got {quote(size)})")
    ignore = (*read_patterns(keys, "ignore"), *read_patterns(keys, "exclude_modules"))
    return Scheme(algo, ignore, weights, not inputs and algo in ("FP8", "NVFP4"), read_policy(keys))


def asked_scheme(config: Mapping[str, Any] | QuantConfig | None, where: str = "quant_config") -> Scheme | None:
    given = config.model_dump(exclude_unset=True) if isinstance(config, QuantConfig) else config or {}
    keys = {key: value for key, value in given.items() if value is not None}
    try:
        for key in (key for key in keys if key not in READ):
            if key not in QuantConfig.model_fields:
                raise ValueError(f"{key}: unknown key; it takes {', '.join(READ)}{suggest(key, READ)}")
            if keys[key] != QuantConfig.model_fields[key].default:
                raise ValueError(f"{key}: not built: it is for language models")
        if keys.get("quant_algo", "NO_QUANT") != "NO_QUANT":
            scheme = read_scheme(keys)
            check_group(keys, scheme.algo)
            return scheme
        if others := [key for key in keys if key in READ and key != "quant_algo" and keys[key] != 128]:
            raise ValueError(f"{others[0]}: it needs a quant_algo")
    except ValueError as error:
        raise ConfigError(f"{where}.{error}") from None
    return None


def stored_scheme(denoiser: Mapping[str, Any]) -> Scheme | None:
    if not (keys := denoiser.get("quantization_config")):
        return None
    try:
        if (method := keys.get("quant_method", "modelopt")) != "modelopt":
            raise ValueError(f"quant_method: only ModelOpt's checkpoints can be read (got {quote(method)})")
        if keys.get("quant_algo") == MIXED:
            mixture = tuple(layer.get("quant_algo") for layer in keys.get("quantized_layers", {}).values())
            scheme = Scheme(MIXED, static_inputs=True, policy=read_policy(keys), mixture=mixture)
        else:
            scheme = read_scheme(keys if keys.get("config_groups") else {"dynamic": False} | keys)
        for algo in (algo for algo in scheme.mixture or [scheme.algo] if algo not in STORED):
            raise ValueError(f"quant_algo: only FP8 and NVFP4 checkpoints can be read (got {algo})")
    except (ValueError, AttributeError) as error:
        raise CheckpointError(f"the model's quantization_config.{error}") from None
    return replace(scheme, at_load=False)


def choose_scheme(config: Mapping[str, Any] | QuantConfig, denoiser: Mapping[str, Any]) -> Scheme | None:
    """For one denoiser, given its config.json. The user's replaces the checkpoint's, but for its step policy."""
    asked, stored = asked_scheme(config), stored_scheme(denoiser)
    if stored and (algo := dict(config).get("quant_algo")) not in (None, stored.algo):
        raise ConfigError(f"quant_config.quant_algo is {algo}, but the checkpoint is already {stored.algo}")
    if asked and not stored and (not asked.at_load or asked.static_inputs):
        raise ConfigError("quant_config: static scales need a checkpoint that is already quantized; set dynamic: true")
    return replace(asked, policy=stored.policy) if asked and stored else asked or stored


def vae_scheme(config: Mapping[str, Any] | QuantConfig | None) -> Scheme | None:
    scheme = asked_scheme(config, where := "vae_config.quant_conv_config")
    if scheme and scheme.algo != "NVFP4":
        raise ConfigError(f"{where}.quant_algo: the VAE takes only NVFP4 (got {scheme.algo})")
    if scheme and (not scheme.at_load or scheme.static_inputs):
        raise ConfigError(f"{where}: not built: static scales, which need a packed VAE; set dynamic: true")
    return scheme
