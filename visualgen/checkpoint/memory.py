"""What a Cosmos3 model needs of a device, from its config alone. docs/memory.md gives the method."""

import math
from collections.abc import Iterator
from statistics import mean
from typing import Any, NamedTuple

from visualgen.checkpoint.families.cosmos3 import DEFAULTS
from visualgen.checkpoint.profile import Shape
from visualgen.checkpoint.reader import Checkpoint
from visualgen.config import VisualGenArgs
from visualgen.config.offload import find_stages
from visualgen.config.quantization import BYTES_PER_WEIGHT, Scheme, choose_scheme

PROMPT_TOKENS, KEPT_PROMPTS = 2048, 4
VAE_WEIGHTS = 700_000_000  # of the published VAE, whose decoder starts 256 wide; they grow with the square of that
VAE_COPIES = 12  # of the decoder's largest activation, with the two frames that each convolution keeps


class Estimate(NamedTuple):
    """Bytes on one device."""

    stages: dict[str, float]  # the weights of each component
    weights: float  # the most of them that are there at once
    prompts: float
    activations: float  # of denoising or of decoding, whichever takes more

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


def estimate_memory(checkpoint: Checkpoint, args: VisualGenArgs, shape: Shape, itemsize: int = 2) -> Estimate:
    c, vae, parallel = DEFAULTS | checkpoint.files.transformer, checkpoint.files.vae, args.parallel_config
    scheme, tp = choose_scheme(args.quant_config, checkpoint.files.transformer), parallel.tp_size
    stages = {tower: tower_bytes(c, tower, itemsize, scheme, tp) for tower in ("reasoner", "generator")}
    channels = vae.get("decoder_base_dim") or vae.get("base_dim", 96)
    stages["vae"] = itemsize * VAE_WEIGHTS * (channels / 256) ** 2
    moving = find_stages(args.cpu_offload_config, list(stages), ["reasoner", "generator"], strict=False)
    staying = sum(size for name, size in stages.items() if not any(name in stage for stage in moving))
    weights = staying + max((sum(stages.get(name, 0) for name in stage) for stage in moving), default=0)

    key_values = 2 * c["num_key_value_heads"] * c["head_dim"] / tp
    prompts = itemsize * KEPT_PROMPTS * PROMPT_TOKENS * c["num_hidden_layers"] * key_values
    tokens = math.prod(checkpoint.token_grid(shape.num_frames, shape.height, shape.width)) / parallel.sequence_ranks
    # The stream and its norm in float32, then q with its rotation or the MLP's two halves and their product.
    inner = max(3 * 4 * c["num_attention_heads"] * c["head_dim"], 3 * itemsize * c["intermediate_size"]) / tp
    denoising = tokens * (3 * 4 * c["hidden_size"] + inner)
    pixels = min(shape.num_frames, checkpoint.frames_per_latent) * shape.height * shape.width
    decoding = (
        itemsize * VAE_COPIES * channels * pixels / (vae.get("patch_size") or 1) ** 2 / parallel.parallel_vae_size
    )
    return Estimate(stages, weights, prompts, max(denoising, decoding))
