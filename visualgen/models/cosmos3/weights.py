"""How a Cosmos3 checkpoint's tensors are placed: their component, their dtype, and each rank's share of them."""

import re
from collections.abc import Collection
from typing import Any

import torch
from diffusers import Cosmos3OmniTransformer
from diffusers.models.transformers.transformer_cosmos3 import Cosmos3VLTextRotaryEmbedding

from visualgen.config.sections import mlp_shares, share_out
from visualgen.models.cosmos3.transformer import Cosmos3Transformer
from visualgen.models.pipeline import Pipeline, accepted_by
from visualgen.models.shards import check_entries, read_headers
from visualgen.models.weights import Cut, Loader, activate_in_place
from visualgen.parallel.mesh import Mesh

UNUSED = ("lm_head.", "norm.")  # no request can ask for text
HEADS = {"sound_gen": "audio_", "action_gen": "action_"}  # the config's switch for each, and how its tensors start
# These are small, and every latent passes through them.
IN_FLOAT32 = ("time_embedder", "proj_in", "proj_out", "audio_proj_in", "audio_proj_out", "audio_modality", "action_")
OUTPUTS = 0  # the axes of a linear layer's weight
INPUTS = 1


def empty_stock(config: dict[str, Any]) -> Any:
    """Build diffusers' transformer on the meta device, with no weights."""
    with torch.device("meta"):
        stock: Any = Cosmos3OmniTransformer(**accepted_by(Cosmos3OmniTransformer, config))
    # Its frequencies are computed, not stored, so they must be made again off the meta device.
    sizes = stock.config
    stock.rotary_emb = Cosmos3VLTextRotaryEmbedding(sizes.head_dim, sizes.rope_theta, sizes.rope_axes_dim)
    return stock


def component_of(name: str) -> str:
    """Say whether a tensor is the "reasoner"'s or the "generator"'s. The few others, "", are never offloaded."""
    if name.startswith("layers."):
        return "generator" if re.search("_moe_gen|add_|added_", name) else "reasoner"
    return "reasoner" if name.startswith("embed_tokens") else ""


def find_cuts(config: Any, mesh: Mesh) -> dict[str, Cut]:
    """Find this rank's share of each layer under tensor parallelism.

    It gets whole KV heads with their queries, in numbers that Ulysses can share out again, and a slice of the MLP.
    """
    tp = mesh.tp
    if tp.size == 1:
        return {}
    queries_per_kv_head = config.num_attention_heads // config.num_key_value_heads
    kv_sizes = [config.head_dim * heads for heads in share_out(config.num_key_value_heads, tp.size, mesh.ulysses.size)]
    query_sizes = [queries_per_kv_head * size for size in kv_sizes]
    mlp_sizes = mlp_shares(config.intermediate_size, tp.size)

    def own_share(axis: int, sizes: list[int]) -> Cut:
        start = sum(sizes[: tp.index])
        return Cut(axis, start, start + sizes[tp.index])

    cuts = {}
    for name in ("to_q", "add_q_proj"):
        cuts[f"self_attn.{name}"] = own_share(OUTPUTS, query_sizes)
    for name in ("to_k", "to_v", "add_k_proj", "add_v_proj"):
        cuts[f"self_attn.{name}"] = own_share(OUTPUTS, kv_sizes)
    for name in ("to_out", "to_add_out"):
        cuts[f"self_attn.{name}"] = own_share(INPUTS, query_sizes)
    for mlp in ("mlp", "mlp_moe_gen"):
        cuts[f"{mlp}.gate_proj"] = own_share(OUTPUTS, mlp_sizes)
        cuts[f"{mlp}.up_proj"] = own_share(OUTPUTS, mlp_sizes)
        cuts[f"{mlp}.down_proj"] = own_share(INPUTS, mlp_sizes)
    return {f"layers.{layer}.{name}": cut for layer in range(config.num_hidden_layers) for name, cut in cuts.items()}


def find_absent_heads(pipeline: Pipeline) -> dict[str, str]:
    """Say why each head that cannot be loaded cannot, by its switch. Video needs neither, and still works."""
    config = pipeline.checkpoint.files.transformer
    entries = read_headers(pipeline.folder / "transformer")
    absent = {}
    for switch, head in HEADS.items():
        if not config.get(switch):
            absent[switch] = f"its transformer does not enable {switch}"
            continue
        try:
            stock = empty_stock(config | dict.fromkeys(HEADS, False) | {switch: True, "num_hidden_layers": 1})
            shapes = {name: weight.shape for name, weight in stock.named_parameters() if name.startswith(head)}
            linears = {name for name, module in stock.named_modules() if isinstance(module, torch.nn.Linear)}
            stored = {name: entry for name, entry in entries.items() if name.startswith(head)}
            check_entries(stored, shapes, linears, pipeline.load_plan.denoisers["transformer"].weights)
        except ValueError as error:  # ours, or diffusers' for a config without the head's size
            absent[switch] = str(error)
    return absent


def load_transformer(pipeline: Pipeline, absent: Collection[str]) -> Cosmos3Transformer:
    """Load this rank's share of the transformer, without the `absent` heads, and hand its halves to the offload."""
    offload = pipeline.offload
    config = pipeline.checkpoint.files.transformer
    entries = read_headers(pipeline.folder / "transformer")
    stock = empty_stock(config | dict.fromkeys(absent, False))
    unused = (*UNUSED, *(HEADS[key] for key in absent))

    def dtype_of(name: str) -> torch.dtype:
        if name.startswith("embed_tokens") and entries[name].dtype == "BF16":  # a look-up gains nothing from more bits
            return torch.bfloat16
        return torch.float32 if name.startswith(IN_FLOAT32) else pipeline.dtype

    loader = Loader(
        entries,
        pipeline.load_plan.device,
        dtype_of,
        place=lambda name, tensor: offload.place(component_of(name), tensor),
        never_quantized=lambda layer: layer.startswith(IN_FLOAT32),
        cuts=find_cuts(stock.config, pipeline.mesh),
    )
    pipeline.load_denoiser("transformer", stock, loader, unused=lambda name: name.startswith(unused))
    model = Cosmos3Transformer(stock).eval()
    model.rotary_emb.to(pipeline.device)
    if pipeline.device == "cpu":
        activate_in_place(model.generator)
    offload.manage("reasoner", [model.embed_tokens, model.reasoner], placed=True)
    offload.manage("generator", [model.generator], placed=True)
    return model
