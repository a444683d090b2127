"""From a config and a device to the kernel that runs it."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend

from visualgen.attention.sparse import Sizes, Sparsity
from visualgen.config import AttentionConfig
from visualgen.config.attention import HOPPER_RECIPE, SparseConfig
from visualgen.errors import ConfigError
from visualgen.kernels import arithmetic, int8, library
from visualgen.kernels.arithmetic import WIDE, Arithmetic
from visualgen.kernels.dense import attention_on, dense_attention
from visualgen.kernels.measure import sm_of
from visualgen.kernels.reference import emulated_attention

Attention = Callable[..., Any]
TO_EMULATE = "--emulate (emulate=True in Python) shows its quality, slowly"
SLOW_SPARSITY = (
    "without a recipe, sparse attention runs as its reference here, which shows its quality but skips no work: "
    f"add the quant_attention_config {HOPPER_RECIPE}"
)


@dataclass(frozen=True)
class Kernel:
    name: str  # as the receipt gives it
    run: Attention  # takes `attend`'s tensors and options
    how: Arithmetic | None = None  # the recipe, if it rounds anything
    fallback: str = ""  # how it falls short of what the config asked for
    in_blocks: Callable[..., Any] | None = None  # `run`, for sparse methods, if that takes no blocks itself

    def sparsity(self, config: SparseConfig, dense_layers: frozenset[int] = frozenset()) -> Sparsity:
        # A GPU votes on one of its own tiles at a time, and emulation follows it.
        keys = self.how.key_tile if self.how and not self.name.startswith("int8-cpu") else 128
        queries = 64 if self.how == WIDE else 128
        return Sparsity(config, self.in_blocks or self.run, Sizes(tile=(queries, keys)), dense_layers)


def arithmetic_of(config: AttentionConfig) -> Arithmetic | None:
    if (quant := config.quant_attention_config) is None:
        return None
    cute = config.backend == "CUTEDSL"
    balance = cute and quant.qk_dtype in ("mxfp8", "nvfp4")  # always on there, with the centring of K
    blocks = quant.q_block_size, quant.k_block_size, quant.v_block_size
    return Arithmetic(quant.qk_dtype, quant.v_dtype, *blocks, quant.smooth_k or balance, balance, 8 if cute else 0)


def emulated(how: Arithmetic) -> Kernel:
    note = f"{how} attention is emulated: it shows the recipe's quality, but is slower than dense attention"
    return Kernel(f"emulated-{how}", partial(emulated_attention, how=how), how, note)


def on_cpu(how: Arithmetic, head_size: int) -> Kernel:
    if how.qk != "int8":
        return emulated(how)
    if head_size > library.MAX_HEAD_SIZE:
        limit = library.MAX_HEAD_SIZE
        raise ConfigError(f"the INT8 kernel takes head sizes up to {limit}, not {head_size}; {TO_EMULATE}")
    if instructions := library.instruction_set():
        run, in_blocks = (partial(each, smooth_k=how.smooth_k) for each in (int8.int8_attention, int8.in_blocks))
        slow = library.SLOW_PATH if instructions == "portable" else ""
        return Kernel(f"int8-cpu-{instructions}", run, how, slow, in_blocks)
    return Kernel("sdpa", dense_attention, None, library.NOT_BUILT)


def on_gpu(how: Arithmetic, sm: int, head_size: int) -> Kernel:
    if (native := arithmetic.native(how, sm)) is None:
        there = f"the fast recipe there is TRTLLM {HOPPER_RECIPE}" if sm >= arithmetic.LEAST_SM["int8"] else "none has"
        raise ConfigError(f"{how} attention has no kernel for sm_{sm} ({there}); {TO_EMULATE}")
    if head_size > arithmetic.MAX_HEAD_SIZE:
        raise ConfigError(
            f"the GPU kernels take head sizes up to {arithmetic.MAX_HEAD_SIZE}, not {head_size}; {TO_EMULATE}"
        )
    if not importlib.util.find_spec("triton"):
        raise ConfigError("quantized attention on a GPU needs Triton: pip install 'visualgen[gpu]'")
    from visualgen.kernels.gpu.launch import triton_attention

    note = "" if native.v == how.v else f"sm_{sm} has no FP8, so attention keeps V in {native.v}"
    return Kernel(f"triton-{native}", partial(triton_attention, how=native), native, note)


def select_kernel(config: AttentionConfig, device: torch.device | str, head_size: int, emulate: bool = False) -> Kernel:
    how, on_cuda = arithmetic_of(config), torch.device(device).type == "cuda"
    if how is None and config.sparse_attention_config:
        if on_cuda and not emulate:
            wide = on_gpu(WIDE, sm_of(device), head_size)
            return Kernel(wide.name, dense_attention, wide.how, in_blocks=wide.run)
        return Kernel("sdpa", dense_attention, fallback=SLOW_SPARSITY)
    if how is None:
        if config.backend == "CUDNN" and on_cuda:
            return Kernel("sdpa-cudnn", partial(attention_on, SDPBackend.CUDNN_ATTENTION))
        return Kernel("sdpa", dense_attention)
    if emulate:
        return emulated(how)
    if on_cuda:
        return on_gpu(how, sm_of(device), head_size)
    return on_cpu(how, head_size) if torch.device(device).type == "cpu" else emulated(how)
