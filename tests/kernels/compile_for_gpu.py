"""`python -m tests.kernels.compile_for_gpu SM`: compile just what the launcher would there, and describe it as JSON.

No GPU is needed. It is a program of its own because the other tests switch Triton to its interpreter.
"""

import dataclasses
import json
import sys

import torch

from tests.kernels.ahead_of_time import compile_instead_of_running, describe
from visualgen.kernels.arithmetic import KEY_TILE, SAMPLES, WIDE, native
from visualgen.kernels.gpu.launch import triton_attention
from visualgen.kernels.inputs import Blocks, cut
from visualgen.tune.recipes import every_recipe


def variants(sm):
    """Each format and grouping of tokens: other recipes differ only in constants. Then a mask, and a small head."""
    natives = filter(None, (native(how, sm) for _, how in every_recipe()))
    for how in {(how.qk, how.token_groups): how for how in natives}.values():
        yield how, 128, False  # the largest head size needs the most registers
    for how in filter(None, (native(how, sm) for how in SAMPLES)):
        yield how, 128, True
        if how.qk in ("mxfp8", "nvfp4"):  # only block scales could lose their instruction at a smaller size
            yield how, 64, False
    if sm == 90:
        yield WIDE, 128, False
        yield native(SAMPLES[0], sm), 64, False
        yield native(SAMPLES[0], sm), 128, "causal"
        for how in filter(None, (native(how, sm) for how in SAMPLES)):  # the other tile shape
            yield dataclasses.replace(how, key_tile=KEY_TILE), 128, False


def sparse_variants(sm):
    """SOL's, which has all that VSA's has, in each format; and skip_softmax's vote."""
    formats = [*filter(None, (native(how, sm) for how in SAMPLES)), WIDE]
    cases = [*((how, 128, "sol") for how in formats), (formats[0], 128, "skip"), (WIDE, 128, "skip")]
    if sm == 90:  # whether its products overlap turns on small things
        cases += [(formats[0], 128, "vsa"), (WIDE, 128, "vsa"), (WIDE, 64, "sol")]
    for how, dim, name in cases:
        rows = cut(300, 128 if name == "skip" and how is not WIDE else 64)
        computed = torch.ones(1, 8, len(rows), 6, dtype=torch.bool)
        options = {"sol": {"tail_bias": torch.zeros(1, 8, len(rows), 13)}, "skip": {"skip_below": 0.1}, "vsa": {}}
        yield how, dim, False, name, Blocks(rows, cut(333, 64), computed, **options[name])


def main(sm):
    compiled, report = compile_instead_of_running(sm), []
    for how, dim, masked, sparse, blocks in (*((*each, None, None) for each in variants(sm)), *sparse_variants(sm)):
        q = torch.zeros(1, 300, 8, dim, dtype=torch.bfloat16).transpose(1, 2)
        k = torch.zeros(1, 2, 333, dim, dtype=torch.bfloat16)
        mask = torch.zeros(333) if masked is True else None
        triton_attention(q, k, k, how, attn_mask=mask, is_causal=bool(masked), blocks=blocks)
        kernels = {"quantize": describe(compiled[-2], disassemble=False), "attend": describe(compiled[-1])}
        report.append(dataclasses.asdict(how) | {"dim": dim, "masked": masked, "sparse": sparse} | kernels)
    print(json.dumps(report))


if __name__ == "__main__":
    main(int(sys.argv[1]))
