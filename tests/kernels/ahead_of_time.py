"""Compiles Triton kernels for a GPU that is not there, and reads the machine code with the tools in Triton's wheel.

As a program, it describes sm_90's INT8 kernel with 64 keys to a tile, from whichever visualgen is first on the path.
That is release 1's only shape, so its kernel is counted by the same code as today's.
"""

import json
import re
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas

# What one SM of sm_90 has. Each block also takes 1 KB of shared memory for itself, and registers go out in eights.
HOPPER_REGISTERS = 65536
HOPPER_SHARED_BYTES = 228 * 1024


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
        command = [get_ptxas(90).path, "-v", "--regAllocOptLevel=2", "--gpu-name=sm_90a", "kernel.ptx"]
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


def scores_per_tile(kernel):
    names = kernel.src.fn.arg_names
    constants = {names[path[0]]: value for path, value in kernel.src.constants.items()}
    return constants["QUERY_TILE"] * constants["TILE"]


def blocks_per_hopper_sm(kernel, registers):
    block_registers = 32 * kernel.metadata.num_warps * 8 * triton.cdiv(registers, 8)
    return min(HOPPER_REGISTERS // block_registers, HOPPER_SHARED_BYTES // (kernel.metadata.shared + 1024))


def describe(kernel, disassemble=True):
    tools = triton.knobs.nvidia
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([tools.cuobjdump.path, "--dump-resource-usage", cubin.name], text=True)
        command = [tools.nvdisasm.path, "--print-code", "--no-dataflow", cubin.name]
        code = subprocess.check_output(command, text=True) if disassemble else ""
    registers = int(re.search(r"REG:(\d+)", usage)[1])
    facts = {
        "registers": registers,
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared_bytes": kernel.metadata.shared,
    }
    if not disassemble:
        return facts
    issued = kernel.metadata.num_warps * instructions_per_tile(code)
    return facts | {
        "instructions": sorted(set(re.findall(r"\b[A-Z]+MMA[\w.]*", code))),
        "issued_per_tile": issued,
        "instructions_per_score": 32 * issued / scores_per_tile(kernel),  # a warp's instruction is 32 threads'
        "blocks_per_sm": blocks_per_hopper_sm(kernel, registers) if kernel.metadata.target.arch == 90 else None,
        "complaints": ptxas_complaints(kernel),
        "products_from_zero": products_start_from_zero(kernel.asm["ttir"]),
    }


def main():
    from visualgen.kernels.arithmetic import SAMPLES
    from visualgen.kernels.gpu import launch

    compiled = compile_instead_of_running(90)
    q = torch.zeros(1, 300, 8, 128, dtype=torch.bfloat16).transpose(1, 2)
    k = torch.zeros(1, 2, 333, 128, dtype=torch.bfloat16)
    launch.triton_attention(q, k, k, SAMPLES[0])
    print(json.dumps(describe(compiled[-1]) | {"source": launch.__file__}))


if __name__ == "__main__":
    main()
