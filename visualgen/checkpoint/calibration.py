"""Reads skip_softmax's calibration from a denoiser's config.json.

The calibration is a formula from the sparsity that is wanted to the threshold that gives it. The formula is parsed
as arithmetic, and never executed.
"""

import ast
import math
import operator
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from visualgen.checkpoint.reader import Checkpoint
from visualgen.config import SkipSoftmaxAttentionConfig
from visualgen.errors import CheckpointError, ConfigError, quote

LONGEST_FORMULA = 500
OPERATORS: dict[type, Callable[..., float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: math.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
FUNCTIONS: dict[str, Callable[..., float]] = {
    "abs": abs,
    "exp": math.exp,
    "expm1": math.expm1,
    "log": math.log,
    "log10": math.log10,
    "log1p": math.log1p,
    "sqrt": math.sqrt,
    "tanh": math.tanh,
}


def evaluate(formula: str, names: Mapping[str, Any]) -> float:
    """Compute an arithmetic formula, whose variables take their values from `names`."""

    def value(node: ast.expr) -> float:
        match node:
            case ast.Constant(int() | float() as number):
                return float(number)
            case ast.Name(name) if name in names:
                return float(names[name])
            case ast.BinOp(left, op, right) if type(op) in OPERATORS:
                return OPERATORS[type(op)](value(left), value(right))
            case ast.UnaryOp(op, operand) if type(op) in OPERATORS:
                return OPERATORS[type(op)](value(operand))
            case ast.Call(ast.Name(name), [argument], []) if name in FUNCTIONS:
                return FUNCTIONS[name](value(argument))
        raise ValueError(f"{quote(ast.unparse(node))} is not a number, a coefficient, or plain arithmetic")

    if len(formula) > LONGEST_FORMULA:
        raise ValueError(f"it is longer than {LONGEST_FORMULA} characters")
    result = value(ast.parse(formula.strip(), mode="eval").body)
    if not math.isfinite(result):
        raise ValueError(f"it gives {result}")
    return result


def find_group(config: dict[str, Any]) -> dict[str, Any]:
    """Return the group of settings that is for skip_softmax, which is empty if there is none."""
    section = config.get("sparse_attention_config") or {}
    groups = section.get("config_groups") or {}
    found = [group for group in groups.values() if group.get("algorithm") == "skip_softmax"]
    if len(found) > 1:
        raise ValueError("more than one group is for skip_softmax")
    return found[0] if found else {}


def attention_names(checkpoint: Checkpoint) -> list[str]:
    """List the module name of each layer's self-attention, such as `blocks.0.attn1`."""
    family = checkpoint.family
    names = []
    for blocks, count in zip(family.blocks, checkpoint.layers, strict=True):
        names += [f"{blocks}.{index}.{family.attention}" for index in range(count)]
    return names


def ignored_layers(patterns: list[str], checkpoint: Checkpoint, denoiser: str) -> frozenset[int]:
    """Find the layers whose name matches a pattern, with or without the denoiser's name in front."""
    ignored = set()
    for layer, name in enumerate(attention_names(checkpoint)):
        for pattern in patterns:
            if fnmatchcase(name, pattern) or fnmatchcase(f"{denoiser}.{name}", pattern):
                ignored.add(layer)
    return frozenset(ignored)


def calibrate(
    asked: SkipSoftmaxAttentionConfig, checkpoint: Checkpoint, denoiser: str
) -> tuple[SkipSoftmaxAttentionConfig, frozenset[int]]:
    """Fill in the config from the checkpoint, and return it with the layers that the checkpoint keeps dense."""
    try:
        group = find_group(checkpoint.files.denoisers[denoiser])
        defaults = {key: group.get(key) for key in ("target_sparsity", "disabled_until_timestep")}
        settings = defaults | asked.model_dump(exclude_none=True)
        config = SkipSoftmaxAttentionConfig(**settings)
        fit = group.get("threshold_scale_factor") or {}
        if config.threshold_scale_factor is None and config.target_sparsity is not None and "formula" in fit:
            names = {**fit.get("coefficients", {}), "target_sparsity": config.target_sparsity}
            config.threshold_scale_factor = evaluate(fit["formula"], names)
        ignored = ignored_layers(group.get("ignore") or [], checkpoint, denoiser)
    except (ValueError, ArithmeticError, SyntaxError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{denoiser}/config.json: sparse_attention_config cannot be used: {error}") from None
    if config.threshold_scale_factor is None and config.target_sparsity is not None:
        raise ConfigError(
            f"attention_config.sparse_attention_config: target_sparsity needs a calibration formula, and "
            f"{denoiser}/config.json has none: set threshold_scale_factor, or run visualgen tune --fit skip_softmax"
        )
    return config, ignored
