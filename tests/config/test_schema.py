"""Our verdicts against upstream's JSON schema, on documents generated from that schema."""

import json
import random
import re
from collections import Counter

import jsonschema
import pytest
import yaml

import visualgen as vg
from tests.helpers import ROOT
from visualgen import config

# Where we refuse what the schema lets through. docs/reference/config.md lists the same rules.
STRICTER = {
    "recipe": r"quant_attention_config needs one of|is no recipe of|smooth_k needs",
    "sparse": r"sparse_attention_config needs the backend|can be quantized only by",
    "tag": r"must be written out",
    "layout": r"async_ulysses needs|token_sharded needs|parallel_vae_size adds no ranks",
    "combination": r"cannot be combined with",
    "repeats": r"no empty or repeated stage|cannot name a component twice",
    "coefficients": r"coefficients(_2)?: List should have at least 1",
    "lora path": r"runtime_lora_config.path: (a value is missing|String should have at least 1)",
    "dense layers": r"dense_layers\[\d+\]: should be greater than or equal to 0",
}
WILD = [
    None,
    True,
    False,
    -2,
    -1,
    0,
    1,
    2,
    2.0,
    5,
    0.5,
    -0.5,
    1.5,
    "",
    "1",
    "true",
    "x",
    [],
    [1],
    ["a"],
    [1, 2, 3],
    {},
    {"a": 1},
]
PLAIN = {
    "boolean": [True, False],
    "integer": [0, 1, 1, 2, 4, 16],
    "number": [0, 0.25, 1.0],
    "string": ["a", "b"],
    "null": [None],
}


@pytest.fixture(scope="module")
def schema(upstream):
    return json.loads((upstream / "visual-gen-config.schema.json").read_text())


def generate(node, schema, rng):
    """Mostly what `node` asks for, and now and then something else."""
    if rng.random() < 0.06:
        return rng.choice(WILD)
    if "$ref" in node:
        node = schema["$defs"][node["$ref"].rpartition("/")[2]]
    if arms := node.get("anyOf") or node.get("oneOf"):
        return generate(rng.choice(arms), schema, rng)
    if "enum" in node or "const" in node:
        return rng.choice(node.get("enum") or [node["const"]])
    if node["type"] == "array":
        return [generate(item, schema, rng) for item in node.get("prefixItems") or [node["items"]] * rng.randrange(3)]
    if node["type"] == "object":
        fields = node.get("properties", {})
        keys = rng.sample(sorted(fields), rng.randint(0, min(3, len(fields))))
        keys += [key for key in fields if "const" in fields[key] or key == "path" if rng.random() < 0.9]
        return {key: generate(fields[key], schema, rng) for key in keys} | ({"zzz": "a"} if rng.random() < 0.03 else {})
    return rng.choice(PLAIN[node["type"]])


def complaints(document):
    try:
        vg.VisualGenArgs.from_dict(document)
    except vg.ConfigError as error:
        return str(error).splitlines()
    return []


def compare(document, validator):
    """The name of the outcome; fails on a disagreement that no listed rule explains."""
    ours, theirs = complaints(document), validator.is_valid(document)
    if theirs and ours:
        rules = [next((name for name, rule in STRICTER.items() if re.search(rule, line)), None) for line in ours]
        assert all(rules), (document, ours)
        return rules[0]
    if not theirs and not ours:  # we are laxer in one way: a null section is an absent one
        assert validator.is_valid({k: v for k, v in document.items() if v is not None or not k.endswith("_config")}), (
            document
        )
        return "null section"
    return "both accept" if theirs else "both refuse"


def test_verdicts_agree_on_generated_documents(schema):
    rng, validator = random.Random(0), jsonschema.Draft202012Validator(schema)
    outcomes = Counter(compare(generate(schema, schema, rng), validator) for _ in range(10_000))
    print(dict(outcomes))
    assert outcomes["both accept"] > 3000 and outcomes["both refuse"] > 1500


def test_every_field_agrees_on_every_wild_value(schema):
    validator, checked = jsonschema.Draft202012Validator(schema), 0
    for name, definition in schema["$defs"].items():
        for key in definition.get("properties", {}):
            base = {"path": "a"} if name == "RuntimeLoRAConfig" else {}
            part = validator.evolve(schema={"$defs": schema["$defs"], **definition})
            for value in WILD:
                try:
                    getattr(config, name).model_validate(base | {key: value})
                    assert part.is_valid(base | {key: value}), (name, key, value)
                except ValueError as error:
                    listed = re.search("|".join(STRICTER.values()) + "|at least 1 (item|character)", str(error))
                    assert listed or not part.is_valid(base | {key: value}), (name, key, value)
                checked += 1
    assert checked > 1500


def test_every_model_has_the_schemas_keys_and_defaults(schema):
    for name, definition in {**schema["$defs"], "VisualGenArgs": schema}.items():
        model = getattr(config, name)
        if "enum" in definition:
            assert list(model) == definition["enum"]
            continue
        assert set(model.model_fields) == set(definition["properties"]), name
        for key, field in definition["properties"].items():
            if "default" in field and (name, key) != ("RuntimeLoRAConfig", "path"):
                assert json.loads(json.dumps(model.model_fields[key].default)) == field["default"], (name, key)


def test_upstreams_examples_parse(upstream):
    files = sorted((upstream / "trtllm-configs").glob("*.y*ml"))
    assert len([vg.VisualGenArgs.from_yaml(path) for path in files]) >= 16


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.name)
def test_our_configs_are_valid_upstream(schema, path):
    assert compare(yaml.safe_load(path.read_text()), jsonschema.Draft202012Validator(schema)) == "both accept"
