"""`python -m tests.kernels.compile_for_gpu SM`: compile just what the launcher would there, and describe it as JSON.

No GPU is needed. It is a program of its own because the other tests switch Triton to its interpreter.
"""

import dataclasses
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from visualgen.kernels.arithmetic import SAMPLES, WIDE, native
from visualgen.kernels.gpu.launch import triton_attention
from visualgen.kernels.inputs import Blocks, cut
from visualgen.tune.recipes import every_recipe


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


def ptxas_complaints(kernel):
    """Triton drops ptxas's remarks, so assemble again. Those of lost performance, such as C7515, are sm_90's."""
    if kernel.metadata.target.arch != 90:
        return []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(kernel.asm["ptx"])
        command = [triton.knobs.nvidia.ptxas.path, "-v", "--regAllocOptLevel=2", "--gpu-name=sm_90a", "kernel.ptx"]
        log = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    return [line for line in log.splitlines() if "Performance Loss" in line]


def instructions_per_tile(code):
    """What a warp issues in the first loop that multiplies, less the branches that a full tile jumps over."""
    lines = re.findall(r"^\.L_x_\d+:|(?<=\*/) +[@A-Z].*;", code, re.MULTILINE)
    labels = {line[:-1]: place for place, line in enumerate(lines) if line.endswith(":")}
    targets = {place: re.search(r"BRA.*(\.L_x_\d+)", line) for place, line in enumerate(lines)}
    jumps = [(place, labels[target[1]]) for place, target in targets.items() if target]

    def multiplies(first, last):
        return any("MMA" in line for line in lines[first:last])

    end, start = next((place, target) for place, target in jumps if multiplies(target, place))
    issued = set(range(start, end + 1)) - set(labels.values())
    for place, target in jumps:
        if start < place < target < end and not multiplies(place, target):
            issued -= set(range(place + 1, target))
    return len(issued)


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
        "issued_per_tile": kernel.metadata.num_warps * instructions_per_tile(code) if disassemble else None,
        "complaints": ptxas_complaints(kernel) if disassemble else [],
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
    if sm == 90:
        yield WIDE, 128, False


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
        triton_attention(q, k, k, how, attn_mask=torch.zeros(333) if masked else None, is_causal=masked, blocks=blocks)
        kernels = {"quantize": describe(compiled[-2], disassemble=False), "attend": describe(compiled[-1])}
        report.append(dataclasses.asdict(how) | {"dim": dim, "masked": masked, "sparse": sparse} | kernels)
    print(json.dumps(report))


if __name__ == "__main__":
    main(int(sys.argv[1]))
