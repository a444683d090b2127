"""Token ids against stock diffusers', on a tokenizer that sees every byte, as Cosmos3's does."""

import pytest
from diffusers import Cosmos3OmniPipeline
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import visualgen as vg
from visualgen.checkpoint.reader import open_checkpoint
from visualgen.models.cosmos3.text import tokenize
from visualgen.request.resolve import resolve

CHAT = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture(scope="module")
def tokenizer():
    inner = Tokenizer(models.BPE({byte: n for n, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.add_special_tokens(["<|im_start|>", "<|im_end|>", "<|vision_start|>"])
    return PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<|im_end|>", chat_template=CHAT)


def make_plan(model="pocket", **fields):
    return resolve("A café at night.", vg.VisualGenParams(**fields), open_checkpoint(model))


@pytest.mark.parametrize(("model", "system"), [("pocket", False), ("pocket-4step", True)])
@pytest.mark.parametrize("output_type", ["image", "video"])
def test_ids_equal_stocks_and_the_checkpoint_decides_the_system_prompt(tokenizer, model, system, output_type):
    plan = make_plan(model, extra_params={"output_type": output_type})
    stock = Cosmos3OmniPipeline.from_pretrained(vg.checkpoint_path("pocket"), text_tokenizer=tokenizer)
    shape = {"num_frames": plan.num_frames, "height": 64, "width": 96, "fps": plan.frame_rate}
    assert (
        tokenize(tokenizer, plan.prompt_text, plan).ids
        == stock.tokenize_prompt(plan.prompt, **shape, use_system_prompt=system)[0]
    )


def test_a_long_prompt_is_cut_before_its_two_closing_tokens(tokenizer):
    whole = tokenize(tokenizer, "a" * 100, make_plan())
    cut = tokenize(tokenizer, "a" * 100, make_plan(max_sequence_length=20))
    assert cut.ids == whole.ids[:18] + whole.ids[-2:]
    assert (whole.dropped, cut.dropped) == (0, len(whole.ids) - 20)
