"""Plain decoding by transformers, which shares nothing with our decoder."""

import torch

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def generate(network, request, **options):
    start, ends = len(request.prompt), []

    def stop(tokens, scores, **unused):
        # Prompt look-up adds several tokens in a step, and any of them may be the last.
        written = tokens[0, start:].tolist()
        ends[:] = [end for end in range(1, len(written) + 1) if request.finished(written[:end])]
        return torch.tensor([bool(ends)])

    prompt = torch.tensor([request.prompt])
    tokens = network.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        do_sample=False,
        max_new_tokens=request.max_tokens,
        stopping_criteria=[stop],
        **options,
    )
    return tokens[0, start : start + min([request.max_tokens, *ends])].tolist()
