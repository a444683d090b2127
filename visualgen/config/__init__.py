"""trtllm-serve's `--visual_gen_args` file as typed models."""

from visualgen.config.args import VisualGenArgs
from visualgen.config.attention import (
    AttentionConfig,
    QuantAttentionConfig,
    SkipSoftmaxAttentionConfig,
    SolAttentionConfig,
    VideoSparseAttentionConfig,
)
from visualgen.config.sections import (
    CacheDiTConfig,
    CompilationConfig,
    CpuOffloadConfig,
    CudaGraphConfig,
    ParallelConfig,
    QuantAlgo,
    QuantConfig,
    RuntimeLoRAConfig,
    TeaCacheConfig,
    TorchCompileConfig,
    VAEConfig,
)

__all__ = [
    "AttentionConfig",
    "CacheDiTConfig",
    "CompilationConfig",
    "CpuOffloadConfig",
    "CudaGraphConfig",
    "ParallelConfig",
    "QuantAlgo",
    "QuantAttentionConfig",
    "QuantConfig",
    "RuntimeLoRAConfig",
    "SkipSoftmaxAttentionConfig",
    "SolAttentionConfig",
    "TeaCacheConfig",
    "TorchCompileConfig",
    "VAEConfig",
    "VideoSparseAttentionConfig",
    "VisualGenArgs",
]
