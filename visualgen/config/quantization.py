"""Reads `quant_config` and a checkpoint's own `quantization_config` into a `Scheme`.

Both use ModelOpt's keys. Every key works, or is refused by name.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from visualgen.config.sections import QuantConfig
from visualgen.errors import CheckpointError, ConfigError, excerpt, quote, suggest

BYTES_PER_WEIGHT = {
    "FP8": 1.0,
    "FP8_BLOCK_SCALES": 1.0,
    "FP8_PER_CHANNEL_PER_TOKEN": 1.0,
    "MXFP8": 1 + 1 / 32,
    "NVFP4": 0.5 + 1 / 16,
    "W8A16": 1.0,
    "INT8": 1.0,
}
GROUP_SIZES = {"FP8_BLOCK_SCALES": 128, "MXFP8": 32, "NVFP4": 16}
DEFAULT_GROUP_SIZE = 128  # QuantConfig's, so it asks for nothing
MIXED = "MIXED_PRECISION"  # a checkpoint whose layers are each NVFP4, FP8 or plain
STORED = ("FP8", "NVFP4")  # the formats in which a checkpoint can be read
READ = ("quant_algo", "dynamic", "ignore", "exclude_modules", "config_groups", "group_size")  # the keys that work
GROUP_PARTS = ("weights", "input_activations")
# What a checkpoint's step policy must say of itself.
POLICY_HEADER = {
    "schema_version": 1,
    "type": "first_last_n",
    "index_space": "denoising_loop_iteration",
    "scope": ["transformer"],
    "default_mode": "native",
}


@dataclass(frozen=True)
class StepPolicy:
    """Where a checkpoint wants its activations left unrounded: in the first and the last steps."""

    first: int
    last: int
    overlap: bool  # whether they are in a step that is among both
    reasoner: bool  # whether they are in the reasoner

    def exact(self, step: int, steps: int) -> bool:
        """Say whether activations are left unrounded in this step."""
        if steps <= 1:
            return False
        early = step < self.first
        late = step >= steps - self.last
        if early and late:
            return self.overlap
        return early or late


@dataclass(frozen=True)
class Scheme:
    """How one model's layers are quantized."""

    algo: str
    ignore: tuple[str, ...] = ()  # patterns of the modules that stay as they are
    at_load: bool = True  # plain weights are quantized as they load; otherwise the checkpoint must hold them so
    static_inputs: bool = False  # activations take the checkpoint's calibrated scale
    policy: StepPolicy | None = None
    mixture: tuple[str, ...] = ()  # under MIXED, the format of each quantized layer

    def unmatched(self, modules: Collection[str]) -> list[str]:
        """List the patterns of `ignore` that match none of the modules."""
        return [pattern for pattern in self.ignore if not any(matches(pattern, module) for module in modules)]

    def covers(self, module: str) -> bool:
        return not any(matches(pattern, module) for pattern in self.ignore)


def matches(pattern: str, module: str) -> bool:
    """Match an fnmatch pattern or a `re:` regex against the module's name and its ancestors'. `x.*` matches `x` too."""
    parts = module.split(".")
    names = [".".join(parts[:count]) for count in range(1, len(parts) + 1)]
    if pattern.startswith("re:"):
        return any(re.fullmatch(pattern.removeprefix("re:"), name) for name in names)
    return any(fnmatchcase(name, pattern) or f"{name}.*" == pattern for name in names)


def choose_scheme(config: Mapping[str, Any] | QuantConfig, denoiser: Mapping[str, Any]) -> Scheme | None:
    """Choose one denoiser's scheme, given its config.json. The user's wins, but keeps the checkpoint's step policy."""
    asked = asked_scheme(config)
    stored = stored_scheme(denoiser)
    if not stored:
        if asked and (not asked.at_load or asked.static_inputs):
            raise ConfigError(
                "quant_config: static scales need a checkpoint that is already quantized; set dynamic: true"
            )
        return asked
    algo = dict(config).get("quant_algo")
    if algo not in (None, stored.algo):
        raise ConfigError(f"quant_config.quant_algo is {algo}, but the checkpoint is already {stored.algo}")
    return replace(asked, policy=stored.policy) if asked else stored


def vae_scheme(config: Mapping[str, Any] | QuantConfig | None) -> Scheme | None:
    """Read the scheme of the VAE's convolutions, and refuse all but the one that is built."""
    where = "vae_config.quant_conv_config"
    scheme = asked_scheme(config, where)
    if scheme and scheme.algo != "NVFP4":
        raise ConfigError(f"{where}.quant_algo: the VAE takes only NVFP4 (got {scheme.algo})")
    if scheme and (not scheme.at_load or scheme.static_inputs):
        raise ConfigError(f"{where}: not built: static scales, which need a packed VAE; set dynamic: true")
    return scheme


def asked_scheme(config: Mapping[str, Any] | QuantConfig | None, where: str = "quant_config") -> Scheme | None:
    """Read the scheme that the user's config asks for, if any. `where` names that config in errors."""
    if isinstance(config, QuantConfig):
        config = config.model_dump(exclude_unset=True)
    keys = {key: value for key, value in (config or {}).items() if value is not None}
    try:
        refuse_unread_keys(keys)
        if keys.get("quant_algo", "NO_QUANT") == "NO_QUANT":
            for key, value in keys.items():
                if key in READ and key != "quant_algo" and value != DEFAULT_GROUP_SIZE:
                    raise ValueError(f"{key}: it needs a quant_algo")
            return None
        scheme = read_scheme(keys)
        for group in (keys.get("config_groups") or {}).values():
            check_group(group, scheme.algo)
        return scheme
    except ValueError as error:
        raise ConfigError(f"{where}.{error}") from None


def stored_scheme(denoiser: Mapping[str, Any]) -> Scheme | None:
    """Read the scheme in which a denoiser's weights are stored, given its config.json. None means plain weights."""
    keys = denoiser.get("quantization_config")
    if not keys:
        return None
    try:
        method = keys.get("quant_method", "modelopt")
        if method != "modelopt":
            raise ValueError(f"quant_method: only ModelOpt's checkpoints can be read (got {quote(method)})")
        if keys.get("quant_algo") == MIXED:
            mixture = tuple(layer.get("quant_algo") for layer in keys.get("quantized_layers", {}).values())
            scheme = Scheme(MIXED, static_inputs=True, policy=read_policy(keys), mixture=mixture)
        elif keys.get("config_groups"):
            scheme = read_scheme(keys)
        else:
            scheme = read_scheme({"dynamic": False} | keys)  # a checkpoint's scales are static unless it says not
        for algo in scheme.mixture or [scheme.algo]:
            if algo not in STORED:
                raise ValueError(f"quant_algo: only FP8 and NVFP4 checkpoints can be read (got {algo})")
    except (ValueError, AttributeError) as error:
        raise CheckpointError(f"the model's quantization_config.{error}") from None
    return replace(scheme, at_load=False)


def refuse_unread_keys(keys: Mapping[str, Any]) -> None:
    """Raise ValueError for an unknown key, and for a language model's key that is not at its default."""
    for key, value in keys.items():
        if key in READ:
            continue
        if key not in QuantConfig.model_fields:
            raise ValueError(f"{excerpt(key)}: unknown key; it takes {', '.join(READ)}{suggest(key, READ)}")
        if value != QuantConfig.model_fields[key].default:
            raise ValueError(f"{key}: not built: it is for language models")


def read_scheme(keys: Mapping[str, Any]) -> Scheme:
    """Read the keys that a user's config and a checkpoint's have in common. Raises ValueError for a bad one."""
    algo = str(keys.get("quant_algo") or keys.get("quant_type"))
    if algo not in BYTES_PER_WEIGHT:
        built = ", ".join(BYTES_PER_WEIGHT)
        raise ValueError(
            f"quant_algo: {quote(algo)} is not built; choose from {built}{suggest(algo, BYTES_PER_WEIGHT)}"
        )
    group = read_group(keys)
    if not (isinstance(group.dynamic_weights, bool) and isinstance(group.dynamic_inputs, bool)):
        raise ValueError(f"dynamic: expected true or false (got {quote(group.dynamic_weights)})")
    if group.size not in (None, GROUP_SIZES.get(algo, DEFAULT_GROUP_SIZE)):
        groups = f"groups of {GROUP_SIZES[algo]}" if algo in GROUP_SIZES else "no groups"
        raise ValueError(f"group_size: {algo} has {groups} (got {quote(group.size)})")
    return Scheme(
        algo,
        ignore=(*read_patterns(keys, "ignore"), *read_patterns(keys, "exclude_modules")),
        at_load=group.dynamic_weights,
        static_inputs=not group.dynamic_inputs and algo in ("FP8", "NVFP4"),
        policy=read_policy(keys),
    )


class QuantGroup(NamedTuple):
    """How scales are found, as the config writes it. The values are not checked yet."""

    dynamic_weights: Any
    dynamic_inputs: Any
    size: Any


def read_group(keys: Mapping[str, Any]) -> QuantGroup:
    """Read the one group of `config_groups`, or else the keys `dynamic` and `group_size`."""
    groups = keys.get("config_groups")
    if not groups:
        dynamic = keys.get("dynamic", True)
        return QuantGroup(dynamic, dynamic, keys.get("group_size"))
    if "dynamic" in keys:
        raise ValueError("dynamic: give either this or config_groups, which has its own")
    group = None
    if isinstance(groups, dict) and len(groups) == 1:
        (group,) = groups.values()
    if not isinstance(group, dict):
        raise ValueError("config_groups: expected exactly one named group")
    weights = group.get("weights") or {}
    inputs = group.get("input_activations") or {}
    if not (isinstance(weights, dict) and isinstance(inputs, dict)):
        raise ValueError("config_groups: weights and input_activations must be `key: value` lines")
    if group.get("targets", ["Linear"]) not in (["Linear"], ["Conv3d"]):
        raise ValueError("config_groups: targets cannot pick modules; use ignore")
    return QuantGroup(weights.get("dynamic", False), inputs.get("dynamic", False), weights.get("group_size"))


def check_group(group: Mapping[str, Any], algo: str) -> None:
    """Raise ValueError if a user's group asks for anything but `algo`, whose format it may restate."""
    for key in group:
        if key not in (*GROUP_PARTS, "targets"):
            raise ValueError(f"config_groups: {quote(key)} is not built")
    facts = {"num_bits": 4 if algo == "NVFP4" else 8, "type": "float" if "FP" in algo else "int"}
    for part in GROUP_PARTS:
        for key, value in (group.get(part) or {}).items():
            if key in facts and value != facts[key]:
                raise ValueError(f"config_groups: {algo} has {key} {facts[key]} (got {quote(value)})")
            if key not in (*facts, "dynamic", "group_size"):
                raise ValueError(f"config_groups: {quote(key)} is not built")


def read_patterns(keys: Mapping[str, Any], name: str) -> list[str]:
    """Read the list of module patterns under the key `name`."""
    patterns = keys.get(name) or []
    if not (isinstance(patterns, list) and all(isinstance(pattern, str) for pattern in patterns)):
        raise ValueError(f"{name}: expected a list of names in [brackets] (got {quote(patterns)})")
    for pattern in patterns:
        if not pattern.startswith("re:"):
            continue
        try:
            re.compile(pattern.removeprefix("re:"))
        except re.error as error:
            raise ValueError(f"{name}: {quote(pattern)} is not a regular expression: {error}") from None
    return patterns


def read_policy(keys: Mapping[str, Any]) -> StepPolicy | None:
    """Read a checkpoint's step policy, in which the mode "a16" means activations of 16 bits."""
    runtime = keys.get("runtime") or {}
    policy = runtime.get("diffusion_step_policy")
    if not policy:
        return None
    first = policy.get("first_steps") or {}
    last = policy.get("last_steps") or {}
    is_built = (
        all(policy.get(name) == value for name, value in POLICY_HEADER.items())
        and all(steps.get("mode") == "a16" and type(steps.get("count")) is int for steps in (first, last))
        and all(policy.get(name) in ("a16", "native") for name in ("overlap", "reasoner"))
    )
    if not is_built:
        raise ValueError(f"runtime.diffusion_step_policy: only first_last_n, version 1, is built (got {quote(policy)})")
    return StepPolicy(
        first=first["count"],
        last=last["count"],
        overlap=policy["overlap"] == "a16",
        reasoner=policy["reasoner"] == "a16",
    )
