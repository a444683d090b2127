"""Which arithmetic has a Triton kernel on which GPU. `sm` is the compute capability times ten."""

import dataclasses

import torch

from visualgen.kernels.arithmetic import WIDE, Arithmetic

MAX_HEAD_SIZE = 128
LEAST_SM = {"int8": 80, "bf16": 89, "fp8": 89, "mxfp8": 100, "nvfp4": 100}
FIRST_WITH_FP8 = 89


def sm_of(device: torch.device | str) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def native(how: Arithmetic, sm: int) -> Arithmetic | None:
    """What the kernel computes on that GPU when asked for `how`, or None if there is no kernel."""
    if how == WIDE:
        return how if sm >= LEAST_SM["int8"] else None
    if how.v != "fp8" or sm < LEAST_SM[how.qk]:
        return None
    if how.qk in ("bf16", "mxfp8", "nvfp4") and not 90 <= sm < 120:
        # These GPUs keep Q in registers. Beside a wide Q, or its block scales, a full tile of scores would spill.
        return dataclasses.replace(how, key_tile=32)
    return how if sm >= FIRST_WITH_FP8 else dataclasses.replace(how, v="fp16")
