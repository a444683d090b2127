"""How a Cosmos3 checkpoint's tensors are placed: their stage, their dtype, and each rank's share of them."""

import re
from typing import Any

import torch
from diffusers import Cosmos3OmniTransformer
from diffusers.models.transformers.transformer_cosmos3 import Cosmos3VLTextRotaryEmbedding

from visualgen.config.sections import mlp_shares, share_out
from visualgen.models.cosmos3.transformer import Cosmos3Transformer
from visualgen.models.pipeline import Pipeline, accepted_by
from visualgen.models.shards import read_headers
from visualgen.models.weights import Cut, Loader
from visualgen.parallel.mesh import Mesh

UNUSED = ("lm_head.", "norm.", "audio_", "action_")  # heads for text, sound and actions
IN_FLOAT32 = ("time_embedder", "proj_in", "proj_out")  # they are small, and every latent passes through them


def empty_stock(config: dict[str, Any]) -> Any:
    with torch.device("meta"):
        stock: Any = Cosmos3OmniTransformer(**accepted_by(Cosmos3OmniTransformer, config))
    # Its frequencies are computed, not stored, so they must be made again off the meta device.
    sizes = stock.config
    stock.rotary_emb = Cosmos3VLTextRotaryEmbedding(sizes.head_dim, sizes.rope_theta, sizes.rope_axes_dim)
    return stock


def stage_of(name: str) -> str:
    if name.startswith("layers."):
        return "generator" if re.search("_moe_gen|add_|added_", name) else "reasoner"
    return "reasoner" if name.startswith("embed_tokens") else ""


def find_cuts(config: Any, mesh: Mesh) -> dict[str, Cut]:
    """Whole KV heads with their queries, in numbers that Ulysses can share out again; and a slice of the MLP."""
    tp, group = mesh.tp, config.num_attention_heads // config.num_key_value_heads
    if tp.size == 1:
        return {}
    kv = [config.head_dim * heads for heads in share_out(config.num_key_value_heads, tp.size, mesh.ulysses.size)]
    q, mlp = [group * size for size in kv], mlp_shares(config.intermediate_size, tp.size)
    by_name = {
        "self_attn.to_q self_attn.add_q_proj": (0, q),
        "self_attn.to_k self_attn.to_v self_attn.add_k_proj self_attn.add_v_proj": (0, kv),
        "self_attn.to_out self_attn.to_add_out": (1, q),
        "mlp.gate_proj mlp.up_proj mlp_moe_gen.gate_proj mlp_moe_gen.up_proj": (0, mlp),
        "mlp.down_proj mlp_moe_gen.down_proj": (1, mlp),
    }
    return {
        f"layers.{layer}.{name}": Cut(axis, sum(sizes[: tp.index]), sum(sizes[: tp.index + 1]))
        for names, (axis, sizes) in by_name.items()
        for name in names.split()
        for layer in range(config.num_hidden_layers)
    }


def load_transformer(pipeline: Pipeline) -> Cosmos3Transformer:
    setup, offload = pipeline.setup, pipeline.offload
    stock, entries = empty_stock(setup.checkpoint.files.transformer), read_headers(pipeline.folder / "transformer")

    def dtype_of(name: str) -> torch.dtype:
        if name.startswith("embed_tokens") and entries[name].dtype == "BF16":  # a look-up gains nothing from more bits
            return torch.bfloat16
        return torch.float32 if name.startswith(IN_FLOAT32) else setup.dtype

    loader = Loader(
        entries,
        setup.device,
        dtype_of,
        lambda name, tensor: offload.place(stage_of(name), tensor),
        never_quantized=lambda layer: layer.startswith(IN_FLOAT32),
        cuts=find_cuts(stock.config, setup.mesh),
    )
    pipeline.load_denoiser("transformer", stock, loader, lambda name: name.startswith(UNUSED))
    model = Cosmos3Transformer(stock).eval()
    model.rotary_emb.to(setup.device)
    offload.manage("reasoner", [model.embed_tokens, model.reasoner], placed=True)
    offload.manage("generator", [model.generator], placed=True)
    return model
