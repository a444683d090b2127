"""With a trained model, which is downloaded."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.upsample.plain import fetch_small_model, generate
from visualgen.upsample.batch import DecodeRequest
from visualgen.upsample.decoder import SpeculativeDecoder
from visualgen.upsample.model import DRAFTER_EXAMPLES, LanguageModel

pytestmark = pytest.mark.slow


def test_greedy_equals_plain_greedy_on_20_prompts():
    folder = fetch_small_model()
    model = LanguageModel(folder, "cpu")
    stock = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    lines = DRAFTER_EXAMPLES.read_text().splitlines()[:20]
    prompts = [model.encode(f'Copy "{line}" exactly: "{line.split()[0]}') for line in lines]
    requests = [
        DecodeRequest(prompt, 10, lambda written: written[-1] in model.eos_tokens, source=model.encode(line))
        for prompt, line in zip(prompts, lines, strict=True)
    ]
    wanted = [generate(stock, request) for request in requests]
    for max_sequences in (1, 16):
        steps = []
        assert (
            SpeculativeDecoder(model.network, model.make_drafter(), max_sequences, on_step=steps.append)(requests)
            == wanted
        )
        assert any(len(nodes) > 2 for step in steps for nodes in step.accepted)
