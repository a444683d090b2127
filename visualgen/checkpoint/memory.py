"""How many weights a Cosmos3 transformer loads, from its config alone."""

from typing import Any

# What diffusers assumes where config.json is silent: Cosmos3-Nano's sizes.
DEFAULTS: dict[str, Any] = {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "patch_latent_dim": 192,
    "vocab_size": 151936,
    "hidden_act": "silu",
}


def count_weights(config: dict[str, Any]) -> dict[str, int]:
    """By stage. Norms and biases are left out: they add less than a thousandth to a published model."""
    c = DEFAULTS | config
    width, heads = c["hidden_size"], c["num_attention_heads"] + c["num_key_value_heads"]
    layer = width * (2 * heads * c["head_dim"] + (2 if c["hidden_act"] == "relu2" else 3) * c["intermediate_size"])
    tower = c["num_hidden_layers"] * layer
    return {
        "reasoner": tower + width * c["vocab_size"],
        "generator": tower + width * (2 * c["patch_latent_dim"] + 256 + width),
    }
