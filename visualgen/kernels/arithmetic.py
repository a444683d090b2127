"""What a quantized recipe computes. The reference and the GPU kernels both follow this one description."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

E4M3_MAX = 448.0
LARGEST_CODE = {"int8": 126.9, "fp8": E4M3_MAX}
LEAST_AMAX = 1e-3  # of a group of tokens, or of V
LEAST_TENSOR_AMAX = 1e-6  # of all of Q, or all of K
KEY_TILE = 64
LONG_KEY_TILE = 128  # on sm_90, for calls that are not masked, causal or sparse


class Groups(NamedTuple):
    """Which tokens share a scale. Lay them out as (..., repeats, groups, run): the `groups` axis picks the scale."""

    repeats: int
    groups: int
    run: int


# The queries, and the keys, whose scores one thread holds after a tensor-core product. They are not neighbours.
THREAD_QUERIES = Groups(2, 8, 1)
THREAD_KEYS = Groups(8, 4, 2)


@dataclass(frozen=True)
class Arithmetic:
    """The number formats of one attention recipe, and which values share a scale."""

    qk: str  # bf16, int8, fp8, mxfp8 or nvfp4
    v: str  # fp8, mxfp8 or nvfp4; or fp16, on GPUs without FP8
    q_block: int = 0  # tokens to a scale; 0 gives the whole tensor one
    k_block: int = 0
    v_block: int = 0  # 1 gives each channel a scale
    smooth_k: bool = False
    balance: bool = False  # move each channel's range from Q to K before rounding
    peak_lag: int = 0  # how far, in powers of two, the softmax's running peak may trail the true one
    key_tile: int = KEY_TILE  # keys per softmax step; the weights are rounded against the peak so far
    # Work on the scores where sm_90's threads hold them, which changes only last bits. On other GPUs, that reordering
    # makes Triton split a row among warps, and spill registers.
    hopper_layout: bool = False

    def __str__(self) -> str:
        return f"{self.qk}-{self.v}"

    @property
    def token_groups(self) -> tuple[Groups, Groups] | tuple[None, None]:
        """Return which of Q's tokens, and which of K's, share a scale. None means all of the tensor."""
        if not self.q_block:
            return None, None
        if self.q_block == 2:  # Hopper's recipe
            return THREAD_QUERIES, THREAD_KEYS
        return Groups(1, 1, self.q_block), Groups(1, 1, self.k_block)

    @property
    def short_key_tile(self) -> int:
        """The keys per softmax step of a masked, causal or sparse call, which has fewer registers to spare."""
        return min(self.key_tile, KEY_TILE)

    @property
    def p_gain(self) -> float:
        """The factor that lifts the softmax weights to the top of e4m3's range, less room for a trailing peak."""
        if not self.peak_lag:
            return E4M3_MAX
        return 2.0 ** math.floor(math.log2(E4M3_MAX) - self.peak_lag)


# What a GPU computes for a sparse method without a recipe: 16 bits throughout.
WIDE = Arithmetic("bf16", "fp16", v_block=1)

# One recipe for each Q/K format, for checks and benchmarks that have no config to read.
SAMPLES = (
    Arithmetic("int8", "fp8", q_block=2, k_block=16, v_block=1, smooth_k=True),
    Arithmetic("fp8", "fp8", q_block=1, k_block=4, v_block=1, smooth_k=True),
    Arithmetic("bf16", "fp8"),
    Arithmetic("mxfp8", "fp8", v_block=1, smooth_k=True, balance=True, peak_lag=8),
    Arithmetic("nvfp4", "fp8"),
)


# The limits of the GPU kernels. An "sm" is a compute capability: 90 is an H100's.
MAX_HEAD_SIZE = 128
LEAST_SM = {"int8": 80, "bf16": 89, "fp8": 89, "mxfp8": 100, "nvfp4": 100}
FIRST_WITH_FP8 = 89


def native(how: Arithmetic, sm: int) -> Arithmetic | None:
    """Return what the kernel computes on that GPU when asked for `how`, or None if there is no kernel."""
    if how == WIDE:
        return how if sm >= LEAST_SM["int8"] else None
    if how.v != "fp8" or sm < LEAST_SM[how.qk]:
        return None
    if sm == 90:  # with half the queries to a tile, two programs share an SM, and each fills the other's waits
        return replace(how, key_tile=LONG_KEY_TILE, hopper_layout=True)
    if how.qk in ("bf16", "mxfp8", "nvfp4") and not 90 <= sm < 120:
        # These GPUs keep Q in registers. Beside a wide Q, or its block scales, a full tile of scores would spill.
        return replace(how, key_tile=32)
    return how if sm >= FIRST_WITH_FP8 else replace(how, v="fp16")
