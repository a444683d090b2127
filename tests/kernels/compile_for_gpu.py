"""`python -m tests.kernels.compile_for_gpu SM`: compile just what the launcher would there, and describe it as JSON.

No GPU is needed. It is a program of its own because the other tests switch Triton to its interpreter.
"""

import dataclasses
import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from visualgen.kernels.arithmetic import SAMPLES, WIDE
from visualgen.kernels.blocks import Blocks, cut
from visualgen.kernels.gpu.launch import triton_attention
from visualgen.kernels.gpu.targets import native
from visualgen.tune.candidates import every_recipe


def compile_instead_of_running(sm):
    compiled, run, target = [], triton.JITFunction.run, GPUTarget("cuda", sm, 32)
    driver = SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=lambda device: 0, get_current_target=lambda: target
    )
    triton.runtime.driver.set_active(driver)

    def compile_only(function, *args, **options):
        for param in function.params:  # the interpreter takes None for a number, but a real launch does not
            assert not (param.annotation_type and options.get(param.name, 0) is None), f"{param.name} is None"
        compiled.append(run(function, *args, **options | {"warmup": True}))

    triton.JITFunction.run = compile_only
    return compiled


def products_start_from_zero(ir):
    """For each matrix product: is its accumulator a constant, rather than the running sum?"""
    constants = re.findall(r"(%[\w.]+) = arith\.constant dense<0[.0e+]*>", ir)
    return [start in constants for start in re.findall(r"tt\.dot %\S+, %\S+, (%[\w.]+)", ir)]


def describe(kernel, disassemble=True):
    tools = triton.knobs.nvidia
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([tools.cuobjdump.path, "--dump-resource-usage", cubin.name], text=True)
        command = [tools.nvdisasm.path, "--print-code", "--no-dataflow", cubin.name]
        code = subprocess.check_output(command, text=True) if disassemble else ""
    return {
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared_bytes": kernel.metadata.shared,
        "instructions": sorted(set(re.findall(r"\b[A-Z]+MMA[\w.]*", code))),
        "products_from_zero": products_start_from_zero(kernel.asm["ttir"]),
    }


def variants(sm):
    """Each format and grouping of tokens: other recipes differ only in constants. Then a mask, and a small head."""
    natives = filter(None, (native(how, sm) for _, how in every_recipe()))
    for how in {(how.qk, how.token_groups): how for how in natives}.values():
        yield how, 128, False  # the largest head size needs the most registers
    for how in filter(None, (native(how, sm) for how in SAMPLES)):
        yield how, 128, True
        if how.qk in ("mxfp8", "nvfp4"):  # only block scales could lose their instruction at a smaller size
            yield how, 64, False


def sparse_variants(sm):
    """SOL's, which has all that VSA's has, in each format; and skip_softmax's vote."""
    formats = [*filter(None, (native(how, sm) for how in SAMPLES)), WIDE]
    for how, name in [*((how, "sol") for how in formats), (formats[0], "skip"), (WIDE, "skip")]:
        rows = cut(300, 64 if how is WIDE or name == "sol" else 128)
        computed, tail = torch.ones(1, 8, len(rows), 6, dtype=torch.bool), torch.zeros(1, 8, len(rows), 13)
        options = (tail,) if name == "sol" else (None, 0.1)
        yield how, 128, False, name, Blocks(rows, cut(333, 64), computed, *options)


def main(sm):
    compiled, report = compile_instead_of_running(sm), []
    for how, dim, masked, sparse, blocks in (*((*each, None, None) for each in variants(sm)), *sparse_variants(sm)):
        q = torch.zeros(1, 300, 8, dim, dtype=torch.bfloat16).transpose(1, 2)
        k = torch.zeros(1, 2, 333, dim, dtype=torch.bfloat16)
        triton_attention(q, k, k, how, attn_mask=torch.zeros(333) if masked else None, is_causal=masked, blocks=blocks)
        kernels = {"quantize": describe(compiled[-2], disassemble=False), "attend": describe(compiled[-1])}
        report.append(dataclasses.asdict(how) | {"dim": dim, "masked": masked, "sparse": sparse} | kernels)
    print(json.dumps(report))


if __name__ == "__main__":
    main(int(sys.argv[1]))
