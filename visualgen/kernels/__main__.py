"""Check this machine's kernels against float64, then time them beside SDPA. It needs only torch, and Triton on a GPU.

Exits with 1 if a kernel is wrong. Quantization is part of every timing; use an idle machine.
"""

import argparse
import statistics
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from visualgen.kernels import arithmetic, int8_attention, library, measure
from visualgen.kernels.arithmetic import SAMPLES, Arithmetic
from visualgen.kernels.dense import dense_attention
from visualgen.kernels.measure import AttentionShape, sm_of
from visualgen.kernels.reference import emulated_attention


class OwnKernel(NamedTuple):
    name: str
    run: Callable[..., Tensor]
    how: Arithmetic


def find_kernels(device: str) -> list[OwnKernel]:
    """List our kernels that run on this device, or exit if there is none."""
    if device == "cpu":
        path = library.instruction_set()
        if path is None:
            sys.exit(f"error: {library.NOT_BUILT}")
        return [OwnKernel(f"int8-cpu-{path}", int8_attention, SAMPLES[0])]
    natives = [arithmetic.native(sample, sm_of(device)) for sample in SAMPLES]
    if not any(natives):
        sys.exit(f"error: there is no kernel for sm_{sm_of(device)}")
    from visualgen.kernels.gpu.launch import triton_attention

    return [OwnKernel(f"triton-{how}", partial(triton_attention, how=how), how) for how in natives if how]


def find_peers(device: str, inputs: list[Tensor]) -> dict[str, Callable[..., Tensor]]:
    """Return the kernels of SDPA that ours are timed against: those that can take these inputs."""
    if device == "cpu":
        return {"sdpa": dense_attention}
    peers: dict[str, Callable[..., Tensor]] = {}
    for name, backend in (("flash", SDPBackend.FLASH_ATTENTION), ("cudnn", SDPBackend.CUDNN_ATTENTION)):
        try:
            dense_attention(*inputs, backend=backend)
            peers[name] = partial(dense_attention, backend=backend)
        except RuntimeError as error:
            print(f"SDPA's {name} kernel does not run here: {error}")
    if not peers:
        peers["sdpa"] = dense_attention
    return peers


def distances_from_reference(kernel: OwnKernel, head_size: int, device: str, dtype: torch.dtype) -> list[float]:
    """Return a GPU kernel's relative L1 from the emulation of its recipe: without a mask, and with one."""
    q, k, v = measure.draw("gaussian", AttentionShape(700, 777, head_size), device, dtype)
    masks: dict[str, Any] = {"is_causal": True, "attn_mask": torch.arange(777, device=device) % 3 < 2}
    distances = []
    for options in ({}, masks):
        wanted = emulated_attention(q, k, v, kernel.how, **options)
        distances.append(measure.find_error(kernel.run(q, k, v, **options), wanted).relative_l1)
    return distances


def check(kernel: OwnKernel, shape: AttentionShape, device: str, dtype: torch.dtype) -> bool:
    """Print the kernel's error on each kind of input, and return whether it is right."""
    errors = {}
    for kind in measure.KINDS:
        q, k, v = measure.draw(kind, shape, device, dtype)
        got = measure.checked_rows(kernel.run(q, k, v))
        errors[kind] = measure.find_error(got, measure.exact_attention(measure.checked_rows(q), k, v))
    limit = measure.most_error(kernel.how)
    right = errors["gaussian"].relative_l1 <= limit
    line = f"{kernel.name:18} {shape.keys:6} {shape.head_size:4}  {errors['gaussian'].cosine:.5f}"
    line += "".join(f"{error.relative_l1:10.2%}" for error in errors.values())
    if device == "cuda":
        plain, masked = distances_from_reference(kernel, shape.head_size, device, dtype)
        # A GPU divides approximately, and may round twice, so values near an edge go the other way.
        right = right and plain <= limit / 2 and masked <= limit / 2
        line += f"  {plain:.2%} from the reference  {masked:.2%} from the reference, masked"
    if not right:
        line += "  WRONG"
    print(line, flush=True)
    return right


def on_one_thread(call: Callable[[], Tensor]) -> None:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    call()
    torch.set_num_threads(threads)


def time_all(kernels: list[OwnKernel], shape: AttentionShape, device: str, dtype: torch.dtype, rounds: int) -> None:
    """Print each kernel's time, and its speed against the fastest of SDPA's."""
    inputs = measure.draw("gaussian", shape, device, dtype)
    peers = find_peers(device, inputs)
    runs = peers | {kernel.name: kernel.run for kernel in kernels}
    calls: dict[str, Callable[[], Any]] = {name: partial(run, *inputs) for name, run in runs.items()}
    if device == "cpu" and torch.get_num_threads() > 1:
        calls["one thread"] = partial(on_one_thread, calls[kernels[0].name])
    taken = measure.time_in_turns(calls, rounds, device)
    fastest = min(peers, key=lambda name: statistics.median(taken[name]))
    for name in runs:
        line = f"{name:18} {shape.keys:6} {shape.head_size:4} {1000 * statistics.median(taken[name]):10.2f}"
        line += f"  {measure.speed_up(taken[fastest], taken[name]):.2f}x {fastest}"
        if "one thread" in taken and name not in peers:
            line += f", {measure.speed_up(taken['one thread'], taken[name]):.2f}x itself on one thread"
        print(line, flush=True)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def parse_arguments(arguments: list[str] | None) -> argparse.Namespace:
    """Parse the command line, and fill in the defaults that depend on the device."""
    parser = argparse.ArgumentParser(prog="python -m visualgen.kernels", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda if there is one")
    parser.add_argument("--tokens", type=positive, nargs="+", help="default: 1024 and 4096; on a GPU, up to 32768")
    parser.add_argument("--head_size", type=int, nargs="+", choices=[32, 64, 96, 128], default=[64, 128])
    parser.add_argument("--group", type=positive, default=4, help="query heads to a KV head (default: 4)")
    parser.add_argument("--kv_heads", type=positive, help="default: 2; on a GPU, 8")
    parser.add_argument("--rounds", type=positive, default=7, help="timed rounds (default: 7)")
    args = parser.parse_args(arguments)
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} finds no GPU")
    if args.device is None:
        args.device = "cuda" if torch.cuda.is_available() else "cpu"
    if args.tokens is None:
        args.tokens = [1024, 4096, 16384, 32768] if args.device == "cuda" else [1024, 4096]
    if args.kv_heads is None:
        args.kv_heads = 8 if args.device == "cuda" else 2
    return args


def main(arguments: list[str] | None = None) -> int:
    """Print each kernel's error and speed on this machine, and return the exit code."""
    args = parse_arguments(arguments)
    device = args.device
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    kernels = find_kernels(device)
    heads = args.group * args.kv_heads
    shapes = [
        AttentionShape(tokens, tokens, head_size, heads, args.kv_heads)
        for head_size in args.head_size
        for tokens in args.tokens
    ]
    machine = measure.device_name(device)
    if device == "cpu":
        machine += f", {torch.get_num_threads()} thread(s)"
    print(f"{machine}, torch {torch.__version__}; {dtype}, {heads} heads, {args.kv_heads} KV heads")

    kinds = "".join(f"{kind:>10}" for kind in measure.KINDS)
    print(f"\n{'kernel':18} tokens size   cosine{kinds}  (relative L1)")
    passed = [check(kernel, shape, device, dtype) for kernel in kernels for shape in shapes]

    print(f"\n{'kernel':18} tokens size         ms  speed")
    for shape in shapes:
        time_all(kernels, shape, device, dtype, args.rounds)
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
