"""Loads the compiled C++, and says which instruction set it will use here. It needs no torch."""

import ctypes
import importlib.util
import os
from functools import cache

MAX_HEAD_SIZE = 256
LINEAR_RUN = 64  # a linear layer's inputs must be a multiple of this
LINEAR_ROWS = 16  # and its outputs of this
# The kernel is compiled once for each of these instruction sets, or "paths". The order is that of csrc/problem.h.
PATHS = ("portable", "neon", "avx2", "avxvnni", "avx512", "avx512vnni")
NOT_BUILT = (
    "the INT8 kernel was not built, so attention runs in float32 SDPA at less than half the speed: "
    "install g++ or clang++, then reinstall visualgen"
)
SLOW_PATH = "the INT8 kernel is on its portable path, slower than dense attention: it wants AVX2 or Arm's dot product"


@cache
def load() -> ctypes.CDLL | None:
    """Load the compiled library, or return None if it was not built."""
    spec = importlib.util.find_spec("visualgen.kernels._int8")
    return ctypes.CDLL(spec.origin) if spec else None


def usable_paths() -> tuple[str, ...]:
    """List the instruction sets that this CPU can run, from slowest to fastest."""
    library = load()
    if library is None:
        return ()
    return tuple(name for number, name in enumerate(PATHS) if library.visualgen_can_take(number))


def has_vnni() -> bool:
    """Say whether this CPU adds 8-bit products up in 32 bits, by x86's instructions for that."""
    return any(name.endswith("vnni") for name in usable_paths())


def instruction_set() -> str | None:
    """Name the path that will run here, or None if the kernel was not built. VISUALGEN_CPU_ISA forces one."""
    usable = usable_paths()
    if not usable:
        return None
    chosen = os.environ.get("VISUALGEN_CPU_ISA") or usable[-1]
    if chosen not in usable:
        raise ValueError(f"VISUALGEN_CPU_ISA is {chosen!r}, but this CPU can run only {' or '.join(usable)}")
    return chosen


def require() -> ctypes.CDLL:
    loaded = load()
    if loaded is None:
        raise ValueError(NOT_BUILT)
    return loaded


def path_number() -> int:
    """Return the path that will run here, as the C++ counts them."""
    return PATHS.index(instruction_set())
