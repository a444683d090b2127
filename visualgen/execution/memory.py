"""What a Cosmos3 model needs of a device, from its config alone. docs/guides/memory.md gives the method."""

import math
from collections.abc import Iterator
from statistics import mean
from typing import Any, NamedTuple

from visualgen.checkpoint.families.cosmos3 import DEFAULTS
from visualgen.checkpoint.profile import Shape
from visualgen.checkpoint.reader import Checkpoint
from visualgen.config import CacheDiTConfig, VisualGenArgs
from visualgen.config.quantization import BYTES_PER_WEIGHT, Scheme, choose_scheme
from visualgen.execution.rules import find_stages

# Limits that the engine keeps to, and that the estimate counts on.
KEPT_PROMPTS = 4  # whose keys and values stay on the device
KEPT_TOKENS = 8192  # in all of those together
MLP_TOKENS = 8192  # that go through the generator's MLP at once
MOST_TILES = 16  # that the decoder cuts a picture into when memory is short

VAE_WEIGHTS = 705_000_000  # of the published VAE, whose decoder starts 256 wide; they grow with the square of that
# The decoder's peak, in frames of its last and largest level. These were counted on the simulated device.
DECODER_FRAMES = {"still": 24, "clip": 78}
DECODER_SHARED = 0.05  # the part of that which every tile or strip repeats
STRIP_EXCESS = 1.2  # a strip's tensors are copied to take on their neighbours' edges
TILE_MARGIN = 4  # latents that a tile carries beyond its own, weighted by the memory of the levels that do so
# Bytes for each input of a linear layer that its rounding takes, uncompiled. Compiled it takes less.
ROUNDING_BYTES = {"NVFP4": 20, "MXFP8": 18, "FP8_BLOCK_SCALES": 18, "W8A16": 0}
USUAL_ROUNDING_BYTES = 14
SAMPLER_LATENTS = 10
SPARSE_BLOCK = 64
BYTES_PER_BLOCK_PAIR = 24  # its score, its masks, and its place in the sorted list


class Estimate(NamedTuple):
    """Bytes on one device. `weights` and `activations` are those of the stage that needs the most."""

    stages: dict[str, float]  # the weights of each component
    weights: float
    prompts: float
    activations: float
    least: float  # the total if the decoder runs in as many tiles as it can
    most_weights: float  # that are on the device at once, in any stage
    offloaded: float  # the weights that the host keeps

    @property
    def total(self) -> float:
        return self.weights + self.prompts + self.activations


def linear_layers(c: dict[str, Any], tower: str) -> Iterator[tuple[str, int]]:
    """The name and size of each. Norms and biases are left out: they add under a thousandth to a published model."""
    names = "to_q to_k to_v to_out" if tower == "reasoner" else "add_q_proj add_k_proj add_v_proj to_add_out"
    heads = (c["num_attention_heads"], c["num_key_value_heads"], c["num_key_value_heads"], c["num_attention_heads"])
    for layer in range(c["num_hidden_layers"]):
        for name, count in zip(names.split(), heads, strict=True):
            yield f"layers.{layer}.self_attn.{name}", c["hidden_size"] * count * c["head_dim"]
        for name in ("up", "down") if c["hidden_act"] == "relu2" else ("gate", "up", "down"):
            mlp = "mlp" if tower == "reasoner" else "mlp_moe_gen"
            yield f"layers.{layer}.{mlp}.{name}_proj", c["hidden_size"] * c["intermediate_size"]


def bytes_per_weight(c: dict[str, Any], tower: str, itemsize: int, scheme: Scheme) -> float:
    if not scheme.mixture:
        return BYTES_PER_WEIGHT[scheme.algo]
    # Such a checkpoint lists its layers by other names than its tensors'. The generator's are always among them.
    plain = tower == "reasoner" and len(scheme.mixture) <= len(list(linear_layers(c, "generator")))
    return itemsize if plain else mean(BYTES_PER_WEIGHT[algo] for algo in scheme.mixture)


def tower_bytes(c: dict[str, Any], tower: str, itemsize: int, scheme: Scheme | None, tp_size: int) -> float:
    width, narrow = c["hidden_size"], bytes_per_weight(c, tower, itemsize, scheme) if scheme else itemsize
    split = sum(
        size * (narrow if scheme and scheme.covers(name) else itemsize) for name, size in linear_layers(c, tower)
    )
    whole = 2 * c["vocab_size"] if tower == "reasoner" else 4 * (2 * c["patch_latent_dim"] + 256 + width)
    return split / tp_size + width * whole


def denoising_bytes(
    c: dict[str, Any], args: VisualGenArgs, scheme: Scheme | None, all_tokens: int, itemsize: int
) -> float:
    """What one generator block holds at its peak: in attention, or in the MLP."""
    parallel = args.parallel_config
    tokens = all_tokens / parallel.sequence_ranks
    queries = c["num_attention_heads"] * c["head_dim"] / parallel.tp_size
    key_values = 2 * c["num_key_value_heads"] * c["head_dim"] / parallel.tp_size
    inner = c["intermediate_size"] / parallel.tp_size
    stream = itemsize * c["hidden_size"]
    rounding = 0
    if scheme:
        rounding = max(ROUNDING_BYTES.get(algo, USUAL_ROUNDING_BYTES) for algo in scheme.mixture or [scheme.algo])

    rotating = queries * (2 * itemsize + 3 * 4)  # q, its turned copy, and three float32 products
    projecting = queries * (2 * itemsize + rounding)  # q and the attention's result, which is rounded
    entering = c["hidden_size"] * rounding  # the stream's norm, which is rounded too
    attention = tokens * (3 * stream + itemsize * key_values + max(rotating, projecting, entering))
    if args.attention_config.sparse_attention_config:  # it copies q, k and v, and scores every pair of blocks
        block_pairs = queries / c["head_dim"] * tokens * all_tokens / SPARSE_BLOCK**2
        selecting = queries * (3 * itemsize + 4) + 3 * itemsize * key_values
        attention = max(attention, tokens * (3 * stream + selecting) + BYTES_PER_BLOCK_PAIR * block_pairs)
    columns = parallel.attn2d_size[1]
    if columns > 1:  # a row of ranks pools its queries, and merges their results in float32
        merging = columns * queries * (4 * itemsize + 4) + 2 * itemsize * queries
        attention = max(attention, tokens * (3 * stream + merging) + 2 * itemsize * key_values * all_tokens / columns)
    norm = tokens * (4 * stream + 2 * 4 * c["hidden_size"] + itemsize * (queries + key_values))  # it works in float32
    mlp = tokens * 6 * stream + min(tokens, MLP_TOKENS) * inner * max(3 * itemsize, itemsize + rounding)
    # Beside any of those: the float32 latents that the sampler holds, and each branch's rotary table.
    sampler = all_tokens * 4 * (SAMPLER_LATENTS * c["patch_latent_dim"] + 4 * c["head_dim"])
    return max(attention, norm, mlp) + sampler


def cache_bytes(c: dict[str, Any], args: VisualGenArgs, tokens: int, branches: int, itemsize: int) -> float:
    """Cache-DiT keeps copies of the stream between steps. TeaCache keeps only latents, which are small."""
    cache = args.cache_config
    if not isinstance(cache, CacheDiTConfig):
        return 0
    residuals = 2 * (cache.taylorseer_order + 1) if cache.enable_taylorseer else 1
    copies = branches * (1 + residuals / args.parallel_config.sequence_ranks) + 3  # and those of the running call
    return copies * tokens * c["hidden_size"] * itemsize


def decoding_bytes(checkpoint: Checkpoint, shape: Shape, itemsize: int, *, strips: int = 1, tiles: int = 1) -> float:
    """The decoder's peak: with the picture whole, in `strips` on as many ranks, or in `tiles` one after another."""
    vae = checkpoint.files.vae
    frame = itemsize * decoder_width(vae) * shape.height * shape.width / (vae.get("patch_size") or 1) ** 2
    whole = frame * DECODER_FRAMES["still" if shape.num_frames == 1 else "clip"]
    share = 1 if strips == 1 else STRIP_EXCESS / strips
    if tiles > 1:
        latents = max(shape.height, shape.width) / checkpoint.pixels_per_latent
        share = min((math.ceil(latents / tiles) + TILE_MARGIN) / latents, 1)
    return whole * (DECODER_SHARED + (1 - DECODER_SHARED) * share)


def decoder_width(vae: dict[str, Any]) -> int:
    return vae.get("decoder_base_dim") or vae.get("base_dim", 96)


def resident_weights(sizes: dict[str, float], moving: list[tuple[str, ...]], component: str) -> float:
    """The weights on the device while `component` runs, by the rules of optimize/offload.py."""
    staying = sum(size for name, size in sizes.items() if not any(name in stage for stage in moving))
    candidates = [stage for stage in moving if component in stage][:1]
    if not candidates and len(moving) > 1:  # whichever stage ran last is still there
        candidates = moving
    return staying + max((sum(sizes.get(name, 0) for name in stage) for stage in candidates), default=0)


def estimate_memory(checkpoint: Checkpoint, args: VisualGenArgs, shape: Shape, itemsize: int = 2) -> Estimate:
    c = DEFAULTS | checkpoint.files.transformer
    parallel = args.parallel_config
    scheme = choose_scheme(args.quant_config, checkpoint.files.transformer)
    sizes = {tower: tower_bytes(c, tower, itemsize, scheme, parallel.tp_size) for tower in ("reasoner", "generator")}
    sizes["vae"] = itemsize * VAE_WEIGHTS * (decoder_width(checkpoint.files.vae) / 256) ** 2
    moving = find_stages(args.cpu_offload_config, list(sizes), ["reasoner", "generator"], strict=False)
    weights = {name: resident_weights(sizes, moving, name) for name in sizes}

    key_values = 2 * c["num_key_value_heads"] * c["head_dim"] / parallel.tp_size
    prompts = itemsize * KEPT_TOKENS * c["num_hidden_layers"] * key_values
    tokens = math.prod(checkpoint.token_grid(shape.num_frames, shape.height, shape.width))
    strips = parallel.parallel_vae_size
    branches = 1 if checkpoint.distilled else 2 // parallel.cfg_size
    cached = cache_bytes(c, args, tokens, branches, itemsize)
    activations = {
        "reasoner": denoising_bytes(c, args, scheme, checkpoint.longest_prompt * parallel.sequence_ranks, itemsize),
        "generator": denoising_bytes(c, args, scheme, tokens, itemsize) + cached,
        "vae": decoding_bytes(checkpoint, shape, itemsize, strips=strips),
    }
    tiled = dict(activations)
    if strips == 1:  # ranks that decode together cannot start again
        tiled["vae"] = decoding_bytes(checkpoint, shape, itemsize, tiles=MOST_TILES)
    largest = max(sizes, key=lambda name: weights[name] + activations[name])
    return Estimate(
        stages=sizes,
        weights=weights[largest],
        prompts=prompts,
        activations=activations[largest],
        least=prompts + max(weights[name] + tiled[name] for name in sizes),
        most_weights=max(weights.values()),
        offloaded=sum(size for name, size in sizes.items() if any(name in stage for stage in moving)),
    )
