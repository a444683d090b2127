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

from visualgen.kernels import arithmetic, int8_attention, library
from visualgen.kernels import measure as m
from visualgen.kernels.arithmetic import SAMPLES, Arithmetic
from visualgen.kernels.dense import attention_on, dense_attention
from visualgen.kernels.measure import sm_of
from visualgen.kernels.reference import emulated_attention

Run = Callable[..., Tensor]


class Subject(NamedTuple):
    name: str
    run: Run
    how: Arithmetic


def find_subjects(device: str) -> list[Subject]:
    if device == "cpu":
        path = library.instruction_set() or sys.exit(f"error: {library.NOT_BUILT}")
        return [Subject(f"int8-cpu-{path}", int8_attention, SAMPLES[0])]
    natives = [how for sample in SAMPLES if (how := arithmetic.native(sample, sm_of(device)))]
    if not natives:
        sys.exit(f"error: there is no kernel for sm_{sm_of(device)}")
    from visualgen.kernels.gpu.launch import triton_attention

    return [Subject(f"triton-{how}", partial(triton_attention, how=how), how) for how in natives]


def find_peers(device: str, inputs: list[Tensor]) -> dict[str, Run]:
    if device == "cpu":
        return {"sdpa": dense_attention}
    peers: dict[str, Run] = {}
    for name, backend in (("flash", SDPBackend.FLASH_ATTENTION), ("cudnn", SDPBackend.CUDNN_ATTENTION)):
        try:
            attention_on(backend, *inputs)
            peers[name] = partial(attention_on, backend)
        except RuntimeError as error:
            print(f"SDPA's {name} kernel does not run here: {error}")
    return peers or {"sdpa": dense_attention}


def check(subject: Subject, shape: m.AttentionShape, device: str, dtype: torch.dtype) -> bool:
    """Prints the error on each kind of input. On a GPU, also the distance from the reference, plain and masked."""
    errors = {}
    for kind in m.KINDS:
        q, k, v = m.draw(kind, shape, device, dtype)
        errors[kind] = m.find_error(m.checked_rows(subject.run(q, k, v)), m.exact_attention(m.checked_rows(q), k, v))
    right = errors["gaussian"].relative_l1 <= m.most_error(subject.how)
    line = f"{subject.name:18} {shape.keys:6} {shape.head_size:4}  {errors['gaussian'].cosine:.5f}"
    line += "".join(f"{error.relative_l1:10.2%}" for error in errors.values())
    if device == "cuda":
        q, k, v = m.draw("gaussian", m.AttentionShape(700, 777, shape.head_size), device, dtype)
        masked: dict[str, Any] = {"is_causal": True, "attn_mask": torch.arange(777, device=device) % 3 < 2}
        for options in ({}, masked):
            away = m.find_error(subject.run(q, k, v, **options), emulated_attention(q, k, v, subject.how, **options))
            # A GPU divides approximately, and may round twice, so values near an edge go the other way.
            right &= away.relative_l1 <= m.most_error(subject.how) / 2
            line += f"  {away.relative_l1:.2%} from the reference" + ", masked" * bool(options)
    print(line + "  WRONG" * (not right), flush=True)
    return right


def on_one_thread(call: Callable[[], Tensor]) -> None:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    call()
    torch.set_num_threads(threads)


def time_all(subjects: list[Subject], shape: m.AttentionShape, device: str, dtype: torch.dtype, rounds: int) -> None:
    inputs = m.draw("gaussian", shape, device, dtype)
    peers = find_peers(device, inputs)
    runs = peers | {subject.name: subject.run for subject in subjects}
    calls: dict[str, Callable[[], Any]] = {name: partial(run, *inputs) for name, run in runs.items()}
    if device == "cpu" and torch.get_num_threads() > 1:
        calls["one thread"] = partial(on_one_thread, calls[subjects[0].name])
    taken = m.time_in_turns(calls, rounds, device)
    fastest = min(peers, key=lambda name: statistics.median(taken[name]))
    for name in runs:
        line = f"{name:18} {shape.keys:6} {shape.head_size:4} {1000 * statistics.median(taken[name]):10.2f}"
        line += f"  {m.speed_up(taken[fastest], taken[name]):.2f}x {fastest}"
        if "one thread" in taken and name not in peers:
            line += f", {m.speed_up(taken['one thread'], taken[name]):.2f}x itself on one thread"
        print(line, flush=True)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def main(arguments: list[str] | None = None) -> int:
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
    device = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    dtype, kv_heads, lengths = (
        (torch.bfloat16, 8, (1024, 4096, 16384, 32768)) if device == "cuda" else (torch.float32, 2, (1024, 4096))
    )
    kv_heads, subjects = args.kv_heads or kv_heads, find_subjects(device)
    heads = args.group * kv_heads
    shapes = [m.AttentionShape(n, n, size, heads, kv_heads) for size in args.head_size for n in args.tokens or lengths]
    threads = f", {torch.get_num_threads()} thread(s)" if device == "cpu" else ""
    print(f"{m.device_name(device)}{threads}, torch {torch.__version__}; {dtype}, {heads} heads, {kv_heads} KV heads")
    print(f"\n{'kernel':18} tokens size   cosine" + "".join(f"{kind:>10}" for kind in m.KINDS) + "  (relative L1)")
    verdicts = [check(subject, shape, device, dtype) for subject in subjects for shape in shapes]
    print(f"\n{'kernel':18} tokens size         ms  speed")
    for shape in shapes:
        time_all(subjects, shape, device, dtype, args.rounds)
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
