"""Chooses the kernel for a config that `refuse_unbuilt` has passed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from visualgen.config import AttentionConfig
from visualgen.errors import ConfigError
from visualgen.kernels import int8_attention, library
from visualgen.kernels.int8 import MAX_HEAD_SIZE

dense_attention = partial(F.scaled_dot_product_attention, enable_gqa=True)


@dataclass(frozen=True)
class Kernel:
    name: str  # as the receipt gives it
    run: Callable[..., Tensor]
    fallback: str = ""  # why this is not what the config asked for


def cudnn_attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return dense_attention(q, k, v, **options)


def select_kernel(config: AttentionConfig, device: str, head_size: int) -> Kernel:
    if config.quant_attention_config is None:
        cudnn = (config.backend, device) == ("CUDNN", "cuda")
        return Kernel("sdpa-cudnn", cudnn_attention) if cudnn else Kernel("sdpa", dense_attention)
    if head_size > MAX_HEAD_SIZE:
        raise ConfigError(f"INT8 attention takes head sizes up to {MAX_HEAD_SIZE}, but this model's is {head_size}")
    if instructions := library.instruction_set():
        run = partial(int8_attention, smooth_k=config.quant_attention_config.smooth_k)
        return Kernel(f"int8-cpu-{instructions}", run, library.SLOW_PATH if instructions == "portable" else "")
    return Kernel("sdpa", dense_attention, library.NOT_BUILT)
