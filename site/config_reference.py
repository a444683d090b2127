"""Writes docs/reference/config-keys.md from the config models: `python site/config_reference.py`."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from visualgen.config import QuantConfig, VisualGenArgs
from visualgen.config.args import Location, sections
from visualgen.config.quantization import BYTES_PER_WEIGHT, READ

Schema = dict[str, Any]

OPENING = """\
# Config keys

<!-- Written by site/config_reference.py from the docstrings in visualgen/config. Edit those, and run it. -->

This page lists every key of a [config](config.md), the YAML file that says how a model is run. Each heading below is a
section of that file, and its keys are indented under it:

```yaml
compilation_config:
  skip_warmup: true
```

A key is *idle* where it is accepted but changes nothing. A *rank* is one of the processes that share a request.

Each entry ends with what the key has been run on in our CPU tests, and links to the test, if there is one. None has
run on a GPU, on published weights or against a live `trtllm-serve`.

| Run on | Means |
|---|---|
| Pocket | It made pictures with a bundled [pocket model](../internals/pocket.md) |
| Random weights | It made pictures with a small checkpoint of random weights, in a published layout |
| Tensors | It ran in attention alone, on made-up tensors |
| A stand-in | It ran against an imitation of the Hub or of a CUDA graph |
| Not run | It is read and checked, but no picture has been made with any value but its default |
"""

NOT_RUN = "Not run"
SPARSE = "attention_config.sparse_attention_config"


def ran(where: str, test: str) -> str:
    return f"[{where}](../../tests/{test}.py)"


# A key has the entry of its longest prefix. Without any, it has not been run.
RUNS = {
    "revision": ran("A stand-in", "checkpoint/test_hub"),
    "enable_layerwise_nvtx_marker": ran("Pocket", "optimize/test_execution"),
    "attention_config": ran("Pocket", "tune/test_tune"),
    SPARSE: ran("Pocket", "attention/test_sparse"),
    f"{SPARSE}.sol_attn.thresh_type": ran("Tensors", "attention/test_sparse"),
    f"{SPARSE}.sol_attn.dense_layers": ran("Random weights", "models/test_families"),
    f"{SPARSE}.sol_attn.disabled_until_timestep": ran("Tensors", "attention/test_sparse"),
    "cache_config": ran("Pocket", "optimize/test_caches"),
    "cache_config.teacache.coefficients_2": ran("Random weights", "optimize/test_caches"),
    "cache_config.cache_dit.max_warmup_steps": ran("Random weights", "optimize/test_caches"),
    "cache_config.cache_dit.max_continuous_cached_steps": ran("Random weights", "optimize/test_caches"),
    "quant_config": ran("Pocket", "optimize/test_weight_formats"),
    "vae_config": ran("Pocket", "optimize/test_weight_formats"),
    "runtime_lora_config": ran("Pocket", "optimize/test_lora"),
    "runtime_lora_config.target_components": ran("Random weights", "optimize/test_lora"),
    "parallel_config": ran("Random weights", "parallel/test_layouts"),
    "cpu_offload_config": ran("Pocket", "optimize/test_execution"),
    "torch_compile_config": ran("Pocket", "optimize/test_execution"),
    "cuda_graph_config": ran("A stand-in", "optimize/test_execution"),
    "compilation_config": ran("Pocket", "engine/test_api"),
}
RUNS |= dict.fromkeys(
    [
        "cache_config.cache_dit.Fn_compute_blocks",
        "cache_config.cache_dit.taylorseer_order",
        "cache_config.cache_dit.force_refresh_step_policy",
        "quant_config.config_groups",
        "quant_config.group_size",
    ],
    "Pocket, with no test",
)
RUNS |= dict.fromkeys(
    [
        "cache_config.cache_dit.enable_separate_cfg",
        *(f"quant_config.{key}" for key in QuantConfig.model_fields if key not in READ),
        "runtime_lora_config.fuse_qkv",
        "cpu_offload_config.pin_memory",
        "torch_compile_config.enable_autotune",
    ],
    NOT_RUN,
)

# In a file, quant_config is a mapping in ModelOpt's form. It has keys that the typed form lacks.
MODELOPT_KEYS: dict[str, Schema] = {
    "dynamic": {
        "type": "boolean",
        "default": True,
        "description": "Find the scales while loading and running. False needs a checkpoint that holds them.",
    },
    "ignore": {
        "type": "array",
        "items": {"type": "string"},
        "default": [],
        "description": "Modules to leave as they are, with all inside them: wildcards, or `re:` and a regex.",
    },
    "config_groups": {
        "type": "object",
        "default": None,
        "description": "One named group, whose `weights` and `input_activations` each say `dynamic` in its place.",
    },
}
NAMES = {"object": "mapping", "boolean": "true or false"}
BOUNDS = {"minimum": "from", "exclusiveMinimum": "above", "maximum": "up to"}
BOUNDS |= {"ge": "from", "gt": "above", "le": "up to"}  # pydantic's spelling, behind a validator


def describe_type(schema: Schema) -> str:
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return " or ".join(dict.fromkeys(describe_type(each) for each in options if each.get("type") != "null"))
    if schema.get("$ref", "").endswith("QuantAlgo"):
        schema = {"enum": list(BYTES_PER_WEIGHT)}  # the others parse, and are then refused
    if "enum" in schema or "const" in schema:
        return ", ".join(f"`{value}`" for value in schema.get("enum") or [schema["const"]])
    if "prefixItems" in schema:
        return "pair of integers"
    if "items" in schema:
        return "list of " + re.sub(r"\b(integer|number|string|list|pair)\b", r"\1s", describe_type(schema["items"]))
    kind, bounds = schema.get("type", "object"), {word: schema[key] for key, word in BOUNDS.items() if key in schema}
    if "above" in bounds:
        bounds.pop("from", None)
    return " ".join([NAMES.get(kind, kind), *(f"{word} {bound:g}" for word, bound in bounds.items())])


def where_run(key: Location) -> str:
    prefixes = (".".join(map(str, key[:length])) for length in range(len(key), 0, -1))
    return next((RUNS[prefix] for prefix in prefixes if prefix in RUNS), NOT_RUN)


def entries(location: Location, schema: Schema) -> Iterator[str]:
    keys = schema["properties"]
    if location == ("quant_config",):
        keys = {key: (keys | MODELOPT_KEYS)[key] for key in (*READ, *keys)}
        keys["kv_cache_quant_algo"] = keys["kv_cache_quant_algo"] | {"anyOf": [{"type": "string"}]}
    for name, key in keys.items():
        required = name in schema.get("required", ()) or "const" in key
        default = "required" if required else f"default `{json.dumps(key.get('default', {}))}`"
        run = where_run((*location, name))
        evidence = run if run == NOT_RUN else f"Run on: {run}"
        yield f"- **`{name}`** ({describe_type(key)}; {default}). {key['description']} *{evidence}.*"


def write_page() -> str:
    parts = [OPENING]
    for location, model in sections(VisualGenArgs):
        if location == ("vae_config", "quant_conv_config"):  # its keys are quant_config's
            continue
        tagged = location and not str(location[-1]).endswith("_config")
        title = f"`{location[-2]}`: {location[-1]}" if tagged else f"`{location[-1]}`" if location else "Top level"
        level = "###" if len(location) - bool(tagged) > 1 else "##"
        parts.append(f"{level} {title}\n\n" + "\n".join(entries(location, model.model_json_schema())) + "\n")
    return "\n".join(parts)


if __name__ == "__main__":
    (Path(__file__).parent.parent / "docs/reference/config-keys.md").write_text(write_page())
