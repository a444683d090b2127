"""Stock transformers: its models and its decoding, which share nothing with ours."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import visualgen as vg
from visualgen.upsample.model import find_folder

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def fetch_small_model():
    """Its folder. Without a network, the calling test is skipped."""
    try:
        return find_folder(SMALL_MODEL)
    except vg.CheckpointError:
        pytest.skip(f"{SMALL_MODEL} cannot be downloaded: is there a network?")


def tiny_network(family, **options):
    """The weights are large, so that each token depends on the whole text before it."""
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 1024, "vocab_size": 64}
    sizes |= {"initializer_range": 0.3, "bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes | options)).eval()


def generate(network, request, **options):
    start = len(request.prompt)
    ends = []

    def stop(tokens, scores, **unused):
        # Prompt look-up adds several tokens in a step, and any of them may be the last.
        written = tokens[0, start:].tolist()
        ends[:] = [end for end in range(1, len(written) + 1) if request.is_finished(written[:end])]
        return torch.tensor([bool(ends)])

    prompt = torch.tensor([request.prompt])
    tokens = network.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        do_sample=False,
        max_new_tokens=request.max_tokens,
        stopping_criteria=[stop],
        suppress_tokens=list(request.banned) or None,
        **options,
    )
    return tokens[0, start : start + min([request.max_tokens, *ends])].tolist()
