"""What keeps Cosmos3's forward pass right, and small, on a GPU."""

from types import SimpleNamespace

import pytest
import torch
from diffusers import Cosmos3OmniTransformer
from torch.utils._python_dispatch import TorchDispatchMode

import visualgen as vg
from tests.helpers import IMAGE, QUICK
from visualgen.attention.sparse import AttentionContext
from visualgen.models.cosmos3.segments import token_positions, video_segment
from visualgen.models.cosmos3.transformer import Cosmos3Transformer, KeyValue, Rope
from visualgen.models.state import Seams

SMALL = {"hidden_size": 16, "intermediate_size": 48, "num_attention_heads": 1, "num_key_value_heads": 1}
PRODUCTS = (torch.ops.aten.mm, torch.ops.aten.bmm, torch.ops.aten.addmm, torch.ops.aten.baddbmm)


class Tf32(TorchDispatchMode):
    """Matrix products keep 10 bits of each float32 input's mantissa, as tensor cores do."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket in PRODUCTS:
            args = [((x.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32) for x in args]
        return op(*args, **kwargs or {})


@pytest.fixture(scope="module")
def stock():
    torch.manual_seed(0)
    return Cosmos3OmniTransformer(vocab_size=8, num_hidden_layers=1, **SMALL).requires_grad_(False)


def test_tf32_leaves_the_rotary_table_as_it_is(stock):
    model = Cosmos3Transformer(stock)
    clip = video_segment(torch.empty(1, 1, 48, 45, 80), fps=24.0)  # at 720p
    positions = token_positions([clip], torch.tensor([2004]), model.config)
    assert positions.shape == (3, 1, 44_160)

    def stock_table():
        return torch.stack(stock.rotary_emb(positions, "cpu", torch.float32))[:, :, :, None]

    with Tf32():
        ours = torch.stack(model.rope(positions))
        theirs = stock_table()
    assert torch.equal(ours, stock_table())
    assert (theirs - stock_table()).abs().max() > 1  # so the emulation does show the fault


def block_inputs(tokens):
    """A block's arguments, with an attention that gives each token its own value."""
    rope = Rope(torch.ones(1, tokens, 1, 128), torch.zeros(1, tokens, 1, 128))
    text = KeyValue(torch.zeros(1, 1, 3, 128), torch.zeros(1, 1, 3, 128))
    own_value = SimpleNamespace(attend=lambda context, q, k, v, attn_mask: v[:, :, 3:].contiguous())
    return torch.randn(1, tokens, 16), rope, text, None, AttentionContext(), Seams(attention=own_value)


def test_a_clips_tokens_go_through_the_mlp_in_chunks(stock):
    block = Cosmos3Transformer(stock).generator[0]
    inputs = block_inputs(44_160)
    seen = []
    with block.mlp_moe_gen.register_forward_pre_hook(lambda _, given: seen.append(given[0].shape[1])):
        got = block(*inputs)
    assert seen == [7360] * 6

    x = inputs[0] + block.self_attn.to_add_out(block.self_attn.add_v_proj(block.input_layernorm_moe_gen(inputs[0])))
    torch.testing.assert_close(got, x + block.mlp_moe_gen(block.post_attention_layernorm_moe_gen(x)))


@pytest.mark.slow
def test_a_compiled_block_serves_any_number_of_chunks():
    torch.compiler.reset()
    block = Cosmos3Transformer(Cosmos3OmniTransformer(vocab_size=8, num_hidden_layers=1, **SMALL)).generator[0]
    block.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    with torch.no_grad():
        block(*block_inputs(1000))
        with torch.compiler.set_stance("fail_on_recompile"):
            assert [block(*block_inputs(tokens)).shape[1] for tokens in (9001, 44_160)] == [9001, 44_160]


@pytest.mark.slow
def test_kept_prompts_hold_no_more_tokens_than_the_estimate_counts(published):
    params = vg.VisualGenParams(width=32, height=32, extra_params=IMAGE)
    with vg.VisualGen(published["distilled"], QUICK, guardrails="off") as engine:
        for word in ("red ", "blue ", "car "):
            engine.generate(word * 2800, params)
        assert len(engine._executor.pipeline.kept_prompts) == 2
