"""The two halves of a Cosmos3 layer. They adopt a stock layer's modules under their checkpoint names."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from visualgen.attention.route import Attend
from visualgen.execution.memory import MLP_TOKENS
from visualgen.kernels.dense import dense_attention
from visualgen.parallel.tensor import WHOLE, Whole

Rope = tuple[Tensor, Tensor]  # cos and sin, each (B, tokens, 1, head size), float32
KeyValue = tuple[Tensor, Tensor]  # each (B, KV heads, tokens, head size)


def rotate(x: Tensor, rope: Rope) -> Tensor:
    """Apply RoPE to (B, tokens, heads, head size), and return it in SDPA's layout."""
    cos, sin = rope
    low, high = x.chunk(2, dim=-1)
    return (x * cos + torch.cat([-high, low], dim=-1) * sin).to(x.dtype).transpose(1, 2)


def attend_densely(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, text: list[Tensor]) -> Tensor:
    return dense_attention(q, torch.cat([text[0], k], dim=2), torch.cat([text[1], v], dim=2), attn_mask=mask)


def in_chunks(mlp: nn.Module, x: Tensor) -> Tensor:
    """Run an MLP on a few thousand tokens at a time: for a whole clip, its inner tensors would take tens of GB."""
    count = math.ceil(x.shape[1] / MLP_TOKENS)
    if count == 1:
        return mlp(x)
    # Each is copied, as a slice has other strides than a whole tensor, and would be compiled again for them.
    chunks = (chunk.clone(memory_format=torch.contiguous_format) for chunk in x.tensor_split(count, dim=1))
    return torch.cat([mlp(chunk) for chunk in chunks], dim=1)


def adopt(owner: nn.Module, source: nn.Module, names: str) -> Any:
    for name in names.split():
        setattr(owner, name, getattr(source, name))
    return owner


class ReasonerBlock(nn.Module):
    """Causal attention over the prompt. It runs once per prompt."""

    input_layernorm: nn.Module
    post_attention_layernorm: nn.Module
    mlp: nn.Module

    def __init__(self, layer: Any) -> None:
        super().__init__()
        adopt(self, layer, "input_layernorm post_attention_layernorm mlp")
        self.self_attn = adopt(nn.Module(), layer.self_attn, "to_q to_k to_v to_out norm_q norm_k k_norm_und_for_gen")
        self.heads = (-1, layer.self_attn.head_dim)

    def forward(self, x: Tensor, rope: Rope, split: Whole = WHOLE) -> tuple[Tensor, KeyValue]:
        attn, normed = self.self_attn, self.input_layernorm(x)
        q = rotate(attn.norm_q(attn.to_q(normed).unflatten(-1, self.heads)), rope)
        raw_k = attn.norm_k(attn.to_k(normed).unflatten(-1, self.heads))
        k = rotate(raw_k, rope)
        v = attn.to_v(normed).unflatten(-1, self.heads).transpose(1, 2)
        mixed = dense_attention(q, k, v, is_causal=True)
        x = x + split.after(attn.to_out(mixed.transpose(1, 2).flatten(2)))
        if attn.k_norm_und_for_gen is not None:  # Cosmos3-Edge norms the generator's copy separately
            k = rotate(attn.k_norm_und_for_gen(raw_k), rope)
        return x + split.after(self.mlp(self.post_attention_layernorm(x))), (k.contiguous(), v.contiguous())


class GeneratorBlock(nn.Module):
    """Every media token attends to the prompt and to all media tokens. It runs once per step."""

    input_layernorm_moe_gen: nn.Module
    post_attention_layernorm_moe_gen: nn.Module
    mlp_moe_gen: nn.Module

    def __init__(self, layer: Any) -> None:
        super().__init__()
        adopt(self, layer, "input_layernorm_moe_gen post_attention_layernorm_moe_gen mlp_moe_gen")
        names = "add_q_proj add_k_proj add_v_proj to_add_out norm_added_q norm_added_k"
        self.self_attn = adopt(nn.Module(), layer.self_attn, names)
        self.heads = (-1, layer.self_attn.head_dim)

    def compile(self, *args: Any, **options: Any) -> None:
        """Compile the two halves apart. With the loop over chunks inside, each length would need its own graph."""
        self.mlp_moe_gen.compile(*args, **options)
        vars(self)["mix_tokens"] = torch.compile(self.mix_tokens, *args, **options)

    def mix_tokens(
        self, x: Tensor, rope: Rope, text: KeyValue, mask: Tensor | None, attend: Attend, split: Whole
    ) -> tuple[Tensor, Tensor]:
        """The attention half. Returns the stream, and its norm for the MLP."""
        attn = self.self_attn
        normed = split.before(self.input_layernorm_moe_gen(x))
        v = split.send(attn.add_v_proj(normed).unflatten(-1, self.heads).transpose(1, 2))
        q = split.send(rotate(attn.norm_added_q(attn.add_q_proj(normed).unflatten(-1, self.heads)), rope))
        k = split.send(rotate(attn.norm_added_k(attn.add_k_proj(normed).unflatten(-1, self.heads)), rope))
        x = x + split.after(attn.to_add_out(attend(q, k, v, mask, list(text)).transpose(1, 2).flatten(2)))
        return x, self.post_attention_layernorm_moe_gen(x)

    def forward(
        self,
        x: Tensor,
        rope: Rope,
        text: KeyValue,
        mask: Tensor | None,
        attend: Attend = attend_densely,
        split: Whole = WHOLE,
    ) -> Tensor:
        x, normed = self.mix_tokens(x, rope, text, mask, attend, split)
        return x + split.after(in_chunks(self.mlp_moe_gen, split.before(normed)))
