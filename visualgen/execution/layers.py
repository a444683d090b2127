"""The linear layers of each family's denoiser, from its config.json alone: their sizes decide their kernels.

The names and the defaults are diffusers'. tests/execution/test_layers.py holds these lists to its models.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from visualgen.checkpoint.families.cosmos3 import COSMOS3, DEFAULTS
from visualgen.checkpoint.families.flux import FLUX
from visualgen.checkpoint.families.qwen_image import QWEN_IMAGE
from visualgen.checkpoint.families.wan import WAN
from visualgen.checkpoint.reader import Checkpoint
from visualgen.config import ParallelConfig
from visualgen.config.sections import mlp_shares, share_out

GATES = ("to_gate_compress", "to_gate_fine")  # the layers that a checkpoint trained with VSA adds to each block
TIMESTEP_FEATURES = 256  # that go into the timestep's MLP
COSMOS3_NAMES = {  # of each tower's four projections, and of its MLP
    "reasoner": ("to_q", "to_k", "to_v", "to_out", "mlp"),
    "generator": ("add_q_proj", "add_k_proj", "add_v_proj", "to_add_out", "mlp_moe_gen"),
}


class LinearLayer(NamedTuple):
    name: str
    outputs: int
    inputs: int
    stays_float32: bool = False  # and so is never quantized


def mlp_layers(first: str, second: str, inputs: int, inner: int, outputs: int) -> list[LinearLayer]:
    return [LinearLayer(first, inner, inputs), LinearLayer(second, outputs, inner)]


def embedder(name: str, inputs: int, width: int) -> list[LinearLayer]:
    return mlp_layers(f"{name}.linear_1", f"{name}.linear_2", inputs, width, width)


def feed_forward(name: str, inputs: int, inner: int, outputs: int) -> list[LinearLayer]:
    return mlp_layers(f"{name}.net.0.proj", f"{name}.net.2", inputs, inner, outputs)


def projections(attention: str, names: tuple[str, ...], width: int) -> list[LinearLayer]:
    return [LinearLayer(f"{attention}.{name}", width, width) for name in names]


def in_float32(layers: list[LinearLayer]) -> list[LinearLayer]:
    return [layer._replace(stays_float32=True) for layer in layers]


def cosmos3_tower(config: dict[str, Any], tower: str, parallel: ParallelConfig) -> Iterator[LinearLayer]:
    """List the layers in the blocks of the "reasoner" or the "generator", as rank 0 holds them."""
    width = config["hidden_size"]
    own_heads = share_out(config["num_key_value_heads"], parallel.tp_size, parallel.ulysses_size)[0]
    keys = own_heads * config["head_dim"]
    queries = keys * config["num_attention_heads"] // config["num_key_value_heads"]
    inner = mlp_shares(config["intermediate_size"], parallel.tp_size)[0]
    query, key, value, out, mlp = COSMOS3_NAMES[tower]

    for index in range(config["num_hidden_layers"]):
        block = f"layers.{index}"
        yield LinearLayer(f"{block}.self_attn.{query}", queries, width)
        yield LinearLayer(f"{block}.self_attn.{key}", keys, width)
        yield LinearLayer(f"{block}.self_attn.{value}", keys, width)
        yield LinearLayer(f"{block}.self_attn.{out}", width, queries)
        if config["hidden_act"] != "relu2":
            yield LinearLayer(f"{block}.{mlp}.gate_proj", inner, width)
        yield from mlp_layers(f"{block}.{mlp}.up_proj", f"{block}.{mlp}.down_proj", width, inner, width)


def cosmos3_layers(config: dict[str, Any], checkpoint: Checkpoint, parallel: ParallelConfig) -> Iterator[LinearLayer]:
    config = DEFAULTS | config
    width = config["hidden_size"]
    patch = config["patch_latent_dim"]
    yield from in_float32(embedder("time_embedder", TIMESTEP_FEATURES, width))
    yield from in_float32(mlp_layers("proj_in", "proj_out", patch, width, patch))
    if config.get("sound_gen") and config.get("sound_dim"):  # the projections of actions are no linear layers
        sound = config["sound_dim"]
        yield from in_float32(mlp_layers("audio_proj_in", "audio_proj_out", sound, width, sound))
    yield from cosmos3_tower(config, "reasoner", parallel)
    yield from cosmos3_tower(config, "generator", parallel)


def wan_layers(config: dict[str, Any], checkpoint: Checkpoint, parallel: ParallelConfig) -> Iterator[LinearLayer]:
    """List a Wan transformer's layers, but for VSA's gates: only the weight files say whether it has those."""
    width = checkpoint.heads.size * checkpoint.heads.queries
    image_width = config.get("image_dim")
    image_keys = config.get("added_kv_proj_dim")
    yield from in_float32(embedder("condition_embedder.time_embedder", config.get("freq_dim", 256), width))
    yield LinearLayer("condition_embedder.time_proj", 6 * width, width)
    yield from embedder("condition_embedder.text_embedder", config.get("text_dim", 4096), width)
    if image_width:
        yield from feed_forward("condition_embedder.image_embedder.ff", image_width, image_width, width)
    for index in range(config.get("num_layers", 40)):
        block = f"blocks.{index}"
        for attention in ("attn1", "attn2"):
            yield from projections(f"{block}.{attention}", ("to_q", "to_k", "to_v", "to_out.0"), width)
        if image_keys:
            yield LinearLayer(f"{block}.attn2.add_k_proj", width, image_keys)
            yield LinearLayer(f"{block}.attn2.add_v_proj", width, image_keys)
        yield from feed_forward(f"{block}.ffn", width, config.get("ffn_dim", 13824), width)
    patch = math.prod(config.get("patch_size", (1, 2, 2)))
    channels = config.get("out_channels", 16) or config.get("in_channels", 16)
    yield LinearLayer("proj_out", patch * channels, width)


def joint_blocks(count: int, width: int, modulations: tuple[str, str], mlps: tuple[str, str]) -> Iterator[LinearLayer]:
    """List the layers of blocks in which the image and the text each have their own weights."""
    for index in range(count):
        block = f"transformer_blocks.{index}"
        yield from projections(f"{block}.attn", ("to_q", "to_k", "to_v", "to_out.0"), width)
        yield from projections(f"{block}.attn", ("add_q_proj", "add_k_proj", "add_v_proj", "to_add_out"), width)
        for name in modulations:
            yield LinearLayer(f"{block}.{name}", 6 * width, width)
        for name in mlps:
            yield from feed_forward(f"{block}.{name}", width, 4 * width, width)


def flux_layers(config: dict[str, Any], checkpoint: Checkpoint, parallel: ParallelConfig) -> Iterator[LinearLayer]:
    """List a FLUX.1 transformer's layers: its embedders, its joint blocks and then its single ones."""
    width = checkpoint.heads.size * checkpoint.heads.queries
    channels = config.get("in_channels", 64)
    joint, single = checkpoint.layers
    yield from embedder("time_text_embed.timestep_embedder", TIMESTEP_FEATURES, width)
    if config.get("guidance_embeds"):
        yield from embedder("time_text_embed.guidance_embedder", TIMESTEP_FEATURES, width)
    yield from embedder("time_text_embed.text_embedder", config.get("pooled_projection_dim", 768), width)
    yield LinearLayer("context_embedder", width, config.get("joint_attention_dim", 4096))
    yield LinearLayer("x_embedder", width, channels)
    yield from joint_blocks(joint, width, ("norm1.linear", "norm1_context.linear"), ("ff", "ff_context"))
    for index in range(single):
        block = f"single_transformer_blocks.{index}"
        yield LinearLayer(f"{block}.norm.linear", 3 * width, width)
        yield from projections(f"{block}.attn", ("to_q", "to_k", "to_v"), width)
        yield LinearLayer(f"{block}.proj_mlp", 4 * width, width)
        yield LinearLayer(f"{block}.proj_out", width, 5 * width)
    yield LinearLayer("norm_out.linear", 2 * width, width)
    yield LinearLayer("proj_out", config.get("patch_size", 1) ** 2 * (config.get("out_channels") or channels), width)


def qwen_layers(config: dict[str, Any], checkpoint: Checkpoint, parallel: ParallelConfig) -> Iterator[LinearLayer]:
    width = checkpoint.heads.size * checkpoint.heads.queries
    channels_in = config.get("in_channels", 64)
    channels_out = config.get("out_channels", 16) or channels_in
    (blocks,) = checkpoint.layers
    yield from embedder("time_text_embed.timestep_embedder", TIMESTEP_FEATURES, width)
    yield LinearLayer("img_in", width, channels_in)
    yield LinearLayer("txt_in", width, config.get("joint_attention_dim", 3584))
    yield from joint_blocks(blocks, width, ("img_mod.1", "txt_mod.1"), ("img_mlp", "txt_mlp"))
    yield LinearLayer("norm_out.linear", 2 * width, width)
    yield LinearLayer("proj_out", config.get("patch_size", 2) ** 2 * channels_out, width)


LAYERS = {COSMOS3.name: cosmos3_layers, WAN.name: wan_layers, FLUX.name: flux_layers, QWEN_IMAGE.name: qwen_layers}


def list_linear_layers(checkpoint: Checkpoint, denoiser: str, parallel: ParallelConfig) -> list[LinearLayer]:
    """List every linear layer of one denoiser, in the sizes that rank 0 holds."""
    return list(LAYERS[checkpoint.family.name](checkpoint.files.denoisers[denoiser], checkpoint, parallel))


def possible_gates(layers: list[LinearLayer]) -> Iterator[str]:
    """Name the gates that a model with these layers may have for VSA. Files put them in a block or in its attention."""
    for layer in layers:
        attention, _, leaf = layer.name.rpartition(".")
        if leaf == "to_q":
            block, _, _ = attention.rpartition(".")
            yield from (f"{parent}.{gate}" for parent in (block, attention) for gate in GATES)
